"""The process that runs the model for `quantctl quantize --calibrate`."""

import argparse
import hashlib
import json
import os
import signal
import sys
from functools import partial
from typing import Any

from quantd._data import read_windows
from quantd._models import CommandError, how_to_install, longest_window

# One window in so many more is kept back from calibration, to measure the result on.
_KEPT_BACK_EVERY = 16
_MOST_KEPT_BACK = 4


def _split(windows: list[list[int]], samples: int) -> tuple[list[list[int]], list[list[int]]]:
    """Those to calibrate on, and those to keep back, which are spread among them."""
    count = max(len(windows) - samples, min(len(windows) // _KEPT_BACK_EVERY, _MOST_KEPT_BACK))
    places = {(2 * i + 1) * len(windows) // (2 * count) for i in range(count)}
    return [w for i, w in enumerate(windows) if i not in places], [
        windows[i] for i in sorted(places)
    ]


def _calibrate(options: argparse.Namespace) -> None:
    import torch

    from quantd._overlap import loading_libraries

    # The sums of products take most of a GPU's time, and need no more than its tensor cores give.
    torch.backends.cuda.matmul.allow_tf32 = True
    with loading_libraries(options.device):
        from quantd._channel import Channel
        from quantd._matrices import Matrix
        from quantd._sensitivity import measure
        from quantd._sequential import Calibration
        from quantd._shards import ShardedModel, choose_device

    device = choose_device(options.device)
    channel = Channel(options.socket, options.memory, device)
    plan = channel.receive()

    def expand(tensor: dict[str, Any]) -> Any:
        channel.send({"ask": "expand", "tensor": tensor["name"]})
        return channel.receive_tensor(
            tuple(tensor["shape"]), getattr(torch, tensor["dtype"]), "cpu"
        )

    floats = {t["name"]: partial(expand, t) if "shape" in t else None for t in plan["tensors"]}
    sharded = ShardedModel(options.model, device, floats)
    length = longest_window(sharded.model.config, sharded.tokenizer, options.length)
    spare = min(max(options.samples // _KEPT_BACK_EVERY, 1), _MOST_KEPT_BACK)
    windows = read_windows(options.data, sharded.tokenizer, options.samples + spare, length)
    windows, kept_back = _split(windows, options.samples)
    if plan["measures"]:
        matrices = [Matrix(**matrix) for task in plan["tasks"] for matrix in task]
        found = measure(sharded, matrices, windows, corrects=plan["corrects"])
        channel.send({"ask": "end", "sensitivities": found})
        return
    digest = hashlib.sha256(json.dumps(windows).encode()).hexdigest()
    channel.send({"ask": "begin", "windows": digest})
    calibration = Calibration(sharded, channel, plan)
    divergence = calibration.run(windows, kept_back)
    scales = list(calibration.cache.scales()) if calibration.cache else []
    tokens, kept = (sum(map(len, some)) for some in (windows, kept_back))
    results = {"tokens": tokens, "kept_back": kept, "divergence": divergence}
    channel.send({"ask": "end", "cache_scales": scales} | results)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It ends with quantctl.
    # Without this, older versions of PyTorch refuse to multiply where results must be repeatable.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    parser = argparse.ArgumentParser()  # quantctl has checked the arguments.
    for name in ("model", "--data", "--device"):
        parser.add_argument(name)
    for name in ("--socket", "--memory", "--samples", "--length"):
        parser.add_argument(name, type=int)
    try:
        _calibrate(parser.parse_args())
    except ImportError as error:
        sys.exit(f"quantctl: {how_to_install(error)}")
    except CommandError as error:
        sys.exit(f"quantctl: {error}")


if __name__ == "__main__":
    main()
