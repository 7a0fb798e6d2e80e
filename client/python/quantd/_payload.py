"""Decides how the bytes of tensors travel: inside a message or through a buffer. Does no I/O."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import grpc
import numpy as np
from google.protobuf.message import DecodeError, Message
from numpy.typing import NDArray

from quantd._arrays import DTYPES, Source, bytes_of, data_type_of, pieces_of
from quantd._errors import Error
from quantd.v1 import service_pb2, tensor_pb2

CHUNK_BYTES = 1 << 20
# Leaves room for a request's other fields within gRPC's default limit of 4 MiB.
_INLINE_BYTES = 3 << 20
_ALIGNMENT_BYTES = 256
# A smaller tensor travels as quickly inside its message as in shared memory.
LARGE_BYTES = 16 << 10
# The tags of the fields in WriteBufferRequest and ReadBufferResponse that hold the bytes.
_WRITTEN_DATA, _READ_DATA = b"\x1a", b"\x12"

Part: TypeAlias = tuple[tensor_pb2.Tensor, Source]
"""A tensor of a request, and the array that it stands for."""


@dataclass
class Upload:
    """The tensors of one request.

    Attributes:
        large: Those whose way is chosen for each attempt. The others are inside the request.
    """

    large: list[Part] = field(default_factory=list)
    _inline_bytes: int = 0

    def add(self, tensor: tensor_pb2.Tensor, array: Source) -> None:
        """Makes `tensor`, a part of the request, stand for a result of `to_numpy` or the like."""
        tensor.dtype = data_type_of(array) or tensor_pb2.DATA_TYPE_UNSPECIFIED
        tensor.shape.extend(array.shape)
        if array.nbytes < LARGE_BYTES and self._inline_bytes + array.nbytes <= _INLINE_BYTES:
            self._inline_bytes += array.nbytes
            tensor.data = bytes(bytes_of(array))
        else:
            self.large.append((tensor, array))

    def inline(self, parts: list[Part]) -> list[Part]:
        """Puts as many inside the request as fit, and returns the others."""
        room, rest = _INLINE_BYTES - self._inline_bytes, []
        for tensor, array in parts:
            if array.nbytes <= room:
                room -= array.nbytes
                tensor.ClearField("buffer")
                tensor.data = bytes(bytes_of(array))
            else:
                tensor.ClearField("data")
                rest.append((tensor, array))
        return rest


def lay_out(parts: list[Part]) -> tuple[list[int], int]:
    """Their offsets in one buffer, and its size."""
    offsets, size = [], 0
    for _, array in parts:
        offsets.append(size + -size % _ALIGNMENT_BYTES)
        size = offsets[-1] + array.nbytes
    return offsets, size


def chunks(parts: list[Part]) -> Iterator[tuple[bytes, Source]]:
    """For tensors that name their buffer: the arguments of `write_request`."""
    for tensor, array in parts:
        head = service_pb2.WriteBufferRequest(id=tensor.buffer.id, offset=tensor.buffer.offset)
        for piece in pieces_of(array, CHUNK_BYTES):
            yield head.SerializeToString(), piece
            head.offset += piece.nbytes


def write_request(head: bytes, piece: Source) -> bytes:
    """A serialized WriteBufferRequest. Protobuf would copy its data three times more."""
    return b"".join((head, _WRITTEN_DATA, _varint(piece.nbytes), bytes_of(piece)))


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number > 127:
        digits.append(number & 127 | 128)
        number >>= 7
    return bytes([*digits, number])


def _read_chunk(reply: bytes) -> tuple[int, NDArray[np.uint8]]:
    """The offset and data of a serialized ReadBufferResponse, not copied if it is a full one."""
    head, start = reply[: max(len(reply) - CHUNK_BYTES, 0)], _READ_DATA + _varint(CHUNK_BYTES)
    if head.endswith(start):
        with contextlib.suppress(DecodeError):
            offset = service_pb2.ReadBufferResponse.FromString(head.removesuffix(start)).offset
            return offset, np.frombuffer(reply, np.uint8, offset=len(head))
    chunk = service_pb2.ReadBufferResponse.FromString(reply)
    return chunk.offset, np.frombuffer(chunk.data, np.uint8)


class Download:
    """One tensor of a reply that lies in a buffer, while it is read, perhaps in several parts."""

    def __init__(self, tensor: tensor_pb2.Tensor) -> None:
        self.size_bytes = size_of(tensor)
        self._slice = tensor.buffer
        try:
            self._bytes = np.empty(self.size_bytes, np.uint8)
        except MemoryError:
            message = f"this process has no memory for a result of {self.size_bytes} bytes"
            raise Error(grpc.StatusCode.RESOURCE_EXHAUSTED, message) from None
        self._received: list[int] = []

    def request(self, part: int, parts: int) -> service_pb2.ReadBufferRequest:
        begin, end = (self.size_bytes * edge // parts for edge in (part, part + 1))
        return service_pb2.ReadBufferRequest(
            id=self._slice.id, offset=self._slice.offset + begin, size_bytes=end - begin
        )

    def take(self, replies: Iterable[bytes]) -> None:
        """`replies` are serialized ReadBufferResponses."""
        for offset, data in map(_read_chunk, replies):
            start = offset - self._slice.offset
            self._bytes[start : start + len(data)] = data
            self._received.append(len(data))

    def finish(self) -> NDArray[np.uint8]:
        if (received := sum(self._received)) != self.size_bytes:
            message = f"the daemon sent {received} of a tensor's {self.size_bytes} bytes"
            raise Error(grpc.StatusCode.DATA_LOSS, message)
        return self._bytes


class Results:
    """The tensors of one reply. Read `downloads` to the end, then ask for arrays."""

    def __init__(
        self, tensors: list[tensor_pb2.Tensor], at_hand: dict[tuple[str, int], NDArray[np.uint8]]
    ) -> None:
        """`tensors` are those in buffers, and `at_hand` has the bytes of those in segments."""
        self._downloads = {place_of(t): Download(t) for t in tensors if 0 not in t.shape}
        self._at_hand = at_hand

    @property
    def downloads(self) -> list[Download]:
        return list(self._downloads.values())

    def array(self, tensor: tensor_pb2.Tensor) -> NDArray[Any]:
        if tensor.HasField("buffer") and 0 not in tensor.shape:
            place = place_of(tensor)
            data = (
                self._at_hand[place] if place in self._at_hand else self._downloads[place].finish()
            )
        else:
            data = np.frombuffer(tensor.data, np.uint8).copy()
        return data.view(_dtype_of(tensor)).reshape(tuple(tensor.shape))


def buffered_tensors(message: Message) -> Iterator[tensor_pb2.Tensor]:
    """Yields every tensor within `message` that lies in a buffer."""
    if isinstance(message, tensor_pb2.Tensor):
        if message.HasField("buffer"):
            yield message
        return
    if isinstance(message, service_pb2.GemmResponse):  # Quicker than the walk.
        yield from (t for t in (message.y, message.indices) if t.HasField("buffer"))
        return
    for descriptor, value in message.ListFields():
        if descriptor.message_type is None:
            continue
        if isinstance(value, Message):
            value = [value]
        elif descriptor.message_type.GetOptions().map_entry:
            value = value.values()
        for child in value:
            yield from buffered_tensors(child)


def size_of(tensor: tensor_pb2.Tensor) -> int:
    return math.prod(tensor.shape) * _dtype_of(tensor).itemsize


def place_of(tensor: tensor_pb2.Tensor) -> tuple[str, int]:
    return tensor.buffer.id, tensor.buffer.offset


def _dtype_of(tensor: tensor_pb2.Tensor) -> np.dtype[Any]:
    if tensor.dtype not in DTYPES:
        message = f"the daemon sent data type {tensor.dtype}; upgrade this package to read it"
        raise Error(grpc.StatusCode.UNIMPLEMENTED, message)
    return DTYPES[tensor.dtype]
