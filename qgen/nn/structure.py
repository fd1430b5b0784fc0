"""What a model's modules are: linear layers, experts, heads and routers."""

import copy
import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qgen.nn.module import QuantizedModule
from qgen.nn.selection import check_patterns, is_skipped, is_usually_skipped

LINEAR_OPS = {
    "linear", "matmul", "mm", "addmm", "add", "add_", "t", "transpose", "view", "reshape", "contiguous",
    "size", "dim", "__get__",
}  # fmt: skip


def _defined_in(function: Any) -> tuple[str, str]:
    """Whatever it wraps, and with no import of transformers."""
    if not inspect.isfunction(function):
        return "", ""
    return function.__globals__.get("__name__", ""), function.__code__.co_qualname


def _runs_its_class(module: nn.Module) -> bool:
    """No `forward` is set on the instance, but for accelerate's, which only moves tensors."""
    forward = getattr(module, "_old_forward", module.forward)
    return getattr(forward, "__func__", None) is type(module).forward


def _is_conv1d(kind: type[nn.Module]) -> bool:
    return _defined_in(kind.forward) == ("transformers.pytorch_utils", "Conv1D.forward")


def is_batched(kind: type[nn.Module]) -> bool:
    """Llama 4's experts, which are each given all the tokens."""
    return _defined_in(kind.forward)[1] == "Llama4TextExperts.forward"


def is_linear(module: nn.Module) -> bool:
    """Whether it is a plain layer that computes `x @ weight.T + bias`, and holds and does nothing more."""
    if isinstance(module, QuantizedModule) or not (isinstance(module, nn.Linear) or _is_conv1d(type(module))):
        return False
    held = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    if held - {"bias"} != {"weight"} or not _runs_its_class(module):
        return False
    return type(module).forward is nn.Linear.forward or _is_conv1d(type(module)) or _acts_linearly(module)


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        self.names = set[str]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(func.__name__)
        return func(*args, **(kwargs or {}))


def _acts_linearly(module: nn.Module) -> bool:
    """Tries a small copy. Its ops count too, as no one input shows a clamp or a cast."""
    if len(inspect.signature(type(module).forward).parameters) != 2:
        return False
    numbers = torch.arange(48, dtype=torch.float32, device="cpu") * 5 % 13 - 6
    x, weight, bias = numbers[:24].view(2, 3, 4), numbers[24:44].view(5, 4), numbers[43:]
    small, own = copy.copy(module), {"weight": weight, "bias": None if module.bias is None else bias}
    vars(small).update(_parameters=own, in_features=4, out_features=5)
    for small.training in (False, True):
        try:
            with _Recorder() as recorder:
                y = type(module).forward(small, x)
        except Exception:  # it needs more than a Linear does
            return False
        if not (recorder.names <= LINEAR_OPS and isinstance(y, Tensor)):
            return False
        if not torch.equal(y, nn.functional.linear(x, weight, own["bias"])):
            return False
    return True


def is_experts(module: nn.Module) -> bool:
    """Whether it is one of transformers' plain modules that hold all their experts in 3-D parameters."""
    kind = type(module)
    if _defined_in(kind.forward)[0] != "transformers.integrations.moe" and not is_batched(kind):
        return False
    weights = [module._parameters.get(name) for name in expert_weights(module)]
    plain = all(w is not None and w.ndim == 3 and w.is_floating_point() and w.itemsize > 1 for w in weights)
    return plain and _runs_its_class(module)


def expert_weights(module: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def weight_names(module: nn.Module) -> tuple[str, ...]:
    """Its own parameters that can stay quantized as it runs."""
    return ("weight",) if is_linear(module) else expert_weights(module) if is_experts(module) else ()


def is_transposed(module: nn.Module) -> bool:
    """Whether its weights are [..., K, N]."""
    kind = type(module)
    return _is_conv1d(kind) or is_batched(kind) or bool(getattr(module, "is_transposed", False))


def weight_of(module: nn.Module, name: str = "weight") -> Tensor:
    """As [..., N, K]."""
    weight: Tensor = getattr(module, name).detach()
    return weight.mT if is_transposed(module) else weight


def layer_name(module: str, weight: str) -> str:
    """What patterns and calibrations call a weight: its linear layer, or its experts' parameter."""
    return module if weight == "weight" else f"{module}.{weight}".lstrip(".")


def heads(model: nn.Module) -> set[str]:
    """The names of output embeddings, and of linear layers tied to another kind of module."""
    found, others = set[nn.Module](), set[int]()
    for module in model.modules():
        getter = getattr(module, "get_output_embeddings", None)
        if getter and isinstance(head := getter(), nn.Module):
            found.update(head.modules())
        if not isinstance(module, nn.Linear) and not _is_conv1d(type(module)):
            others.update(map(id, module.parameters(recurse=False)))
    return {
        name
        for name, module in model.named_modules(remove_duplicate=False)
        if module in found or (is_linear(module) and id(module.weight) in others)
    }


def routers(model: nn.Module) -> set[str]:
    """The names of the layers beside experts that give one value for each of them."""
    found = set[nn.Module]()
    for block in model.modules():
        counts = {child: count for name, child in block.named_children() if (count := _count(name, child))}
        for sibling in block.children() if counts else ():
            inner = [each for each in sibling.modules() if each._parameters.get("weight") is not None]
            sizes = [weight_of(each).shape for each in inner]
            # A shared expert may have as many rows by chance, but it ends at the model's width.
            if sibling not in counts and sizes and len(sizes[-1]) == 2 and sizes[-1][0] in counts.values():
                found.add(inner[-1])
    return {name for name, module in model.named_modules(remove_duplicate=False) if module in found}


def _count(name: str, module: nn.Module) -> int:
    """Of the experts that it holds."""
    if is_experts(module):
        return len(module.get_parameter("down_proj"))
    if name != "experts":
        return 0
    listed = isinstance(module, nn.ModuleList | nn.ModuleDict)
    return len(list(module.children())) if listed else getattr(module, "num_experts", 0)


def targets(
    model: nn.Module, skip: Iterable[str] = (), include: Iterable[str] = ()
) -> dict[str, tuple[str, ...]]:
    """The weights to quantize, by the name of their module. Heads and routers need a pattern in `include`."""
    skip, include = ([each] if isinstance(each, str) else list(each) for each in (skip, include))
    weights = {name: weight_names(module) for name, module in model.named_modules(remove_duplicate=False)}
    layers = {(name, weight): layer_name(name, weight) for name, own in weights.items() for weight in own}
    check_patterns((*skip, *include), [*weights, *layers.values()])
    kept, found = heads(model) | routers(model), dict[str, tuple[str, ...]]()
    for (name, weight), layer in layers.items():
        usual = name in kept or is_usually_skipped(layer)
        if not is_skipped(layer, skip) and (is_skipped(layer, include) or not usual):
            found[name] = (*found.get(name, ()), weight)
    if not found:
        raise ValueError("the model has no linear layer left to quantize")
    return found
