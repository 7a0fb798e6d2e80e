"""What the package raises and warns of."""

import inspect
import reprlib
import warnings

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


def warn(note: str) -> None:
    """Warns of a `Note` at the line that called into the package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "quantd":
        frame, level = frame.f_back, level + 1
    warnings.warn(note, Note, stacklevel=level)


def invalid(message: str) -> Error:
    return Error(grpc.StatusCode.INVALID_ARGUMENT, message)


def bad_value(name: str, value: object, wanted: str) -> Error:
    return invalid(f"{name} is {reprlib.repr(value)}; use {wanted}")


def status_code(number: int) -> grpc.StatusCode:
    codes = (code for code in grpc.StatusCode if code.value[0] == number)
    return next(codes, grpc.StatusCode.UNKNOWN)


def is_unreadable(error: Error) -> bool:
    """Whether `get` failed on a damaged or newer file. Such a weight exists, and can be deleted."""
    return error.code in (grpc.StatusCode.DATA_LOSS, grpc.StatusCode.FAILED_PRECONDITION)
