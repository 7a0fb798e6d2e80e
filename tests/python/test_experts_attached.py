"""Experts inside this process: with NumPy on the CPU, and with the others wherever those run."""

import numpy as np
import pytest

import quantd
from checks import assert_identical, fails, refused
from experts import (
    EXPERTS,
    GATED,
    HIDDEN,
    PLAIN,
    ROUTINGS,
    ExpertLayer,
    check_grouped,
    every_dense_scheme,
    routes,
)
from frameworks import every_framework
from reference import F32
from samples import normal


def attach(client, layer, framework):
    """Returns what runs the layer on arrays of the host."""
    both = [client.attach(weight, framework.device) for weight in (layer.up, layer.down)]

    def run(x, ids, weights, **options):
        x, ids, weights = map(framework.make, (x, ids, weights))
        y = quantd.moe(x, *both, ids, weights, activation=layer.activation, **options)
        return framework.to_host(y)

    return run


@pytest.mark.parametrize("framework", ["numpy", "torch"], indirect=True)
@every_dense_scheme
def test_every_scheme_is_right_and_few_tokens_have_the_daemons_bits(
    client, on_gpu, rng, framework, scheme
):
    layer = ExpertLayer.put(client, rng, **scheme)
    run, up = attach(client, layer, framework), client.attach(layer.up, framework.device)
    for tokens in 1, 32, 70:
        x, (ids, weights) = normal(rng, tokens, HIDDEN), routes(rng, tokens)
        layer.check(y := run(x, ids, weights), x, ids, weights)
        if tokens <= 32 and on_gpu == (framework.device != "cpu"):
            assert_identical(y, layer.run(client, x, ids, weights))
        ids = ids[:, 0] - 1
        y = framework.to_host(up.gemm(framework.make(x), expert_ids=framework.make(ids)))
        check_grouped(y, x, layer.matrices[0], ids, up.kernel)


@every_framework
def test_any_routing_and_every_activation_is_right(client, rng, framework):
    for activation in *GATED, *PLAIN:
        layer = ExpertLayer.put(client, rng, activation=activation)
        run = attach(client, layer, framework)
        for ids in ROUTINGS.values():
            x = rng.normal(0, 3, (len(ids), HIDDEN)).astype("f2")
            weights = rng.uniform(0.2, 1, ids.shape).astype(F32)
            layer.check(run(x, ids, weights), x, ids, weights)


@every_framework
@pytest.mark.parametrize("scheme", ["w4a16", "fp8"])
def test_a_bad_id_or_a_nan_spoils_only_its_own_token(client, rng, framework, scheme):
    layer = ExpertLayer.put(client, rng, scheme)
    run, up = attach(client, layer, framework), client.attach(layer.up, framework.device)
    x, (ids, weights) = normal(rng, 9, HIDDEN), routes(rng, 9)
    expected = run(x, ids, weights)
    ids[1:5, 1] = EXPERTS, -2, 2**31 - 1, 2**31 - 1 if framework.name == "jax" else 2**32
    x[5, 3] = np.nan
    y = run(x, ids, weights)
    assert np.isnan(y[1:6]).all()
    assert_identical(y[[0, 6, 7, 8]], expected[[0, 6, 7, 8]])
    y = framework.to_host(up.gemm(framework.make(x), expert_ids=framework.make(ids)[:, 1]))
    assert np.isnan(y).all(1).tolist() == np.isnan(y).any(1).tolist() == [0] + 5 * [1] + 3 * [0]


@every_framework
def test_any_strides_and_types_give_the_bits_of_a_copy(client, rng, framework):
    layer, make = ExpertLayer.put(client, rng), framework.make
    up, down = (client.attach(weight, framework.device) for weight in (layer.up, layer.down))
    x, (ids, weights) = normal(rng, 4, 6, 2 * HIDDEN), routes(rng, 4, 6, top=4)
    weights = weights.astype("f2")
    for view in np.s_[:, :, ::2], np.s_[::2, 1:4, 1::2], np.s_[1, 2, ::2]:
        parts = x[view].copy(), ids[view].astype(np.int32), weights[view].astype(F32)
        expected = attach(client, layer, framework)(*parts)
        y = quantd.moe(make(x)[view], up, down, make(ids)[view], make(weights)[view])
        assert_identical(framework.to_host(y), expected)
        if framework.name != "jax":
            out = make(np.zeros_like(x))[view]
            assert quantd.moe(make(parts[0]), up, down, *map(make, parts[1:]), out=out) is out
            assert_identical(np.ascontiguousarray(framework.to_host(out)), expected)


@every_framework
def test_a_wrong_argument_raises_an_error_that_names_it(client, rng, framework):
    layer = ExpertLayer.put(client, rng)
    up, down = (client.attach(weight, framework.device) for weight in (layer.up, layer.down))
    x, ids, weights = map(framework.make, (normal(rng, 3, HIDDEN), *routes(rng, 3)))
    mistakes = [
        ("x.shape is [3, 5]", lambda: quantd.moe(x[:, :5], up, down, ids, weights)),
        ("expert_ids.shape is [2, 2]", lambda: quantd.moe(x, up, down, ids[:2], weights)),
        ("expert_ids.dtype is", lambda: quantd.moe(x, up, down, weights, weights)),
        ("expert_weights.shape is [3, 1]", lambda: quantd.moe(x, up, down, ids, weights[:, :1])),
        ("expert_weights.dtype is", lambda: quantd.moe(x, up, down, ids, ids)),
        ("up is", lambda: quantd.moe(x, layer.up, down, ids, weights)),
        ("activation is", lambda: quantd.moe(x, up, down, ids, weights, activation="tanh")),
        ("down", lambda: quantd.moe(x, up, down, ids, weights, activation="relu")),
        ("expert_ids", lambda: up.gemm(x)),
        ("expert_ids.shape is [3, 2]", lambda: up.gemm(x, expert_ids=ids)),
    ]
    for words, mistake in mistakes:
        with refused(words):
            mistake()
    down.close()
    with fails("FAILED_PRECONDITION", "closed"):
        quantd.moe(x, up, down, ids, weights)


@pytest.mark.parametrize("scheme", ["w4a16", "fp8"])
@pytest.mark.parametrize("tokens", [2, 200])
def test_a_cuda_graph_is_replayed_with_other_routes(client, rng, scheme, tokens):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs torch with a GPU")
    layer = ExpertLayer.put(client, rng, scheme)
    up, down = (client.attach(weight, "cuda:0") for weight in (layer.up, layer.down))
    inputs = [torch.tensor(a).cuda() for a in (normal(rng, tokens, HIDDEN), *routes(rng, tokens))]
    quantd.moe(inputs[0], up, down, *inputs[1:])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = quantd.moe(inputs[0], up, down, *inputs[1:])
    for skew in 0, 3:
        x, (ids, weights) = normal(rng, tokens, HIDDEN), routes(rng, tokens)
        ids = np.maximum(ids - skew, -1)
        for tensor, values in zip(inputs, (x, ids, weights), strict=True):
            tensor.copy_(torch.tensor(values))
        graph.replay()
        layer.check(y.cpu().numpy(), x, ids, weights)
