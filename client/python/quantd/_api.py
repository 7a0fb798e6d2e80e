"""The calls of both clients, written once, as coroutines. _waiters.py says how they can block."""

import contextlib
import itertools
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import TYPE_CHECKING, Any, SupportsFloat, TypedDict, cast, overload

import numpy as np
from google.protobuf.message import Message

from quantd import _calls as calls
from quantd._arrays import DTYPES, Array, DType, parse_dtype
from quantd._attached import Attached, device_number
from quantd._bands import Bands, rows_per_band
from quantd._errors import Error, bad_value, is_unreadable, warn
from quantd._info import ServerInfo
from quantd._library import LibraryWeight, library
from quantd._messages import read_record
from quantd._operation import Operation
from quantd._rows import RowStack
from quantd._steps import Steps
from quantd._values import (
    Activation,
    InputScaling,
    Layer,
    Loss,
    Matrix,
    Quantized,
    Run,
    Sparsity,
    TensorScale,
    Weight,
)
from quantd.v1.service_pb2 import RunInfo

if TYPE_CHECKING:
    from typing_extensions import Unpack


class QuantizeOptions(TypedDict, total=False):
    """The keywords of `quantize`."""

    group_size: int | None
    symmetric: bool | None
    sparsity: Sparsity | None
    block_size: int | None
    input_group_size: int | None
    prune_share: float | None
    rule: str | None
    method: str | None
    tensor_scale: float | TensorScale | None
    scale_dtype: DType
    g_idx: Array
    hessian: Array
    act_order: bool | None
    damping: float | None
    input_absmax: float | None
    positive_scales: bool | None


