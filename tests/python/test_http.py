"""The unary calls over HTTP, with JSON."""

import base64
import contextlib
import json
import re
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection, HTTPException

import numpy as np
import pytest
from google.protobuf import json_format

import quantd
import raw
from checks import eventually
from daemons import Daemon, Puppet, refusal_to_start, rewrite
from quantd.v1 import service_pb2 as api

MIB = 1 << 20
HTTP = ("--http-listen", "127.0.0.1:0")
A, B, READER = (f"{name}-0123456789abcdef" for name in ("a", "b", "reader"))
SERVICE = "/quantd.v1.QuantService"
MATRIX = {
    "scheme": {"name": "w16a16"},
    "shape": [3, 2],
    "codes": {"dtype": "DATA_TYPE_FLOAT16", "shape": [3, 2], "floats": [1, 2, 3, 4, 5, 6]},
}
X = {"shape": [1, 2], "floats": [10, 1]}
GEMM = {"x": X, "quantized": MATRIX}


def send(connection, method, body, headers=(), verb="POST"):
    text = json.dumps(body) if isinstance(body, dict) else body
    headers = {"Content-Type": "application/json", **dict(headers)}
    present = {key: value for key, value in headers.items() if value is not None}
    connection.request(verb, f"{SERVICE}/{method}", text, present)
    reply = connection.getresponse()
    assert reply.headers["Content-Type"] == "application/json"
    reply.json = json.loads(reply.read())
    return reply


def post(daemon, method, body=b"", token=None, verb="POST", **headers):
    """Returns the response, with its parsed body as `json`."""
    headers = {key.replace("_", "-"): value for key, value in headers.items()}
    headers["Authorization"] = token and f"Bearer {token}"
    with contextlib.closing(HTTPConnection(daemon.http_address, timeout=60)) as connection:
        return send(connection, method, body, headers, verb)


def call(daemon, method, body=b"", **options):
    reply = post(daemon, method, body, **options)
    assert reply.status == 200, reply.json
    return reply.json


def assert_fails(reply, status, code, *words):
    assert (reply.status, quantd._errors.status_code(reply.json["code"]).name) == (status, code)
    for word in words:
        assert word in reply.json["message"]


def open_socket(daemon):
    host, port = daemon.http_address.split(":")
    return socket.create_connection((host, int(port)), timeout=60)


def head(method, length, *lines):
    usual = ["Host: localhost", "Content-Type: application/json", f"Content-Length: {length}"]
    return "\r\n".join([f"POST {SERVICE}/{method} HTTP/1.1", *lines, *usual, "", ""]).encode()


@pytest.fixture(scope="module")
def web():
    with Daemon(*HTTP, "--http-hosts", "quantd.test", "--max-message-bytes", "8MiB") as daemon:
        yield daemon


