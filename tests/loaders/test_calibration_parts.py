"""The parts of calibration that need no daemon."""

import json
import threading

import pytest
import torch
from architectures.tiny import tiny_model
from calibrating import WORDS, llama, make_tokenizer, sharded

from quantd import _row_feedback, _stream_gradients
from quantd._correction import Correction
from quantd._data import read_windows
from quantd._models import CommandError
from quantd._moments import Moments
from quantd._sequential import _paired
from quantd._shards import ShardedModel
from quantd._sites import Feed, Rows, find_sites
from quantd._trace import Residual, trace
from quantd._walk import Run, Walk

pytestmark = pytest.mark.quick

CHAT = [
    {"role": "user", "content": "wörd20\u2028wörd21"},
    {"role": "assistant", "content": "wörd22"},
]
CHAT_TOKENS = [4, 20, 21, 9, 22]


def windows_of(path, count=4, length=100, **options):
    return read_windows(str(path), make_tokenizer(**options), count, length)


@pytest.mark.parametrize("record", [{"messages": CHAT, "id": 3}, CHAT])
@pytest.mark.parametrize(("start", "end"), [("", ""), ("\ufeff\r\n", "\r\n \r\n")])
def test_a_chat_goes_through_the_template_however_its_file_was_saved(tmp_path, record, start, end):
    line = json.dumps(record, ensure_ascii=False)
    (tmp_path / "a.JSONL").write_bytes(f"{start}{line}{end}".encode())
    assert windows_of(tmp_path / "a.JSONL") == [CHAT_TOKENS]


def test_a_long_record_crowds_no_others_out(tmp_path):
    texts = [f"{WORDS[i]} " * (1000 if i < 10 else 8) for i in range(1, 21)]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    windows = windows_of(tmp_path / "a.jsonl", count=16, length=8)
    assert len({window[0] for window in windows}) == 16


def test_only_excerpts_of_a_long_text_are_tokenized_and_they_span_it(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{word} " * 400_000 for word in WORDS[1:5]), "utf-8")
    sizes, tokenizer = [], make_tokenizer()

    def measured(text, **options):
        sizes.append(len(text))
        return tokenizer(text, **options)

    windows = read_windows(str(tmp_path / "a.txt"), measured, 4, 100)
    assert [window[50] for window in windows] == [1, 2, 3, 4]
    assert sum(sizes) < 4000


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": ', r"line 3 of .*a.jsonl is not JSON"),
        ("a.jsonl", '{"prompt": "a"}', r'line 1 of .* is \{"prompt": "a"\}; give it as'),
        ("a.jsonl", '{"messages": [{"from": "human"}]}', "line 1 of .* give it as"),
        ("a.jsonl", '\n{"text": ""}\n', "holds no text"),
        ("a.json", "[]", "give a .jsonl"),
    ],
)
def test_a_bad_record_is_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(CommandError, match=message):
        windows_of(tmp_path / name)


def test_a_chat_needs_a_template_that_takes_it(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps(CHAT))
    with pytest.raises(CommandError, match=r"line 1 of .* has no chat template"):
        windows_of(tmp_path / "a.jsonl", template=None)
    with pytest.raises(CommandError, match=r"template refuses line 1 .*no users"):
        windows_of(tmp_path / "a.jsonl", template="{{ raise_exception('no users') }}")


