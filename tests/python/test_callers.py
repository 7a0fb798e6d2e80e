"""Callers who share a daemon: their names, prefixes and limits, and the log of their changes."""

import contextlib
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors

import quantd
import raw
from checks import assert_serves, eventually, fails, rpc_fails
from daemons import Daemon, Puppet, refusal_to_start, rewrite
from models import run
from quantd.v1 import service_pb2 as api
from samples import ROOT

MIB = 1 << 20
A, B, ADMIN = (f"{name}-0123456789abcdef" for name in ("a", "b", "admin"))
CHANGES = ("weight_created", "weight_replaced", "weight_deleted")


@contextlib.contextmanager
def shared(folder, options_of_a, *flags, puppet=False):
    """A daemon with the raw stubs `a`, `b` and `admin`. The last has a plain token."""
    tokens, link = folder / "tokens", folder / "local"
    tokens.write_text(
        f"read-write {A} {options_of_a}\nread-write {B} name=b prefix=b/\nread-write {ADMIN}\n"
    )
    flags = ["--token-file", tokens, "--local-socket", link, "--log-format", "json", *flags]
    log = folder / "log"
    with Puppet(folder, *flags, log=log) if puppet else Daemon(*flags, log=log) as daemon:
        daemon.tokens, daemon.link = tokens, link
        daemon.a, daemon.b, daemon.admin = (
            raw.StubWithToken(daemon.channel, token) for token in (A, B, ADMIN)
        )
        yield daemon
    assert "0123456789abcdef" not in log.read_text()


@pytest.fixture
def folder(tmp_path_factory):
    """Short enough for a socket."""
    return tmp_path_factory.mktemp("c")


@pytest.fixture(params=["memory", "store"])
def keeping(request, folder):
    """The flags of a daemon that keeps its weights in either way."""
    return ["--devices", "cpu", *(["--store", folder / "store"] * (request.param == "store"))]


def of_size(mebibytes):
    codes = np.ones((512 * mebibytes, 1024), np.float16)
    return quantd.Quantized(scheme="w16a16", shape=codes.shape, codes=codes)


def until_refused(call, *words):
    """Returns what the calls before the refusal gave."""
    results = []
    with rpc_fails("RESOURCE_EXHAUSTED", *words):
        for _ in range(200):
            results.append(call())
    return results


# Prefixes.


@pytest.fixture(scope="module", params=["memory", "store"])
def teams(request, tmp_path_factory):
    """`own` are the weights of a. It may use none of `foreign`."""
    folder = tmp_path_factory.mktemp("t")
    flags = ["--share-weights", *(["--store", folder / "store"] * (request.param == "store"))]
    with shared(folder, "name=a prefix=a/", *flags, puppet=True) as daemon:
        daemon.own = [raw.create_weight(daemon.a, name="a/w"), raw.create_weight(daemon.a)]
        daemon.foreign = [
            raw.create_weight(daemon.b, name="b/w", request_id="once"),
            raw.create_weight(daemon.b),
            raw.create_weight(daemon.admin, name="a"),
            raw.create_weight(daemon.admin),
        ]
        yield daemon
        listed = daemon.admin.ListWeights(api.ListWeightsRequest()).weights
        assert {w.id for w in listed} == {w.id for w in daemon.own + daemon.foreign}


def forbidden(teams):
    """Yields references that a may not use, with their status. Absent weights get the same."""
    for weight_id in [weight.id for weight in teams.foreign] + ["0" * 32]:
        yield {"id": weight_id}, "NOT_FOUND"
    for name in ("b/w", "a", "b/absent"):
        yield {"name": name}, "PERMISSION_DENIED"


X = raw.floats([[10, 1]])
USES = {
    "get": lambda stub, ref: stub.GetWeight(api.GetWeightRequest(weight=ref)),
    "fetch": lambda stub, ref: stub.GetWeight(
        api.GetWeightRequest(weight=ref, include_tensors=True)
    ),
    "dequantize": lambda stub, ref: stub.Dequantize(api.DequantizeRequest(weight=ref)),
    "gemm": lambda stub, ref: stub.Gemm(api.GemmRequest(x=X, weight=ref)),
    "chain": lambda stub, ref: stub.Gemm(
        api.GemmRequest(x=X, chain={"layers": [{"weights": [{"name": "a/w"}, ref]}]})
    ),
}
ENDS = {
    "pack": lambda stub, ref: stub.Pack(api.PackRequest(weight=ref, layout="gptq")),
    "delete": lambda stub, ref: stub.DeleteWeight(api.DeleteWeightRequest(weight=ref)),
}


