"""Who may call: addresses, tokens and TLS."""

import os
import shutil
import subprocess
import time

import numpy as np
import pytest

import quantd
import raw
from checks import assert_serves, eventually, fails, refused, rpc_fails
from daemons import Daemon, refusal_to_start, rewrite
from quantd.v1 import service_pb2 as api

READER, WRITER, NEWCOMER = (f"{name}-0123456789abcdef" for name in ("reader", "writer", "newcomer"))


def quantctl(daemon, *arguments, **variables):
    command = ["quantctl", "--server", daemon.address, "--retries", "0", *arguments, "ls"]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def connects(daemon, **options):
    try:
        quantd.connect(daemon.address, connect_timeout=0.5, **options).close()
    except quantd.Error:
        return False
    return True


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0"])
def test_listening_beyond_loopback_without_credentials_takes_a_flag(address):
    assert "--allow-unauthenticated" in refusal_to_start("--listen", address)


@pytest.fixture
def guarded(tmp_path_factory):
    """A daemon that wants tokens. None of them may reach its log."""
    folder = tmp_path_factory.mktemp("s")
    tokens, log = folder / "tokens", folder / "log"
    tokens.write_text(f"# Comment\r\n\r\nread-only {READER}  # CI\r\n read-write\t{WRITER}")
    flags = ["--devices", "cpu", "--token-file", tokens, "--local-socket", folder / "local"]
    with Daemon(*flags, "--log-level", "debug", log=log) as daemon:
        daemon.tokens, daemon.local_socket = tokens, folder / "local"
        yield daemon
    assert "0123456789abcdef" not in log.read_text()


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_wants_a_token_and_short_requests(guarded, version):
    ask = guarded.channel.stream_stream(
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
    )
    token, list_services = [("authorization", f"Bearer {READER}")], b"\x3a\x00"
    services, file, unknown = ask(
        iter([list_services, b"\x22\x10quantd.v1.Tensor", b"\x22\x01x"]), metadata=token
    )
    assert b"quantd.v1.QuantService" in services
    assert b"quantd/v1/tensor.proto" in file
    assert b"no such file or symbol" in unknown
    with rpc_fails("UNAUTHENTICATED", "token"):
        list(ask(iter([list_services])))
    with rpc_fails("INVALID_ARGUMENT", "4096 bytes"):
        list(ask(iter([list_services * 4096]), metadata=token))


def test_every_method_wants_a_token_before_it_parses_but_health_does_not(guarded):
    for method in api.DESCRIPTOR.services_by_name["QuantService"].methods:
        call = guarded.channel.stream_stream(f"/quantd.v1.QuantService/{method.name}")
        for shown in (None, "Bearer " + WRITER[:-1], "Bearer " + WRITER + "0", WRITER):
            with rpc_fails("UNAUTHENTICATED", "token"):
                list(call(iter([b"\xff"]), metadata=[("authorization", shown)] if shown else []))
    with fails("UNAUTHENTICATED", "token_file"):
        quantd.connect(guarded.address)
    assert guarded.is_serving()
    assert guarded.get("/readyz") == (200, "serving\n")


def test_a_read_only_token_computes_but_changes_no_weight(guarded):
    with (
        quantd.connect(guarded.address, token=WRITER) as writer,
        quantd.connect(guarded.address, token=READER) as reader,
    ):
        q = reader.quantize(np.ones((1100, 1024), np.float32), "w16a16")
        weight = writer.put(q, name="w")
        assert reader.gemm(np.ones(1024), "w")[0] == 1024
        with fails("PERMISSION_DENIED", "read-only"):
            reader.put(q, name="w")
        with fails("PERMISSION_DENIED"):
            reader.delete(weight)
        keep = api.QuantizeRequest(sources=[raw.floats([[1]])], scheme={"name": "w16a16"}, keep={})
        with rpc_fails("PERMISSION_DENIED"):
            guarded.stub.Quantize(keep, metadata=[("authorization", f"bearer {READER}")])
        assert reader.list_weights() == [weight]


