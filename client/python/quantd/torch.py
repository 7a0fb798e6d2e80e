"""Runs a PyTorch model's linear layers and experts on quantd's kernels. For inference.

>>> report = quantd.torch.quantize_(model, client, "w4a16", group_size=128)
>>> logits = torch.compile(model, fullgraph=True)(tokens).logits
>>> model = quantd.torch.load("a-quantized-checkpoint", client)
"""

try:
    from torch import cuda, nn
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "quantd.torch needs PyTorch; pip install torch", name="torch"
    ) from None

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, SupportsFloat

import grpc

from quantd._api import QuantizeOptions
from quantd._client import Client
from quantd._errors import Error, bad_value
from quantd._torch_experts import ExpertStack
from quantd._torch_linear import QuantizedLinear, RemoteWeight, check_arguments, find_siblings
from quantd._torch_load import load
from quantd._torch_moe import FloatStack, QuantizedExperts, stack_names
from quantd._torch_ops import Handle
from quantd._values import InputScaling, Loss, Weight

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = [
    "QuantizedExperts",
    "QuantizedLinear",
    "RemoteWeight",
    "Report",
    "load",
    "quantize_",
    "release_",
]

_NO_MATRIX = "is no matrix"
# While the daemon rounds one matrix, others are copied to it.
_QUANTIZING_THREADS = 4


@dataclass(frozen=True)
class Report:
    """What `quantize_` did, by the names of the layers. `str()` gives it as text.

    Attributes:
        weights: The daemon's weight for each layer that was swapped. Tied layers have the same. A
            stack of experts counts as a layer, by the name of its parameter.
        losses: How far each of these is from its source.
        skipped: Why the rest was left alone: each other linear layer by its name, and each
            parameter outside linear layers by its own.
        share: The part of the model's numbers that went into the daemon, from 0 to 1.
    """

    weights: dict[str, Weight]
    losses: dict[str, Loss]
    skipped: dict[str, str]
    share: float = 1

    def __str__(self) -> str:
        size_bytes = sum(
            {weight.id: weight.size_bytes for weight in self.weights.values()}.values()
        )
        summary = f"layers in quantd: {len(self.weights)}, in {size_bytes / 2**20:.1f} MiB"
        summary += f", with {self.share:.0%} of the parameters"
        if self.losses:
            error, name = max((loss.relative_rms_error, name) for name, loss in self.losses.items())
            summary += f"; the largest error is {error:.1%}, in {_title(name)}"
        lines = [
            f"left alone: {repr(name) if name else _title(name)}, which {why}"
            for name, why in self.skipped.items()
            if why != _NO_MATRIX
        ]
        if vectors := len(self.skipped) - len(lines):
            lines.append(f"left alone: {vectors} of the parameters, which are no matrices")
        return "\n".join([summary, *lines])


