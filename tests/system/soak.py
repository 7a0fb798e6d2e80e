"""Runs a mixed load against a daemon with a store, checks every result, and watches its memory."""

import argparse
import collections
import concurrent.futures
import contextlib
import itertools
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import grpc

import quantd
from checks import assert_identical, eventually
from daemons import Daemon
from workload import Load, Workload

MIB = 1 << 20
# Memory may grow by the larger of these, as allocators and pools of threads settle slowly.
SLACK_BYTES, SLACK_SHARE = 32 * MIB, 0.05
# A shorter run is all warm-up, and its memory is only reported.
LEAST_SECONDS = 120


def call(workload, address, link, seeds, seconds):
    # Two of three clients are local. The one without a timeout repeats Gemm the short way.
    kinds = itertools.cycle(
        [{"local_socket": link}, {"timeout": 120}, {"local_socket": link, "timeout": 120}]
    )

    def connect():
        return quantd.connect(address, connect_timeout=60, **next(kinds))

    with Load(workload, connect, seeds) as load:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            load.counts()
            time.sleep(0.2)
    return load.counts()


def give_up(workload, address, seconds):
    """A caller whose deadline ends a transfer at whichever step it has reached."""
    with quantd.connect(address, timeout=seconds, connect_timeout=60) as client:
        try:
            assert_identical(client.dequantize(workload.large.weight), workload.large.restored)
        except quantd.Error as error:
            if error.code != grpc.StatusCode.DEADLINE_EXCEEDED:
                raise


def kill_vandals(workload, daemon, stop):
    """Returns how many of them it has started and killed in the middle of their calls."""
    program = Path(__file__).with_name("vandal.py")
    command = [sys.executable, program, daemon.address, daemon.link, workload.large.weight.name]
    count = 0
    while not stop.is_set():
        with subprocess.Popen(command, stdout=subprocess.PIPE) as vandal:
            vandal.stdout.readline()
            stop.wait(0.5 + 0.13 * (count % 8))
            assert vandal.poll() is None, "a vandal ended by itself"
            vandal.kill()
        count += 1
    return count


def ask_driver(query):
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    lines = subprocess.check_output(command, text=True).splitlines()
    return [line.split(", ") for line in lines]


def memory(daemon):
    """Returns bytes by kind. The driver's figure also sees what the daemon has lost count of."""
    used = {
        "host": daemon.resident_bytes() - (segments := daemon.metric("quantd_segment_bytes")),
        "mapped": segments,
        "device": daemon.metric("quantd_device_memory_used_bytes"),
    }
    with contextlib.suppress(OSError, subprocess.CalledProcessError, ValueError):
        processes = ask_driver("--query-compute-apps=pid,used_memory")
        own = [mib for pid, mib in processes if pid == str(daemon.process.pid)]
        # In a container the driver knows it by another number, and all processes count.
        sizes = own or [mib for (mib,) in ask_driver("--query-gpu=memory.used")]
        used["driver"] = sum(map(int, sizes)) * MIB
    return used


def run_load(daemon, workload, clients, seconds):
    """Returns the count of each operation, and samples of the memory."""
    # Python's threads share a core, so the clients are spread over processes.
    processes = max(1, min(clients, len(os.sched_getaffinity(0)) * 3 // 4))
    context, samples = multiprocessing.get_context("spawn"), []
    with (
        concurrent.futures.ProcessPoolExecutor(processes, context) as pool,
        concurrent.futures.ThreadPoolExecutor(1) as thread,
        contextlib.ExitStack() as ending,
    ):
        vandals = thread.submit(kill_vandals, workload, daemon, stop := threading.Event())
        ending.callback(stop.set)
        callers = [
            pool.submit(
                call, workload, daemon.address, daemon.link, range(i, clients, processes), seconds
            )
            for i in range(processes)
        ]
        while not concurrent.futures.wait(callers, seconds / 200, "FIRST_COMPLETED").done:
            samples.append(memory(daemon))
            give_up(workload, daemon.address, 0.001 * (1 + len(samples) % 16))
        stop.set()
        print(f"{vandals.result()} callers scribbled on their segments and were killed")
        return sum((caller.result() for caller in callers), collections.Counter()), samples


def is_flat(kind, samples):
    """Prints the median of each quarter of the run. The first is the warm-up."""
    size = len(samples) // 4
    levels = [
        statistics.median(sample[kind] for sample in samples[i * size : (i + 1) * size])
        for i in range(4)
    ]
    flat = levels[3] - levels[1] <= max(SLACK_BYTES, SLACK_SHARE * levels[1])
    text = " ".join(f"{level / MIB:8.1f}" for level in levels)
    print(f"{kind:6} memory by quarter, MiB: {text}  {'flat' if flat else 'rising'}")
    return flat


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--width", type=int, default=1024, help="the side of the matrices")
    options = parser.parse_args()

    # The weights take 12 bytes for each element of one matrix, so some must be evicted.
    budget = 9 * options.width**2 + MIB
    flags = ["--device-budget", str(budget), "--buffer-lease", "10", "--log-level", "error"]
    with (
        tempfile.TemporaryDirectory() as store,
        tempfile.TemporaryDirectory() as sockets,
        Daemon("--store", store, "--local-socket", link := f"{sockets}/local", *flags) as daemon,
        quantd.connect(daemon.address) as client,
    ):
        daemon.link = link
        workload = Workload(client, options.width)
        counts, samples = run_load(daemon, workload, options.clients, options.seconds)
        devices = ", ".join(device.model for device in client.info().devices)
        print(f"{options.clients} clients for {options.seconds:g} s on {devices}")
        print(f"{counts.total()} operations, all right: {dict(counts.most_common())}")
        for name in ("calls", "weight_misses", "weight_evictions", "buffers_expired"):
            print(f"{name}: {daemon.metric(f'quantd_{name}_total'):.0f}")
        flat = [is_flat(kind, samples) for kind in samples[0] if kind != "mapped"]
        # Segments come and go with their clients. That none is left over is checked below.
        print(f"segments: at most {max(sample['mapped'] for sample in samples) / MIB:.0f} MiB")

        workload.delete(client)
        assert client.list_weights() == []
        for gauge in ("quantd_buffer_bytes", "quantd_weight_bytes", "quantd_queue_depth"):
            eventually(lambda gauge=gauge: daemon.metric(gauge) == 0)
        eventually(
            lambda: "quantd-local" not in Path(f"/proc/{daemon.process.pid}/maps").read_text()
        )
    if options.seconds < LEAST_SECONDS:
        print(f"Judging memory takes a run of {LEAST_SECONDS} s or more.")
    elif not all(flat):
        raise SystemExit("soak: memory grows")


if __name__ == "__main__":
    main()
