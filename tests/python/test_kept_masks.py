"""A Mask is sent once, stays right whatever becomes of its place, and leaves nothing behind."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quantd
from checks import eventually, refused
from daemons import Daemon

N, K = 200_003, 16


@pytest.fixture
def serve(tmp_path, rng):
    """Yields a function that starts a daemon with the weight "index", and returns it."""
    daemons = []

    def start(*flags):
        daemon = Daemon("--local-socket", tmp_path / "local", *flags)
        daemons.append(daemon)
        daemon.link = tmp_path / "local"
        with quantd.connect(daemon.address) as client:
            # A row's score is its number.
            rows, bias = np.zeros((N, K), np.float16), np.arange(N, dtype=np.float32)
            client.quantize_and_put(rows, "w8a16", "index", bias=bias, group_size=-1)
        daemon.writes_before = daemon.metric("quantd_calls_total", rpc="WriteBuffer")
        return daemon

    yield start
    for daemon in daemons:
        daemon.__exit__()


def writes(daemon):
    return daemon.metric("quantd_calls_total", rpc="WriteBuffer") - daemon.writes_before


def draw(rng, *queries):
    allowed = rng.random((*queries, N)) < 0.5
    allowed[..., rng.integers(N // 2, N) :] = False
    return allowed


X = np.ones((2, K), np.float32)


def best_of(allowed):
    return [list(np.flatnonzero(own)[:-6:-1]) for own in np.broadcast_to(allowed, (2, N))]


def search(client, mask):
    return client.gemm(X, "index", top_k=5, mask=mask)[1].tolist()


def test_a_remote_mask_is_sent_once_and_deleted_with_its_object_or_its_client(serve, rng):
    daemon, allowed = serve(), draw(rng)
    with quantd.connect(daemon.address) as client:
        mask, other, expected = quantd.Mask(allowed), quantd.Mask(~allowed), best_of(allowed)
        assert search(client, other) == best_of(~allowed)
        allowed[...] = True
        for _ in range(3):
            assert search(client, mask) == expected
        assert (writes(daemon), daemon.metric("quantd_buffers")) == (2, 2)
        del mask
        client.info()
        assert daemon.metric("quantd_buffers") == 1
    assert daemon.metric("quantd_buffers") == 0


@pytest.mark.parametrize("timeout", [None, 60], ids=["the short way", "the long way"])
def test_local_masks_keep_their_segments_while_others_come_and_go(serve, rng, timeout):
    daemon = serve()
    with quantd.connect(daemon.address, local_socket=daemon.link, timeout=timeout) as client:
        kept = [(allowed, quantd.Mask(allowed)) for allowed in (draw(rng), draw(rng, 2))]
        sizes = []
        for _ in range(8):
            passing = draw(rng)
            bits = np.packbits(passing, bitorder="little")
            for allowed, mask in [*kept, (passing, quantd.Mask(bits)), (passing, bits)]:
                assert search(client, mask) == best_of(allowed)
            sizes.append(daemon.metric("quantd_segment_bytes"))
        assert sizes[2] == sizes[-1]
        assert writes(daemon) == 0
        transport = client._api._transport
        assert transport.masks.find_segment(kept[0][1], transport.segments.ready())


@pytest.mark.parametrize("is_local", [False, True])
def test_a_mask_outlives_the_lease_without_a_retry(serve, rng, is_local):
    daemon, allowed = serve("--buffer-lease", "1"), draw(rng)
    link, mask = daemon.link if is_local else None, quantd.Mask(allowed)
    with quantd.connect(daemon.address, local_socket=link, retries=0) as client:
        for _ in range(2):
            assert search(client, mask) == search(client, mask) == best_of(allowed)
            eventually(lambda: daemon.metric("quantd_buffer_bytes") == 0)


def test_a_mask_whose_buffer_is_lost_is_kept_anew(serve, rng):
    daemon, allowed = serve(), draw(rng)
    with quantd.connect(daemon.address) as client:
        search(client, mask := quantd.Mask(allowed))
        transport = client._api._transport
        transport.discard_buffer(transport.masks.find_buffer(mask, "index"))
        for _ in range(3):
            assert search(client, mask) == best_of(allowed)
        assert (writes(daemon), daemon.metric("quantd_buffers")) == (2, 1)


def test_a_mask_for_which_the_daemon_has_no_buffer_travels_with_the_call(serve, rng):
    daemon, allowed = serve("--max-buffers", "2"), [draw(rng) for _ in range(3)]
    masks = list(map(quantd.Mask, allowed))
    with quantd.connect(daemon.address) as client:
        assert [search(client, mask) for mask in masks] == list(map(best_of, allowed))
        assert writes(daemon) == 2


def test_threads_and_tasks_share_a_mask_and_its_buffer(serve, rng):
    async def by_tasks():
        async with quantd.aio.connect(daemon.address) as client:
            calls = [client.gemm(X, ["index"], top_k=5, mask=mask) for _ in range(4)]
            return [indices.tolist() for _, indices in await asyncio.gather(*calls)]

    daemon, allowed = serve(), draw(rng, 2)
    mask = pickle.loads(pickle.dumps(quantd.Mask(allowed)))
    assert asyncio.run(by_tasks()) == [best_of(allowed)] * 4
    with quantd.connect(daemon.address) as client, ThreadPoolExecutor(4) as threads:
        assert list(threads.map(search, [client] * 8, [mask] * 8)) == [best_of(allowed)] * 8
        assert daemon.metric("quantd_buffers") == 1


def test_what_is_no_mask_is_refused_at_once():
    for wrong in np.arange(8), True, None:
        with refused("mask"):
            quantd.Mask(wrong)
