"""The schemes in NumPy, written from docs/formats.md and sharing no code with the daemon."""

import ml_dtypes
import numpy as np

F16, F32, BF16 = np.float16, np.float32, ml_dtypes.bfloat16
E4M3, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
ROUNDOFF = 2.0**-24


def rounded(values, dtype):
    """Rounds float32 values to `dtype` and back. The two smallest floats saturate."""
    values = np.asarray(values, F32)
    if limit := {E4M3: 448, E2M1: 6}.get(dtype):
        values = np.clip(values, -limit, limit)
    with np.errstate(over="ignore"):
        return values.astype(dtype).astype(F32)


def nibbles(packed):
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)


def sample(count, most):
    """Returns at most `most` indices below `count`, with the first and the last among them."""
    if count <= most:
        return np.arange(count)
    inner = np.random.default_rng(count).choice(count - 2, most - 2, replace=False) + 1
    return np.sort(np.r_[0, inner, count - 1])


def _code_values(q, stored):
    if q.scheme.startswith(("nvfp4", "mxfp4")):
        return nibbles(stored).view(E2M1).astype(F32)
    if q.scheme.startswith("w4"):
        return nibbles(stored).astype(F32) - 8
    return stored.astype(F32) - (128 if q.scheme == "w8a16" else 0)


