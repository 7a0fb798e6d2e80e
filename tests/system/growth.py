"""Prints the daemon's CPU time for a create and a delete, in an empty store and in a full one.

./dev run env PYTHONPATH=tests/python:client/python python tests/system/growth.py
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import quantd
from daemons import Daemon

# Enough for a full store to have its files counted once.
CALLS = 2000


def measure(daemon, client, q):
    start = daemon.cpu_seconds()
    weights = [client.put(q, name=f"probe {i}") for i in range(CALLS)]
    middle = daemon.cpu_seconds()
    for weight in weights:
        client.delete(weight)
    create, delete = ((b - a) / CALLS for a, b in ((start, middle), (middle, daemon.cpu_seconds())))
    count = daemon.metric("quantd_weights")
    print(f"{count:6.0f} weights: create {create * 1e3:.2f} ms, delete {delete * 1e3:.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=int, default=60_000)
    count = parser.parse_args().weights
    with (
        tempfile.TemporaryDirectory() as store,
        Daemon("--devices", "cpu", "--store", store) as daemon,
        quantd.connect(daemon.address) as client,
    ):
        q = client.quantize(np.ones((8, 32), np.float16), "w4a16")
        measure(daemon, client, q)
        with ThreadPoolExecutor(4) as pool:
            for _ in pool.map(lambda i: client.put(q, name=str(i)).id, range(count)):
                pass
        measure(daemon, client, q)


if __name__ == "__main__":
    main()
