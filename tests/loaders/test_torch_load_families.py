"""quantd.torch.load, on every language architecture of transformers that has experts."""

import pytest
import torch
from architectures.tiny import language_types, tiny_model
from inputs import logits_of
from trials import SAME, Model, distance

import quantd
from quantd._architectures import Architecture


@pytest.mark.parametrize(
    "model_type",
    [name for name in language_types() if any("experts" in row for row in Architecture(name).rows)],
)
def test_a_model_with_experts_has_the_logits_of_its_dequantized_weights(
    model_type, address, tmp_path
):
    source = Model(tiny_model(model_type), tmp_path, address)
    quantized, floats = tmp_path / "quantized", tmp_path / "floats"
    done = source.quantctl("quantize", source.source, quantized, "--scheme=w4a16", "--for=quantd")
    assert done.returncode == 0, done.stderr
    assert source.quantctl("dequantize", quantized, floats).returncode == 0
    with quantd.local() as client:
        model = quantd.torch.load(quantized, client, dtype=torch.float32)
        assert distance(logits_of(model), source.run(floats)[2]) < SAME
    assert not [name for name, each in model.named_parameters() if "experts.down_proj" in name]