def test_every_unary_method_answers_as_it_does_over_grpc(web, rng):
    service, called = api.DESCRIPTOR.services_by_name["QuantService"], set()

    def both(method, body):
        called.add(method)
        request, reply = getattr(api, f"{method}Request")(), getattr(api, f"{method}Response")()
        json_format.ParseDict(answer := call(web, method, body), reply)
        expected = getattr(web.stub, method)(json_format.ParseDict(body, request))
        for message in (reply, expected):
            for field in {"run", "devices"} & set(message.DESCRIPTOR.fields_by_name):
                message.ClearField(field)
        assert reply == expected
        return answer

    source = {"shape": [8, 128], "floats": rng.normal(size=1024).tolist()}
    quantized = both("Quantize", {"sources": [source], "scheme": {"name": "w4a16"}})
    q = quantized["results"][0]["quantized"]
    tensors = both("Pack", {"quantized": q, "layout": "gptq"})["tensors"]
    both("Unpack", {"tensors": tensors, "layout": "gptq"})
    both("Dequantize", {"quantized": q, "delivery": "DELIVERY_FLOATS"})
    options = {"name": 'é "w"', "request_id": "once"}
    weight = {"id": both("CreateWeight", {"blocks": [MATRIX], "options": options})["weight"]["id"]}
    assert both("Gemm", {"x": X, "weight": weight})["y"]["floats"] == [12, 34, 56]
    both("GetWeight", {"weight": weight, "includeTensors": True})
    assert [each["name"] for each in both("ListWeights", {})["weights"]] == ['é "w"']
    both("GetServerInfo", {})
    assert call(web, "DeleteWeight", {"weight": weight}) == {}
    codes = {"dtype": "DATA_TYPE_FLOAT16", "shape": [2, 2, 2], "floats": [0, 0, 0, 0, 1, 2, 3, 4]}
    blocks = [{**MATRIX, "shape": [2, 2, 2], "codes": codes}]
    experts = {"id": call(web, "CreateWeight", {"blocks": blocks})["weight"]["id"]}
    layer = {"x": X, "up": experts, "down": experts, "activation": "ACTIVATION_RELU"}
    ids = base64.b64encode(np.int32(1).tobytes()).decode()
    layer["expert_ids"] = {"dtype": "DATA_TYPE_INT32", "shape": [1, 1], "data": ids}
    layer["expert_weights"] = {"shape": [1, 1], "floats": [0.5]}
    assert both("Moe", layer)["y"]["floats"] == [40, 86]
    call(web, "DeleteWeight", {"weight": experts})
    buffer = call(web, "CreateBuffer", {"size_bytes": 1})["id"]
    assert raw.write(web.stub, buffer, 0, b"a") == 1
    both("DeleteBuffer", {"id": buffer})
    assert web.metric("quantd_buffers") == web.metric("quantd_weights") == 0
    unary = {m.name for m in service.methods if not (m.client_streaming or m.server_streaming)}
    assert called | {"DeleteWeight", "CreateBuffer"} == unary


def outer_product():
    """A small request whose y is 6.25 MiB of ones."""
    ones = base64.b64encode(np.ones(1280, np.float16).tobytes()).decode()
    column = {"dtype": "DATA_TYPE_FLOAT16", "shape": [1280, 1], "data": ones}
    matrix = {"scheme": {"name": "w16a16"}, "shape": [1280, 1], "codes": column}
    return {"x": column, "quantized": matrix, "outDtype": "DATA_TYPE_FLOAT32"}


def test_a_result_that_grpc_would_put_in_a_buffer_comes_in_the_reply(web):
    y = np.frombuffer(base64.b64decode(call(web, "Gemm", outer_product())["y"]["data"]), np.float32)
    assert y.nbytes > 6 * MIB
    assert (y == 1).all()


