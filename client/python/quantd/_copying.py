"""Copies large arrays on several threads, since one copies at a fraction of the pace of memory."""

import functools
import os
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
from numpy.typing import NDArray

from quantd._arrays import GpuTensor, Source, copy_bytes, pieces_of

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Less than this is not worth waking a thread.
SHARE_BYTES = 2 << 20
_THREADS = min(CORES, 8)
# Torch makes a piece contiguous on the GPU before it copies it.
_GPU_PIECE_BYTES = 64 << 20


@functools.cache
def _helpers(process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads."""
    return ThreadPoolExecutor(_THREADS, "quantd-copy")


def fill(target: NDArray[np.uint8], source: Source) -> None:
    """Writes the row-major little-endian bytes of `source` to the start of `target`."""
    is_on_gpu = isinstance(source, GpuTensor)
    threads = 1 if is_on_gpu else max(min(_THREADS, source.nbytes // SHARE_BYTES), 1)
    piece_bytes = _GPU_PIECE_BYTES if is_on_gpu else -(-source.nbytes // threads) + 64
    copies: list[Future[None]] = []
    end = 0
    try:
        for piece in pieces_of(source, piece_bytes):
            start, end = end, end + piece.nbytes
            if threads > 1 and end < source.nbytes:
                try:
                    copies.append(
                        _helpers(os.getpid()).submit(copy_bytes, piece, target[start:end])
                    )
                    continue
                except RuntimeError:  # The interpreter is ending, or has no more threads.
                    threads = 1
            copy_bytes(piece, target[start:end])
    finally:
        if copies:
            wait(copies)
    for copy in copies:
        copy.result()
