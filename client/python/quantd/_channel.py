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


def _bytes_of(tensor: Any) -> Any:
    return tensor.view(-1).view(torch.uint8).numpy().data


class Channel:
    def __init__(self, descriptor: int) -> None:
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
                self._socket.sendall(_bytes_of(tensor.contiguous().cpu()))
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

    def receive_tensor(self, shape: tuple[int, ...], dtype: Any) -> Any:
        self._fill(_bytes_of(tensor := torch.empty(shape, dtype=dtype)))
        return tensor
