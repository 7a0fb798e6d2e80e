"""A daemon is killed again and again while it writes to its store."""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import safetensors.numpy

import quantd
from checks import assert_same_matrix
from daemons import Daemon
from tools import kill

KILLS = 200
WRITERS = 4
NAMES_EACH = 3


def matrix(version):
    """Up to 1 MiB of codes that follow from `version`."""
    rng = np.random.default_rng(version)
    n = int(rng.choice([1, 64, 1024]))
    codes = rng.integers(-127, 128, (n, 1024), np.int8)
    scales = np.full((n, 1), version, np.float32)
    return quantd.Quantized(
        scheme="w8a8", shape=codes.shape, codes=codes, scales=scales, group_size=-1
    )


class Writer:
    """Creates, replaces and deletes weights under its own names, and knows what each must hold."""

    def __init__(self, number):
        self.random = random.Random(number)
        self.versions = itertools.count(1 + number, WRITERS)
        # For each name, the versions that it may hold, None being no weight: the acknowledged one,
        # and that of a call that was never answered.
        self.allowed = {f"{number}/{i}": {None} for i in range(NAMES_EACH)}
        self.acknowledged = 0

    def write(self, client, calls_begun):
        while True:
            name = self.random.choice(list(self.allowed))
            deletes = None not in self.allowed[name] and self.random.random() < 0.2
            version = None if deletes else next(self.versions)
            q = None if deletes else matrix(version)
            self.allowed[name].add(version)
            calls_begun.release()
            try:
                client.delete(name) if deletes else client.put(q, name=name)
            except quantd.Error as error:
                if error.code != grpc.StatusCode.UNAVAILABLE:
                    raise
                return
            self.allowed[name] = {version}
            self.acknowledged += 1

    def check(self, client, listed):
        for name, allowed in self.allowed.items():
            version = None
            if name in listed:
                q = client.fetch(name)
                version = int(q.scales[0, 0])
                assert_same_matrix(q, matrix(version))
            assert version in allowed, f"{name} holds {version}"
            self.allowed[name] = {version}


def test_kills_during_writes_lose_no_acknowledged_weight_and_tear_none(tmp_path):
    writers, moments = [Writer(i) for i in range(WRITERS)], random.Random(0)
    for kills in range(KILLS + 1):
        daemon = Daemon("--devices", "cpu", "--store", tmp_path, "--log-level", "error")
        with quantd.connect(daemon.address, retries=0) as client, ThreadPoolExecutor(8) as pool:
            try:
                listed = [weight.name for weight in client.list_weights()]
                assert len(set(listed)) == len(listed), "a replaced weight is still listed"
                for writer in writers:
                    writer.check(client, listed)
                assert daemon.metric("quantd_store_errors_total") == 0
                if kills == KILLS:
                    break
                begun = threading.Semaphore(0)
                calls = [pool.submit(writer.write, client, begun) for writer in writers]
                # Counting calls makes a slow machine acknowledge as many as a fast one.
                for _ in range(moments.randint(1, 3 * WRITERS)):
                    begun.acquire(timeout=10)
                time.sleep(moments.uniform(0, 0.01))
            finally:
                kill(daemon)
            for call in calls:
                call.result()

    for path in tmp_path.glob("weights/*.safetensors"):
        assert "codes" in safetensors.numpy.load_file(path)
    acknowledged = sum(writer.acknowledged for writer in writers)
    interrupted = len(list(tmp_path.glob("pending/*")))
    print(f"{KILLS} kills, {acknowledged} writes acknowledged, {interrupted} files left pending")
    assert acknowledged > KILLS
    assert interrupted > 0, "no kill met a write"
