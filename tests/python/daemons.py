"""A daemon on TCP ports, as an operator would run it, for tests to talk to."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import time
from http.client import HTTPConnection
from pathlib import Path

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from quantd.v1.service_pb2_grpc import QuantServiceStub

_UNSET = re.compile("QUANTD_STORE$|OTEL_")


class Daemon:
    """Inherits QUANTD_DEVICES and QUANTD_FORCE_ARCH, so one suite serves every device.

    Its log goes to the file `log`, if there is one. It must end with the status `exit_status`.
    """

    program = "quantd"
    exit_status = 0

    def __init__(self, *flags, listen="127.0.0.1:0", log=None, **variables):
        ports = ["--listen", listen, "--metrics-listen", "127.0.0.1:0"]
        inherited = {key: value for key, value in os.environ.items() if not _UNSET.match(key)}
        with log.open("wb") if log else contextlib.nullcontext() as stderr:
            self.process = subprocess.Popen(
                [self.program, *ports, "--exit-with-stdin", *flags],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env=inherited | variables,
                text=True,
            )
        line = self.process.stdout.readline()
        ready = re.fullmatch(r"quantd ready: grpc=(\S+) metrics=(\S+)(?: http=(\S+))?\n", line)
        assert ready, f"the daemon did not start: {line!r}"
        self.address, self.metrics_address, self.http_address = ready.groups()
        self._log = log
        self.channel = grpc.insecure_channel(self.address)
        self.stub = QuantServiceStub(self.channel)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()
        try:
            self.process.communicate(timeout=30)
        finally:
            self.process.kill()
        assert self.process.returncode == self.exit_status, "the daemon did not end as it should"

    def get(self, path):
        """Returns the status and the text of a page on the metrics port."""
        with contextlib.closing(HTTPConnection(self.metrics_address, timeout=30)) as connection:
            connection.request("GET", path)
            page = connection.getresponse()
            return page.status, page.read().decode()

    def is_serving(self):
        """Asks gRPC's health service."""
        return self.channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"

    def scrape(self):
        """Returns every sample on /metrics."""
        families = text_string_to_metric_families(self.get("/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """Returns the sum of the samples that have this name and these labels."""
        samples = [s for s in self.scrape() if s.name == name]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def events(self, *names):
        """Returns the lines of a log in JSON that have one of these events."""
        lines = map(json.loads, self._log.read_text().split("\n")[:-1])
        return [line for line in lines if line["event"] in names]

    def resident_bytes(self):
        pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")

    def thread_count(self):
        return len(list(Path(f"/proc/{self.process.pid}/task").iterdir()))

    def cpu_seconds(self):
        clock = (~self.process.pid << 3) | 2  # What clock_getcpuclockid(3) gives.
        return time.clock_gettime(clock)


class Puppet(Daemon):
    """A daemon whose device can be held up or lost; tests/server/puppet.cc."""

    program = "quantd_puppet"

    def __init__(self, folder, *flags, **options):
        if not shutil.which(self.program):
            pytest.skip(f"needs {self.program}, which is built with the C++ tests")
        self.folder = folder
        super().__init__(*flags, **options, PUPPET_STRINGS=str(folder))

    @classmethod
    def with_sensors(cls, folder, *flags, **options):
        """One whose device is a GPU to tests/server/fake_nvml.cc, which it loads as NVML."""
        if program := shutil.which(cls.program):
            (folder / "libnvidia-ml.so.1").symlink_to(Path(program).with_name("fake_nvml.so"))
        gpu = {"LD_LIBRARY_PATH": str(folder), "PUPPET_UUID": "00112233445566778899aabbccddeeff"}
        return cls(folder, *flags, **gpu | options)

    @contextlib.contextmanager
    def held(self):
        (self.folder / "hold").touch()
        try:
            yield
        finally:
            (self.folder / "hold").unlink()

    def lose_device(self):
        self.exit_status = 3
        (self.folder / "lost").touch()


def refusal_to_start(*flags, status=1):
    """Returns what a daemon with these flags says as it fails."""
    ports = {"QUANTD_LISTEN": "127.0.0.1:0", "QUANTD_METRICS_LISTEN": "off"}
    # Without --exit-with-stdin, which could stop it cleanly before --preload has failed.
    ended = subprocess.run(
        ["quantd", "--devices", "cpu", *flags],
        capture_output=True,
        text=True,
        env=os.environ | ports,
        timeout=60,
    )
    assert ended.returncode == status, ended.stderr
    return ended.stderr


def rewrite(path, text):
    """At once, as Kubernetes changes a secret."""
    (draft := path.with_suffix(".new")).write_text(text)
    draft.replace(path)
