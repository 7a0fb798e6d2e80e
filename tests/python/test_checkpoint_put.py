"""quantctl put, which makes weights of a model folder's layers."""

import json

from models import random_tensors, write_model

UP = "model.layers.0.mlp.up_proj"


def test_put_replaces_another_models_weights_only_on_request(quantctl, client, model):
    quantctl("put", model, UP + ".weight", "--scheme", "w4a16")
    first = client.get(UP)
    error = quantctl("put", model, "--scheme", "w8a8", status=1)
    assert all(word in error for word in (UP, "--force", "--prefix"))
    assert [weight.id for weight in client.list_weights()] == [first.id]
    quantctl("put", model, "--scheme", "w8a8", "--prefix", "second/")
    assert client.get("second/" + UP).id != client.get(UP).id == first.id
    quantctl("put", model, "--scheme", "w8a8", "--force")
    assert client.get(UP).id != first.id


def test_put_reports_what_became_of_each_layer_and_can_keep_what_is_there(
    quantctl, client, rng, tmp_path, out
):
    layer = "model.layers.0.block_sparse_moe.experts.1.w2"
    shapes = {layer + ".weight": (8, 128), UP + ".weight": (8, 128), UP + ".bias": (8,)}
    model = write_model(tmp_path / "in", random_tensors(rng, shapes), model_type="mixtral")
    quantctl("quantize", model, out, "--scheme", "fp8")
    quantctl("put", out, UP)
    first = client.get(UP)
    expert, up = json.loads(quantctl("put", out, "--keep-existing", "--json"))["weights"]
    assert (up["id"], up["kept"], up["bias"]) == (first.id, True, UP + ".bias")
    assert expert == {
        "name": layer,
        "id": client.get(layer).id,
        "kept": False,
        "layer": layer,
        "module": "layers.0.mlp.experts",
        "tensors": [layer + ".weight", layer + ".weight_scale"],
        "expert": 1,
        "part": "w2",
    }


def test_put_names_the_modules_into_which_transformers_cuts_a_layer(quantctl, rng, tmp_path):
    tensors = random_tensors(rng, {"encoder.layers.3.attn.Wqkv.weight": (24, 128)})
    model = write_model(tmp_path / "in", tensors, model_type="nomic_bert")
    (weight,) = json.loads(quantctl("put", model, "--scheme", "w4a16", "--json"))["weights"]
    assert weight["pieces"] == [f"layers.3.self_attn.{own}_proj" for own in "qkv"]