@pytest.mark.parametrize("use", (USES | ENDS).values(), ids=USES | ENDS)
def test_no_unary_call_reaches_a_weight_outside_the_prefix(teams, use):
    for ref, code in forbidden(teams):
        with rpc_fails(code, *ref.values()):
            use(teams.a, ref)


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_caller_uses_its_own_weights_by_name_and_by_id(teams, use):
    for ref in ({"name": "a/w"}, *({"id": weight.id} for weight in teams.own)):
        assert use(teams.a, ref).ByteSize() > 0


def test_no_request_on_a_stream_reaches_a_weight_outside_the_prefix(teams):
    with raw.GemmStream(teams.a) as stream:
        for ref, code in forbidden(teams):
            failure = stream.call(api.GemmRequest(x=X, weight=ref)).failure
            assert quantd._errors.status_code(failure.code).name == code
        assert stream.call(raw.on_weight(teams.own[1])).gemm.y.floats == [12, 34, 56]


def test_neither_the_local_path_nor_attach_reaches_a_weight_outside_the_prefix(teams):
    with quantd.connect(teams.address, token=ADMIN) as admin:
        handles = [admin.get(weight.id) for weight in teams.foreign]
    with quantd.connect(teams.address, token=A, local_socket=teams.link) as client:
        keys = [(*ref.values(), code) for ref, code in forbidden(teams)]
        for key, code in keys + [(handle, "NOT_FOUND") for handle in handles]:
            with fails(code):
                client.gemm([10, 1], key)
            with fails(code):
                client.attach(key, "cpu")
        for key in ("a/w", *(weight.id for weight in teams.own)):
            assert client.gemm([10, 1], key).tolist() == [12, 34, 56]
            y = client.attach(key, "cpu").gemm(np.float32([10, 1]))
            assert y.tolist() == [12, 34, 56]
    for status in ("OK", "NOT_FOUND", "PERMISSION_DENIED"):
        assert teams.metric("quantd_calls_total", rpc="LocalGemm", caller="a", status=status)


def test_a_weight_outside_the_prefix_cannot_be_mapped(teams):
    requests = [f"quantd-map-1 puppet {w.id} {A}" for w in teams.own + teams.foreign]
    assert [code for code, _ in raw.ask(teams, *requests)] == [0, 0, 5, 5, 5, 5]


@pytest.mark.parametrize("page_size", [0, 1])
def test_a_list_shows_only_what_the_caller_may_use(teams, page_size):
    ids, request = [], api.ListWeightsRequest(page_size=page_size)
    while not ids or request.page_token:
        page = teams.a.ListWeights(request)
        ids += [weight.id for weight in page.weights]
        request.page_token = page.next_page_token
    assert ids == sorted(weight.id for weight in teams.own)


def test_no_create_takes_a_name_outside_the_prefix(teams):
    for options in ({"name": "b/w"}, {"name": "b/w", "replaces": ""}, {"name": "new"}):
        with rpc_fails("PERMISSION_DENIED", "options.name", '"a/"'):
            raw.create_weight(teams.a, **options)
        keep = api.QuantizeRequest(sources=[X], scheme={"name": "w16a16"}, keep=options)
        with rpc_fails("PERMISSION_DENIED", "keep.name"):
            teams.a.Quantize(keep)


def test_repeating_anothers_request_id_does_not_give_its_weight(teams):
    made = raw.create_weight(teams.a, request_id="once")
    assert made.id != teams.foreign[0].id
    assert raw.create_weight(teams.a, request_id="once").id == made.id
    ENDS["delete"](teams.a, {"id": made.id})


def test_a_buffer_is_of_no_use_to_another_caller(teams):
    data = np.float32([10, 1]).tobytes()
    raw.write(teams.b, buffer := raw.create_buffer(teams.b, 8), 0, data)
    for stub in (teams.a, teams.admin):
        with rpc_fails("ABORTED"):
            raw.read(stub, buffer)
        with rpc_fails("ABORTED"):
            raw.write(stub, buffer, 0, bytes(8))
        with rpc_fails("ABORTED"):
            raw.gemm(stub, x=raw.in_buffer(buffer, [1, 2]))
        raw.delete_buffer(stub, buffer)
    assert raw.read(teams.b, buffer) == data


def test_quantctl_keeps_to_the_prefix(teams):
    def quantctl(*words, status=0):
        command = ["quantctl", "--server", teams.address, *words]
        return run(*command, status=status, QUANTD_CLIENT_TOKEN=A)

    assert set(re.findall(r"[0-9a-f]{32}", quantctl("ls"))) == {w.id for w in teams.own}
    for key in ("b/w", teams.foreign[1].id):
        assert "may use only names" in quantctl("rm", key, status=1)


