"""Kept weights: their ids, their biases, names that change hands, and damaged files."""

import dataclasses
import os
import resource
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import quantd
from checks import eventually, fails, refused
from daemons import Daemon
from proxies import proxy_of


def row(client, *values):
    return client.quantize([values], "w16a16")


def test_a_fetched_matrix_keeps_its_bias(client):
    q = client.fetch(client.put(row(client, 3), bias=[10]))
    copy = dataclasses.replace(q, codes=2 * q.codes)
    assert client.gemm([2], q) == client.gemm([2], client.put(q)) == 16
    assert client.gemm([2], client.put([copy, row(client, 1), q])).tolist() == [22, 2, 16]
    assert client.gemm([2], q, bias=[1]) == client.gemm([2], client.put(q, bias=[1])) == 7
    with refused("q[1].bias"):
        client.put([q, dataclasses.replace(q, bias=[1, 2])])


@pytest.mark.parametrize("name", [None, "w"])
def test_an_id_as_a_string_serves_wherever_a_name_does(client, name):
    key = client.put(row(client, 3), name).id
    assert client.get(key).id == key
    assert client.gemm([2], key) == client.gemm([2], [key])[0] == 6
    assert client.chain([2], [key, quantd.Layer([key, key])]).tolist() == [18, 18]
    assert client.dequantize(key) == client.fetch(key).codes == client.fetch(client.put(key)).codes
    client.delete(key)
    with fails("NOT_FOUND", key):
        client.gemm([2], key)


def test_a_name_that_looks_like_an_id_wins(client):
    first = client.put(row(client, 3))
    assert client.gemm([2], first.id) == 6
    client.put(row(client, 5), name=first.id)
    assert client.gemm([2], first.id) == 10
    client.delete(first.id)
    assert client.gemm([2], first.id) == 6


@pytest.mark.parametrize("create", ["put", "quantize_and_put", "put_rows"])
def test_every_create_can_demand_a_holder_or_a_free_name(client, create):
    source = {"put": [row(client, 3)], "quantize_and_put": [[[3]], "fp8"]}
    arguments = source.get(create, [[[[3]]], "fp8"])
    for replaces in (lambda: "", lambda: client.get("w"), lambda: client.get("w").id):
        condition = replaces()
        getattr(client, create)(*arguments, "w", replaces=condition)
        holders = client.list_weights()
        with fails("FAILED_PRECONDITION", holders[0].id):
            getattr(client, create)(*arguments, "w", replaces=condition)
        assert client.list_weights() == holders
    with refused("replaces"):
        getattr(client, create)(*arguments, "w", replaces=7)


def test_extending_a_weight_that_was_replaced_fails_as_its_condition_does(client):
    old = client.put(row(client, 3), "w")
    client.put(row(client, 5), "w")
    with fails("FAILED_PRECONDITION", old.id):
        client.put([old, row(client, 1)], "w", replaces=old)


def test_writers_on_two_daemons_lose_no_row_and_a_reader_learns_which_rows_answered(tmp_path):
    def extend(client, values):
        for value in values:
            while True:
                old = client.get("index")
                try:
                    new = client.put([old, row(client, value)], "index", replaces=old)
                    break
                except quantd.Error as error:
                    if error.code != grpc.StatusCode.FAILED_PRECONDITION:
                        raise
            parents[new.id] = old.id, value

    def rows_of(key):
        return [*rows_of(parents[key][0]), parents[key][1]] if key in parents else [0]

    parents, answers, flags = {}, [], ["--devices", "cpu", "--store", tmp_path]
    with (
        Daemon(*flags) as one,
        Daemon(*flags) as two,
        quantd.connect(one.address) as a,
        quantd.connect(two.address) as b,
        ThreadPoolExecutor(2) as pool,
    ):
        a.put(row(a, 0), "index")
        writers = [pool.submit(extend, a, range(1, 16)), pool.submit(extend, b, range(16, 31))]
        while not all(writer.done() for writer in writers):
            answers.append((b.gemm([1], "index").tolist(), *b.last_run.weight_ids))
        for writer in writers:
            writer.result()
        (last,) = a.list_weights()
        assert sorted(a.gemm([1], last)) == list(range(31))
    assert answers
    assert all(y == rows_of(key) for y, key in answers)


