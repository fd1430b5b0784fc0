"""Calibrating a model one block at a time. Each block sees what the rounded blocks before it give."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from qgen import calibrated, slabs
from qgen.models.chain import Chain, blocks_of, calls_of
from qgen.models.hessians import Gatherer, Hessians, Total
from qgen.models.products import Chosen, intercepted, parameters, weight_named
from qgen.nn import offload
from qgen.runtime.core.scheme import Scheme
from qgen.runtime.core.tensor import QuantizedTensor

Advance = Callable[[str, float], None]


class Rounder(Protocol):
    """Where a model's weights come from, and where their quantized forms go."""

    def loaded(self, block: str) -> contextlib.AbstractContextManager[Any]:
        """Meanwhile the block has its values."""

    def has(self, names: list[str]) -> bool:
        """Whether these parameters were rounded by an earlier run."""

    def round(self, hessians: dict[str, Hessians]) -> dict[str, Tensor]:
        """What each parameter becomes, as [..., N, K]."""


class _InMemory:
    """For a model that has its weights, and keeps them."""

    def __init__(self, model: nn.Module, scheme: Scheme) -> None:
        self.model, self.scheme, self.fallbacks = model, scheme, 0
        self.found: dict[str, QuantizedTensor] = {}

    def loaded(self, block: str) -> contextlib.AbstractContextManager[Any]:
        stack = contextlib.ExitStack()
        for module in self.model.get_submodule(block).modules():
            stack.enter_context(offload.onloaded(module))
        return stack

    def has(self, names: list[str]) -> bool:
        return False

    def round(self, hessians: dict[str, Hessians]) -> dict[str, Tensor]:
        values = {}
        for name, own in hessians.items():
            weight = weight_named(self.model, name)
            self.found[name], fallbacks = rounded_as(name, weight, self.scheme, own)
            values[name] = slabs.values(self.found[name], weight.dtype)
            self.fallbacks += fallbacks
        return values


def rounded_weights(
    model: nn.Module,
    batches: Iterable[Any],
    chosen: Chosen,
    scheme: Scheme,
) -> dict[str, QuantizedTensor]:
    """By parameter, for those in the model's blocks."""
    calibrate_blocks(model, batches, chosen, rounder := _InMemory(model, scheme), lambda name, share: None)
    if rounder.fallbacks:
        warnings.warn(fallback_note(rounder.fallbacks), stacklevel=2)
    return rounder.found


def rounded_as(
    name: str, weight: Tensor, scheme: Scheme, hessians: Sequence[Tensor], **options: Any
) -> tuple[QuantizedTensor, int]:
    try:
        return calibrated.rounded(weight, scheme, hessians, **options)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def fallback_note(count: int) -> str:
    return f"{count} matrices met no token or needed more damping, and are rounded nearly as without a text."


@torch.no_grad()
def calibrate_blocks(
    model: nn.Module,
    batches: Iterable[Any],
    chosen: Chosen,
    rounder: Rounder,
    advance: Advance,
    total: Total = lambda own: own,
) -> None:
    blocks, calls = blocks_of(model, chosen), list(calls_of(model, batches))
    chain = Chain(model, blocks, calls, rounder.loaded)
    for block in blocks or [""]:
        own = {
            name: weights
            for name, weights in chosen.items()
            if not block or f"{name}.".startswith(f"{block}.")
        }
        with rounder.loaded(block):
            weights = {name: weight_named(model, name) for name in parameters(own)}
            hessians = {name: Hessians(weight, weight.device, total) for name, weight in weights.items()}
            with intercepted(model, own, Gatherer(hessians)):
                for number in () if rounder.has(list(weights)) else range(len(calls)):
                    chain.run(block, number, chain.states[number]) if block else chain.end(number)
            rounded = rounder.round(hessians)
            if block in blocks[:-1]:
                with intercepted(model, own, lambda name, x, _, by, new=rounded: by(new[name].to(x.dtype))):  # type: ignore[misc]
                    chain.step(block)
        del weights, hessians, rounded
        advance(block, 1 / max(1, len(blocks)))