def test_a_changed_prefix_holds_on_a_stream_that_is_open(folder):
    with shared(folder, "name=a prefix=a/", "--devices", "cpu") as daemon:
        request = raw.on_weight(raw.create_weight(daemon.a, name="a/w"))
        with raw.GemmStream(daemon.a) as stream:
            assert stream.call(request).HasField("gemm")
            rewrite(daemon.tokens, f"read-write {A} name=a prefix=c/\n")
            eventually(lambda: stream.call(request).failure.code == 5)


# Limits.


@pytest.mark.parametrize(
    ("options", "words", "count"),
    [("name=a max-buffer-bytes=3MiB", "its max-buffer-bytes", 3), ("name=a", "half", 8)],
)
def test_a_flood_of_buffers_is_refused_while_another_caller_goes_on(folder, options, words, count):
    with shared(folder, options, "--devices", "cpu", "--max-buffer-bytes", "16MiB") as daemon:
        buffers = until_refused(lambda: raw.create_buffer(daemon.a, MIB), "caller a", words)
        assert len(buffers) == count
        assert daemon.metric("quantd_caller_buffer_bytes", caller="a") == count * MIB
        with rpc_fails("RESOURCE_EXHAUSTED", words):
            raw.gemm(daemon.a, delivery="DELIVERY_BUFFER")
        assert raw.write(daemon.b, raw.create_buffer(daemon.b, 4 * MIB), 0, b"b") == 1
        for buffer in buffers:
            raw.delete_buffer(daemon.a, buffer)
        assert raw.gemm(daemon.a, delivery="DELIVERY_BUFFER").y.buffer.id


def test_a_caller_may_have_half_of_the_buffers_and_weights_by_number(folder, keeping):
    with shared(folder, "name=a", *keeping, "--max-buffers=8", "--max-weights=8") as daemon:
        for stub, count in ((daemon.a, 4), (daemon.b, 2)):
            make_buffer, make_weight = (
                lambda stub=stub: raw.create_buffer(stub, 1),
                lambda stub=stub: raw.create_weight(stub),
            )
            assert len(until_refused(make_buffer, "half", "--max-buffers")) == count
            assert len(until_refused(make_weight, "half", "--max-weights")) == count


def test_a_flood_of_weights_is_refused_while_another_caller_goes_on(folder, keeping):
    with (
        shared(folder, "name=a max-weight-bytes=3MiB", *keeping) as daemon,
        quantd.connect(daemon.address, token=A) as a,
        quantd.connect(daemon.address, token=B) as b,
    ):

        def put(name):
            with contextlib.suppress(quantd.Error):
                return a.put(of_size(1), name)

        with ThreadPoolExecutor(8) as pool:
            flood = pool.map(put, map(str, range(16)))
            b.put(of_size(2), "b/w")
            made = [weight for weight in flood if weight]
        assert len(made) == 3
        assert daemon.metric("quantd_caller_weight_bytes", caller="a") == 3 * MIB
        with fails("RESOURCE_EXHAUSTED", "caller a", "3 MiB", "its max-weight-bytes"):
            a.quantize_and_put(np.ones((2, 2)), "w16a16")
        b.put(of_size(2), "b/more")
        a.put(of_size(1), made[0].name)  # A replacement takes no more room.
        a.delete(made[1])
        a.put(of_size(1), "again")
        assert daemon.metric("quantd_caller_weights", caller="a") == 3


@pytest.mark.parametrize("flag", ["--max-weight-bytes", "--device-budget"])
def test_without_a_limit_a_caller_gets_half_of_the_room_for_weights(folder, flag):
    with (
        shared(folder, "name=a", "--devices", "cpu", flag, "9MiB") as daemon,
        quantd.connect(daemon.address, token=A) as a,
        quantd.connect(daemon.address, token=B) as b,
    ):
        for _ in range(4):
            a.put(of_size(1))
        with fails("RESOURCE_EXHAUSTED", "half", flag):
            a.put(of_size(1))
        assert b.gemm(np.ones(1024), b.put(of_size(2)))[0] == 1024