def test_a_withdrawn_token_stops_working_on_open_streams_and_links_too(guarded):
    with (
        quantd.connect(guarded.address, token=WRITER) as remote,
        quantd.connect(guarded.address, token=WRITER, local_socket=guarded.local_socket) as local,
    ):
        weight = remote.put(remote.quantize([[3]], "w16a16"))
        assert remote.gemm([2], weight) == local.gemm([2], weight) == 6
        old = [("authorization", f"Bearer {WRITER}")]
        buffer = guarded.stub.CreateBuffer(api.CreateBufferRequest(size_bytes=1), metadata=old)

        def chunks():
            eventually(lambda: guarded.metric("quantd_running_calls") == 1)
            rewrite(guarded.tokens, f"read-write {NEWCOMER}\n")
            eventually(lambda: connects(guarded, token=NEWCOMER))
            yield api.WriteBufferRequest(id=buffer.id, data=b"a")

        with rpc_fails("UNAUTHENTICATED"):
            guarded.stub.WriteBuffer(chunks(), metadata=old)
        for client in (remote, local):
            with fails("UNAUTHENTICATED"):
                client.gemm([2], weight)


@pytest.mark.parametrize(
    "text", ["", f"\ufeff# read-write {WRITER}\r\n", f"// read-write {WRITER}", None]
)
def test_the_last_token_can_be_withdrawn_and_another_added(guarded, text):
    guarded.tokens.unlink() if text is None else rewrite(guarded.tokens, text)
    eventually(lambda: not connects(guarded, token=WRITER))
    assert not connects(guarded)
    rewrite(guarded.tokens, f"read-write {NEWCOMER}\n")
    eventually(lambda: connects(guarded, token=NEWCOMER))


def test_a_wrong_line_keeps_no_token_from_being_withdrawn(guarded):
    rewrite(guarded.tokens, f"read-only {READER}\nread-write short\n")
    eventually(lambda: not connects(guarded, token=WRITER))
    assert connects(guarded, token=READER)


def test_a_file_that_is_no_token_file_leaves_the_old_tokens_in_force(guarded):
    rewrite(guarded.tokens, f"{NEWCOMER}\n")
    eventually(lambda: guarded.metric("quantd_credential_reload_failures_total") == 1)
    assert connects(guarded, token=READER)
    assert not connects(guarded, token=NEWCOMER)


def test_clients_take_a_token_from_a_file_that_changes(guarded, tmp_path):
    (mine := tmp_path / "token").write_text(READER + "\n")
    assert quantctl(guarded, "--token-file", mine).returncode == 0
    assert quantctl(guarded, QUANTD_CLIENT_TOKEN=READER).returncode == 0
    assert "--token-file" in quantctl(guarded).stderr
    with quantd.connect(guarded.address, token_file=mine) as client:
        mine.write_text(WRITER)
        time.sleep(1.1)
        client.put(client.quantize([[3]], "w16a16"))
    with refused("token"):
        quantd.connect(guarded.address, token="two words")


@pytest.mark.parametrize(
    ("text", "word"),
    [("", "no token"), ("admin " + WRITER, "line 1"), ("\nread-only short", "line 2")],
)
def test_a_bad_token_file_stops_the_start_and_is_not_quoted(tmp_path, text, word):
    (path := tmp_path / "tokens").write_text(text)
    said = refusal_to_start("--token-file", path)
    assert word in said
    assert WRITER not in said


def trusting(pem, name):
    return {"tls_ca": pem / f"{name}.crt", "tls_server_name": "quantd.test"}


