"""What the tests of quantd.torch share. Importing it skips a test file where torch is missing."""

import contextlib

import numpy as np
import pytest

import quantd
from reference import check_gemm

torch = pytest.importorskip("torch")
nn = torch.nn

# Where the models are. Their layers run wherever the daemon does.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs torch with a GPU")


@pytest.fixture(autouse=True)
def _fresh_torch(client):
    torch.manual_seed(0)
    yield
    torch.compiler.reset()
    client._owned_weights.end_all()  # Or the collector would delete weights while the fixture does.


def array(tensor):
    return tensor.detach().cpu().float().numpy().astype(str(tensor.dtype).removeprefix("torch."))


def tensor(values):
    dtype = getattr(torch, values.dtype.name)
    return torch.from_numpy(values.astype(np.float32)).to(DEVICE, dtype)


@contextlib.contextmanager
def checked_layers(client, model, report, **options):
    """Holds each call of each swapped layer to the reference. All of them must be called."""
    unchecked = set(report.weights)
    with contextlib.ExitStack() as hooks:
        for name, weight in report.weights.items():

            def check(layer, inputs, y, name=name, weight=weight):
                kernel, bias = client.last_run.kernel, layer.bias
                bias = None if bias is None else array(bias)
                q = client.fetch(weight)
                check_gemm(array(y), array(inputs[0]), q, bias, kernel=kernel, **options)
                unchecked.discard(name)

            layer = model.get_submodule(name)
            assert isinstance(layer, quantd.torch.QuantizedLinear)
            hooks.enter_context(layer.register_forward_hook(check))
        yield
    assert report.weights
    assert not unchecked
