"""Traces in the OpenTelemetry Collector, which otel-tui embeds and shows on a terminal."""

import contextlib
import fcntl
import os
import re
import socket
import struct
import subprocess
import termios
import time

import pytest
from opentelemetry.sdk.trace import TracerProvider

import quantd
from checks import eventually
from daemons import Daemon
from tools import free_port, needs

pytestmark = needs("otel-tui")


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def viewer():
    """Yields the collector's ports, and a function that presses keys and reads the screen."""
    ports = {"http/protobuf": free_port(), "grpc": free_port()}
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 80, 400, 0, 0))
    os.set_blocking(ours, False)
    command = ["setsid", "--ctty", "otel-tui", "--host=127.0.0.1", "--disable-internal-metrics"]
    command += [f"--http={ports['http/protobuf']}", f"--grpc={ports['grpc']}"]
    terminal = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    shown = bytearray()

    def screen(keys=b""):
        os.write(ours, keys)
        time.sleep(0.1)
        with contextlib.suppress(BlockingIOError):
            while True:
                shown.extend(os.read(ours, 1 << 16))
        return re.sub(r"\x1b(\[[0-9;?]*[a-zA-Z]|\(B)", "", shown.decode(errors="replace"))

    with subprocess.Popen(command, env=os.environ | {"TERM": "xterm"}, **terminal) as process:
        try:
            eventually(lambda: screen() and all(map(is_open, ports.values())))
            yield ports, screen
        finally:
            process.kill()
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_the_collector_shows_the_daemons_call_under_the_clients_span(viewer, protocol):
    ports, screen = viewer
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{ports[protocol]}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "OTEL_TRACES_SAMPLER": "parentbased_always_off",
        "OTEL_BSP_SCHEDULE_DELAY": "10",
    }
    with Daemon(**variables) as daemon, quantd.connect(daemon.address) as client:
        weight = client.put(client.quantize([[3]], "w16a16"))
        with TracerProvider().get_tracer("test").start_as_current_span("multiply") as span:
            client.gemm([2], weight)
        eventually(lambda: daemon.metric("quantd_traces_exported_total") == 1)
    context = span.get_span_context()
    eventually(lambda: "QuantService/StreamGemm" in screen())
    eventually(lambda: f"{context.trace_id:032x}" in screen(b"\r"))
    for words in (f"{context.span_id:016x}", "receive", "parse", "kernel"):
        eventually(lambda words=words: words in screen())