def test_mutual_tls_admits_only_known_certificates(pem):
    flags = ["--tls-cert", pem / "server.crt", "--tls-key", pem / "server.key"]
    with Daemon("--devices", "cpu", *flags, "--tls-client-ca", pem / "client.crt") as daemon:
        for name, admitted in [("client", True), ("stranger", False)]:
            own = {"tls_cert": pem / f"{name}.crt", "tls_key": pem / f"{name}.key"}
            options = own | trusting(pem, "server")
            arguments = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
            assert (quantctl(daemon, *arguments).returncode == 0) == admitted
            if admitted:
                with quantd.connect(daemon.address, **options) as client:
                    assert_serves(client)
            else:
                assert not connects(daemon, **options)
        assert not connects(daemon, **trusting(pem, "server"))
        assert not connects(daemon)
        assert daemon.get("/readyz")[0] == 200


def test_the_last_authority_can_be_withdrawn(pem, tmp_path):
    authorities = shutil.copy(pem / "client.crt", tmp_path)
    flags = ["--tls-cert", pem / "server.crt", "--tls-key", pem / "server.key"]
    own = {"tls_cert": pem / "client.crt", "tls_key": pem / "client.key"} | trusting(pem, "server")
    with Daemon("--devices", "cpu", *flags, "--tls-client-ca", authorities) as daemon:
        rewrite(tmp_path / "client.crt", "")
        eventually(lambda: not connects(daemon, **own))
        rewrite(tmp_path / "client.crt", (pem / "client.crt").read_text())
        eventually(lambda: connects(daemon, **own))


def test_a_failure_of_tls_names_the_option_that_mends_it(pem, daemon):
    def expect(server, options, flag, keyword):
        arguments = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
        said = quantctl(server, *arguments).stderr
        assert flag in said
        assert "start one" not in said
        with fails("UNAVAILABLE", keyword):
            quantd.connect(server.address, connect_timeout=1, **options)

    flags = ["--tls-cert", pem / "server.crt", "--tls-key", pem / "server.key"]
    with Daemon("--devices", "cpu", *flags, "--tls-client-ca", pem / "client.crt") as secure:
        expect(secure, {}, "(--tls)", "tls=True")
        expect(secure, trusting(pem, "stranger"), "trusted authority", "trusted authority")
        expect(secure, {"tls_ca": pem / "server.crt"}, "--tls-server-name", "tls_server_name")
        expect(secure, trusting(pem, "server"), "--tls-cert", "tls_cert")
    expect(daemon, trusting(pem, "server"), "does not speak TLS", "does not speak TLS")


def test_a_renewed_certificate_is_taken_up_once_its_key_has_come_too(pem, tmp_path):
    def install(name, kind):
        rewrite(tmp_path / kind, (pem / f"{name}.{kind}").read_text())

    def expiry():
        return daemon.metric("quantd_tls_certificate_expiry_timestamp_seconds")

    install("server", "crt")
    install("server", "key")
    flags = ["--devices", "cpu", "--tls-cert", tmp_path / "crt", "--tls-key", tmp_path / "key"]
    with Daemon(*flags) as daemon, quantd.connect(daemon.address, **trusting(pem, "server")) as old:
        first = expiry()
        assert first == pytest.approx(time.time() + 86400, abs=3600)
        install("renewed", "crt")
        eventually(lambda: daemon.metric("quantd_credential_reload_failures_total") == 1)
        quantd.connect(daemon.address, **trusting(pem, "server")).close()
        install("renewed", "key")
        eventually(lambda: expiry() > first + 80000)
        quantd.connect(daemon.address, **trusting(pem, "renewed")).close()
        assert not connects(daemon, **trusting(pem, "server"))
        assert_serves(old)


def test_unusable_tls_files_stop_the_start_by_name(pem):
    def said(cert, key, *more):
        return refusal_to_start("--tls-cert", pem / cert, "--tls-key", pem / key, *more)

    assert "--tls-key is not the key" in said("server.crt", "client.key")
    assert "--tls-cert holds no" in said("server.key", "server.key")
    assert "absent" in said("server.crt", "absent")
    assert "--tls-client-ca" in said("server.crt", "server.key", "--tls-client-ca", __file__)
    assert "--tls-key" in refusal_to_start("--tls-cert", pem / "server.crt")
    assert "needs TLS" in refusal_to_start("--tls-client-ca", pem / "client.crt")