class Api(Steps):
    """Thread-safe. Its public methods are those of `quantd.Client` and `quantd.aio.Client`.

    Each also takes `timeout`, the most seconds for the whole call in place of the client's, and
    `request_id`, by which the daemon's log and `last_run` know the call.
    """

    @property
    def last_run(self) -> Run | None:
        """The device, kernel, weights and times of the caller's last call that computed something.

        The caller is this thread or, for the asyncio client, this task.
        """
        run = self._runs.get(self._waiter.caller())
        return read_record(Run, run) if isinstance(run, RunInfo) else run

    @overload
    async def quantize(
        self,
        w: list[Array] | tuple[Array, ...],
        scheme: str,
        *,
        timeout: float | None = None,
        request_id: str | None = None,
        **options: "Unpack[QuantizeOptions]",
    ) -> list[Quantized]: ...

    @overload
    async def quantize(
        self,
        w: Array,
        scheme: str,
        *,
        timeout: float | None = None,
        request_id: str | None = None,
        **options: "Unpack[QuantizeOptions]",
    ) -> Quantized: ...

    async def quantize(
        self,
        w: Array,
        scheme: str,
        *,
        group_size: int | None = None,
        symmetric: bool | None = None,
        sparsity: Sparsity | None = None,
        block_size: int | None = None,
        input_group_size: int | None = None,
        prune_share: float | None = None,
        rule: str | None = None,
        method: str | None = None,
        tensor_scale: float | TensorScale | None = None,
        scale_dtype: DType = None,
        g_idx: Array = None,
        hessian: Array = None,
        act_order: bool | None = None,
        damping: float | None = None,
        input_absmax: float | None = None,
        positive_scales: bool | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Quantized | list[Quantized]:
        """Rounds `w` [N, K] to `scheme`; or a list of matrices, which share one tensor scale.

        One array [E, N, K] is a matrix with experts, each of which is rounded by itself.

        Args:
            group_size: How many weights of a row share a scale; -1 is the whole row. For fp8,
                128 is blocks of 128 x 128, and -2 is the whole matrix.
            symmetric: False gives each group a zero point or an offset.
            sparsity: "2:4" prunes two of every four weights; "block" leaves out zero blocks.
            block_size: The side of a block, by default 64.
            input_group_size: For mxfp4afp8: 128 scales so many inputs together, and not a token.
            prune_share: The share of all blocks to drop, smallest first, from 0 to 1.
            rule: Another tool whose rounding to reproduce bit for bit, such as "autoawq".
            method: How hard to search; "rtn" (rounding to nearest, the default), "mse" or "gptq".
            tensor_scale: For NVFP4 and w4afp8: another matrix's, or a number in the rule's terms.
            scale_dtype: The type of the scales; by default that of `w`.
            g_idx: The group of each input [K], for act-order.
            hessian: For gptq: `x.T @ x` [K, K] of sample inputs, or [E, K, K] for each expert. A
                fall-back warns with a `Note`.
            act_order: For gptq: also group the inputs by the Hessian's diagonal, in a `g_idx`.
            damping: For gptq: the share of that diagonal's mean to add to it; by default 0.01.
            input_absmax: The largest magnitude of sample inputs, to derive an `input_scale` from.
            positive_scales: Keeps mse and gptq from making a scale negative.
        """
        scope = await self._transport.begin(timeout, request_id)
        call = calls.quantize(
            w,
            scheme,
            group_size=group_size,
            symmetric=symmetric,
            sparsity=sparsity,
            block_size=block_size,
            input_group_size=input_group_size,
            prune_share=prune_share,
            rule=rule,
            method=method,
            tensor_scale=tensor_scale,
            scale_dtype=scale_dtype,
            g_idx=g_idx,
            hessian=hessian,
            act_order=act_order,
            damping=damping,
            input_absmax=input_absmax,
            positive_scales=positive_scales,
        )
        is_remote = not self._transport.segments.may_open()
        rows = rows_per_band(call) if is_remote and call.example is w else None
        if rows and (done := await Bands(call, rows).run(self._transport, self._waiter, scope)):
            return self._finish(*done)
        return await self._send(scope, call)

    async def pack(
        self, q: Matrix, layout: str, *, timeout: float | None = None, request_id: str | None = None
    ) -> dict[str, Array]:
        """Arranges a matrix as another tool stores it, or refuses if that would change a value."""
        scope = await self._transport.begin(timeout, request_id)
        return await self._send(scope, calls.pack(await self._resolve(scope, q), layout))

    async def unpack(
        self,
        tensors: Mapping[str, Array],
        layout: str,
        shape: Sequence[int] | None = None,
        *,
        scheme: str | None = None,
        group_size: int | None = None,
        input_group_size: int | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Quantized:
        """Reads another tool's tensors. The other arguments settle what the tensors leave open."""
        scope = await self._transport.begin(timeout, request_id)
        call = calls.unpack(tensors, layout, shape, scheme, group_size, input_group_size)
        return await self._send(scope, call)

    async def dequantize(
        self,
        q: Matrix,
        dtype: DType = None,
        *,
        out: Array = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Array:
        """Returns the weights [..., N, K]; by default in the type that the scheme computes in.

        `out` is as for `gemm`.
        """
        scope = await self._transport.begin(timeout, request_id)
        return await self._send(
            scope, calls.dequantize(await self._resolve(scope, q), dtype).into(out)
        )

    async def gemm(
        self,
        x: Array,
        weight: Matrix | Sequence[Weight | str],
        *,
        bias: Array = None,
        out_dtype: DType = None,
        input_scale: SupportsFloat | None = None,
        input_scaling: InputScaling | None = None,
        out_scale: SupportsFloat | None = None,
        top_k: int | None = None,
        mask: Array = None,
        expert_ids: Array = None,
        out: Array = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Array:
        """Returns `out_scale * x @ weight.T + bias`, [..., N] for `x` [..., K].

        A list of weights, such as q, k and v, takes one call and gives a list of results. With
        `top_k` it gives one result, whose indices count through the weights in order.

        Args:
            bias: [N]. It takes the place of the weight's own bias.
            out_dtype: By default the type of `x`, and float16 for e4m3.
            input_scale: A static scale, as a multiplier, for schemes that quantize `x`.
            input_scaling: Over what to compute that scale instead; "compressed_tensors" and
                "torchao" are per token, with those tools' rounding.
            out_scale: A further factor. One that `unpack` was given is part of the weight already.
            top_k: Return only so many of each row's largest values, up to 1024 and best first, and
                their indices: two arrays [..., top_k]. The float32 sums are ranked, and ties go to
                the lower index. Where fewer rows match, the rest have the index -1.
            mask: With `top_k`, the rows that may come back: bool [N], or [..., N] for each row of
                `x`. uint8 holds the same as bits, from `np.packbits(..., -1, bitorder="little")`.
                A `Mask` is sent only once.
            expert_ids: For a weight [E, N, K]: the expert of each row of `x`, [...]. The id -1
                gives a row of zeros.
            out: An array in host memory of the result's type and shape, which takes it and is
                returned. The daemon writes straight into one from `empty`.
        """
        scope = await self._transport.begin(timeout, request_id)
        options: dict[str, Any] = {
            "out_dtype": out_dtype,
            "input_scale": input_scale,
            "input_scaling": input_scaling,
            "out_scale": out_scale,
            "top_k": top_k,
            "mask": mask,
            "expert_ids": expert_ids,
        }
        if not isinstance(weight, list | tuple):
            matrix = await self._resolve(scope, cast("Matrix", weight))
            return await self._send(scope, calls.gemm(x, matrix, bias=bias, **options).into(out))
        if top_k is not None:
            layer = await self._resolve_layer(scope, Layer(weight, bias=bias))
            return await self._send(scope, calls.gemm(x, [layer], bias=None, **options).into(out))

        async def multiply(weights: list[Weight]) -> list[Array]:
            y = await self._send(
                scope, calls.gemm(x, [Layer(weights, bias=bias)], bias=None, **options).into(out)
            )
            edges = itertools.accumulate((each.shape[-2] for each in weights), initial=0)
            return [y[..., begin:end] for begin, end in itertools.pairwise(edges)]

        return await self._with_holders(scope, weight, multiply)

    async def chain(
        self,
        x: Array,
        layers: Sequence[Layer | Weight | str],
        *,
        out_dtype: DType = None,
        input_scale: SupportsFloat | None = None,
        input_scaling: InputScaling | None = None,
        out_scale: SupportsFloat | None = None,
        top_k: int | None = None,
        mask: Array = None,
        out: Array = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Array:
        """Runs several layers in one call, on one device. A weight stands for a plain layer.

        The keywords are those of `gemm`. `input_scale` and `input_scaling` are for the first layer,
        and the others for the last.
        """
        scope = await self._transport.begin(timeout, request_id)
        if not isinstance(layers, list | tuple):
            raise bad_value("layers", layers, "a list of Layers or weights")
        return await self._send(
            scope,
            calls.gemm(
                x,
                [await self._resolve_layer(scope, layer) for layer in layers],
                bias=None,
                out_dtype=out_dtype,
                input_scale=input_scale,
                input_scaling=input_scaling,
                out_scale=out_scale,
                top_k=top_k,
                mask=mask,
            ).into(out),
        )

    async def moe(
        self,
        x: Array,
        up: Weight | str,
        down: Weight | str,
        expert_ids: Array,
        expert_weights: Array,
        *,
        activation: Activation = "gated_silu",
        out_dtype: DType = None,
        input_scaling: InputScaling | None = None,
        out: Array = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Array:
        """Runs a Mixture-of-Experts layer on `x` [..., H], and returns [..., N].

        A token's result is the weighted sum of `down(activation(up(x)))` over its experts, with the
        weights' own biases. The other keywords are those of `gemm`.

        Args:
            up: [E, 2I, H] with the gates' rows first, or [E, I, H] if the activation is not gated.
            down: [E, N, I].
            expert_ids: Each token's experts, [..., top]. The id -1 adds nothing.
            expert_weights: The weight of each of those routes, [..., top].
        """
        scope = await self._transport.begin(timeout, request_id)
        request = calls.moe_options(activation, out_dtype, input_scaling)
        up, down = await self._resolve(scope, up), await self._resolve(scope, down)
        call = calls.moe(request, x, up, down, expert_ids, expert_weights)
        return await self._send(scope, call.into(out))

    async def empty(self, shape: int | Sequence[int], dtype: DType = "float16") -> Array:
        """Returns a NumPy array, with undefined elements, that calls use without a copy.

        It is in memory that a daemon on this machine maps too, where there is one with room. Else
        it is an ordinary array. Either stays valid when the client or the daemon has ended.
        """
        scope = await self._transport.begin(None, None)
        kind = DTYPES.get(parse_dtype("dtype", dtype))
        if kind is None:
            raise bad_value("dtype", dtype, "float16, bfloat16 or float32")
        try:
            array = np.empty(shape, kind)
        except (TypeError, ValueError, MemoryError):
            raise bad_value("shape", shape, "extents from 0, for which there is memory") from None
        segments = self._transport.segments
        data = await self._waiter.offload(lambda: segments.allocate(array.nbytes, scope))
        return array if data is None else data.view(kind).reshape(array.shape)

    async def put(
        self,
        q: Matrix | Sequence[Matrix],
        name: str | None = None,
        *,
        bias: Array = None,
        replicas: int = 1,
        replaces: Weight | str | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Weight:
        """Keeps a matrix, or a list of row blocks stacked, on `replicas` of the daemon's devices.

        A weight that has the name already is deleted. A block that is itself a weight is copied.
        Blocks keep their biases unless `bias` is given. Blocks with experts are joined along that
        axis, and their bias is [E, N].

        Args:
            replaces: The weight, or the id of the weight, that must hold `name` now; or "" if none
                may. Otherwise the call raises FAILED_PRECONDITION and changes nothing.
        """
        scope = await self._transport.begin(timeout, request_id)
        options = calls.WeightOptions(name, bias, replicas, replaces)
        blocks = []
        for block in q if isinstance(q, list | tuple) else [q]:
            if isinstance(block, Quantized):
                blocks.append(block)
            elif isinstance(block, Weight | str):
                blocks.append(await self._fetch_block(scope, block, options))
            else:
                raise bad_value("q", block, "a Quantized, a Weight, or a list of them")
        return await self._send(scope, calls.put(blocks, options))

    async def quantize_and_put(
        self,
        w: Array,
        scheme: str,
        name: str | None = None,
        *,
        bias: Array = None,
        replicas: int = 1,
        replaces: Weight | str | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
        **options: "Unpack[QuantizeOptions]",
    ) -> tuple[Weight, Loss]:
        """`quantize` and `put` in one call, in which the result never leaves the daemon."""
        scope = await self._transport.begin(timeout, request_id)
        _check_keywords(options)
        call = calls.quantize(w, scheme, **options)
        return await self._send(
            scope, calls.keep(call, calls.WeightOptions(name, bias, replicas, replaces))
        )

    async def put_rows(
        self,
        chunks: Iterable[Array] | AsyncIterable[Array],
        scheme: str,
        name: str | None = None,
        *,
        bias: Array = None,
        replicas: int = 1,
        replaces: Weight | str | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
        **options: "Unpack[QuantizeOptions]",
    ) -> Weight:
        """Quantizes and keeps a matrix that is too large to have at once, from chunks of its rows.

        Chunks with three axes are bands of experts. The other keywords are those of `quantize`, and
        apply to each chunk by itself, so rows in NVFP4 and w4afp8 need a `tensor_scale`. A retry
        must go over `chunks` again, so a generator gets none. The asyncio client also takes an
        asynchronous iterable.
        """
        scope = await self._transport.begin(timeout, request_id)
        _check_keywords(options)
        is_async = isinstance(chunks, AsyncIterable) and not self._waiter.blocks
        if not is_async and not isinstance(chunks, Iterable):
            raise bad_value("chunks", chunks, "an iterable of matrices")
        create = calls.put([], calls.WeightOptions(name, bias, replicas, replaces))

        async def build(operation: Operation) -> tuple[tuple[Message, Weight], list[str]]:
            stack = RowStack(operation, create, self._transport.buffer_lease_seconds)
            if is_async:
                async for chunk in cast("AsyncIterable[Array]", chunks):
                    await stack.add(calls.quantize(chunk, scheme, **options))
            else:
                for chunk in cast("Iterable[Array]", chunks):
                    await stack.add(calls.quantize(chunk, scheme, **options))
            return await stack.finish(), stack.notes

        repeatable = not isinstance(chunks, Iterator | AsyncIterator)
        created, notes = await self._transport.run(
            create.route(), build, scope, repeatable=repeatable
        )
        for note in notes:
            warn(note)
        return self._finish(*created)

    async def get(
        self, name: Weight | str, *, timeout: float | None = None, request_id: str | None = None
    ) -> Weight:
        """Describes the weight that has this name now, or else this id."""
        scope = await self._transport.begin(timeout, request_id)
        return await self._find(scope, name)

    async def fetch(
        self, weight: Weight | str, *, timeout: float | None = None, request_id: str | None = None
    ) -> Quantized:
        """Reads a weight's matrix and its bias back from the daemon."""
        scope = await self._transport.begin(timeout, request_id)
        return await self._fetch(scope, weight)

    async def attach(
        self,
        weight: Weight | str,
        device: object = None,
        *,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Attached:
        """Brings a weight into this process, to multiply arrays where they are.

        It is mapped if the daemon shares its weights and has the same GPU, and else copied.

        Args:
            device: "cuda:0" and so on, or "cpu". By default a GPU if there is one.
        """
        scope = await self._transport.begin(timeout, request_id)
        library()
        number = device_number(device)

        async def bring(holders: list[Weight]) -> Attached:
            with contextlib.suppress(Error):
                return await self._map(holders[0], number, scope)
            q = await self._fetch(scope, holders[0])
            handle = await self._waiter.offload(lambda: LibraryWeight.load(q, number))
            return Attached(handle, holders[0], number, shared=False)

        if not isinstance(weight, Weight | str):
            raise bad_value("weight", weight, "a Weight, or a weight's name or id")
        return await self._with_holders(scope, [weight], bring)

    async def delete(
        self, weight: Weight | str, *, timeout: float | None = None, request_id: str | None = None
    ) -> None:
        """Deletes a weight, also a damaged one. Calls that hold it already finish normally."""
        scope = await self._transport.begin(timeout, request_id)
        key = await self._resolve(scope, weight)
        try:
            await self._with_holders(scope, [key], lambda holders: self._delete(scope, holders[0]))
        except Error as error:
            if isinstance(key, Weight) or not is_unreadable(error):
                raise
            await self._delete(scope, key)
        if isinstance(weight, str):
            self._ids.forget(weight)

    async def list_weights(
        self, *, timeout: float | None = None, request_id: str | None = None
    ) -> list[Weight]:
        """Describes every weight, in the order of their ids."""
        scope = await self._transport.begin(timeout, request_id)
        weights, token = await self._send(scope, calls.list_weights(""))
        while token:
            page, token = await self._send(scope, calls.list_weights(token))
            weights += page
        return weights

    async def info(
        self, *, timeout: float | None = None, request_id: str | None = None
    ) -> ServerInfo:
        """Describes the daemon's devices, schemes, kernels and limits."""
        scope = await self._transport.begin(timeout, request_id)
        return await self._send(scope, calls.info())


def _check_keywords(options: QuantizeOptions) -> None:
    if unknown := options.keys() - QuantizeOptions.__annotations__.keys():
        raise bad_value("a keyword", min(unknown), "those of quantize")