def test_a_data_set_gives_its_training_split_or_the_one_that_is_named(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "set"
    folder.mkdir()
    (folder / "train.jsonl").write_text(json.dumps({"messages": CHAT}))
    (folder / "test.jsonl").write_text(json.dumps({"messages": CHAT[1:]}))
    assert windows_of(folder) == [CHAT_TOKENS]
    assert windows_of(f"{folder}::test") == [CHAT_TOKENS[3:]]
    with pytest.raises(CommandError, match=r"has no split best; .* train or test"):
        windows_of(f"{folder}::best")


@torch.no_grad()
@pytest.mark.parametrize("model_type", ["gemma3_text", "mixtral"])
def test_a_walk_gives_the_models_logits_with_one_block_in_memory(model_type, tmp_path):
    model, batch = tiny_model(model_type), [list(range(5, 25)), list(range(40, 60))]
    lazy = sharded(model, tmp_path)
    with Walk(lazy, []) as walk:
        run = walk.start(batch)
        for block, _ in walk.blocks():
            loaded = (name for name, one in lazy.model.named_parameters() if not one.isnan().any())
            assert set(map(walk.block_of, loaded)) == {None, block}
            run.advance()
        logits = run.result.logits
    expected = type(model).from_pretrained(tmp_path, dtype=torch.float32)(torch.tensor(batch))
    torch.testing.assert_close(logits, expected.logits)


@torch.no_grad()
def test_a_pair_of_runs_shares_its_first_input_though_the_block_changes_it(tmp_path):
    lazy = sharded(llama(), tmp_path)
    lazy.model.model.layers[0].forward = lambda x, **_: x.mul_(2)
    with Walk(lazy, []) as walk:
        pair = walk.start_pair([list(range(20))])
        first, second = (run.next.args[0] for run in pair)
        assert first.data_ptr() == second.data_ptr()
        doubled = 2 * first
        for run in pair:
            run.advance()
        assert all(torch.equal(run.next.args[0], doubled) for run in pair)


def test_a_routers_bias_keeps_its_precision_in_a_16_bit_model(tmp_path, monkeypatch):
    model = tiny_model("deepseek_v3")
    biases = {name: one for name, one in model.named_buffers() if "correction_bias" in name}
    for bias in biases.values():
        bias.data = torch.rand(bias.shape)
    skeleton = ShardedModel._skeleton
    monkeypatch.setattr(ShardedModel, "_skeleton", lambda self: skeleton(self).bfloat16())
    lazy = sharded(model, tmp_path)
    assert biases
    for name, bias in biases.items():
        assert torch.equal(lazy.model.get_buffer(name), bias)


@torch.no_grad()
def test_a_trace_finds_shared_inputs_and_the_residual_stream(tmp_path):
    lazy = sharded(llama(), tmp_path)
    sites = find_sites(lazy.model)
    feeds = [feed for feed in sites if ".0." in feed.parameter]
    with Walk(lazy, []) as walk:
        run, blocks = walk.start([list(range(20))]), walk.blocks()
        next(blocks)
        found = trace(run.next, sites, feeds)
    leaders = [leader.module.rpartition(".")[2] for leader in found.leaders.values()]
    assert leaders == [*["q_proj"] * 3, "o_proj", *["gate_proj"] * 2, "down_proj"]
    block = lazy.model.model.layers[0]
    assert found.residuals == {
        Feed("model.layers.0.self_attn.o_proj.weight"): Residual(block),
        Feed("model.layers.0.mlp.down_proj.weight"): Residual(block.post_attention_layernorm),
    }


@torch.no_grad()
@pytest.mark.parametrize("model_type", ["gpt_neox", "cohere"])
def test_a_trace_finds_the_stream_behind_two_branches_side_by_side(model_type, tmp_path):
    lazy = sharded(tiny_model(model_type), tmp_path)
    sites = find_sites(lazy.model)
    with Walk(lazy, []) as walk:
        run, blocks = walk.start([list(range(20))]), walk.blocks()
        next(blocks)
        call = run.next
        found = trace(call, sites, [feed for feed in sites if ".0." in feed.parameter])
    layers = [sites[feed].module for feed in found.calls]
    ((last, residual),) = found.residuals.items()
    assert (sites[last].module, residual.module) == (layers[-1], call.module)
    assert residual.beside is layers[1 if model_type == "gpt_neox" else 3]


def test_all_batches_multiply_in_one_thread_outside_the_blocks():
    threads = set()

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            threads.add(threading.current_thread())
            return torch.zeros(())

    x = torch.ones(2, 2).as_subclass(Watched)
    runs = [Run(lambda: (x @ x, torch.nn.functional.linear(x, x))) for _ in range(3)]
    assert len(threads) == 1
    assert not threads & set(runs)


def test_rows_make_up_for_each_other_where_the_gradients_go_together():
    torch.manual_seed(0)
    targets, trials = [torch.randn(128, 32), 3 * torch.randn(40, 32)], []
    gradients = torch.randn(2000, 2) @ torch.randn(2, 168) + torch.randn(2000, 168) / 10

    def round_rows(some):
        trials.append(some)
        return [one.round() for one in some]

    def loss(matrices):
        return (gradients @ (torch.cat(matrices).round() - torch.cat(targets))).square().sum()

    moved = _row_feedback.feed_back(targets, gradients.T @ gradients, round_rows)
    assert loss(moved) < 0.2 * loss(targets)
    assert sum(len(one) for some in trials for one in some) < 2 * 168
    for some in trials:
        assert [one.abs().max() for one in some] == [one.abs().max() for one in targets]
    assert [one.abs().max() for one in moved] == [one.abs().max() for one in targets]


def test_the_rows_of_an_idle_head_are_not_spent_on_the_errors_of_others():
    torch.manual_seed(0)
    target = 3 * torch.randn(256, 32)
    target[5] = 0
    gradients = torch.randn(2000, 40) @ torch.randn(40, 256) + torch.randn(2000, 256)
    gradients[:, 64:128] /= 1e4
    (moved,) = _row_feedback.feed_back(
        [target], gradients.T @ gradients, lambda some: [one.round() for one in some]
    )
    moves = (moved - target).norm(dim=1) / target.norm(dim=1).mean()
    assert moves[64:128].max() < 0.05 < moves.max() < 0.5
    assert moves[5] < 1e-6


def test_a_sketch_keeps_the_strong_directions_of_wide_gradients():
    torch.manual_seed(0)
    gradients = torch.randn(20000, 8) @ torch.randn(8, 400) + torch.randn(20000, 400)
    gradients[:, 7] = 0
    sketch = _stream_gradients.Sketch.of(gradients)
    sums, rows = sketch.expand("cpu"), _row_feedback.evened(gradients)
    assert len(sketch.factor) < 400
    assert (sums - rows.T @ rows).norm() < 0.02 * sums.norm()
    assert torch.linalg.cholesky_ex(sums).info == 0


@torch.no_grad()
def test_the_streams_gradients_show_what_the_head_ignores_and_leave_no_block_loaded(tmp_path):
    model = llama()
    model.lm_head.weight[:, :64] = 0
    lazy = sharded(model, tmp_path)
    layers = [block.mlp.down_proj for block in lazy.model.model.layers]
    with Walk(lazy, []) as walk:
        sketches = _stream_gradients.gather(lazy, walk, layers, [list(range(200))])
        assert all(layer.weight.isnan().all() for layer in layers)
        assert walk.start([[1, 2]]).next.block == "model.layers.0"
    first, last = (sketches[layer].norms.view(2, 64).mean(dim=1) for layer in layers)
    assert last[0] < 0.2 * last[1]
    assert first[0] > 0.2 * first[1]


@torch.no_grad()
def test_a_model_without_gradients_still_runs_forward(tmp_path, capsys):
    lazy = sharded(llama(), tmp_path)
    lazy.model.model.norm.forward = lambda x: torch.special.zeta(x.abs() + 2, 1)
    with Walk(lazy, []) as walk:
        layers = [lazy.model.model.layers[0].mlp.down_proj]
        assert _stream_gradients.gather(lazy, walk, layers, [list(range(20))]) == {}
        run = walk.start([list(range(20))])
        for _ in walk.blocks():
            run.advance()
        assert run.result.logits.isfinite().all()
    assert "going on without that" in capsys.readouterr().err
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_hessian_of_several_strips_is_whole_and_symmetric():
    x, sums = torch.randn(30, 2100), Moments(2100, "cpu", with_hessian=True)
    for rows in x.split(20):
        sums.add(rows)
    torch.testing.assert_close(sums.hessian, x.T @ x)
    assert torch.equal(sums.hessian, sums.hessian.T)


@pytest.mark.parametrize(
    ("original", "expected"), [([1, 4, 5], [0, 10, 50, 7]), ([9], [0, 1, 5, 7]), ([], [0, 1, 5, 7])]
)
def test_an_experts_token_is_paired_with_its_original_or_else_with_itself(original, expected):
    theirs, ours = torch.tensor(original, dtype=torch.long), torch.tensor([0, 1, 5, 7])
    x, _ = _paired(Rows(10 * theirs[:, None], theirs), Rows(ours[:, None], ours))
    assert x.flatten().tolist() == expected


def test_a_correction_undoes_what_follows_from_the_inputs():
    torch.manual_seed(0)
    z, w, before = torch.randn(20000, 16), torch.randn(8, 16), torch.randn(20000, 8)
    x, ours = z + z @ torch.randn(16, 16) / 10, before - z @ torch.randn(16, 8) / 3
    after = before + x @ w.T
    of_pairs, of_streams = Correction(16, "cpu"), Correction(16, "cpu")
    of_pairs.add_pair(x, z)
    of_streams.add_streams(after, ours + z @ w.T, z)
    for correction, wanted in (of_pairs, x @ w.T), (of_streams, after - ours):
        (target,) = correction.targets([w])
        assert (z @ target.T - wanted).norm() < 0.03 * (z @ w.T - wanted).norm()


def test_with_few_rows_a_correction_takes_up_the_streams_error_but_little_of_its_noise():
    torch.manual_seed(0)
    z, w, lack = torch.randn(256, 64), torch.zeros(32, 64), torch.randn(32, 64) / 16
    original = torch.randn(256, 32)
    gaps = z @ lack.T + 2 * torch.randn(256, 32)
    correction = Correction(64, "cpu")
    correction.add_streams(original, original - gaps, z)
    (target,) = correction.targets([w])
    plain = torch.linalg.lstsq(z, gaps).solution.T
    assert (target - lack).norm() < 0.6 * (plain - lack).norm()
    assert (target * lack).sum() > 0.25 * lack.square().sum()