def quantize_(
    model: nn.Module,
    client: Client,
    scheme: str,
    *,
    filter_fn: Callable[[nn.Module, str], bool] | None = None,
    input_scale: SupportsFloat | None = None,
    input_scaling: InputScaling | None = None,
    replicas: int = 1,
    attach: bool | None = None,
    **options: "Unpack[QuantizeOptions]",
) -> Report:
    """Turns the `nn.Linear` layers of `model` into `QuantizedLinear`s, in place, and
    transformers' modules of experts into `QuantizedExperts`.

    If a layer fails, the model and the daemon are left as they were. The other keywords are those
    of `Client.quantize`, `put` and `gemm`, and apply to every layer.

    Args:
        filter_fn: Gets each linear layer and its name, and says whether to swap it. For a stack of
            experts it gets a layer of one expert's shape. Both stacks of a module must pass.
        attach: Whether the kernels run in this process. By default they do where the model is on a
            GPU and the weights can be mapped. True copies the weights if need be, and False always
            calls the daemon.
    """
    if not isinstance(model, nn.Module):
        raise bad_value("model", model, "a torch.nn.Module")
    if filter_fn is not None and not callable(filter_fn):
        raise bad_value("filter_fn", filter_fn, "a function of a layer and its name")
    check_arguments(client, attach)
    layers, skipped = _choose_layers(model, filter_fn)
    experts = _choose_experts(model, filter_fn, options.get("sparsity"), skipped)
    named = {
        f"{name}.{own}".lstrip("."): stack
        for name, both in experts.items()
        for own, stack in both.items()
    }
    stacks = {stack.parameter: stack for stack in named.values()}
    sources = {name: layer.weight for name, layer in layers.items()}
    sources |= {name: stack.parameter for name, stack in named.items()}
    gemm_options = {"input_scale": input_scale, "input_scaling": input_scaling}

    def quantize(source: nn.Parameter) -> tuple[Handle, Loss]:
        if (stack := stacks.get(source)) is None:
            weight, loss = client.quantize_and_put(source, scheme, replicas=replicas, **options)
        else:
            weight, loss = stack.put(client, scheme, replicas, options)
        handle = Handle(client, weight, gemm_options, owns_weight=True)
        undo.callback(_release_quietly, handle)
        handle.check_options()
        return handle, loss

    with contextlib.ExitStack() as undo:
        made = _quantize_each(sources, quantize)
        # Attaching can fail too, so it comes before the model changes. The layers take these up.
        attachments = [handle.attach(old.device, attach) for old, (handle, _) in made.items()]
        undo.pop_all()

    for layer in layers.values():
        QuantizedLinear._take_over(layer, made[layer.weight][0], layer.weight, attach)
    for name, both in experts.items():
        handles = {own: made[stack.parameter][0] for own, stack in both.items()}
        example = both["down_proj"].parameter
        QuantizedExperts._take_over(model.get_submodule(name), handles, example, attach)
    del attachments
    find_siblings(model)
    moved = sum(weight.numel() for weight in made)
    left = sum(0 if nn.parameter.is_lazy(each) else each.numel() for each in model.parameters())
    skipped |= _other_parameters(model, {*layers, *skipped})
    weights = {name: made[source][0].weight for name, source in sources.items()}
    losses = {name: made[source][1] for name, source in sources.items()}
    return Report(weights, losses, skipped, moved / max(moved + left, 1))


def release_(model: nn.Module) -> None:
    """Deletes the weights of the model's layers from the daemon now. Its copies lose them too.

    Otherwise a weight goes when its last layer is collected, its client is closed, or the process
    exits.
    """
    if not isinstance(model, nn.Module):
        raise bad_value("model", model, "a torch.nn.Module")
    for module in model.modules():
        if isinstance(module, QuantizedLinear):
            module._release()
        for stack in vars(module).values():
            if isinstance(stack, ExpertStack):
                stack.release()


def _quantize_each(
    sources: dict[str, Any], quantize: Callable[[nn.Parameter], tuple[Handle, Loss]]
) -> dict[nn.Parameter, tuple[Handle, Loss]]:
    """Several at a time, since copies on the host take longer than the daemon's work."""
    names: dict[nn.Parameter, str] = {}
    for name, source in sources.items():
        names.setdefault(source, name)
    for device in {source.device for source in names if source.is_cuda}:
        cuda.current_stream(device).synchronize()  # The threads have other streams.

    made = {}
    with ThreadPoolExecutor(_QUANTIZING_THREADS, "quantd-quantize") as threads:
        try:
            futures = {
                source: threads.submit(copy_context().run, quantize, source) for source in names
            }
            for source, future in futures.items():
                if not future.cancelled() and not _lacked_room(future.exception()):
                    made[source] = future.result()
                    continue
                if not future.cancelled():  # The others may have had the room. Go on one by one.
                    wait([each for each in futures.values() if not each.cancel()])
                made[source] = quantize(source)
        except Error as error:
            raise Error(
                error.code,
                f"{_title(names[source])}, of shape {list(source.shape)}: {error.message} "
                "(the model is unchanged; filter_fn can leave a layer out)",
            ) from None
        finally:
            threads.shutdown(cancel_futures=True)
    return made