def test_a_limit_on_weights_holds_across_the_daemons_of_a_store(folder, tmp_path_factory):
    options = "name=a max-weight-bytes=30"  # Two of raw's weights.
    flags = ["--devices", "cpu", "--store", folder / "store", "--store-refresh", "0"]
    with shared(folder, options, *flags) as first:
        weight = raw.create_weight(first.a)
        with shared(tmp_path_factory.mktemp("c"), options, *flags) as second:
            assert len(until_refused(lambda: raw.create_weight(second.a), "caller a")) == 1
            assert not until_refused(lambda: raw.create_weight(first.a), "caller a")
            ENDS["delete"](first.admin, {"id": weight.id})
            assert raw.create_weight(second.a).id


@pytest.mark.parametrize(
    ("options", "flag", "words", "admitted"),
    [
        ("name=a max-queue=2", "--max-queue=8", "its max-queue", 3),
        ("name=a", "--max-queue=8", "--max-queue", 5),
        ("name=a", "--max-calls=8", "--max-calls", 4),
        ("name=a", "--max-streams=8", "--max-streams", 4),
    ],
)
def test_a_flood_of_calls_is_refused_while_another_caller_goes_on(
    folder, options, flag, words, admitted
):
    with shared(folder, options, flag, puppet=True) as daemon:
        request = raw.on_weight(raw.create_weight(daemon.b))
        with daemon.held():
            calls = []
            for _ in range(admitted):
                calls.append(daemon.a.Gemm.future(request))
                eventually(lambda: daemon.metric("quantd_queue_depth") == len(calls))
            assert daemon.metric("quantd_caller_waiting_calls", caller="a") == admitted - 1
            for _ in range(20):
                with rpc_fails("RESOURCE_EXHAUSTED", "caller a", words):
                    daemon.a.Gemm(request)
            calls.append(daemon.b.Gemm.future(request))
            eventually(lambda: daemon.metric("quantd_queue_depth") == len(calls))
        assert all(call.result().y.floats == [12, 34, 56] for call in calls)
        assert daemon.a.Gemm(request).y.floats == [12, 34, 56]


def test_waiting_quantize_calls_leave_room_for_another_callers_weights(folder):
    with shared(folder, "name=a", "--max-weight-bytes=9MiB", puppet=True) as daemon:
        source = {"dtype": "DATA_TYPE_FLOAT16", "shape": [512, 1024], "data": bytes(MIB)}
        request = api.QuantizeRequest(sources=[source], scheme={"name": "w16a16"}, keep={})
        with daemon.held():
            calls = []
            for _ in range(4):
                calls.append(daemon.a.Quantize.future(request))
                eventually(lambda: daemon.metric("quantd_queue_depth") == len(calls))
            with rpc_fails("RESOURCE_EXHAUSTED", "caller a", "--max-weight-bytes"):
                daemon.a.Quantize(request, timeout=10)
            other = daemon.b.Quantize.future(request)
            eventually(lambda: daemon.metric("quantd_queue_depth") == len(calls) + 1)
        assert other.result()


def test_idle_streams_of_one_caller_leave_room_for_those_of_another(folder):
    with (
        shared(folder, "name=a", "--devices", "cpu", "--max-streams=16") as daemon,
        contextlib.ExitStack() as streams,
    ):
        request = raw.on_weight(raw.create_weight(daemon.b))

        def open_stream(stub):
            return streams.enter_context(raw.GemmStream(stub)).call(request)

        eventually(lambda: daemon.metric("quantd_open_streams") == 0)
        assert len(until_refused(lambda: open_stream(daemon.a), "caller a", "--max-streams")) == 6
        assert open_stream(daemon.b).HasField("gemm")
        assert daemon.a.Gemm(request).y.floats == [12, 34, 56]


def test_tokens_of_one_name_have_their_buffers_and_limits_in_common(folder):
    options = "name=a max-buffer-bytes=8"
    with shared(folder, options, "--devices", "cpu") as daemon:
        raw.write(daemon.a, buffer := raw.create_buffer(daemon.a, 8), 0, b"12345678")
        rewrite(daemon.tokens, f"read-write {B} {options}\n")
        eventually(lambda: daemon.events("reloaded"))
        assert raw.read(daemon.b, buffer) == b"12345678"
        assert not until_refused(lambda: raw.create_buffer(daemon.b, 1), "caller a")


# The log, the metrics and the file.


