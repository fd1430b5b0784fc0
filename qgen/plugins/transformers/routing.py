"""Where a checkpoint's tensors go in a model. transformers' own conversions decide it."""

import copy
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    dot_natural_key,
)

from qgen.checkpoints.structure import placer
from qgen.nn.holder import flipped

TRACER = 12
"""The columns of a stand-in for a weight: enough to show a conversion that splits or interleaves them."""


class Rows(NamedTuple):
    """A parameter as rows of its sources, which are counted through all of them."""

    numbers: Tensor
    transposed: bool


@dataclass
class Route:
    """Stored tensors that make one parameter together, or several."""

    target: str
    converter: Any
    sources: dict[str, str | None] = field(default_factory=dict)
    """With the converter's pattern that each one matched."""

    def missing(self, model: Any) -> list[str]:
        """The experts' tensors that it lacks."""
        if self.converter is None or not isinstance(self.converter.operations[0], MergeModulelist):
            return []
        kinds = {match.groups() for name in self.sources if (match := re.fullmatch(r"(.*\.)\d+(\..*)", name))}
        experts = range(len(model.get_parameter_or_buffer(self.target)))
        names = (f"{start}{n}{end}" for start, end in sorted(kinds) for n in experts)
        return [name for name in names if name not in self.sources]

    def convert(self, model: Any, tensors: Iterable[Tensor], transposes: bool = True) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.target: next(iter(tensors))}
        converter = copy.deepcopy(self.converter)
        if not transposes:
            converter.operations = [op for op in converter.operations if not getattr(op, "check_dims", False)]
            if not converter.operations:
                return {self.target: next(iter(tensors))}
        for (name, pattern), tensor in zip(self.sources.items(), tensors, strict=True):
            converter.add_tensor(self.target, name, pattern, tensor)
        found = converter.convert(self.target, model=model, config=model.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in found.items()}

    def trace(self, model: Any, shapes: list[torch.Size], transposed: list[bool]) -> dict[str, Rows] | None:
        """Convert stand-ins that number their elements. None if that does more than move whole rows."""
        ends = itertools.accumulate((shape[:-1].numel() * TRACER for shape in shapes), initial=0)
        tracers = [
            torch.arange(*span).view(*shape[:-1], TRACER)
            for span, shape in zip(itertools.pairwise(ends), shapes, strict=True)
        ]
        tracers = [x.mT.contiguous() if flag else x for x, flag in zip(tracers, transposed, strict=True)]
        # Some conversions transpose only what does not fit, which a stand-in never does.
        fits = flipped(shapes[0], transposed[0]) == model.get_parameter_or_buffer(self.target).shape
        try:
            converted = self.convert(model, tracers, transposes=not fits)
        except (RuntimeError, ValueError):  # it needs the true width, or the true values
            return None
        found = {name: rows for name, x in converted.items() if (rows := _rows(x))}
        return found if len(found) == len(converted) else None


def _rows(tracer: Tensor) -> Rows | None:
    for transposed in (False, True) if tracer.ndim > 1 else ():
        x = tracer.mT if transposed else tracer
        if torch.equal(x, x[..., :1] // TRACER * TRACER + torch.arange(TRACER)):
            return Rows(x[..., 0] // TRACER, transposed)
    return None


def routes(model: Any, conversions: list[Any], names: Iterable[str]) -> tuple[list[Route], dict[str, str]]:
    """Also the names that have no place, with what transformers renames them to."""
    place = placer(model, conversions, state := model.state_dict())
    found, left = dict[str, Route](), {}
    for name in sorted(names, key=dot_natural_key):
        target, converter, pattern = place(name)
        if target in state:
            found.setdefault(target, Route(target, converter)).sources[name] = pattern
        else:
            left[name] = target
    return list(found.values()), left


def joining_experts(model: Any) -> list[Any]:
    """Quantized checkpoints of Llama 4 hold its experts apart, which transformers has no conversion for."""
    if not any(type(module).__name__ == "Llama4TextExperts" for module in model.modules()):
        return []
    gate, up, down = (f"experts.*.{each}_proj.weight" for each in ("gate", "up", "down"))
    return [
        WeightConverter(
            [gate, up], "experts.gate_up_proj", [MergeModulelist(0), Concatenate(1), Transpose(1, 2)]
        ),
        WeightConverter(down, "experts.down_proj", [MergeModulelist(0), Transpose(1, 2)]),
    ]
