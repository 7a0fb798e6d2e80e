"""What tracing adds to a call, in instructions, which a busy machine does not change."""

import re

import raw
from collectors import Collector
from daemons import Daemon
from tools import needs

pytestmark = needs("valgrind")

CALLS = 300
TRACEPARENT = f"00-{'1' * 32}-{'2' * 16}-01"


def profile(folder, metadata=(), program="quantd", **variables):
    """Returns the instructions that serve one small request on a stream, and the profile."""
    wrapper = folder / "counted"
    wrapper.write_text(
        '#!/bin/sh\nexec valgrind --quiet --tool=callgrind --callgrind-out-file="$PROFILE" '
        "--toggle-collect='quantd::rpc::StreamedGemm::StreamedGemm(*' "
        f"--toggle-collect='quantd::rpc::StreamedGemm::Answer(*' {program} \"$@\"\n"
    )
    wrapper.chmod(0o755)
    counted = type("Counted", (Daemon,), {"program": wrapper})
    flags = ["--devices", "cpu", "--busy-poll", "0", "--slow-call", "1000"]
    with counted(*flags, PROFILE=str(folder / "profile"), **variables) as daemon:
        request = raw.on_weight(raw.create_weight(daemon.stub))
        with raw.GemmStream(daemon.stub, metadata=metadata) as stream:
            for _ in range(CALLS):
                assert stream.call(request).gemm.y.floats == [12, 34, 56]
    text = (folder / "profile").read_text()
    return int(re.search(r"^totals: (\d+)", text, re.MULTILINE)[1]) / CALLS, text


def test_with_tracing_off_a_call_runs_none_of_it_whatever_the_caller_sends(tmp_path):
    header = [("traceparent", TRACEPARENT)]
    plain, _ = profile(tmp_path)
    off, without = profile(tmp_path, header)
    with Collector() as collector:
        on, with_it = profile(tmp_path, header, **collector.variables)
    print(f"instructions: {plain:.0f} off, {off:.0f} off with a traceparent, {on:.0f} on")
    functions = re.compile(r"^c?fn=\(\d+\) (quantd::tracing::.*)", re.MULTILINE)
    assert functions.findall(with_it)
    assert not functions.findall(without)
    assert abs(off - plain) < (on - plain) / 10
