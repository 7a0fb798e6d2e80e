"""Other threads work for calibration on a GPU, which would otherwise wait for Python."""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch

_STREAMS = 2
_AHEAD = 4

_T = TypeVar("_T")


def _load_libraries(device: str) -> None:
    # Whatever fails here fails again where it is needed, and is reported there.
    with contextlib.suppress(Exception):
        square = torch.eye(128, device=device)
        heads = square.bfloat16()[None, None].requires_grad_()
        attended = torch.nn.functional.scaled_dot_product_attention(*[heads] * 3, is_causal=True)
        (attended @ heads).exp().sum().backward()
        torch.linalg.solve_triangular(torch.linalg.cholesky(square @ square), square, upper=False)


@contextlib.contextmanager
def loading_libraries(device: str | None) -> Iterator[None]:
    """CUDA's libraries take seconds to load, and so do the caller's imports."""
    if not (device or "cuda").startswith("cuda"):
        yield
        return
    thread = threading.Thread(target=_load_libraries, args=[device or "cuda"])
    thread.start()
    try:
        yield
    finally:
        thread.join()


class Workers:
    """On a GPU calls take turns at the streams, so that small factorizations overlap."""

    def __init__(self, device: Any) -> None:
        is_gpu = device.type == "cuda"
        self._streams = [torch.cuda.Stream(device) for _ in range(_STREAMS if is_gpu else 0)]

    def map(self, work: Callable[..., _T], calls: Iterable[tuple[Any, ...]]) -> Iterator[_T]:
        """In order, and a few ahead. The caller must wait for its GPU before it drops a result."""

        def work_on(stream: Any, arguments: tuple[Any, ...]) -> _T:
            if stream is None:
                return work(*arguments)
            stream.wait_stream(torch.cuda.default_stream(stream.device))
            with torch.cuda.stream(stream):
                result = work(*arguments)
            stream.synchronize()
            return result

        streams = self._streams or [None]
        with ThreadPoolExecutor(len(streams)) as pool:
            results: deque[Future[_T]] = deque()
            for stream, arguments in zip(itertools.cycle(streams), calls):
                results.append(pool.submit(work_on, stream, arguments))
                if len(results) > _AHEAD:
                    yield results.popleft().result()
            while results:
                yield results.popleft().result()