def test_every_change_is_logged_with_its_call_and_its_caller(folder, keeping):
    name = 'a/ "w" caller=b'
    with shared(folder, "name=a", *keeping) as daemon:
        for _ in range(2):
            first = raw.create_weight(daemon.a, name=name, request_id="once")
        keep = api.QuantizeRequest(sources=[X], scheme={"name": "w16a16"}, keep={"name": name})
        second = daemon.a.Quantize(keep).weight
        with rpc_fails("NOT_FOUND"):
            ENDS["delete"](daemon.b, {"id": second.id})
        ENDS["delete"](daemon.admin, {"id": second.id})
        lines = daemon.events(*CHANGES)
    assert [(line["event"], line["rpc"], line["caller"], line["id"]) for line in lines] == [
        ("weight_created", "CreateWeight", "a", first.id),
        ("weight_replaced", "Quantize", "a", second.id),
        ("weight_deleted", "DeleteWeight", "line:3", second.id),
    ]
    assert {line["name"] for line in lines} == {name}
    assert lines[1]["replaced_id"] == first.id


def test_a_flood_of_mistakes_hides_no_change_from_the_log(tmp_path):
    with (
        Daemon("--devices", "cpu", log=tmp_path / "log") as daemon,
        raw.GemmStream(daemon.stub) as stream,
    ):
        for _ in range(150):
            for _ in range(4):
                stream.call(api.GemmRequest())
            raw.create_weight(daemon.stub)
    log = (tmp_path / "log").read_text()
    assert log.count("INVALID_ARGUMENT") < 600
    assert len(re.findall(r"weight_created .*rpc=CreateWeight caller=anonymous ", log)) == 150


def test_metrics_are_split_by_caller(folder):
    with shared(folder, "name=a", "--devices", "cpu") as daemon:
        for stub, calls in ((daemon.a, 2), (daemon.b, 3), (daemon.admin, 1)):
            for _ in range(calls):
                raw.gemm(stub)
        for name in ("quantd_calls_total", "quantd_rpc_duration_seconds_count"):
            counts = {s.labels.get("caller"): s.value for s in daemon.scrape() if s.name == name}
            assert counts == {"a": 2, "b": 3, None: 1}
        assert daemon.metric("quantd_caller_kernel_seconds_total", caller="a") > 0
        metrics = set(re.findall(r"^# TYPE (\w+)", daemon.get("/metrics")[1], re.MULTILINE))
    if (manual := ROOT / "docs/daemon.md").exists():
        assert [name for name in metrics if f"`{name}`" not in manual.read_text()] == []


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"{A} name=a:b", 'name is "a:b"'),
        (f"{A} prefix=", 'prefix is ""'),
        (f'{A} prefix="a/"', "without quotes"),
        (f"{A} max-buffer-bytes=much", 'max-buffer-bytes is "much"'),
        (f"{A} max-weight-bytes=-1", 'max-weight-bytes is "-1"'),
        (f"{A} max-queue=1.5", 'max-queue is "1.5"'),
        (f"{A} name=a name=b", "name twice"),
        (f"{A} {B}", "no option"),
        ("prefix=a-very-long-prefix/", "in place of its token"),
        (f"{ADMIN} prefix=a/", "repeats an earlier token"),
    ],
)
def test_a_wrong_option_stops_the_start_and_is_named(tmp_path, line, words):
    (path := tmp_path / "tokens").write_text(f"read-write {ADMIN}\nread-write {line}\n")
    said = refusal_to_start("--token-file", path).replace('\\"', '"')
    assert "line 2" in said
    assert words in said
    assert "0123456789abcdef" not in said


def test_a_token_file_and_a_store_of_the_first_release_work_unchanged(tmp_path):
    hashed = "#" + ADMIN
    (tokens := tmp_path / "tokens").write_text(
        f"\ufeff# Tokens\r\nread-only {A} # name=a prefix=a/\r\nread-only {B}\n"
        f"read-write\t{B}\nread-write {hashed}"
    )
    store = shutil.copytree(ROOT / "tests/data/store_v1", tmp_path / "store")
    with safetensors.safe_open(ROOT / "tests/data/store_v1.safetensors", "np") as file:
        ids = set(file.keys()) - {"bias"}
    flags = ["--devices", "cpu", "--token-file", tokens, "--store", store, "--max-buffer-bytes=8"]
    with Daemon(*flags) as daemon:
        a, b, admin = (raw.StubWithToken(daemon.channel, token) for token in (A, B, hashed))
        assert {weight.id for weight in a.ListWeights(api.ListWeightsRequest()).weights} == ids
        with quantd.connect(daemon.address, token=A) as reader:
            assert_serves(reader)
            assert all(reader.dequantize(weight_id).size for weight_id in ids)
        # One plain token may take a whole limit, and pass its buffer to another.
        raw.write(b, buffer := raw.create_buffer(a, 8), 0, b"12345678")
        assert raw.read(admin, buffer) == b"12345678"
        ENDS["delete"](b, {"id": min(ids)})
        assert not [sample for sample in daemon.scrape() if "caller" in sample.labels]
