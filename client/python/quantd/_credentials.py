"""Reads bearer tokens and TLS files. No failure quotes what may be a secret."""

import contextlib
import os
import re
import time
from pathlib import Path
from typing import TypeAlias

import grpc

from quantd._errors import Error, bad_value, invalid

File: TypeAlias = str | os.PathLike[str]

_TOKEN_FILE_SECONDS = 1


class Token:
    """A bearer token, or a file that holds one and may change, or neither. Thread-safe."""

    def __init__(self, token: str | None, file: File | None) -> None:
        self._file = file
        self._value = "" if token is None else _one_word("token", token)
        if file is not None:
            self._value = _read_token(file)
        self._read_time = time.monotonic()

    def get(self) -> str:
        """Returns it, or an empty string."""
        if self._file and time.monotonic() - self._read_time > _TOKEN_FILE_SECONDS:
            self._read_time = time.monotonic()
            # A file that is being rewritten leaves the token as it was.
            with contextlib.suppress(Error):
                self._value = _read_token(self._file)
        return self._value


def tls_credentials(
    ca: File | None, key: File | None, cert: File | None
) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(
        _read_pem("tls_ca", ca), _read_pem("tls_key", key), _read_pem("tls_cert", cert)
    )


def _one_word(name: str, token: object) -> str:
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]+", token.strip()):
        raise invalid(f"{name} is not one word of ASCII; give the token alone")
    return token.strip()


def _read_token(path: File) -> str:
    return _one_word("token_file", _read("token_file", path).decode("utf-8-sig", errors="replace"))


def _read_pem(name: str, path: File | None) -> bytes | None:
    if path is None:
        return None
    if b"-----BEGIN " not in (text := _read(name, path)):
        raise bad_value(name, path, "a PEM file")
    return text


def _read(name: str, path: File) -> bytes:
    """`path` may be the secret itself by mistake."""
    try:
        return Path(path).read_bytes()
    except (OSError, TypeError, ValueError) as error:
        reason = getattr(error, "strerror", "it is no path")
        raise invalid(f"{name} cannot be read ({reason}); give the path of a file") from None
