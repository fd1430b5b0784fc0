"""Keeping quantized weights aside while transformers loads the rest of a model."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qgen.checkpoints import Activations
from qgen.models.swap import replacement, swap
from qgen.nn import offload
from qgen.runtime.core.tensor import QuantizedTensor

ROOM = "_qgen_room"
"""A buffer as large as a module's quantized weights. A device map counts it, and so shows where they go."""


class Quantized(NamedTuple):
    weight: QuantizedTensor
    transposed: bool
    """The parameter is its transpose."""
    inputs: Activations | None


class Stage:
    """transformers initializes its own modules by their `weight`, so they stay until it is done."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.kept: dict[str, dict[str, Quantized]] = {}
        self.decoded: set[str] = set()
        self.hiding = model.register_state_dict_post_hook(lambda _, state, *rest: self._hide(state))

    def keep(self, name: str, value: Quantized, reserve: bool = True) -> None:
        path, _, own = name.rpartition(".")
        module = self.model.get_submodule(path)
        self.kept.setdefault(path, {})[own] = value
        stand_in = torch.empty_like(getattr(module, own), device="meta")
        module._parameters.pop(own, None)
        setattr(module, own, _initialized(stand_in))
        if reserve:
            _reserve(module, sum(each.weight.nbytes for each in self.kept[path].values()))

    def give(self, name: str, value: Tensor) -> None:
        """A parameter that transformers will find in no file."""
        path, _, own = name.rpartition(".")
        module = self.model.get_submodule(path)
        setattr(module, own, _initialized(nn.Parameter(value) if own in module._parameters else value))
        self.decoded.add(name)
        _reserve(module, 0)

    def finish(self) -> None:
        self.hiding.remove()
        model = self.model
        paths = {*self.kept, *(name.rpartition(".")[0] for name in self.decoded)}
        rooms = {path: model.get_submodule(path)._buffers.pop(ROOM, None) for path in paths}
        devices = {path: room.device for path, room in rooms.items() if room is not None}
        del rooms
        for name in self.decoded:
            tensor = model.get_parameter_or_buffer(name)
            if not tensor.is_meta:
                tensor.data = tensor.data.to(devices.get(name.rpartition(".")[0], tensor.device))
        made, layers = {}, {}
        for path in list(self.kept):
            module, weights = model.get_submodule(path), self.kept.pop(path)
            if module not in made:
                made[module] = _layer(module, weights, devices.get(path))
            layers[path] = made[module]
        swap(model, layers)

    def _hide(self, state: dict[str, Any]) -> None:
        for name in self.decoded:
            state.pop(name, None)


def _layer(module: nn.Module, weights: dict[str, Quantized], device: torch.device | None) -> Any:
    moved = {own: each.weight.to(device or each.weight.device) for own, each in weights.items()}
    with offload.onloaded(module):
        for own in weights:
            setattr(module, own, nn.Parameter(getattr(module, own)))
        return replacement(module, moved, {own: each.inputs for own, each in weights.items()})


def _initialized(tensor: Tensor) -> Tensor:
    vars(tensor)["_is_hf_initialized"] = True
    return tensor


def _reserve(module: nn.Module, size: int) -> None:
    module.register_buffer(ROOM, torch.empty(size, dtype=torch.uint8, device="meta"), persistent=False)
