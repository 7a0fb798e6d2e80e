"""Decides how the bytes of tensors travel: inside a message or through a buffer. Does no I/O."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from quantd._arrays import DTYPES, Source, chunks_of, data_type_of, pieces_of
from quantd._errors import Error
from quantd.v1 import service_pb2, tensor_pb2

CHUNK_BYTES = 1 << 20
# Leaves room for a request's other fields within gRPC's default limit of 4 MiB.
_INLINE_BYTES = 3 << 20
_ALIGNMENT_BYTES = 256


@dataclass
class Upload:
    """The tensors of one request. Those that do not fit inside it share one buffer."""

    size_bytes: int = 0
    _inline_bytes: int = 0
    _parts: list[tuple[tensor_pb2.Tensor, Source]] = field(default_factory=list)

    def add(self, tensor: tensor_pb2.Tensor, array: Source) -> None:
        """Makes `tensor`, a part of the request, stand for a result of `to_numpy` or the like."""
        tensor.dtype = data_type_of(array) or tensor_pb2.DATA_TYPE_UNSPECIFIED
        tensor.shape.extend(array.shape)
        if self._inline_bytes + array.nbytes <= _INLINE_BYTES:
            self._inline_bytes += array.nbytes
            tensor.data = b"".join(chunks_of(array, _INLINE_BYTES))
        else:
            tensor.buffer.offset = self.size_bytes + -self.size_bytes % _ALIGNMENT_BYTES
            self.size_bytes = tensor.buffer.offset + array.nbytes
            self._parts.append((tensor, array))

    def bind(self, buffer_id: str) -> None:
        """Points the request at the buffer that is to hold its large tensors."""
        for tensor, _ in self._parts:
            tensor.buffer.id = buffer_id

    def pieces(self, max_bytes: int) -> Iterator[tuple[int, Source]]:
        """Yields those tensors in pieces, each after its offset in the buffer."""
        for tensor, array in self._parts:
            offset = tensor.buffer.offset
            for piece in pieces_of(array, max_bytes):
                yield offset, piece
                offset += piece.nbytes

    def chunks(self) -> Iterator[service_pb2.WriteBufferRequest]:
        buffer_id = self._parts[0][0].buffer.id
        for offset, piece in self.pieces(CHUNK_BYTES):
            (data,) = chunks_of(piece, CHUNK_BYTES)
            yield service_pb2.WriteBufferRequest(id=buffer_id, offset=offset, data=data)


class Download:
    """One tensor of a reply that lies in a buffer, while it is read, perhaps in several parts."""

    def __init__(self, tensor: tensor_pb2.Tensor) -> None:
        self.size_bytes = math.prod(tensor.shape) * _dtype_of(tensor).itemsize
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

    def take(self, chunks: Iterable[service_pb2.ReadBufferResponse]) -> None:
        for chunk in chunks:
            data, start = np.frombuffer(chunk.data, np.uint8), chunk.offset - self._slice.offset
            self._bytes[start : start + len(data)] = data
            self._received.append(len(data))

    def finish(self) -> NDArray[np.uint8]:
        if (received := sum(self._received)) != self.size_bytes:
            message = f"the daemon sent {received} of a tensor's {self.size_bytes} bytes"
            raise Error(grpc.StatusCode.DATA_LOSS, message)
        return self._bytes


class Results:
    """The tensors of one reply. Read `downloads` to the end, then ask for arrays."""

    def __init__(self, tensors: list[tensor_pb2.Tensor]) -> None:
        self._downloads = {_place_of(t): Download(t) for t in tensors if 0 not in t.shape}

    @property
    def downloads(self) -> list[Download]:
        return list(self._downloads.values())

    def array(self, tensor: tensor_pb2.Tensor) -> NDArray[Any]:
        if tensor.HasField("buffer") and 0 not in tensor.shape:
            data = self._downloads[_place_of(tensor)].finish()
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


def _place_of(tensor: tensor_pb2.Tensor) -> tuple[str, int]:
    return tensor.buffer.id, tensor.buffer.offset


def _dtype_of(tensor: tensor_pb2.Tensor) -> np.dtype[Any]:
    if tensor.dtype not in DTYPES:
        message = f"the daemon sent data type {tensor.dtype}; upgrade this package to read it"
        raise Error(grpc.StatusCode.UNIMPLEMENTED, message)
    return DTYPES[tensor.dtype]