@pytest.mark.parametrize(
    ("method", "body", "status", "code", "words"),
    [
        ("Gemm", {}, 400, "INVALID_ARGUMENT", "x is not set"),
        ("Gemm", {"ex": 1}, 400, "INVALID_ARGUMENT", "ex"),
        ("Gemm", {"x": {"shape": "wide"}}, 400, "INVALID_ARGUMENT", "shape"),
        ("Gemm", b'{"x": ', 400, "INVALID_ARGUMENT", "no GemmRequest"),
        ("Gemm", b'{"\xff": 1}', 400, "INVALID_ARGUMENT", "no GemmRequest"),
        ("Gemm", b'{"x":' + b"[" * 100_000, 400, "INVALID_ARGUMENT", "no GemmRequest"),
        ("Gemm", "{}".encode("utf-16"), 400, "INVALID_ARGUMENT", "UTF-16"),
        ("GetWeight", {"weight": {"name": "absent"}}, 404, "NOT_FOUND", "absent"),
        (
            "Gemm",
            GEMM | {"x": raw.in_buffer("gone", [1, 2])},
            409,
            "ABORTED",
            "gone",
        ),
        (
            "CreateWeight",
            {"blocks": [MATRIX], "options": {"name": "w", "replaces": "0" * 32}},
            400,
            "FAILED_PRECONDITION",
            "replaces",
        ),
        ("CreateBuffer", {"sizeBytes": str(1 << 60)}, 429, "RESOURCE_EXHAUSTED", "--max-buffer"),
        ("StreamGemm", {}, 501, "UNIMPLEMENTED", "gRPC"),
        ("Multiply", {}, 404, "NOT_FOUND", "METHOD"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_failure_has_its_status_and_says_what_to_do(web, method, body, status, code, words):
    assert_fails(post(web, method, body), status, code, words)
    assert call(web, "Gemm", GEMM)["y"]["floats"] == [12, 34, 56]


@pytest.mark.parametrize(
    ("header", "value"),
    [("Content-Encoding", "gzip"), ("Grpc-Timeout", "soon"), ("Range", "bytes=0-1")],
)
def test_a_header_that_cannot_be_followed_is_refused(web, header, value):
    reply = post(web, "Gemm", GEMM, **{header: value})
    assert_fails(reply, 400, "INVALID_ARGUMENT", header, value)


def test_a_call_is_counted_and_has_the_callers_request_id(web):
    before = web.metric("quantd_calls_total", rpc="Gemm", status="OK")
    reply = post(web, "Gemm", GEMM, X_Request_Id="mine")
    assert reply.json["run"]["requestId"] == reply.headers["quantd-request-id"] == "mine"
    assert web.metric("quantd_calls_total", rpc="Gemm", status="OK") == before + 1


def test_one_connection_carries_many_calls_whole_or_in_chunks(web):
    text = json.dumps(GEMM).encode()
    with contextlib.closing(HTTPConnection(web.http_address, timeout=60)) as connection:
        ports = set()
        for body in [text, iter([text[:9], text[9:]]), b"\xef\xbb\xbf" + text] + [text] * 200:
            headers = {"Content-Type": "Application/JSON; charset=utf-8"}
            assert send(connection, "Gemm", body, headers).json["y"]["floats"] == [12, 34, 56]
            ports.add(connection.sock.getsockname())
    assert len(ports) == 1


def test_a_body_past_the_limit_is_refused_before_it_is_read(web):
    with open_socket(web) as link:
        link.sendall(head("Gemm", 1 << 40))
        assert link.recv(4096).startswith(b"HTTP/1.1 429")
    for body in (b" " * 9 * MIB, iter([b" " * MIB] * 9)):
        assert_fails(post(web, "Gemm", body), 429, "RESOURCE_EXHAUSTED", "--max-message-bytes")
    many_parts = b'{"sources": [' + b"{}," * 500_000 + b"{}]}"
    assert_fails(post(web, "Quantize", many_parts), 429, "RESOURCE_EXHAUSTED")
    eventually(lambda: web.metric("quantd_request_bytes") == 0)


def test_a_slow_sender_or_reader_holds_only_the_memory_that_its_bytes_take(web):
    with open_socket(web) as link:
        link.sendall(head("Gemm", 4 * MIB) + b"{")
        eventually(lambda: web.metric("quantd_request_bytes") == 4 * MIB)
    text = json.dumps(outer_product()).encode()
    with open_socket(web) as link:
        link.sendall(head("Gemm", len(text)) + text)
        size = int(re.search(rb"Content-Length: (\d+)", link.recv(1024))[1])
        eventually(lambda: web.metric("quantd_request_bytes") in (size, 0))  # 0 if all has left.
    eventually(lambda: web.metric("quantd_request_bytes") == 0)


# What a web page can make a browser send.


@pytest.mark.parametrize(
    "kind",
    [None, "text/plain", "application/x-www-form-urlencoded", "text/plain; application/json"],
)
def test_a_body_of_another_type_than_json_is_refused(web, kind):
    reply = post(web, "CreateWeight", {"blocks": [MATRIX]}, Content_Type=kind)
    assert_fails(reply, 415, "INVALID_ARGUMENT", "Content-Type: application/json")
    assert web.metric("quantd_weights") == 0


@pytest.mark.parametrize("verb", ["GET", "OPTIONS"])
def test_no_other_origin_is_given_leave(web, verb):
    asking = {"Origin": "http://page.test", "Access_Control_Request_Method": "POST"}
    reply = post(web, "ListWeights", verb=verb, **asking)
    assert_fails(reply, 405, "UNIMPLEMENTED", "use POST")
    assert not [key for key in reply.headers if key.lower().startswith("access-control")]


def test_only_a_host_that_names_the_daemon_is_served(web):
    for host in ("localhost", "LOCALHOST:1", "127.0.0.2:80", "[::1]", "[::1]:80", "quantd.test:8"):
        assert call(web, "ListWeights", Host=host) == {}
    for host in ("page.test:80", "localhost.page.test", "127.0.0.1.page.test", "0.0.0.0:80", ""):
        assert_fails(post(web, "ListWeights", Host=host), 403, "PERMISSION_DENIED", "--http-hosts")


@pytest.mark.parametrize(
    "start",
    [
        f"POST {SERVICE}/Gemm HTTP/1.1\r\nContent-Type: text/plain",
        f"POST {SERVICE}/Gemm HTTP/1.1\r\nCookie: {'a' * 9000}",
        f"HEAD {SERVICE}/Gemm HTTP/1.1\r\nCookie: {'a' * 9000}",
        "POST /?a?b?c HTTP/1.1 x",
    ],
    ids=["refused", "long line", "head", "bad target"],
)
def test_a_request_inside_the_body_of_a_refused_one_is_not_served(web, start):
    create = json.dumps({"blocks": [MATRIX]}).encode()
    inner = head("CreateWeight", len(create)) + create
    outer = f"{start}\r\nHost: page.test\r\nContent-Length: {len(inner)}\r\n\r\n".encode()
    with open_socket(web) as link, contextlib.suppress(ConnectionError):
        link.sendall(outer)
        assert link.recv(4096).startswith(b"HTTP/1.1 4")
        link.settimeout(0.2)
        for _ in range(4):  # The server may drop what it has read ahead, or skip the body.
            link.sendall(inner)
            with contextlib.suppress(TimeoutError):
                assert b"200 OK" not in link.recv(65536)
    assert web.metric("quantd_weights") == 0


# Tokens, TLS and limits.


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("h")
    (folder / "tokens").write_text(
        f"read-write {A} name=a prefix=a/ max-buffer-bytes=8 max-weight-bytes=12\n"
        f"read-write {B} name=b\nread-only {READER}\n"
    )
    flags = ["--devices", "cpu", "--token-file", folder / "tokens", "--log-format", "json"]
    with Daemon(*HTTP, *flags, log=folder / "log") as daemon:
        yield daemon


def test_idle_connections_of_one_caller_leave_room_for_another(tmp_path):
    (tokens := tmp_path / "tokens").write_text(f"read-write {A} name=a\nread-write {B} name=b")
    flags = ["--devices", "cpu", "--token-file", tokens, "--max-streams", "8"]
    with Daemon(*HTTP, *flags) as daemon, contextlib.ExitStack() as kept:
        links = [HTTPConnection(daemon.http_address, timeout=60) for _ in range(5)]
        statuses = []
        for link in [*links, links[0]]:
            kept.callback(link.close)
            statuses.append(send(link, "Gemm", GEMM, {"Authorization": f"Bearer {A}"}).status)
        assert statuses == [200, 200, 200, 200, 429, 200]
        assert call(daemon, "Gemm", GEMM, token=B)["y"]["floats"] == [12, 34, 56]


def test_a_token_is_wanted_before_the_body_is_read(guarded):
    for token in (None, A + "0"):
        reply = post(guarded, "Gemm", b"no JSON", token)
        assert_fails(reply, 401, "UNAUTHENTICATED", "token")
        assert reply.headers["WWW-Authenticate"] == "Bearer"
    assert call(guarded, "Gemm", GEMM, token=READER)["y"]["floats"] == [12, 34, 56]
    reply = post(guarded, "CreateWeight", {"blocks": [MATRIX]}, READER)
    assert_fails(reply, 403, "PERMISSION_DENIED", "read-only")


def test_a_token_keeps_to_its_prefix_and_its_limits_and_its_changes_are_logged(guarded):
    def create(token, name):
        body = {"blocks": [MATRIX], "options": {"name": name}}
        return post(guarded, "CreateWeight", body, token)

    foreign, own = create(B, "b/w").json["weight"], create(A, "a/w").json["weight"]
    assert call(guarded, "ListWeights", token=A) == {"weights": [own]}
    for method in ("GetWeight", "Dequantize", "Pack", "Gemm", "DeleteWeight"):
        rest = {"x": X} if method == "Gemm" else {}
        by_name, by_id = ({"weight": {key: foreign[key]}, **rest} for key in ("name", "id"))
        assert_fails(post(guarded, method, by_name, A), 403, "PERMISSION_DENIED", "a/")
        assert_fails(post(guarded, method, by_id, A), 404, "NOT_FOUND")
    assert_fails(create(A, "b/w"), 403, "PERMISSION_DENIED")
    assert_fails(create(A, "a/more"), 429, "RESOURCE_EXHAUSTED", "its max-weight-bytes")
    reply = post(guarded, "CreateBuffer", {"sizeBytes": 9}, A)
    assert_fails(reply, 429, "RESOURCE_EXHAUSTED", "its max-buffer-bytes")
    assert call(guarded, "GetWeight", {"weight": {"name": "b/w"}}, token=B)["weight"] == foreign
    lines = guarded.events("weight_created", "weight_replaced", "weight_deleted")
    assert [(line["caller"], line["peer"][:14]) for line in lines] == [
        (caller, "http:127.0.0.1") for caller in "ba"
    ]


def over_tls(daemon, pem, trusted, own=None):
    """Whether a call succeeds."""
    context = ssl.create_default_context(cafile=pem / f"{trusted}.crt")
    if own:
        context.load_cert_chain(pem / f"{own}.crt", pem / f"{own}.key")
    with contextlib.closing(HTTPConnection("quantd.test")) as connection:
        try:
            connection.sock = context.wrap_socket(
                open_socket(daemon), server_hostname="quantd.test"
            )
            return send(connection, "Gemm", GEMM).status == 200
        except OSError:
            return False


def test_tls_is_that_of_grpc_and_follows_its_files(pem, tmp_path):
    def install(name, source):
        rewrite(tmp_path / name, (pem / source).read_text())

    files = {"tls-cert": "server.crt", "tls-key": "server.key", "tls-client-ca": "client.crt"}
    for name, source in files.items():
        install(name, source)
    with Daemon(*HTTP, "--devices=cpu", *(f"--{flag}={tmp_path / flag}" for flag in files)) as web:
        assert over_tls(web, pem, "server", "client")
        assert not over_tls(web, pem, "server", "stranger")
        assert not over_tls(web, pem, "server")
        with pytest.raises((OSError, HTTPException)):
            post(web, "Gemm", GEMM)
        install("tls-cert", "renewed.crt")
        install("tls-key", "renewed.key")
        install("tls-client-ca", "stranger.crt")
        eventually(lambda: over_tls(web, pem, "renewed", "stranger"))
        assert not over_tls(web, pem, "renewed", "client")
        rewrite(tmp_path / "tls-client-ca", "")
        eventually(lambda: not over_tls(web, pem, "renewed", "stranger"))


def test_a_waiting_call_ends_with_its_timeout_its_caller_or_a_full_queue(tmp_path):
    text = json.dumps(GEMM).encode()
    with Puppet(tmp_path, *HTTP, "--max-queue=1") as web, ThreadPoolExecutor(1) as pool:
        with web.held():
            first = pool.submit(call, web, "Gemm", GEMM)
            eventually(lambda: web.metric("quantd_queue_depth") == 1)
            assert_fails(post(web, "Gemm", GEMM, Grpc_Timeout="50m"), 504, "DEADLINE_EXCEEDED")
            with open_socket(web) as link:
                link.sendall(head("Gemm", len(text)) + text)
                eventually(lambda: web.metric("quantd_queue_depth") == 2)
                assert_fails(post(web, "Gemm", GEMM), 429, "RESOURCE_EXHAUSTED", "--max-queue")
            eventually(lambda: web.metric("quantd_calls_total", status="CANCELLED") == 1)
        assert first.result()["y"]["floats"] == [12, 34, 56]


def test_a_caller_who_stalls_is_cut_off_and_holds_up_nobody():
    with (
        Daemon(*HTTP, "--devices=cpu", "--stall-timeout=1") as web,
        contextlib.ExitStack() as links,
    ):
        for _ in range(40):
            links.enter_context(open_socket(web)).sendall(head("Gemm", 100) + b"{")
        assert call(web, "Gemm", GEMM)["y"]["floats"] == [12, 34, 56]
        eventually(lambda: web.metric("quantd_stalled_streams_total") == 40)
        eventually(lambda: web.metric("quantd_open_streams") == 0)


def test_a_drain_lets_a_running_call_finish_and_refuses_new_ones(tmp_path):
    with Puppet(tmp_path, *HTTP) as web, ThreadPoolExecutor(1) as pool:
        with web.held():
            running = pool.submit(call, web, "Gemm", GEMM)
            eventually(lambda: web.metric("quantd_queue_depth") == 1)
            web.process.terminate()
            eventually(lambda: "draining" in web.get("/readyz")[1])
            assert_fails(post(web, "ListWeights"), 503, "UNAVAILABLE", "shutting down")
        assert running.result()["y"]["floats"] == [12, 34, 56]


def test_the_port_is_closed_by_default_and_a_bad_address_stops_the_start(daemon, web):
    assert daemon.http_address is None
    assert "--allow-unauthenticated" in refusal_to_start("--http-listen", "0.0.0.0:0")
    for address in (web.http_address, "unix:/a", "nowhere"):
        assert "--http-listen" in refusal_to_start("--http-listen", address)


def test_a_private_daemon_does_not_take_the_port_of_a_shared_one(web, monkeypatch):
    monkeypatch.setenv("QUANTD_HTTP_LISTEN", web.http_address)
    with quantd.local("cpu") as client:
        assert client.list_weights() == []


def test_large_tensors_give_the_same_bits_as_over_grpc_in_both_forms(web, client, rng):
    w = rng.integers(0, 1 << 32, (40, 64), dtype="u4").view("f4")
    w = np.where(np.isfinite(w), w, 0) * np.float32(2.0**-10)
    x = rng.normal(size=(9, 64)).astype("f4")
    x[0], x[1, 0], x[2, 0], x[3, 0] = 0, 3e38, -3e38, 1e-45
    sources = [{"shape": w.shape, "floats": w.ravel().tolist()}]
    name = 'a \\"data":"' + "A" * 400 + "\\"  # Text that looks like a tensor's stays text.
    request = {"sources": sources, "scheme": {"name": "fp8"}, "keep": {"name": name}}
    assert call(web, "Quantize", json.dumps(request, indent=1))["weight"]["name"] == name
    expected = client.gemm(x, client.quantize(w, "fp8"))
    assert {np.inf, -np.inf} <= set(expected.ravel())

    floats = {"shape": x.shape, "floats": x.ravel().tolist()}
    y = call(web, "Gemm", {"x": floats, "weight": {"name": name}})["y"]["floats"]
    np.testing.assert_array_equal(np.array(y, "f8").astype("f4"), expected.ravel())
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        data = {"dtype": "DATA_TYPE_FLOAT32", "shape": x.shape, "data": encode(x).decode()}
        y = call(web, "Gemm", {"x": data, "weight": {"name": name}})["y"]["data"]
        assert base64.b64decode(y) == expected.tobytes()
    call(web, "DeleteWeight", {"weight": {"name": name}})


@pytest.mark.parametrize("last", ["nan", ".5", "5.e1", "05", "1e39", "0x1", "1 1", '"one"'])
def test_a_long_list_of_floats_is_refused_as_a_short_one_is(web, last):
    for count in (1, 1000):
        body = json.dumps({"x": {"shape": [count + 1], "floats": [1] * count + ["LAST"]}})
        reply = post(web, "Gemm", body.replace('"LAST"', last))
        assert_fails(reply, 400, "INVALID_ARGUMENT", "the body is no GemmRequest")


def test_long_elements_outside_a_tensor_are_refused_by_their_name(web):
    reply = post(web, "Gemm", {"weight": {"floats": [1] * 1000}})
    assert_fails(reply, 400, "INVALID_ARGUMENT", "floats")
