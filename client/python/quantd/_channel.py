"""The socket to quantctl. client/checkpoint/calibration.h describes the messages."""

import contextlib
import json
import mmap
import os
import select
import socket
import threading
from collections.abc import Iterable
from typing import Any

import torch

_LENGTH_BYTES = 8


def _pin(memory: Any, device: Any) -> None:
    """A GPU copies many times faster to and from pinned memory."""
    with torch.cuda.device(device):
        if int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), len(memory), 0)):
            with contextlib.suppress(RuntimeError):  # The next launch reports the failure.
                torch.ones(1, device=device)


class Channel:
    """As Channel in client/checkpoint/channel.h."""

    def __init__(self, descriptor: int, memory: int, device: Any) -> None:
        self._piece = torch.frombuffer(mmap.mmap(memory, 0), dtype=torch.uint8)
        if device.type == "cuda":
            _pin(self._piece, device)
        self._socket = socket.socket(fileno=descriptor)
        threading.Thread(target=self._end_with_peer, daemon=True).start()

    def _end_with_peer(self) -> None:
        """However quantctl ends, nothing is left to do or to save here."""
        poll = select.poll()
        poll.register(self._socket, select.POLLHUP)
        poll.poll()
        os._exit(1)

    def send(self, message: dict[str, Any], tensors: Iterable[Any] = ()) -> None:
        text = json.dumps(message).encode()
        self._write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for tensor in tensors:
            for piece in self._pieces_of(tensor.contiguous()):
                self._piece[: len(piece)].copy_(piece)
                self._write(b"\0")
                self._read(1)

    def receive(self) -> Any:
        return json.loads(self._read(int.from_bytes(self._read(_LENGTH_BYTES), "little")))

    def receive_tensor(self, shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
        tensor = torch.empty(shape, dtype=dtype, device=device)
        # quantctl sends a stack of matrices one by one.
        for matrix in tensor if len(shape) == 3 else [tensor]:
            for piece in self._pieces_of(matrix):
                self._read(1)
                piece.copy_(self._piece[: len(piece)])
                self._write(b"\0")
        return tensor

    def _pieces_of(self, tensor: Any) -> Any:
        return tensor.view(-1).view(torch.uint8).split(len(self._piece))

    def _write(self, data: bytes) -> None:
        try:
            self._socket.sendall(data)
        except ConnectionError:
            os._exit(1)

    def _read(self, size: int) -> bytearray:
        view = memoryview(data := bytearray(size))
        while len(view):
            try:
                count = self._socket.recv_into(view)
            except ConnectionError:
                count = 0
            if count == 0:
                os._exit(1)
            view = view[count:]
        return data
