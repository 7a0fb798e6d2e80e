"""Assertions that several test files share."""

import contextlib
import dataclasses
import time

import grpc
import numpy as np
import pytest

import quantd


@contextlib.contextmanager
def fails(code, *words):
    """Expects a quantd.Error with this status, whose message holds each of `words`."""
    with pytest.raises(quantd.Error) as caught:
        yield
    assert caught.value.code == grpc.StatusCode[code], caught.value
    for word in words:
        assert word in caught.value.message


def refused(*words):
    return fails("INVALID_ARGUMENT", *words)


@contextlib.contextmanager
def rpc_fails(code, *words):
    """The same for a raw stub."""
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code() == grpc.StatusCode[code], caught.value.details()
    for word in words:
        assert word in caught.value.details()


def assert_identical(actual, expected, name=""):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    bits = f"u{actual.itemsize}"
    assert np.array_equal(actual.view(bits), expected.view(bits)), name


def assert_same_values(actual, expected):
    """Like `assert_identical`, but +0 equals -0 and the types may differ."""
    assert actual.shape == expected.shape
    assert np.array_equal(actual.astype(np.float32), expected.astype(np.float32))


def assert_same_matrix(actual, expected):
    for name in (field.name for field in dataclasses.fields(expected) if field.init):
        if isinstance(getattr(expected, name), np.ndarray):
            assert_identical(getattr(actual, name), getattr(expected, name), name)
        else:
            assert getattr(actual, name) == getattr(expected, name), name


def assert_serves(client):
    assert client.gemm([1, 2], client.quantize([[3, 4]], "w16a16")).tolist() == [11]


def eventually(condition):
    """Waits for something that the daemon does on its own, such as ending a cancelled call."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.02)
