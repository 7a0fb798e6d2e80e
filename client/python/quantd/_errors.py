"""What the package raises and warns of."""

import reprlib

import grpc


class Error(Exception):
    """Any failure, whether the daemon or the client found it."""

    __module__ = "quantd"

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


class Note(UserWarning):
    """A remark of the daemon on a call that succeeded, such as tensors that it did not use."""

    __module__ = "quantd"


def invalid(message: str) -> Error:
    return Error(grpc.StatusCode.INVALID_ARGUMENT, message)


def bad_value(name: str, value: object, wanted: str) -> Error:
    return invalid(f"{name} is {reprlib.repr(value)}; use {wanted}")


def from_rpc(failure: grpc.RpcError, address: str) -> Error:
    code, details = failure.code(), failure.details() or "no details"
    if code == grpc.StatusCode.UNAVAILABLE:
        details = f"the daemon at {address} is not available: {details}"
    return Error(code, details)
