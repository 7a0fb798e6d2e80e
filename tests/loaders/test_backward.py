"""The backward pass that holds one block at a time, beside that of the whole model."""

import contextlib
from functools import partial

import pytest
import torch
from architectures.tiny import language_types, tiny_model
from calibrating import sharded

from quantd._backward import _gradient_over, run_backward
from quantd._models import CommandError
from quantd._shards import ShardedModel
from quantd._sites import find_sites
from quantd._walk import Walk

BATCH = [list(range(5, 37)), list(range(9, 41))]
# A head with a bias, a list of modules without weights, and a block that returns a list.
QUICK = {"llama", "phi", "granite_swa", "openai-gpt"}
# I-BERT cannot be built without its weights, and the others need more than text.
REFUSED = """ibert blip blip-2 gemma4_assistant gemma4_unified_assistant idefics instructblip
instructblipvideo kosmos-2 kyutai_speech_to_text pi0 voxtral_realtime"""
# docs/calibration.md names these.
WITHOUT_GRADIENTS = {
    "diffusion_gemma": "its encoder reaches the decoder through a cache",
    "flaubert": "its blocks fill a cache that cannot be turned off",
    "xlm": "its blocks fill a cache that cannot be turned off",
    "mobilebert": "it multiplies by its head without calling it",
    "reformer": "it has a backward pass of its own",
}
UNCOMPARED = (
    "v_proj_delayed",  # Zaya also calls it on zeros, where rounding changes nothing.
    "map_inputs_layer",  # The whole RoCBert changes its output in place, and so loses the hook.
    "unembedding_projection",  # NeoMME never calls it, and it is not quantized.
)


def marked(model_type):
    marks = [pytest.mark.quick] * (model_type in QUICK)
    if reason := WITHOUT_GRADIENTS.get(model_type):
        marks.append(
            pytest.mark.xfail(reason=reason, raises=(AssertionError, CommandError), strict=True)
        )
    return pytest.param(model_type, marks=marks)


@contextlib.contextmanager
def gradients_of(model, layers):
    """By name, the sum of the squares of the gradients of a layer's output."""
    found = dict.fromkeys(layers, 0.0)

    def add(layer, gradient):
        found[layer] += 0 if gradient is None else gradient.double().square().sum().item()

    def watch(layer, _, __, output):
        if torch.is_tensor(output) and output.requires_grad:
            output.register_hook(partial(add, layer))

    with contextlib.ExitStack() as hooks:
        for layer in found:
            hooks.enter_context(
                model.get_submodule(layer).register_forward_hook(partial(watch, layer))
            )
        yield found


@pytest.mark.parametrize("model_type", map(marked, language_types()))
def test_each_layer_gets_the_gradients_that_the_whole_model_gives_it(model_type, tmp_path):
    whole = tiny_model(model_type)
    try:
        lazy = sharded(whole, tmp_path)
        layers = {feed.module for feed in find_sites(lazy.model) if feed.expert is None}
        layers = {layer for layer in layers if not layer.endswith(UNCOMPARED)}
        with torch.no_grad(), Walk(lazy, layers) as walk:
            walk.start(BATCH)
    except CommandError as error:
        if model_type not in REFUSED.split() and "is an encoder-decoder" not in str(error):
            raise
        pytest.skip(f"calibration refuses it: {error}")
    if walk.head is None:
        pytest.skip("it predicts no tokens")

    lazy = ShardedModel(str(tmp_path), lazy.device)
    with gradients_of(lazy.model, layers) as ours, Walk(lazy, layers) as walk:
        assert run_backward(lazy, walk, BATCH)
    whole = type(whole).from_pretrained(tmp_path, dtype=torch.float32)
    with gradients_of(whole, layers) as expected:
        logits = whole(input_ids=torch.tensor(BATCH), use_cache=False).logits
        logits.backward(_gradient_over(logits.clone()))
    assert any(ours.values())
    assert ours == pytest.approx(expected, rel=0.01, abs=1e-9 * max(expected.values()))
