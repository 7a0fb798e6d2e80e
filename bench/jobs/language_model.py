"""Jobs on a random model of transformers with the shapes of Llama-3-8B, through quantd.torch."""

import copy
import functools
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import nn

import quantd
from jobs.timing import check_close, note, once, race, race_at_power_limit, race_from_rest, row

_CONTEXT = 256
_SECOND_PROCESS = """
import sys, time, torch, quantd
torch.zeros(1, device="cuda")
free, start = torch.cuda.mem_get_info()[0], time.perf_counter()
client = quantd.connect(sys.argv[1], local_socket=sys.argv[2])
attached = [client.attach(weight) for weight in client.list_weights()]
print(time.perf_counter() - start, free - torch.cuda.mem_get_info()[0])
assert all(each.shared for each in attached)
"""


def _llama(layers: int) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    )
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _tokens(batch: int, length: int) -> torch.Tensor:
    return torch.randint(128256, (batch, length), device="cuda")


class _Int4Linear(nn.Module):  # type: ignore[misc, unused-ignore]
    """PyTorch's own kernel, with random weights in groups of 128."""

    def __init__(self, n: int, k: int) -> None:
        super().__init__()
        codes = torch.randint(256, (n, k // 2), device="cuda", dtype=torch.uint8)
        scales = torch.zeros(k // 128, n, 2, device="cuda", dtype=torch.bfloat16)
        scales[..., 0] = 0.004
        self.codes = nn.Buffer(torch._convert_weight_to_int4pack(codes, 8))
        self.scales = nn.Buffer(scales)

    def forward(self, x: torch.Tensor) -> Any:
        y = torch._weight_int4pack_mm(x.reshape(-1, x.shape[-1]), self.codes, 128, self.scales)
        return y.view(*x.shape[:-1], -1)


def _with_torchs_int4(model: Any) -> Any:
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, _Int4Linear(*child.weight.shape))
    return model


class _Cache:
    """Of one layer, with the newest token last."""

    def __init__(self, batch: int) -> None:
        shape = (batch, 8, _CONTEXT, 128)
        self.keys, self.values = (torch.randn(shape, device="cuda").bfloat16() for _ in range(2))

    def update(self, key: Any, value: Any, *_: object, **__: object) -> tuple[Any, Any]:
        self.keys[:, :, -1:], self.values[:, :, -1:] = key, value
        return self.keys, self.values


def _compiled(model: Any, batch: int, length: int) -> Callable[[], object]:
    """One step as a CUDA graph. Its blocks share one compiled form, which takes seconds to make."""

    def step(call: Any) -> Any:
        hidden = model.model.embed_tokens(tokens)
        angles = model.model.rotary_emb(hidden, places)
        for block, cache in zip(model.model.layers, caches, strict=True):
            hidden = call(block, hidden, angles, cache)
        return model.lm_head(model.model.norm(hidden[:, -1]))

    def run_block(block: Any, hidden: Any, angles: Any, cache: Any) -> Any:
        return block(hidden, position_embeddings=angles, past_key_values=cache)

    def run_both(*arguments: Any) -> Any:
        check_close("a compiled block", hidden := compiled(*arguments), run_block(*arguments), 0.05)
        return hidden

    tokens, places = _tokens(batch, length), torch.arange(length, device="cuda")[None]
    caches = [_Cache(batch) if length == 1 else None for _ in model.model.layers]
    for block in model.model.layers:
        block.self_attn.layer_idx = 0
    torch.compiler.reset()
    compiled, graph = (
        torch.compile(run_block, fullgraph=True, dynamic=False),
        torch.cuda.CUDAGraph(),
    )
    expected = step(run_both)
    with torch.cuda.graph(graph):
        logits = step(compiled)
    graph.replay()
    check_close("a CUDA graph", logits, expected, 0.05)
    for index, block in enumerate(model.model.layers):
        block.self_attn.layer_idx = index
    return functools.partial(lambda *_: graph.replay(), tokens, places, caches)


def _generate(model: Any) -> Callable[[], object]:
    options = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
    return functools.partial(model.generate, _tokens(1, 8), **options)


def four_layers(client: quantd.Client) -> Iterator[str]:
    floats = _llama(4).model
    quantd.torch.quantize_(ours := copy.deepcopy(floats), client, "w4a16")
    for length in (1, 64, 2048):
        job, tokens = f"Four blocks of Llama-3-8B, {length} tokens", _tokens(1, length)
        runs = [functools.partial(model, tokens, use_cache=False) for model in (ours, floats)]
        check_close(job, runs[0]()[0], runs[1]()[0], 0.7)
        yield row(job, *race(*runs))
    quantd.torch.release_(ours)


def whole_model(client: quantd.Client) -> Iterator[str]:
    floats = _llama(32)
    int4, ours = _with_torchs_int4(floats), copy.deepcopy(floats)
    seconds = once(lambda: quantd.torch.quantize_(ours, client, "w4a16"))
    yield note("Llama-3-8B: quantize_", f"{seconds:.2f} s")
    command = [sys.executable, "-c", _SECOND_PROCESS, client.address, str(client.local_socket)]
    seconds, taken = map(float, subprocess.check_output(command).split())
    yield note("  a second process attaches it", f"{seconds:.2f} s")
    yield note("  which takes of the GPU's memory", f"{taken / 2**20:.0f} MiB")

    for batch in (1, 16):
        times = race(*(_compiled(model, batch, 1) for model in (ours, floats, int4)))
        yield row(f"  decoding at batch {batch}, compiled", times[0], times[1])
        yield row("    beside PyTorch's int4 kernel", times[0], times[2])
    del int4
    yield row("  generate() of 16 tokens, not compiled", *race(_generate(ours), _generate(floats)))

    quantd.torch.quantize_(w4a8 := copy.deepcopy(floats), client, "w4a8")
    models, tokens = (ours, w4a8, floats), _tokens(1, 2048)
    compiled = [_compiled(model, 1, 2048) for model in models]
    eager = [functools.partial(model, tokens, logits_to_keep=1) for model in models]
    for manner, times in (
        ("compiled", race_at_power_limit(*compiled)),
        ("compiled, from rest", race_from_rest(*compiled)),
        ("not compiled", race_at_power_limit(*eager)),
    ):
        yield row(f"  prefill of 2048 tokens, {manner}", times[0], times[2])
        yield row("    in w4a8", times[1], times[2])
    for model in (ours, w4a8):
        quantd.torch.release_(model)
