"""quantd.torch with the kernels in this process, and layers that share a launch."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import quantd
from checks import fails, refused
from quantd._attached import Attached
from quantd._torch_inputs import sharing_an_input
from reference import check_gemm
from samples import every_scheme
from torch_checks import DEVICE, _fresh_torch, array, needs_cuda, nn, torch  # noqa: F401

quantize_ = quantd.torch.quantize_


class Block(nn.Module):
    def __init__(self, bias=False):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(128, n, bias) for n in (128, 64, 64))
        self.to(DEVICE, torch.float16)

    def forward(self, x):
        q = self.q(x).view(-1)
        k, v = self.k(x), self.v(x)
        return q.view(x.shape), k.mul_(1), v


def inputs(*shape):
    return torch.randn(shape).to(DEVICE, torch.float16)


def traced(model, backend="aot_eager", **options):
    return torch.compile(model, fullgraph=True, backend=backend, **options)


def assert_right(client, block, x, results):
    for layer, y in zip((block.q, block.k, block.v), results, strict=True):
        q, bias = client.fetch(layer._handle.weight), layer.bias
        bias = None if bias is None else array(bias)
        check_gemm(array(y), array(x), q, bias, kernel=layer.attached.kernel)
        assert y.is_contiguous()


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def launches(monkeypatch):
    """The N of each attached call."""
    seen, gemm = [], Attached._gemm

    def counted(self, *arguments):
        seen.append(self.shape[0])
        return gemm(self, *arguments)

    monkeypatch.setattr(Attached, "_gemm", counted)
    return seen


@every_scheme
def test_every_scheme_is_right_eager_and_compiled_without_a_call(client, daemon, scheme):
    block = Block(bias=True)
    quantize_(block, client, attach=True, **scheme)
    before = daemon.metric("quantd_calls_total", rpc="StreamGemm")
    for x in (inputs(2, 3, 128), inputs(40, 128)):
        for run in (block, traced(block)):
            assert_right(client, block, x, run(x))
    assert daemon.metric("quantd_calls_total", rpc="StreamGemm") == before


def test_by_default_only_a_mapping_on_a_gpu_is_used(client, on_gpu):
    for attach in (None, False):
        quantize_(block := Block(), client, "w4a16", attach=attach)
        assert block.q.attached is None
    with quantd.local() as private:
        quantize_(block := Block(), private, "w4a16")
        assert (block.q.attached is not None) == (on_gpu and DEVICE == "cuda")
    with refused("attach is"):
        quantize_(Block(), client, "w4a16", attach="yes")


def test_siblings_take_one_launch_when_their_parent_calls_them(client, launches):
    block, x = Block(), inputs(3, 128)
    quantize_(block, client, "w4a16", attach=True)
    for run, rows, expected in [
        (block, x, [256]),
        (copy.deepcopy(block), x, [256]),
        (block, inputs(33, 128), [128, 64, 64]),
        (traced(block), inputs(33, 128), [256]),
        (lambda x: (block.q(x), block.k(x), block.v(x)), x, [128, 64, 64]),
    ]:
        launches.clear()
        assert_right(client, block, rows, run(rows))
        assert launches == expected


def test_a_sibling_that_is_hooked_wrapped_or_reloaded_gets_its_own_result(client):
    block, other, x = Block(), Block(), inputs(3, 128)
    quantize_(nn.ModuleList([block, other]), client, "w8a8", attach=True)
    for change in (lambda x: 2 * x, lambda x: x.mul_(2)):
        with block.k.register_forward_pre_hook(lambda _, given, change=change: change(*given)):
            k = block(x.clone())[1]
        assert torch.equal(k, block.k(2 * x))
    block.load_state_dict(other.state_dict())
    assert all(map(torch.equal, block(x), other(x)))
    block.v = nn.Sequential(block.v, nn.ReLU())
    assert torch.equal(block(x)[2], other(x)[2].relu())


def test_siblings_that_are_unlike_take_a_launch_each(client, launches):
    block = Block()
    quantize_(block, client, "w4a16", attach=True, filter_fn=lambda _, name: name == "k")
    quantize_(block, client, "w8a8", attach=True)
    assert_right(client, block, x := inputs(3, 128), block(x))
    assert launches == [128, 64, 64]


def test_threads_share_a_model_and_even_its_input(client):
    block, x = Block(), inputs(2, 128)
    quantize_(block, client, "w4a16", attach=True)
    expected = block(x)
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(block, [x] * 200):
            assert all(map(torch.equal, results, expected))


def test_one_graph_serves_all_like_blocks_and_all_batch_sizes(client):
    def count(graph, _):
        graphs.append(graph)
        return graph

    blocks, graphs = nn.ModuleList(Block() for _ in range(3)), []
    quantize_(blocks, client, "w4a16", attach=True)
    for rows, block in enumerate(blocks, 2):
        x = inputs(rows, 128)
        assert all(map(torch.equal, traced(block, count, dynamic=True)(x), block(x)))
    (graph,) = graphs
    assert graph.code.count("torch.ops.quantd.attached_linear") == 1


def test_gradients_autocast_and_float64_are_as_through_the_daemon(client):
    block, x = Block(bias=True).float(), inputs(3, 128).float()
    quantize_(block, client, "w4a16", attach=True)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert {y.dtype for y in block(x)} == {torch.bfloat16}
    assert torch.equal(copy.deepcopy(block).double().q(x.double()), block.q(x).double())
    with torch.enable_grad(), fails("UNIMPLEMENTED", "no gradient"):
        block(x)[1].sum().backward()
    attachment = block.q._attachment
    arguments = x, attachment.key, block.q.bias.detach(), 128
    torch.library.opcheck(torch.ops.quantd.attached_linear.default, arguments)


def test_the_weights_go_with_the_model_at_once_or_when_released(client):
    blocks, x = nn.ModuleList([Block(), Block()]), inputs(3, 128)
    quantize_(blocks, client, "w4a16", attach=True)
    compiled = traced(blocks[0])
    compiled(x)
    quantd.torch.release_(blocks[0])
    for run in (blocks[0], compiled):
        with fails("FAILED_PRECONDITION", "released"):
            run(x)
    blocks[1](x)
    attached = weakref.ref(blocks[1].q.attached)
    gc.disable()
    try:
        del blocks[1]
        assert attached() is None
    finally:
        gc.enable()


@needs_cuda
def test_weights_move_with_the_model_and_are_captured_in_cuda_graphs(launches):
    with quantd.local() as client:
        quantize_(block := Block(bias=True).cpu(), client, "w4a8")
        assert block.q.attached is None
        assert block.cuda().q.attached.shared
        compiled = torch.compile(block, fullgraph=True, mode="reduce-overhead")
        for step in range(6):
            launches.clear()
            assert_right(client, block, x := inputs(3, 128), compiled(x))
            assert step < 3 or not launches
        assert block.cpu().q.attached is None
        assert block(x.cpu())[0].shape == (3, 128)


class Forwards:
    def gated(self, x):
        return x + self.c(self.act(self.a(x)) * self.b(x)).view(x.shape)

    def rebound_after(self, x):
        x = self.a(x) * self.b(x)
        return self.c(x)

    def in_one_branch(self, x, y):
        q = self.a(x)
        if y is None:
            return q
        else:  # noqa: RET505
            return q, self.b(y), self.c(y)

    def changed_between(self, x):
        a = self.a(x)
        x.relu_()
        b = self.b(x)
        x += 1
        return a, b, self.c(x)

    def passed_on_between(self, x):
        return self.a(x), self.act(x), self.b(x)

    def not_always_called(self, x, y):
        return self.a(x), self.b(x) if y else None, [self.c(x) for _ in y]

    def called_twice(self, x, y):
        return self.a(x), self.b(x), self.b(y)


@pytest.mark.parametrize("name", [name for name in vars(Forwards) if name[0] != "_"])
def test_layers_are_siblings_only_if_they_surely_get_one_input(name):
    expected = {"gated": ["ab"], "rebound_after": ["ab"], "in_one_branch": ["bc"]}.get(name, [])
    found = sharing_an_input(getattr(Forwards, name), frozenset("abc"))
    assert ["".join(sorted(group)) for group in found] == expected
