"""Replacing a model's linear layers and experts with quantized ones."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from qgen import slabs
from qgen.checkpoints.checkpoint import Checkpoint
from qgen.models import blockwise
from qgen.models.attention import call_layers
from qgen.models.calibration import Calibration
from qgen.nn import offload
from qgen.nn.experts import Inputs, QuantizedExperts
from qgen.nn.linear import QuantizedLinear
from qgen.nn.module import QuantizedModule
from qgen.nn.structure import is_linear, is_transposed, layer_name, targets, weight_names, weight_of
from qgen.runtime.core.scheme import Scheme, resolve
from qgen.runtime.core.tensor import QuantizedTensor

Model = TypeVar("Model", bound=nn.Module)
CACHE_SCALES = ("q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale")
HOOKS = (
    "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks", "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called", "_backward_pre_hooks", "_backward_hooks", "_is_full_backward_hook",
)  # fmt: skip


def quantize_layers(
    model: Model,
    weights: Scheme | str,
    inputs: Scheme | None,
    calibration: Calibration | None,
    skip: Iterable[str],
    include: Iterable[str],
    batches: Iterable[Any] | None = None,
) -> Model:
    scheme, chosen = resolve(weights), targets(model, skip, include)
    static = {name: calibrated(name, own, inputs, calibration) for name, own in chosen.items()}
    if batches is not None and not (batches := list(batches)):
        raise ValueError("there was nothing to calibrate on: give batches")
    rounded = {} if batches is None else blockwise.rounded_weights(model, batches, chosen, scheme)
    made: dict[tuple[nn.Module, tuple[str, ...]], QuantizedModule] = {}
    layers = {}
    for name, own in chosen.items():
        if (key := (module := model.get_submodule(name), own)) not in made:
            with offload.onloaded(module):
                if any(parameter.is_meta for parameter in module.parameters(recurse=False)):
                    raise ValueError(
                        f"{name} has no values: it is on the meta device, or offloaded with its parent"
                    )
                found = {
                    w: rounded.get(f"{name}.{w}".lstrip("."))
                    or slabs.quantized(weight_of(module, w), scheme, None)
                    for w in own
                }
                made[key] = replacement(module, found, static[name])
        layers[name] = made[key]
    return swap(model, layers)


def replacement(
    module: nn.Module, weights: Mapping[str, QuantizedTensor], inputs: Inputs | None = None
) -> QuantizedModule:
    """The quantized layer that does what `module` does. It shares the other parameters, such as biases.

    Args:
        weights: by the names of `weight_names(module)`, as [..., N, K].
        inputs: by the same names, the scheme of the weight's input and that scheme's static fields.
    """
    if not is_linear(module):
        return QuantizedExperts(module, weights, inputs)
    plain, q = weight_of(module), weights["weight"]
    if q.shape != plain.shape:
        raise ValueError(f"weight must have shape {list(plain.shape)}, not {list(q.shape)}")
    scheme, static = (inputs or {}).get("weight") or (None, None)
    bias = module._parameters.get("bias")
    return QuantizedLinear(q, bias, scheme, static, plain.dtype).train(module.training)


def swap(model: Model, layers: Mapping[str, QuantizedModule]) -> Model:
    """Put the layers in, by name. Each takes over the hooks and the placement of the one it replaces."""
    for layer, name in {layer: name for name, layer in layers.items()}.items():
        plain = model.get_submodule(name)
        vars(layer).update({hooks: vars(plain)[hooks] for hooks in HOOKS})
        offload.place_like(layer, plain)
    if "" in layers:
        return layers[""]  # type: ignore[return-value]
    for name, layer in layers.items():
        model.set_submodule(name, layer)
    call_layers(model, set(layers.values()))
    return model


def calibrated(
    module: str, weights: Iterable[str], scheme: Scheme | None, calibration: Calibration | None
) -> Inputs:
    """The `inputs` of the replacement for the module of this name."""
    names = {weight: layer_name(module, weight) for weight in weights}
    for name in names.values():
        if calibration is not None and name not in calibration.inputs:
            raise ValueError(f"the calibration never reached {name}: use inputs that do, or skip it")
    return {
        weight: (scheme, calibration.inputs[name] if calibration else {}) for weight, name in names.items()
    }


def check_plain(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if offload.is_offloaded(module) or isinstance(module, QuantizedModule):
            raise ValueError(f"{name or 'the model'} is offloaded or quantized: load into a plain model")


def load_layers(
    model: Model, checkpoint: Checkpoint, inputs: Scheme | None, calibration: Calibration | None
) -> Model:
    state = {name: x for name, x in model.state_dict(keep_vars=True).items() if isinstance(x, Tensor)}
    check_plain(model)
    sources = _sources(model, state, checkpoint)
    plain: dict[tuple[str, int], Tensor] = {}
    changes, weights = [], dict[str, dict[str, QuantizedTensor]]()
    for name, tensor in state.items():
        (parent, _, own), source = name.rpartition("."), sources[name]
        module, found = model.get_submodule(parent), checkpoint.meta(source)
        device = torch.device("cpu") if tensor.is_meta else tensor.device
        flipped = isinstance(found, QuantizedTensor) and checkpoint.transposed(source, is_transposed(module))
        if found.shape != (tensor.mT if flipped else tensor).shape:
            raise ValueError(
                f"{source} has shape {list(found.shape)}, but the model's {name} has {list(tensor.shape)}"
            )
        if isinstance(found, QuantizedTensor):
            if own in weight_names(module) and flipped == is_transposed(module):
                weights.setdefault(parent, {})[own] = checkpoint.to_run(source).to(device)  # type: ignore[assignment]
                continue
            if checkpoint.activations(source):
                raise ValueError(
                    f"{source} has quantized inputs, which a {type(module).__name__} cannot take"
                )
        elif found.is_floating_point() and found.itemsize == 1 and found.dtype != tensor.dtype:
            raise ValueError(f"{source} holds {found.dtype} codes, but nothing says what their scale is")
        if (key := (source, id(tensor))) not in plain:
            value = slabs.values(checkpoint[source], torch.float32).to(device, tensor.dtype)
            value = value.mT.contiguous() if flipped else value
            plain[key] = (
                nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
            )
        changes.append((module, own, plain[key]))
    layers, made = {}, dict[nn.Module, QuantizedModule]()
    for name, held in weights.items():
        if (module := model.get_submodule(name)) not in made:
            stored = {own: checkpoint.activations(sources[f"{name}.{own}".lstrip(".")]) for own in held}
            given = calibrated(name, held, inputs, calibration) if inputs else stored
            made[module] = replacement(module, held, given)
        layers[name] = made[module]
    for module, own, value in changes:
        setattr(made.get(module, module), own, value)
    return swap(model, layers)


def _sources(model: nn.Module, state: dict[str, Tensor], checkpoint: Checkpoint) -> dict[str, str]:
    """The checkpoint's name for each tensor of the state. Neither may have a tensor left over."""
    tied = {id(tensor): name for name, tensor in state.items() if name in checkpoint}
    sources = {}
    for name, tensor in state.items():
        if name not in checkpoint and id(tensor) not in tied:
            raise ValueError(f"{checkpoint.source.name} lacks {name}")
        sources[name] = name if name in checkpoint else tied[id(tensor)]
    computed = dict(model.named_buffers(remove_duplicate=False))
    for name in checkpoint:
        layer, _, own = name.rpartition(".")
        # The checkpoint's settings say whether a layer's input scale counts, and no layer holds a KV cache.
        of_inputs = own.startswith("input_") and isinstance(
            f"{layer}.weight" in checkpoint and checkpoint.meta(f"{layer}.weight"), QuantizedTensor
        )
        if name not in state and name not in computed and not of_inputs and own not in CACHE_SCALES:
            raise ValueError(f"{checkpoint.source.name} holds {name}, which the model has no place for")
    return sources
