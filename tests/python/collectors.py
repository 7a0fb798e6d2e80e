"""A collector of traces on loopback. It reads them with OpenTelemetry's own message definitions."""

import contextlib
import http.server
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
import pytest

from checks import eventually

otlp = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")


def attributes(owner):
    values = {each.key: each.value for each in owner.attributes}
    return {key: getattr(value, value.WhichOneof("value")) for key, value in values.items()}


@dataclass
class Export:
    path: str
    headers: dict[str, str]
    request: object


class Collector(contextlib.ExitStack):
    """With `tls`, the paths of its certificate, its key and its clients' authority.

    Attributes:
        variables: What makes a daemon send its traces here at once.
        failures: How many more exports it answers as if it were unavailable.
        awake: While this is clear, it answers none.
    """

    def __init__(self, protocol="http/protobuf", tls=None):
        super().__init__()
        self.exports, self.failures, self.answer = [], 0, otlp.ExportTraceServiceResponse()
        self.awake = threading.Event()
        self.awake.set()
        port = self._serve_grpc(tls) if protocol == "grpc" else self._serve_http(tls)
        self.callback(self.awake.set)
        self.variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"{'https' if tls else 'http'}://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_BSP_SCHEDULE_DELAY": "10",
        }

    def spans(self):
        resources = (each for export in self.exports for each in export.request.resource_spans)
        return [span for each in resources for scope in each.scope_spans for span in scope.spans]

    def call(self, request_id):
        """Waits for the span of the call that has this id."""

        def found():
            return [s for s in self.spans() if attributes(s).get("quantd.request_id") == request_id]

        eventually(found)
        return found()[-1]

    def _take(self, path, headers, body):
        self.awake.wait()
        self.failures -= 1
        if self.failures < 0:
            headers = {key.lower(): value for key, value in headers}
            self.exports.append(
                Export(path, headers, otlp.ExportTraceServiceRequest.FromString(body))
            )
        return self.failures < 0

    def _serve_grpc(self, tls):
        def export(body, context):
            if not self._take("", context.invocation_metadata(), body):
                context.abort(grpc.StatusCode.UNAVAILABLE, "not now")
            return self.answer.SerializeToString()

        service = otlp.DESCRIPTOR.services_by_name["TraceService"].full_name
        methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
        server = grpc.server(
            self.enter_context(ThreadPoolExecutor(2)),
            [grpc.method_handlers_generic_handler(service, methods)],
        )
        if tls:
            certificate, key, authority = (path.read_bytes() for path in tls)
            credentials = grpc.ssl_server_credentials([(key, certificate)], authority, True)
            port = server.add_secure_port("127.0.0.1:0", credentials)
        else:
            port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self.callback(lambda: server.stop(0).wait())
        return port

    def _serve_http(self, tls):
        collector = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                is_taken = collector._take(self.path, self.headers.items(), body)
                with contextlib.suppress(OSError):
                    self.send_response(200 if is_taken else 503)
                    self.end_headers()
                    self.wfile.write(collector.answer.SerializeToString())

        server = self.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        if tls:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tls[2])
            context.load_cert_chain(*tls[:2])
            context.verify_mode = ssl.CERT_REQUIRED
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        self.callback(server.shutdown)
        return server.server_port
