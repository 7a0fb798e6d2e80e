"""A daemon on TCP ports, as an operator would run it, for tests to talk to."""

import os
import re
import subprocess
import urllib.request
from pathlib import Path

import grpc
from prometheus_client.parser import text_string_to_metric_families

from quantd.v1.service_pb2_grpc import QuantServiceStub


class Daemon:
    """Inherits QUANTD_DEVICES and QUANTD_FORCE_ARCH, so one suite serves every device."""

    def __init__(self, *flags, listen="127.0.0.1:0"):
        ports = ["--listen", listen, "--metrics-listen", "127.0.0.1:0"]
        self.process = subprocess.Popen(
            ["quantd", *ports, "--exit-with-stdin", *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={key: value for key, value in os.environ.items() if key != "QUANTD_STORE"},
            text=True,
        )
        line = self.process.stdout.readline()
        ready = re.fullmatch(r"quantd ready: grpc=(\S+) metrics=(\S+)\n", line)
        assert ready, f"the daemon did not start: {line!r}"
        self.address, self.metrics_address = ready.groups()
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
        assert self.process.returncode == 0, "the daemon crashed, or did not shut down cleanly"

    def scrape(self):
        """Returns every sample on /metrics."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.metrics_address}/metrics", timeout=30) as page:
            families = text_string_to_metric_families(page.read().decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """Returns the sum of the samples that have this name and these labels."""
        samples = [s for s in self.scrape() if s.name == name]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def resident_bytes(self):
        pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")