@pytest.mark.parametrize("call", ["gemm", "delete"])
def test_a_name_that_changes_hands_after_its_lookup_is_no_gap(client, daemon, call):
    client.put(row(client, 3), "w")
    arguments = ([2], ["w"]) if call == "gemm" else ("w",)
    with proxy_of(daemon) as proxy, quantd.connect(proxy.address) as slow:
        proxy.held.add("GetWeight")
        before = daemon.metric("quantd_calls_total", rpc="GetWeight")
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(getattr(slow, call), *arguments)
            eventually(lambda: daemon.metric("quantd_calls_total", rpc="GetWeight") > before)
            client.put(row(client, 5), "w")
            proxy.held.clear()
            assert result.result(60) == ([10] if call == "gemm" else None)
    assert len(client.list_weights()) == (call == "gemm")


def test_both_clients_delete_a_torn_weight_by_its_name_or_its_id(tmp_path):
    flags = ["--devices", "cpu", "--store", tmp_path]
    with Daemon(*flags) as daemon, quantd.connect(daemon.address) as client:
        weights = [client.put(row(client, 3), name) for name in "abcde"]
    for size, file in enumerate(tmp_path.glob("weights/*")):
        os.truncate(file, 100 * size)
    with Daemon(*flags) as daemon, quantd.connect(daemon.address) as client:
        with fails("DATA_LOSS"):
            client.gemm([2], "a")
        subprocess.check_call(["quantctl", "--server", daemon.address, "rm", "a", weights[1].id])
        for key in ("c", weights[3].id, weights[4]):
            client.delete(key)
        for name in "abcde":
            with fails("NOT_FOUND"):
                client.get(name)
    assert not list(tmp_path.glob("weights/*"))


@pytest.mark.parametrize("name", [None, "w"])
def test_a_delete_without_file_descriptors_fails_only_if_the_weight_stays(tmp_path, name):
    flags = ["--devices", "cpu", "--store", tmp_path]
    with Daemon(*flags) as daemon, quantd.connect(daemon.address) as client:
        weight = client.put(row(client, 3), name)
        limits = resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        with fails("RESOURCE_EXHAUSTED", "ulimit -n"):
            client.delete(weight)
        resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, limits)
        assert client.list_weights() == [weight]


def test_a_list_has_a_name_once_while_it_is_being_replaced(tmp_path):
    with (
        Daemon("--devices", "cpu", "--store", tmp_path) as daemon,
        quantd.connect(daemon.address) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        q, names = row(client, 3), sorted(map(str, range(50)))
        for name in names:
            client.put(q, name)
        writer = pool.submit(lambda: [client.put(q, "7") for _ in range(100)])
        while not writer.done():
            assert sorted(weight.name for weight in client.list_weights()) == names
        assert len(writer.result()) == 100


def test_a_store_that_was_copied_without_its_empty_files_is_reported(tmp_path):
    store, copy, log = (tmp_path / name for name in ("store", "copy", "log"))
    flags = ["--devices", "cpu", "--store", store]
    with Daemon(*flags) as daemon, quantd.connect(daemon.address) as client:
        weight = client.put(row(client, 3), "up")
    shutil.copytree(store / "weights", copy / "weights")
    with Daemon("--devices", "cpu", "--store", copy, log=log) as daemon:
        assert daemon.metric("quantd_store_errors_total") > 0
    assert weight.id in log.read_text()
    assert "empty files" in log.read_text()


def test_a_chain_whose_inner_output_passes_a_limit_is_refused_before_it_runs():
    flags = ["--devices", "cpu", "--max-output-bytes", "1MiB"]
    with Daemon(*flags) as daemon, quantd.connect(daemon.address) as client:
        wide, narrow = (
            client.quantize_and_put(np.ones(shape, "f2"), "w16a16")[0]
            for shape in ((8192, 16), (16, 8192))
        )
        assert client.chain(np.zeros((64, 16), "f2"), [wide, narrow]).shape == (64, 16)
        with fails("RESOURCE_EXHAUSTED", "layers[0]", "--max-output-bytes"):
            client.chain(np.zeros((65, 16), "f2"), [wide, narrow])
        with fails("RESOURCE_EXHAUSTED", "layers[0]"):
            client.chain(
                np.zeros((33, 16), "f2"), [quantd.Layer([wide] * 2, activation="gated_silu")]
            )
