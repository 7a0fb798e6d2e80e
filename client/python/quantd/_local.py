"""A private daemon that lives as long as its client."""

import dataclasses
import functools
import os
import re
import selectors
import shutil
import signal
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

import grpc

from quantd import _programs
from quantd._client import Client
from quantd._connection import Options
from quantd._errors import Error, bad_value

_READY = re.compile(r"quantd ready: grpc=.* metrics=(\S+)")
# The settings that are meant for a daemon that others reach.
_SHARED_SETTING = re.compile(
    r"QUANTD_(LISTEN|METRICS_LISTEN|HTTP_\w+|LOCAL_SOCKET|STORE|PRELOAD|TLS_\w+|TOKEN_FILE"
    r"|DRAIN_DELAY)"
)
# A private daemon that has gone does not come back.
_RETRIES = 2
# Starting includes a check of every kernel on every GPU.
_START_SECONDS = 120
_STOP_SECONDS = 10
# A daemon's sockets close a little before its status is known.
_EXIT_LAG_SECONDS = 0.2


class LocalClient(Client):
    """A client with a daemon of its own, made by `local`. The daemon ends when this is closed, and
    also when this process dies.

    Attributes:
        metrics_address: The "HOST:PORT" that serves /metrics, or None.
    """

    def __init__(self, flags: Sequence[str], timeout: float | None) -> None:
        directory = _socket_directory()
        address, log = f"unix:{directory}/quantd.sock", directory / "quantd.log"
        link = f"{directory}/local.sock"
        try:
            options = Options(
                timeout=timeout, connect_timeout=_START_SECONDS, retries=_RETRIES, local_socket=link
            )
            sockets = ["--listen", address, "--local-socket", link]
            daemon = _spawn([*flags, *sockets, "--exit-with-stdin"], log)
        except BaseException:
            shutil.rmtree(directory)
            raise
        self._stop = weakref.finalize(self, _stop, daemon, directory, os.getpid())
        try:
            self.metrics_address = _wait_until_ready(daemon, log)
            describe_end = functools.partial(_describe_end, daemon, log)
            options = dataclasses.replace(options, describe_end=describe_end)
            super().__init__(address, _options=options)
        except BaseException:
            self._stop()
            raise

    def close(self) -> None:
        """Disconnects, and ends the daemon with its weights."""
        super().close()
        self._stop()


def local(
    devices: str | Sequence[int] | None = None,
    *,
    metrics: bool = False,
    timeout: float | None = None,
) -> LocalClient:
    """Starts a daemon on a Unix socket that only this user can reach.

    It is the one that came in this package's wheel, or else the `quantd` on PATH.

    Args:
        devices: "auto", "cpu" or the numbers of GPUs; by default $QUANTD_DEVICES, or else "auto".
        metrics: Whether to serve /metrics, on a free port of the loopback interface.
        timeout: The most seconds that one call may take; by default no limit.
    """
    flags = ["--metrics-listen", "127.0.0.1:0" if metrics else "off"]
    if devices is not None:
        text = ",".join(map(str, devices)) if isinstance(devices, list | tuple) else str(devices)
        if not re.fullmatch(r"[\w,:]+", text):
            raise bad_value("devices", devices, '"auto", "cpu" or the numbers of GPUs')
        flags += ["--devices", text]
    return LocalClient(flags, timeout)


def _socket_directory() -> Path:
    # A socket's path holds at most 107 bytes, and gRPC reads it as a URI.
    usable = re.fullmatch(r"[\w/.-]{1,70}", tempfile.gettempdir(), re.ASCII)
    return Path(tempfile.mkdtemp(prefix="quantd-", dir=None if usable else "/tmp"))


def _spawn(flags: list[str], log: Path) -> subprocess.Popen[bytes]:
    environment = {k: v for k, v in os.environ.items() if not _SHARED_SETTING.fullmatch(k)}
    environment.setdefault("QUANTD_LOG_LEVEL", "error")  # It is read only if the daemon fails.
    environment.setdefault("QUANTD_SHARE_WEIGHTS", "1")  # An older daemon would refuse the flag.
    program = _programs.program("quantd")
    try:
        with log.open("wb") as stderr:
            # In its own session, Ctrl-C reaches only the caller, who may want to go on.
            return subprocess.Popen(
                [program, *flags],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env=environment,
                start_new_session=True,
            )
    except OSError as error:
        raise Error(
            grpc.StatusCode.UNAVAILABLE,
            f"cannot run {program} ({error.strerror}); install quantd's Linux wheel, which has the "
            "daemon, or put its folder on PATH, or reach a running one with quantd.connect()",
        ) from None


def _wait_until_ready(daemon: subprocess.Popen[bytes], log: Path) -> str | None:
    """Returns the address of the metrics, if they are served."""
    assert daemon.stdout
    with selectors.DefaultSelector() as selector:
        selector.register(daemon.stdout, selectors.EVENT_READ)
        spoke = selector.select(_START_SECONDS)
    if spoke and (ready := _READY.match(daemon.stdout.readline().decode(errors="replace"))):
        return None if ready[1] == "off" else ready[1]
    what = "failed to start" if spoke else f"did not start within {_START_SECONDS} s"
    raise Error(grpc.StatusCode.UNAVAILABLE, f"quantd {what}: {_last_words(log)}")


def _describe_end(daemon: subprocess.Popen[bytes], log: Path) -> str | None:
    try:
        status = daemon.wait(_EXIT_LAG_SECONDS)
    except subprocess.TimeoutExpired:
        return None
    how = f"ended with status {status}" if status >= 0 else f"was killed by signal {-status}"
    why = "as happens when memory runs out" if status == -signal.SIGKILL else _last_words(log)
    return f"this private daemon {how} ({why}), and its weights are gone; call quantd.local() again"


def _last_words(log: Path) -> str:
    said = log.read_text(errors="replace")[-2000:].strip() if log.exists() else ""
    return said or "it said nothing"


def _stop(daemon: subprocess.Popen[bytes], directory: Path, owner: int) -> None:
    if os.getpid() != owner:
        return
    # A forked child may hold the daemon's stdin open, so closing that is not enough.
    daemon.terminate()
    try:
        daemon.communicate(timeout=_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        daemon.kill()
        daemon.communicate()
    shutil.rmtree(directory, ignore_errors=True)
