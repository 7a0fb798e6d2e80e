"""A layer of experts on the caller's own arrays."""

from typing import Any, NamedTuple

from quantd import _library
from quantd._arrays import DTYPES, Array, DType
from quantd._attached import NO_VIEW, Attached
from quantd._calls import moe_options
from quantd._errors import bad_value
from quantd._frameworks import Framework, View, framework_of
from quantd._library import CPU, MOE_ARGS
from quantd._operands import FRESH_ADDRESS, INDICES, Operands, row_major_where_needed
from quantd._values import Activation, InputScaling


class _Plan(NamedTuple):
    """What all calls with the same layouts and options share. Rows of None must be copied first."""

    rows: tuple[Any, ...]  # Of x, the ids, the weights and y.
    activation: int
    input_scaling: int
    y_shape: tuple[int, ...]
    y_dtype: str
    workspace_bytes: int = 0


def moe(
    x: Array,
    up: Attached,
    down: Attached,
    expert_ids: Array,
    expert_weights: Array,
    out: Array = None,
    *,
    activation: Activation = "gated_silu",
    out_dtype: DType = None,
    input_scaling: InputScaling | None = None,
) -> Array:
    """As `Client.moe`, for attached weights, and arrays of torch, CuPy, JAX or NumPy beside them.

    On a GPU it runs on the current stream and never reads the routes on the host, so a CUDA graph
    can be replayed with others. An id that is neither -1 nor an expert's makes its token's row NaN.

    Args:
        out: As in `Attached.gemm`.
    """
    if not (isinstance(up, Attached) and isinstance(down, Attached)):
        name, value = ("down", down) if isinstance(up, Attached) else ("up", up)
        raise bad_value(name, value, "an attached weight, from client.attach")
    first, second, arrays = up._open_handle(), down._open_handle(), framework_of(type(x))
    views = of_x, of_ids, of_weights, of_out = (
        arrays.view("x", x),
        framework_of(type(expert_ids)).view_integers("expert_ids", expert_ids),
        framework_of(type(expert_weights)).view("expert_weights", expert_weights),
        NO_VIEW if out is None else framework_of(type(out)).view_to_write("out", out),
    )
    options = activation, out_dtype, input_scaling
    key = arrays, of_x[2], of_ids[2], of_weights[2], of_out[2], down.weight.id, options
    try:
        plan = up._plans[key]
    except (KeyError, TypeError):  # The latter is for an option that _plan refuses.
        plan = up._remember(key, _plan(arrays, up, down, views, options))
    rows, function, scaling, y_shape, y_dtype, workspace_bytes = plan
    if None in rows:
        x, ids, weights, y = row_major_where_needed((x, expert_ids, expert_weights, out), rows)
        result = moe(
            x,
            up,
            down,
            ids,
            weights,
            y,
            activation=activation,
            out_dtype=out_dtype,
            input_scaling=input_scaling,
        )
        if y is out:
            return result
        out[...] = y
        return out

    y, y_address = arrays.empty(x, y_shape, y_dtype) if out is None else (out, of_out[1])
    workspace = arrays.empty(x, (workspace_bytes,), "uint8") if workspace_bytes else NO_VIEW
    is_on_gpu = up._number != CPU
    args = MOE_ARGS.pack(
        of_x[1], rows[0], y_address, rows[3], of_ids[1], rows[1], of_weights[1], rows[2],
        function, scaling, workspace[1], workspace_bytes,
        arrays.stream(up._number) if is_on_gpu else 0,
    )  # fmt: skip
    if status := first.moe(first.pointer, second.pointer, args):
        _library.check(status)
    if is_on_gpu and not arrays.has_streams:
        first.wait()
    return y


def _plan(
    arrays: Framework, up: Attached, down: Attached, views: tuple[View, ...], options: Any
) -> _Plan:
    request, (x, ids, weights, out) = moe_options(*options), views
    operands = Operands(up.device, f"x is {list(x[2][2])} and up {list(up.shape)}")
    tokens = tuple(x[2][2][:-1])
    routes, y_shape = (*tokens, *(ids[2][2][-1:] or (1,))), (*tokens, down.shape[-2])
    rows: Any = (
        operands.input(x[2], up.shape[-1]),
        operands.rows("expert_ids", ids[2], routes, INDICES),
        operands.rows("expert_weights", weights[2], routes),
    )
    out_dtype = DTYPES[request.out_dtype].name if request.out_dtype else None
    y_rows, y_dtype = operands.result(x[2], out[2], y_shape, out_dtype)
    plan = _Plan((*rows, y_rows), request.activation, request.input_scaling, y_shape, y_dtype)
    if None in plan.rows:
        return plan
    args = MOE_ARGS.pack(
        *(x[1], rows[0], out[1] or FRESH_ADDRESS, y_rows, ids[1], rows[1], weights[1], rows[2]),
        *(plan.activation, plan.input_scaling, 0, 0, 0),
    )
    size = up._open_handle().moe_workspace_bytes(down._open_handle(), args)  # It checks the call.
    return plan._replace(workspace_bytes=size if arrays.has_streams else 0)
