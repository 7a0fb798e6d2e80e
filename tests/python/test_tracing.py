"""Traces, as a collector on loopback receives them."""

import asyncio
import json
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest

import quantd
import raw
from checks import eventually, fails, rpc_fails
from collectors import Collector, attributes
from daemons import Daemon, Puppet
from quantd.v1 import service_pb2 as api

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
SAMPLED, UNSAMPLED = (f"00-{TRACE}-{PARENT}-{flags}" for flags in ("01", "00"))
PROTOCOLS = ["http/protobuf", "grpc"]
FLAGS = ("--devices", "cpu", "--log-format", "json")
GEMM = api.GemmRequest(x=raw.floats([[10, 1]]), quantized=raw.small_matrix())


def gemm(daemon, request_id="", **metadata):
    return daemon.stub.Gemm(GEMM, metadata=[("x-request-id", request_id), *metadata.items()])


def stages_of(collector, call):
    return {span.name: span for span in collector.spans() if span.parent_span_id == call.span_id}


def seconds_of(span):
    return (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9


def thread_names(daemon):
    return {
        path.read_text().strip() for path in Path(f"/proc/{daemon.process.pid}").glob("task/*/comm")
    }


@pytest.fixture(scope="module", params=PROTOCOLS)
def traced(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("t")
    flags = ["--local-socket", folder / "local", "--http-listen", "127.0.0.1:0"]
    variables = {
        "OTEL_SERVICE_NAME": "weights é",
        "OTEL_RESOURCE_ATTRIBUTES": "service.name=loses, zone = a%2Cb%3D",
        "OTEL_EXPORTER_OTLP_HEADERS": "X-Key=a%20secret",
    }
    with (
        Collector(request.param) as collector,
        Daemon(*FLAGS, *flags, log=folder / "log", **collector.variables, **variables) as daemon,
    ):
        daemon.collector, daemon.link = collector, folder / "local"
        yield daemon
    assert "secret" not in (folder / "log").read_text()


@pytest.fixture(scope="module")
def tracer():
    """That of a program which uses OpenTelemetry's SDK."""
    return pytest.importorskip("opentelemetry.sdk.trace").TracerProvider().get_tracer("test")


def assert_under(call, span):
    context = span.get_span_context()
    assert call.trace_id == context.trace_id.to_bytes(16, "big")
    assert call.parent_span_id == context.span_id.to_bytes(8, "big")


@pytest.mark.parametrize("rpc", ["StreamGemm", "LocalGemm"])
def test_each_call_on_one_stream_or_link_joins_the_span_that_made_it(traced, tracer, rpc):
    link = traced.link if rpc == "LocalGemm" else None
    with quantd.connect(traced.address, local_socket=link) as client:
        with tracer.start_as_current_span("create") as span:
            weight = client.put(client.quantize([[3]], "w16a16"), request_id=f"put {rpc}")
        assert_under(call := traced.collector.call(f"put {rpc}"), span)
        assert attributes(call)["quantd.weight_id"] == weight.id
        for request_id in (f"first {rpc}", f"second {rpc}"):
            with tracer.start_as_current_span("multiply") as span:
                client.gemm([2], weight, request_id=request_id)
            assert_under(call := traced.collector.call(request_id), span)
            assert call.name == f"quantd.v1.QuantService/{rpc}"
        client.gemm([2], weight, request_id=f"alone {rpc}")
        assert not traced.collector.call(f"alone {rpc}").parent_span_id


def test_each_task_passes_on_its_own_span(traced, tracer):
    async def main():
        async def ask(request_id):
            with tracer.start_as_current_span("task") as span:
                await client.info(request_id=request_id)
            return span

        async with quantd.aio.connect(traced.address) as client:
            return await asyncio.gather(*map(ask, "xyz"))

    for request_id, span in zip("xyz", asyncio.run(main()), strict=True):
        assert_under(traced.collector.call(request_id), span)


def test_the_transfers_of_a_large_call_are_in_its_trace(traced, tracer):
    with quantd.connect(traced.address) as client, tracer.start_as_current_span("large") as span:
        client.quantize(np.ones((2048, 1024), np.float16), "w16a16")
        client.info(request_id="after the large one")
    trace_id = traced.collector.call("after the large one").trace_id
    assert trace_id == span.get_span_context().trace_id.to_bytes(16, "big")
    names = {s.name.partition("/")[2] for s in traced.collector.spans() if s.trace_id == trace_id}
    assert names >= {"CreateBuffer", "WriteBuffer", "Quantize", "ReadBuffer", "DeleteBuffer"}


def test_headers_continue_a_trace_over_grpc_on_a_stream_and_over_http(traced):
    headers = {"traceparent": SAMPLED, "tracestate": "vendor=1"}
    gemm(traced, "unary", **headers)
    with raw.GemmStream(traced.stub, metadata=list(headers.items())) as stream:
        stream.call(GEMM, request_id="stream")
    url = f"http://{traced.http_address}/quantd.v1.QuantService/ListWeights"
    more = {"Content-Type": "application/json", "X-Request-Id": "http"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(urllib.request.Request(url, b"{}", headers | more), timeout=60).close()
    for call in map(traced.collector.call, ("unary", "stream", "http")):
        assert (call.trace_id.hex(), call.parent_span_id.hex()) == (TRACE, PARENT)
        assert (call.trace_state, call.kind) == ("vendor=1", call.SPAN_KIND_SERVER)


def test_an_export_has_the_resource_and_the_headers_that_the_variables_give(traced):
    gemm(traced, "resource")
    traced.collector.call("resource")
    export, info = (
        traced.collector.exports[-1],
        traced.stub.GetServerInfo(api.GetServerInfoRequest()),
    )
    assert attributes(export.request.resource_spans[0].resource) == {
        "service.name": "weights é",
        "service.version": info.version,
        "service.instance.id": info.instance_id,
        "zone": "a,b=",
    }
    assert export.headers["x-key"] == "a secret"
    assert export.path in ("", "/v1/traces")
    size = export.request.ByteSize()
    export.request.DiscardUnknownFields()
    assert export.request.ByteSize() == size
    eventually(lambda: traced.metric("quantd_traces_exported_total") > 0)


def test_a_failure_is_marked_and_its_line_in_the_log_leads_to_its_trace(traced):
    with quantd.connect(traced.address) as client, fails("NOT_FOUND"):
        client.get("absent é", request_id="failure")
    call = traced.collector.call("failure")
    assert call.status.code == call.status.STATUS_CODE_ERROR
    assert "absent" in call.status.message
    assert attributes(call)["rpc.response.status_code"] == "NOT_FOUND"
    (line,) = (line for line in traced.events("call") if line["request_id"] == "failure")
    assert line["trace_id"] == call.trace_id.hex()


def test_a_malformed_traceparent_starts_a_new_trace_and_a_later_version_does_not(traced):
    malformed = [
        *("", "00", SAMPLED.upper(), SAMPLED[:-1], SAMPLED + "-", SAMPLED + "-more"),
        *(SAMPLED.replace(part, "0" * len(part)) for part in (TRACE, PARENT)),
        *(SAMPLED.replace("00-", f"{version}-") for version in ("ff", "0g")),
    ]
    for i, traceparent in enumerate(malformed):
        gemm(traced, f"malformed {i}", traceparent=traceparent)
        call = traced.collector.call(f"malformed {i}")
        assert (len(call.trace_id), call.parent_span_id) == (16, b""), traceparent
        assert call.trace_id.hex() != TRACE
    gemm(traced, "later", traceparent=f"01-{TRACE}-{PARENT}-03-more", tracestate="a" * 600)
    call = traced.collector.call("later")
    assert (call.trace_id.hex(), call.trace_state) == (TRACE, "")


def test_each_stage_has_a_span_of_the_length_that_the_reply_gives(tmp_path):
    with Daemon("--devices", "cpu", "--store", tmp_path / "store") as daemon:
        request = raw.on_weight(weight := raw.create_weight(daemon.stub))
    with (
        Collector() as collector,
        Puppet(tmp_path, "--store", tmp_path / "store", **collector.variables) as daemon,
    ):
        before = time.time_ns()
        runs = [daemon.stub.Gemm(request).run]
        with daemon.held():
            calls = [daemon.stub.Gemm.future(request)]
            eventually(lambda: daemon.metric("quantd_queue_depth") == 1)
            calls.append(daemon.stub.Gemm.future(request))
            eventually(lambda: daemon.metric("quantd_queue_depth") == 2)
        runs.append(calls[1].result().run)
        for run, waited in zip(runs, ("load", "queue"), strict=True):
            stages = stages_of(collector, call := collector.call(run.request_id))
            assert stages.keys() == {"receive", "parse", waited, "kernel"}
            for name in (waited, "kernel"):
                expected = getattr(run, f"{name}_seconds")
                assert seconds_of(stages[name]) == pytest.approx(expected, abs=1e-8)
            edges = [(s.start_time_unix_nano, s.end_time_unix_nano) for s in stages.values()]
            times = [before, call.start_time_unix_nano, *sum(edges, ()), call.end_time_unix_nano]
            assert times == sorted(times)
            assert times[-1] < time.time_ns()
            said = {"quantd.kernel": run.kernel, "quantd.weight_id": weight.id}
            assert attributes(call).items() >= (said | {"quantd.batch_calls": 1}).items()


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        ("", {"sampled", "root"}),
        ("always_on", {"sampled", "unsampled", "root"}),
        ("always_off", set()),
        ("parentbased_always_off", {"sampled"}),
    ],
)
def test_the_sampler_chooses_and_a_stop_exports_what_is_queued(sampler, expected):
    with Collector() as collector:
        variables = {"OTEL_TRACES_SAMPLER": sampler, "OTEL_BSP_SCHEDULE_DELAY": "600000"}
        with Daemon(*FLAGS, **collector.variables | variables) as daemon:
            gemm(daemon, "sampled", traceparent=SAMPLED)
            gemm(daemon, "unsampled", traceparent=UNSAMPLED)
            gemm(daemon, "root")
            assert not collector.exports
        ids = {attributes(span).get("quantd.request_id") for span in collector.spans()}
    assert ids - {None} == expected


def test_a_ratio_samples_that_share_of_the_traces():
    with Collector() as collector:
        variables = {"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.25"}
        with Daemon(*FLAGS, **collector.variables, **variables) as daemon:
            for _ in range(400):
                gemm(daemon)
        assert 50 < sum(span.name.endswith("/Gemm") for span in collector.spans()) < 150


def test_a_caller_without_a_token_makes_no_trace(tmp_path):
    (tokens := tmp_path / "tokens").write_text("read-only 0123456789abcdef name=a")
    with Collector() as collector:
        with Daemon(*FLAGS, "--token-file", tokens, **collector.variables) as daemon:
            with rpc_fails("UNAUTHENTICATED"):
                gemm(daemon, traceparent=SAMPLED)
            gemm(daemon, authorization="Bearer 0123456789abcdef")
        calls = [span for span in collector.spans() if span.name.endswith("/Gemm")]
    assert [attributes(call)["quantd.caller"] for call in calls] == ["a"]


def test_the_endpoint_for_traces_wins_and_is_used_as_it_is():
    with Collector() as general, Collector() as own:
        url = own.variables["OTEL_EXPORTER_OTLP_ENDPOINT"] + "/my/traces"
        with Daemon(*FLAGS, **general.variables, OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=url) as daemon:
            gemm(daemon)
        assert ([export.path for export in own.exports], general.exports) == (["/my/traces"], [])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_tls_reaches_only_a_collector_that_is_trusted(pem, protocol):
    own = {"CLIENT_CERTIFICATE": pem / "client.crt", "CLIENT_KEY": pem / "client.key"}
    files = (pem / "collector.crt", pem / "collector.key", pem / "client.crt")
    with Collector(protocol, files) as to:
        for trusted in ("stranger", "collector"):
            assert not to.exports
            paths = own | {"CERTIFICATE": pem / f"{trusted}.crt"}
            variables = {f"OTEL_EXPORTER_OTLP_{key}": str(path) for key, path in paths.items()}
            with Daemon(*FLAGS, **to.variables, **variables) as daemon:
                gemm(daemon)
        assert to.exports


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_export_is_repeated_while_it_may_pass_and_a_loss_is_reported(protocol, tmp_path):
    with (
        Collector(protocol) as collector,
        Daemon(*FLAGS, log=tmp_path / "log", **collector.variables) as daemon,
    ):
        collector.failures = 1
        gemm(daemon, "repeated")
        collector.call("repeated")
        eventually(lambda: daemon.metric("quantd_traces_exported_total") == 1)
        collector.answer.partial_success.rejected_spans = 1
        collector.answer.partial_success.error_message = "too old"
        for count in (1, 2):
            gemm(daemon)
            eventually(lambda count=count: daemon.metric("quantd_traces_dropped_total") == count)
        (line,) = daemon.events("trace_export_failed")
        assert "too old" in line["message"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_collector_that_hangs_holds_up_neither_calls_nor_the_stop(protocol):
    variables = {"OTEL_BSP_MAX_QUEUE_SIZE": "8", "OTEL_EXPORTER_OTLP_TIMEOUT": "600000"}
    with Collector(protocol) as collector:
        collector.awake.clear()
        with Daemon(*FLAGS, **collector.variables, **variables) as daemon:
            for _ in range(100):
                assert gemm(daemon).y.floats == [12, 34, 56]
            assert 84 <= daemon.metric("quantd_traces_dropped_total") <= 92
            start = time.monotonic()
        assert time.monotonic() - start < 10


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OTEL_TRACES_EXPORTER", "zipkin"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json"),
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "127.0.0.1"),
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://me:secret@127.0.0.1"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "secret"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "key=secret%0D%0Amore"),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", "/dev/null/absent"),
        ("OTEL_RESOURCE_ATTRIBUTES", "a=%FF"),
        ("OTEL_TRACES_SAMPLER", "sometimes"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "0"),
    ],
)
def test_a_wrong_variable_is_named_and_the_daemon_serves_without_tracing(name, value, tmp_path):
    with (
        Collector() as collector,
        Daemon(*FLAGS, log=tmp_path / "log", **collector.variables | {name: value}) as daemon,
    ):
        (line,) = daemon.events("tracing_off")
        assert gemm(daemon).y.floats == [12, 34, 56]
    assert name in line["message"]
    assert "secret" not in line["message"]
    assert not collector.exports