def _codes(q, rows):
    """Returns the dense rows of codes as numbers, with 0 for the code that means zero."""
    k = q.shape[1]
    if q.sparsity is None:
        return _code_values(q, q.codes[rows])[:, :k]
    dense = np.zeros((len(rows), k), F32)
    if q.sparsity == "2:4":
        kept = nibbles(q.kept_positions[rows])[:, : k // 4]
        columns = np.stack([kept & 3, kept >> 2], axis=-1) + 4 * np.arange(k // 4)[:, None]
        values = _code_values(q, q.codes[rows])[:, : k // 2]
        np.put_along_axis(dense, columns.reshape(len(rows), -1), values, axis=1)
        return dense
    side = q.block_size
    for out, row in zip(dense, rows, strict=True):
        blocks = slice(*q.block_row_starts[row // side : row // side + 2])
        out.reshape(-1, side)[q.block_columns[blocks]] = q.codes[blocks, row % side]
    return dense


def _per_weight(q, per_group, rows):
    k = q.shape[1]
    groups = np.arange(k) // (k if q.group_size < 0 else q.group_size)
    if q.scheme == "fp8":
        rows = rows // {-1: 1, -2: q.shape[0], 128: 128}[q.group_size]
    if q.scheme.startswith("mxfp4"):
        per_group = np.ldexp(F32(1), per_group.astype(int) - 127)
    return per_group[rows].astype(F32)[:, groups if q.g_idx is None else q.g_idx]


def _scaled_integers(q, rows):
    codes, dtype = _codes(q, rows), q.scales.dtype.type
    if q.zeros is not None:
        codes += (128 if q.scheme == "w8a16" else 8) - _per_weight(q, q.zeros, rows)
    values = rounded(codes * _per_weight(q, q.scales, rows), dtype)
    return values if q.offsets is None else rounded(values + _per_weight(q, q.offsets, rows), dtype)


def _apply(scale, values):
    if scale is None:
        return values
    return values / F32(scale.value) if scale.divides else values * F32(scale.value)


def dequantize(q, rows=None):
    """Returns some rows of W in float32."""
    rows = np.arange(q.shape[0]) if rows is None else rows
    if q.scheme in ("w4a16", "w8a16", "w4afp8"):
        return _apply(q.tensor_scale, _scaled_integers(q, rows))
    codes = _codes(q, rows)
    if q.scheme == "w16a16":
        return codes
    if q.scheme == "w4a8":
        step = q.channel_scales[rows, None]
        step = (
            16 * step if q.scales is None else rounded(_per_weight(q, q.scales, rows) * step, F16)
        )
        return rounded(codes * step, F16)
    scales = _per_weight(q, q.scales, rows)
    if q.scheme == "w8a8":
        return rounded(codes * scales, q.scales.dtype.type)
    return codes * _apply(q.tensor_scale, scales)


def _weight_operands(q, rows):
    """Returns what activations are multiplied by, and the factor of each row's sum."""
    if q.scheme in ("w4a16", "w8a16"):
        return _scaled_integers(q, rows), 1.0
    if q.scheme == "w4afp8":
        return rounded(_scaled_integers(q, rows), E4M3), float(q.tensor_scale or 1)
    codes = _codes(q, rows)
    if q.scheme == "w16a16":
        return codes, 1.0
    if q.scheme == "w8a8":
        return codes, q.scales[rows, 0].astype(float)
    if q.scheme == "w4a8":
        step = 16 if q.scales is None else _per_weight(q, q.scales, rows).astype(float)
        return np.clip(np.rint(codes * step), -128, 127), q.channel_scales[rows].astype(float)
    return codes * _per_weight(q, q.scales, rows), float(q.tensor_scale or 1)


def multiplied(q):
    """Returns the W that Gemm multiplies by, which for two schemes is rounded once more."""
    if q.scheme != "w4afp8" and not (q.scheme == "w4a8" and q.scales is not None):
        return dequantize(q)
    operands, factor = _weight_operands(q, np.arange(q.shape[0]))
    return (operands.T * factor).T.astype(F32)


def modelopt(values, tensor_scale):
    """ModelOpt's NVFP4 rule. Returns the codes' values [M, K/16, 16] and the blocks' scales."""
    blocks = values.astype(F32).reshape(len(values), -1, 16)
    wanted = np.abs(blocks).max(axis=-1, keepdims=True) / (F32(6) * F32(tensor_scale))
    scales = rounded(np.clip(np.where(wanted == 0, 1, wanted), 2.0**-9, 448), E4M3)
    return rounded(blocks / (scales * F32(tensor_scale)), E2M1), scales


def _vllm_blocks(values):
    """Returns e4m3 codes times the scales of their 128 inputs."""
    parts = []
    for block in np.split(values, range(128, values.shape[1], 128), axis=1):
        multiplier = 1 / np.maximum(abs(block).max(axis=1, keepdims=True), F32(2**-117)) * F32(448)
        parts.append(rounded(block * multiplier, E4M3) * (1 / multiplier))
    return np.hstack(parts)


def _compressed_tensors(values, dtype, is_e4m3):
    scale = rounded(abs(values).max(axis=1, keepdims=True) / F32(448 if is_e4m3 else 127.5), dtype)
    scale[scale == 0] = ml_dtypes.finfo(dtype).eps
    codes = rounded(values / scale, dtype)
    return rounded(codes, E4M3) if is_e4m3 else np.rint(np.clip(codes, -128, 127)), scale


def _int8_scale(largest, dtype, input_scaling):
    scale, floor = rounded(largest / F32(127), dtype), rounded(1e-5, dtype)
    if input_scaling == "torchao":
        return np.maximum(scale, floor)
    small = np.maximum(largest / F32(127) if dtype is F16 else scale, np.finfo(F32).tiny)
    return np.where(scale >= floor, scale, np.where(largest == 0, floor, small))


def _input_operands(q, x, rows, input_scale, input_scaling):
    """Returns the quantized rows of x, and the factor of each."""
    scheme, values, dtype = q.scheme, x[rows].astype(F32), x.dtype.type
    if scheme.endswith("a16") or scheme == "mxfp4" or dtype is E4M3:
        return values, input_scale or 1.0
    if input_scaling == "compressed_tensors":
        return _compressed_tensors(values, dtype, scheme.endswith("fp8"))
    in_blocks = q.input_group_size or (scheme, q.group_size) == ("fp8", 128)
    if in_blocks and input_scale is None and input_scaling is None:
        return _vllm_blocks(values), 1.0
    per_tensor = input_scaling == "per_tensor" or (scheme == "nvfp4" and not input_scaling)
    largest = np.abs(values).max(axis=1, keepdims=True)
    if per_tensor:
        largest[:] = np.abs(x.astype(F32)).max()
    static = None if input_scale is None else np.full_like(largest, input_scale)

    if scheme == "nvfp4":
        scale = np.where(largest == 0, 1, largest / F32(2688)) if static is None else static
        codes, scales = modelopt(values, scale[..., None])
        return (codes * scales).reshape(values.shape), scale
    if scheme.endswith("fp8"):
        if static is not None:
            return rounded(values / static, E4M3), static
        largest[largest == 0] = 448
        return rounded(values * F32(448) / largest, E4M3), largest / F32(448)
    scale = _int8_scale(largest, dtype, input_scaling) if static is None else static
    kept = BF16 if dtype is BF16 and static is None else F32
    return np.clip(np.rint(rounded(values * rounded(1 / scale, kept), kept)), -127, 127), scale


def product(x, q):
    """Returns x @ W.T in float64, with a scale of x, if it gets any, for each row."""
    scaling = "per_token" if q.scheme == "nvfp4" else None
    inputs, input_factor = _input_operands(q, x, np.arange(len(x)), None, scaling)
    weights, weight_factor = _weight_operands(q, np.arange(q.shape[0]))
    return inputs.astype(float) @ weights.astype(float).T * input_factor * weight_factor


def _sum_tolerance(scheme, k, kernel):
    """How far a sum of k products can be off, as a share of the sum of their magnitudes.

    Integer sums are exact. Float32 roundings of either sign grow with the root of k; tensor cores
    truncate, by up to two roundoffs for each 16 products, and keep 13 bits of 32 FP8 products.
    The C++ tests hold Hopper's FP8 kernels to a tighter bound, worked out from the operands.
    """
    if scheme in ("w4a8", "w8a8"):
        return 0
    is_fp8 = scheme.endswith("fp8") and kernel.startswith(("sm89", "sm90"))
    return (16 + 2 * np.sqrt(k) + k / 8) * ROUNDOFF + (2.0**-8 if is_fp8 else 0)


def check_gemm(y, x, q, bias=None, input_scale=None, input_scaling=None, out_scale=1, kernel=""):
    """Asserts that y is the formula's value, to within float32 sums and one final rounding.

    Looks at up to 32 rows and 128 columns, the first and last included.
    """
    n, k = q.shape
    assert y.shape == (*x.shape[:-1], n)
    x, y = x.reshape(-1, k), y.reshape(-1, n)
    rows, columns = sample(len(x), 32), sample(n, 128)
    if input_scale is None and input_scaling is None and q.input_scale is not None:
        input_scale = float(q.input_scale)
    inputs, input_factor = _input_operands(q, x, rows, input_scale, input_scaling)
    weights, weight_factor = _weight_operands(q, columns)
    inputs, weights = inputs.astype(float), weights.astype(float).T
    factor = np.asarray(input_factor, float) * weight_factor * out_scale

    product = inputs @ weights * factor
    exact = product + (0 if bias is None else bias[columns].astype(float))
    tolerance = _sum_tolerance(q.scheme, k, kernel) * (abs(inputs) @ abs(weights)) * abs(factor)
    # After the sum come up to six roundings of factors and products, and that of adding the bias.
    tolerance += (6 * abs(product) + abs(exact)) * ROUNDOFF
    actual = y[np.ix_(rows, columns)].astype(F32)
    low, high = (rounded(exact + sign * tolerance, y.dtype.type) for sign in (-1, 1))
    for i, j in np.argwhere(~((low <= actual) & (actual <= high))):
        wanted = f"{exact[i, j]} ± {tolerance[i, j]:.3g}"
        raise AssertionError(f"y[{rows[i]}, {columns[j]}] is {actual[i, j]}, not {wanted}")


def checked_gemm(client, x, q, weight=None, out_dtype=None, **options):
    """Multiplies by q, or by `weight` if that holds q, and checks the result."""
    y = client.gemm(x, weight or q, out_dtype=out_dtype, **options)
    check_gemm(y, x, q, kernel=client.last_run.kernel, **options)
    return y
