"""Replacing a model's linear layers with quantized ones."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from qgen.checkpoints import slabs
from qgen.checkpoints.checkpoint import Checkpoint
from qgen.models.linear import QuantizedLinear
from qgen.models.selection import check_patterns, is_skipped, is_usually_skipped
from qgen.runtime.scheme import Scheme, resolve
from qgen.runtime.tensor import QuantizedTensor

if TYPE_CHECKING:
    from qgen.models.calibration import Calibration

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    weights: Scheme | str | Checkpoint,
    activations: Scheme | str | None = None,
    *,
    calibration: "Calibration | None" = None,
    skip: Iterable[str] = (),
    include: Iterable[str] = (),
) -> Model:
    """Swap the model's linear layers for `QuantizedLinear`, and return it. A failure changes nothing.

    Args:
        weights: a scheme, or a checkpoint from `qgen.checkpoints.load`. A checkpoint gives every parameter,
            so the model's own may be on the meta device.
        activations: the scheme of the layers' inputs; by default none, or what the checkpoint says.
        calibration: static input scales, from `qgen.calibrate`.
        skip: patterns such as "*.down_proj", for layers to leave beside heads and routers.
        include: patterns for heads and routers to quantize after all.
    """
    inputs = None if activations is None else resolve(activations)
    if calibration is not None and inputs is None:
        raise ValueError("calibration needs activations, the scheme that it is for")
    if isinstance(weights, Checkpoint):
        if skip or include:
            raise ValueError(
                "skip and include are for a scheme: a checkpoint says itself which layers are quantized"
            )
        return _load(model, weights, inputs, calibration)
    scheme, made = resolve(weights), dict[nn.Module, QuantizedLinear]()
    layers = linear_layers(model, skip, include)
    for name, layer in layers.items():
        if layer not in made:
            weight = weight_of(layer)
            q = slabs.quantized(weight, scheme, None)
            made[layer] = QuantizedLinear(q, layer.bias, inputs, _static(calibration, name), weight.dtype)  # type: ignore[arg-type]
    return _swapped(model, {name: made[layer] for name, layer in layers.items()})


def is_linear(module: nn.Module) -> bool:
    """A subclass with a forward of its own does something more."""
    return type(module).forward is nn.Linear.forward or _is_transposed(module)


def _is_transposed(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def weight_of(layer: nn.Module) -> Tensor:
    """As [N, K]."""
    weight = layer.weight
    assert isinstance(weight, Tensor)
    return weight.detach().T if _is_transposed(layer) else weight.detach()


def linear_layers(
    model: nn.Module, skip: Iterable[str] = (), include: Iterable[str] = ()
) -> dict[str, nn.Module]:
    """Those to quantize, by name."""
    skip, include = ([each] if isinstance(each, str) else list(each) for each in (skip, include))
    modules = dict(model.named_modules(remove_duplicate=False))
    check_patterns((*skip, *include), modules)
    found = {
        name: module
        for name, module in modules.items()
        if is_linear(module)
        and not is_skipped(name, skip)
        and (is_skipped(name, include) or not is_usually_skipped(name))
    }
    if not found:
        raise ValueError("the model has no linear layer left to quantize")
    return found


def _static(calibration: "Calibration | None", name: str) -> dict[str, Tensor]:
    if calibration is not None and name not in calibration.inputs:
        raise ValueError(f"the calibration never reached {name}: use inputs that do, or skip it")
    return calibration.inputs[name] if calibration else {}


def _swapped(model: Model, layers: dict[str, QuantizedLinear]) -> Model:
    if "" in layers:
        return layers[""]  # type: ignore[return-value]
    for name, layer in layers.items():
        model.set_submodule(name, layer.train(model.get_submodule(name).training))
    return model


def _own_tensors(model: nn.Module) -> Iterator[tuple[nn.Module, str, str, Tensor]]:
    """Each tensor of the state, with its module, its name there, and its whole name."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            module, _, own = name.rpartition(".")
            yield model.get_submodule(module), own, name, tensor


def _load(
    model: Model, checkpoint: Checkpoint, inputs: Scheme | None, calibration: "Calibration | None"
) -> Model:
    base, tensors = f"{getattr(model, 'base_model_prefix', '')}.", list(_own_tensors(model))
    stored = {
        name: next((n for n in (name, name.removeprefix(base), base + name) if n in checkpoint), None)
        for *_, name, _ in tensors
    }
    tied = {id(tensor): held for *_, name, tensor in tensors if (held := stored[name])}
    plain: dict[tuple[str, int], Tensor] = {}
    changes, quantized = [], dict[str, tuple[str, Any, torch.dtype]]()
    for module, own, name, tensor in tensors:
        if (source := stored[name] or tied.get(id(tensor))) is None:
            raise ValueError(f"{checkpoint.source.name} lacks {name}")
        if (found := checkpoint.meta(source)).shape != tensor.shape:
            raise ValueError(
                f"{source} has shape {list(found.shape)}, but the model's {name} has {list(tensor.shape)}"
            )
        device = torch.device("cpu") if tensor.is_meta else tensor.device
        if (
            isinstance(found, QuantizedTensor)
            and own == "weight"
            and is_linear(module)
            and not _is_transposed(module)
        ):
            quantized[name.rpartition(".")[0]] = source, checkpoint.to_run(source).to(device), tensor.dtype
            continue
        if (key := (source, id(tensor))) not in plain:
            value = slabs.values(checkpoint[source], torch.float32).to(device, tensor.dtype)
            plain[key] = (
                nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
            )
        changes.append((module, own, plain[key]))
    biases, layers = {module: value for module, own, value in changes if own == "bias"}, {}
    for name, (source, q, dtype) in quantized.items():
        scheme, static = (
            (inputs, _static(calibration, name)) if inputs else checkpoint.activations(source) or (None, {})
        )
        layers[name] = QuantizedLinear(q, biases.get(model.get_submodule(name)), scheme, static, dtype)
    for change in changes:
        setattr(*change)
    return _swapped(model, layers)
