"""The blocking client."""

import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, SupportsFloat, TypedDict, TypeVar, overload

from quantd import _calls as calls
from quantd._arrays import Array, DType
from quantd._errors import Note, bad_value
from quantd._info import ServerInfo
from quantd._messages import read_record
from quantd._transport import Transport
from quantd._values import Matrix, Quantized, Run, Sparsity, TensorScale, Weight

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")
C = TypeVar("C", bound="Client")

_DEFAULT_ADDRESS = "127.0.0.1:50051"


class _Options(TypedDict, total=False):
    """The keywords of `Client.quantize`, for its overloads."""

    group_size: int | None
    symmetric: bool | None
    sparsity: Sparsity | None
    block_size: int | None
    prune_share: float | None
    rule: str | None
    method: str | None
    tensor_scale: float | TensorScale | None
    scale_dtype: DType
    g_idx: Array


class Client:
    """A connection to a daemon, made by `connect` or `local`. Threads may share one.

    Arrays are NumPy's or torch's, with any strides, and a result is of the same kind as the call's
    first array. Every failure raises `Error`.
    """

    def __init__(self, address: str, timeout: float | None, connect_timeout: float) -> None:
        if not isinstance(address, str) or not address or not address.isprintable():
            raise bad_value("address", address, '"HOST:PORT" or "unix:PATH"')
        if timeout is not None:
            _check_seconds("timeout", timeout)
        _check_seconds("connect_timeout", connect_timeout)
        self.address = address
        self._thread = threading.local()
        self._transport = Transport(address, timeout)
        try:
            self._transport.wait_until_served(connect_timeout)
        except BaseException:
            self._transport.close()
            raise

    def __enter__(self: C) -> C:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the calls in flight and disconnects."""
        self._transport.close()

    @property
    def last_run(self) -> Run | None:
        """The device, kernel and stage times of this thread's last call that computed something."""
        return getattr(self._thread, "run", None)

    @overload
    def quantize(
        self, w: list[Array] | tuple[Array, ...], scheme: str, **options: "Unpack[_Options]"
    ) -> list[Quantized]: ...

    @overload
    def quantize(self, w: Array, scheme: str, **options: "Unpack[_Options]") -> Quantized: ...

    def quantize(
        self,
        w: Array,
        scheme: str,
        *,
        group_size: int | None = None,
        symmetric: bool | None = None,
        sparsity: Sparsity | None = None,
        block_size: int | None = None,
        prune_share: float | None = None,
        rule: str | None = None,
        method: str | None = None,
        tensor_scale: float | TensorScale | None = None,
        scale_dtype: DType = None,
        g_idx: Array = None,
    ) -> Quantized | list[Quantized]:
        """Rounds `w` [N, K] to `scheme`; or a list of matrices, which share one tensor scale.

        Args:
            group_size: How many weights of a row share a scale; -1 is the whole row.
            symmetric: False gives each group a zero point or an offset.
            sparsity: "2:4" prunes two of every four weights; "block" leaves out zero blocks.
            block_size: The side of a block, by default 64.
            prune_share: The share of all blocks to drop, smallest first, from 0 to 1.
            rule: Another tool whose rounding to reproduce bit for bit, such as "autoawq".
            method: How hard to search; by default "rtn", rounding to nearest.
            tensor_scale: NVFP4's tensor scale: another matrix's, or a number in the rule's terms.
            scale_dtype: The type of the scales; by default that of `w`.
            g_idx: The group of each input [K], for act-order.
        """
        return self._send(
            calls.quantize(
                w,
                scheme,
                group_size=group_size,
                symmetric=symmetric,
                sparsity=sparsity,
                block_size=block_size,
                prune_share=prune_share,
                rule=rule,
                method=method,
                tensor_scale=tensor_scale,
                scale_dtype=scale_dtype,
                g_idx=g_idx,
            )
        )

    def pack(self, q: Matrix, layout: str) -> dict[str, Array]:
        """Arranges a matrix as another tool stores it, or refuses if that would change a value."""
        return self._send(calls.pack(q, layout))

    def unpack(
        self,
        tensors: Mapping[str, Array],
        layout: str,
        shape: Sequence[int] | None = None,
        *,
        scheme: str | None = None,
        group_size: int | None = None,
    ) -> Quantized:
        """Reads another tool's tensors. The other arguments settle what the tensors leave open."""
        return self._send(calls.unpack(tensors, layout, shape, scheme, group_size))

    def dequantize(self, q: Matrix, dtype: DType = None) -> Array:
        """Returns the weights [N, K]; by default in the type that the scheme computes them in."""
        return self._send(calls.dequantize(q, dtype))

    def gemm(
        self,
        x: Array,
        weight: Matrix,
        *,
        bias: Array = None,
        out_dtype: DType = None,
        input_scale: SupportsFloat | None = None,
        input_scaling: Literal["per_token", "per_tensor"] | None = None,
        out_scale: SupportsFloat | None = None,
    ) -> Array:
        """Returns `out_scale * x @ weight.T + bias`, [..., N] for `x` [..., K].

        Args:
            bias: [N]. It takes the place of the weight's own bias.
            out_dtype: By default the type of `x`, and float16 for e4m3.
            input_scale: A static scale, as a multiplier, for schemes that quantize `x`.
            input_scaling: Over what to compute that scale instead.
            out_scale: A further factor. One that `unpack` was given is part of the weight already.
        """
        return self._send(
            calls.gemm(
                x,
                weight,
                bias=bias,
                out_dtype=out_dtype,
                input_scale=input_scale,
                input_scaling=input_scaling,
                out_scale=out_scale,
            )
        )

    def put(
        self, q: Matrix | Sequence[Matrix], name: str | None = None, *, bias: Array = None
    ) -> Weight:
        """Keeps a matrix, or a list of row blocks stacked, on the daemon's device.

        A weight that has the name already is deleted. A block that is itself a weight is copied,
        with its bias unless `bias` is given.
        """
        blocks = []
        for block in q if isinstance(q, list | tuple) else [q]:
            if isinstance(block, Quantized):
                blocks.append((block, None))
            elif isinstance(block, Weight | str):
                blocks.append(self._send(calls.fetch(block)))
            else:
                raise bad_value("q", block, "a Quantized, a Weight, or a list of them")
        return self._send(calls.put(blocks, name, bias))

    def get(self, name: Weight | str) -> Weight:
        """Describes the weight that has this name now."""
        return self._send(calls.get(name))

    def fetch(self, weight: Weight | str) -> Quantized:
        """Reads a weight's matrix back from the daemon."""
        return self._send(calls.fetch(weight))[0]

    def delete(self, weight: Weight | str) -> None:
        """Deletes a weight. Calls that hold it already finish normally."""
        self._send(calls.delete(weight))

    def list_weights(self) -> list[Weight]:
        """Describes every weight, in the order of their ids."""
        weights, token = self._send(calls.list_weights(""))
        while token:
            page, token = self._send(calls.list_weights(token))
            weights += page
        return weights

    def info(self) -> ServerInfo:
        """Describes the daemon's devices, schemes, kernels and limits."""
        return self._send(calls.info())

    def _send(self, call: calls.Call[T]) -> T:
        reply, value = self._transport.send(call)
        if run := getattr(reply, "run", None):
            self._thread.run = read_record(Run, run)
        for note in getattr(reply, "notes", ()):
            warnings.warn(note, Note, stacklevel=3)
        return value


def _check_seconds(name: str, value: object) -> None:
    if not isinstance(value, int | float) or not 0 < value < 1e9:
        raise bad_value(name, value, "a positive number of seconds")


def connect(
    address: str | None = None, *, timeout: float | None = None, connect_timeout: float = 5
) -> Client:
    """Connects to a running daemon.

    Args:
        address: "HOST:PORT" or "unix:PATH"; by default $QUANTD_SERVER, or else 127.0.0.1:50051.
        timeout: The most seconds that one call may take, transfers included; by default no limit.
        connect_timeout: How many seconds to wait for the daemon's first answer.
    """
    if address is None:
        address = os.environ.get("QUANTD_SERVER") or _DEFAULT_ADDRESS
    return Client(address, timeout, connect_timeout)
