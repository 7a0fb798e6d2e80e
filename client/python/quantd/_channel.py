"""The socket to quantctl. client/checkpoint/calibration.h describes the messages."""

import json
import os
import select
import socket
import threading
from collections.abc import Iterable
from typing import Any

import torch

_LENGTH_BYTES = 8
_PIECE_BYTES = 16 << 20


def _pieces_of(tensor: Any) -> Any:
    return tensor.view(-1).view(torch.uint8).split(_PIECE_BYTES)


class Channel:
    def __init__(self, descriptor: int, device: Any) -> None:
        # Tensors pass through this. A GPU copies many times faster to it than to fresh memory.
        self._piece = torch.empty(_PIECE_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda")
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
        try:
            self._socket.sendall(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
            for tensor in tensors:
                for piece in _pieces_of(tensor.contiguous()):
                    self._socket.sendall(self._piece[: len(piece)].copy_(piece).numpy().data)
        except ConnectionError:
            os._exit(1)

    def _fill(self, view: Any) -> None:
        while len(view):
            try:
                count = self._socket.recv_into(view)
            except ConnectionError:
                count = 0
            if count == 0:
                os._exit(1)
            view = view[count:]

    def _read(self, size: int) -> bytearray:
        self._fill(memoryview(data := bytearray(size)))
        return data

    def receive(self) -> Any:
        return json.loads(self._read(int.from_bytes(self._read(_LENGTH_BYTES), "little")))

    def receive_tensor(self, shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
        for piece in _pieces_of(tensor := torch.empty(shape, dtype=dtype, device=device)):
            self._fill((staged := self._piece[: len(piece)]).numpy().data)
            piece.copy_(staged)
        return tensor
