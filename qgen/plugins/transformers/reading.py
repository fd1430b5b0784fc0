"""A checkpoint's quantized weights, as the parameters of a model."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qgen import slabs
from qgen.checkpoints import Activations, Checkpoint, CheckpointError
from qgen.nn.holder import flipped
from qgen.nn.structure import is_linear, is_transposed, weight_names
from qgen.plugins.transformers.routing import Route
from qgen.plugins.transformers.rows import gather
from qgen.plugins.transformers.staging import Quantized
from qgen.runtime.core.tensor import QuantizedTensor


def read(
    model: Any, checkpoint: Checkpoint, routes: list[Route]
) -> tuple[dict[str, Quantized], dict[str, Tensor]]:
    """Every route with a quantized source. The others are left to transformers.

    Gives the weights that stay quantized, and those that no quantized layer can hold, such as an embedding.
    """
    kept, decoded = dict[str, Quantized](), dict[str, Tensor]()
    for route in routes:
        if missing := route.missing(model):
            raise CheckpointError(f"{checkpoint.source.name} lacks {missing[0]}")
        if not any(isinstance(checkpoint.meta(name), QuantizedTensor) for name in route.sources):
            _check_plain(model, checkpoint, route)
            continue
        for target, value in _parameters(model, checkpoint, route):
            shape = (
                value.shape if isinstance(value, Tensor) else flipped(value.weight.shape, value.transposed)
            )
            if shape != (wanted := model.get_parameter_or_buffer(target).shape):
                names = list(route.sources)
                told = f"{names[0]} has" if len(names) == 1 else f"{names[0]} and {len(names) - 1} more have"
                raise CheckpointError(
                    f"{told} shape {list(shape)}, but the model's {target} has {list(wanted)}"
                )
            if isinstance(value, Tensor):
                decoded[target] = value.to(model.get_parameter_or_buffer(target).dtype)
            else:
                kept[target] = value
    _untie(model, kept, {route.target for route in routes})
    for target, value in list(kept.items()):
        path, _, own = target.rpartition(".")
        module = model.get_submodule(path)
        if own not in weight_names(module) or is_transposed(module) != value.transposed:
            if own in weight_names(module):
                _warn(target, "it was quantized along its outputs: convert the model again")
            elif not isinstance(module, nn.Embedding):
                _warn(target, f"qgen has no layer to replace a {type(module).__name__}")
            values = slabs.values(kept.pop(target).weight, torch.float32)
            values = values.mT.contiguous() if value.transposed else values
            decoded[target] = values.to(model.get_parameter_or_buffer(target).dtype)
    return kept, decoded


def _check_plain(model: Any, checkpoint: Checkpoint, route: Route) -> None:
    if not model.get_parameter_or_buffer(route.target).is_floating_point():
        return
    for name in route.sources:
        x = checkpoint.meta(name)
        assert isinstance(x, Tensor)
        is_codes = not x.is_floating_point() or (x.dtype.itemsize == 1 and checkpoint.method is not None)
        if is_codes and x.ndim > 1 and name.endswith(("weight", "_proj")):
            raise CheckpointError(f"{name} holds codes of {x.dtype}, but no scale for them was found")


def _parameters(model: Any, checkpoint: Checkpoint, route: Route) -> Iterator[tuple[str, Quantized | Tensor]]:
    names = list(route.sources)
    path, _, own = route.target.rpartition(".")
    module = model.get_submodule(path)
    conv1d = is_transposed(module) and is_linear(module)
    transposed = [checkpoint.transposed(name, conv1d) for name in names]
    inputs = [checkpoint.activations(name) for name in names]
    metas = [checkpoint.meta(name) for name in names]
    try:
        if not all(isinstance(each, QuantizedTensor) and len(each.shape) > 1 for each in metas):
            raise ValueError("only some of its parts are quantized")
        if (traced := route.trace(model, [each.shape for each in metas], transposed)) is None:
            raise ValueError("transformers changes more than the order of its rows")
        runs = own in weight_names(module)
        sources: list[Any] = [checkpoint.to_run(name) if runs else checkpoint[name] for name in names]
        joined = _joined(inputs)
        found = {
            target: Quantized(gather(sources, rows.numbers), rows.transposed, joined)
            for target, rows in traced.items()
        }
    except CheckpointError:
        raise
    except ValueError as error:
        reason = str(error)
    else:
        yield from found.items()
        return
    values = (slabs.values(checkpoint[name], torch.float32) for name in names)
    try:
        decoded = route.convert(model, (x.mT if t else x for x, t in zip(values, transposed, strict=True)))
    except RuntimeError as error:
        raise CheckpointError(
            f"cannot make {route.target} of {names[0]} and the rest: one is missing or misshapen ({error})"
        ) from None
    _warn(route.target, reason)
    yield from decoded.items()


def _joined(inputs: list[Activations | None]) -> Activations | None:
    """Joined layers quantize their input once, so the largest static scale serves all, as in vLLM."""
    if len({each and (each.scheme, *each.given) for each in inputs}) > 1:
        raise ValueError("its parts quantize their inputs in different ways")
    if (first := inputs[0]) is None:
        return None
    given = {}
    for field, value in first.given.items():
        values = [each.given[field] for each in inputs if each]
        if all(torch.equal(value, each) for each in values):
            given[field] = value
        elif len(first.given) == 1 and value.numel() == 1:
            given[field] = max(values, key=float)
        else:
            raise ValueError(f"its parts differ in their inputs' {field}")
    return Activations(first.scheme, given)


def _untie(model: Any, kept: dict[str, Quantized], stored: set[str]) -> None:
    """A quantized weight is no parameter to tie, so each of its users gets it."""
    for pair in list(model.all_tied_weights_keys.items()):
        if value := next((kept[each] for each in pair if each in kept), None):
            kept.update({each: value for each in pair if each not in stored})
            del model.all_tied_weights_keys[pair[0]]


def _warn(target: str, reason: str) -> None:
    warnings.warn(f"{target} is decoded and runs unquantized, as {reason}", stacklevel=1)