@pytest.mark.parametrize(
    "off",
    [
        {"OTEL_EXPORTER_OTLP_ENDPOINT": ""},
        {"OTEL_SDK_DISABLED": "TRUE"},
        {"OTEL_TRACES_EXPORTER": "none"},
    ],
    ids=lambda off: next(iter(off)),
)
def test_with_tracing_off_the_daemon_has_no_thread_and_reads_no_context(traced, off, tmp_path):
    assert "quantd-traces" in thread_names(traced)
    with Collector() as collector:
        flags = [*FLAGS, "--log-level", "debug"]
        with Daemon(*flags, log=tmp_path / "log", **collector.variables | off) as daemon:
            gemm(daemon, traceparent=SAMPLED)
            assert "quantd-traces" not in thread_names(daemon)
            assert "quantd_traces" not in daemon.get("/metrics")[1]
        assert not collector.exports
    assert "trac" not in json.dumps(daemon.events("call", "tracing", "tracing_off"))
    assert daemon.events("call")


def test_a_program_that_does_not_trace_does_not_load_opentelemetry(daemon):
    program = (
        "import sys, quantd\n"
        "quantd.connect(sys.argv[1]).info()\n"
        "print([name for name in sys.modules if 'opentelemetry' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", program, daemon.address]) == b"[]\n"
