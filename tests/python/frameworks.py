"""The libraries whose arrays an attached weight takes, each on its default device."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

every_framework = pytest.mark.parametrize(
    "framework", ["numpy", "torch", "cupy", "jax"], indirect=True
)


@dataclass
class Framework:
    name: str
    device: str
    make: Callable
    to_host: Callable


@pytest.fixture
def framework(request):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module = pytest.importorskip(name := request.param)
    if name == "torch":
        device = "cuda:0" if module.cuda.is_available() else "cpu"
        return Framework(
            name, device, lambda x: module.tensor(x, device=device), lambda y: y.cpu().numpy()
        )
    if name == "cupy":
        if not module.cuda.is_available():
            pytest.skip("needs a GPU")
        return Framework(name, "cuda:0", module.array, module.asnumpy)
    if name == "jax":
        device = "cpu" if module.default_backend() == "cpu" else "cuda:0"
        return Framework(name, device, module.numpy.array, np.asarray)
    return Framework(name, "cpu", np.array, np.asarray)