def _choose_layers(
    model: nn.Module, filter_fn: Callable[[nn.Module, str], bool] | None
) -> tuple[dict[str, nn.Linear], dict[str, str]]:
    """Returns the layers to swap, and why the others stay."""
    modules = list(model.modules())
    in_attention = {m.out_proj for m in modules if isinstance(m, nn.MultiheadAttention)}
    names: dict[Any, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        # The third is GPT-2's linear layer.
        if isinstance(module, nn.Linear | QuantizedLinear) or type(module).__name__ == "Conv1D":
            names.setdefault(module, []).append(name)

    layers, skipped = {}, {}
    for layer, aliases in names.items():
        if layer in in_attention:
            skipped[aliases[0]] = "belongs to a MultiheadAttention, which multiplies by itself"
        elif obstacle := _obstacle(layer):
            skipped[aliases[0]] = obstacle
        elif filter_fn and not all(filter_fn(layer, name) for name in aliases):
            skipped[aliases[0]] = "filter_fn turned down"
        else:
            layers[aliases[0]] = layer
    return layers, skipped


def _choose_experts(
    model: nn.Module,
    filter_fn: Callable[[nn.Module, str], bool] | None,
    sparsity: str | None,
    skipped: dict[str, str],
) -> dict[str, dict[str, FloatStack]]:
    """Returns the stacks of each module to swap. Says in `skipped` why others stay."""
    chosen = {}
    for name, module in model.named_modules():
        stacks = {own: FloatStack(module, own) for own in stack_names(module) or ()}
        named = {f"{name}.{own}".lstrip("."): stack for own, stack in stacks.items()}
        if filter_fn and not all(filter_fn(s.as_linear(), whole) for whole, s in named.items()):
            skipped |= dict.fromkeys(named, "filter_fn turned down, or the stack beside it")
        elif sparsity:
            skipped |= dict.fromkeys(named, "holds experts, and those cannot be sparse")
        elif stacks:
            chosen[name] = stacks
    return chosen


def _other_parameters(model: nn.Module, layers: set[str]) -> dict[str, str]:
    """Says of each parameter outside these layers why it stays, such as of an embedding."""
    reasons = {}
    for name, parameter in model.named_parameters():
        if (owner := name.rpartition(".")[0]) in layers or name in layers:
            continue
        if nn.parameter.is_lazy(parameter):
            reasons[name] = "has no values yet"
        elif parameter.ndim < 2:
            reasons[name] = _NO_MATRIX
        else:
            kind = type(model.get_submodule(owner)).__name__
            reasons[name] = f"is a parameter {list(parameter.shape)} of {kind}, and of no nn.Linear"
    return reasons


def _obstacle(layer: nn.Module) -> str | None:
    """Says why a layer may be more than `x @ weight.T + bias`."""
    if isinstance(layer, QuantizedLinear):
        return "is in quantd already"
    if type(layer) is not nn.Linear:
        return f"is a {type(layer).__name__}, and no plain nn.Linear"
    if "forward" in vars(layer):
        return "has had its forward replaced"
    if type(layer.weight) is not nn.Parameter:
        return "has a weight that is no plain Parameter"
    if layer.weight.numel() == 0:
        return "has no weights"
    return None


def _lacked_room(failure: BaseException | None) -> bool:
    return isinstance(failure, Error) and failure.code == grpc.StatusCode.RESOURCE_EXHAUSTED


def _release_quietly(handle: Handle) -> None:
    with contextlib.suppress(Error):  # The failure that led here says more.
        handle.release()


def _title(name: str) -> str:
    return f"layer {name!r}" if name else "the model itself"
