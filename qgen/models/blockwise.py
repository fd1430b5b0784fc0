"""Calibrating a model one block at a time. Each block sees what the rounded blocks before it give."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from qgen import calibrated, slabs
from qgen.models.attention import with_forward
from qgen.models.hessians import Gatherer, Hessians, Total
from qgen.models.products import Chosen, evaluating, intercepted, parameters, weight_named
from qgen.nn import offload
from qgen.runtime.core.scheme import Scheme
from qgen.runtime.core.tensor import QuantizedTensor

Call = tuple[tuple[Any, ...], dict[str, Any]]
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
            values[name], self.fallbacks = (
                slabs.values(self.found[name], weight.dtype),
                self.fallbacks + fallbacks,
            )
        return values


def rounded_weights(
    model: nn.Module,
    batches: Iterable[Any],
    chosen: Chosen,
    scheme: Scheme,
    advance: Advance = lambda name, share: None,
    total: Total = lambda own: own,
) -> dict[str, QuantizedTensor]:
    """By parameter, for those in the model's blocks."""
    calibrate_blocks(model, batches, chosen, rounder := _InMemory(model, scheme), advance, total)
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


def blocks_of(model: nn.Module, chosen: Chosen) -> list[str]:
    """The members of the list that has most of the weights. With no list, the model is one block."""
    sizes = {name: weight_named(model, name).numel() for name in parameters(chosen)}
    lists = {
        name: sum(size for layer, size in sizes.items() if layer.startswith(f"{name}."))
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and all(map(_has_forward, module))
    }
    if not hasattr(model, "config") or not any(lists.values()):  # only transformers' are known to be a chain
        return [""]
    name = max(lists, key=lists.__getitem__)
    return [f"{name}.{index}" for index, _ in model.get_submodule(name).named_children()]


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def calls_of(model: nn.Module, batches: Iterable[Any]) -> Iterator[Call]:
    """A padded batch is taken apart, so that no padding counts."""
    options = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    for batch in batches:
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        if not isinstance(batch, Mapping):
            yield (batch,), options
        elif mask is None or mask.ndim != 2 or mask.all():
            yield (), {**batch, **options}
        else:
            for row, kept in enumerate(mask.bool()):
                own = {name: _unpadded(value, row, kept, mask) for name, value in batch.items()}
                yield from [((), own | options)] * bool(kept.any())


def _unpadded(value: Any, row: int, kept: Tensor, mask: Tensor) -> Any:
    if not isinstance(value, Tensor) or value.shape[:1] != mask.shape[:1]:
        return value
    return value[row, kept][None] if value.shape[:2] == mask.shape else value[row][None]


class _Reached(Exception):
    """The last block has been called."""


def _recorded(
    model: nn.Module, blocks: list[str], calls: list[Call], rounder: Rounder
) -> tuple[list[Tensor], dict[str, list[Call]]]:
    """The first block's inputs, and each block's other arguments, such as its own kind of mask."""
    states, others, is_tuple = list[Tensor](), {block: list[Call]() for block in blocks}, list[bool]()

    def record(block: str, run: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        state, *rest = arguments or [named.pop("hidden_states")]
        others[block].append((tuple(rest), named))
        if block == blocks[0]:
            states.append(state)
        if block == blocks[-1]:
            raise _Reached
        if not is_tuple:
            with rounder.loaded(block):
                found = run(state, *rest, **named)
            if isinstance(found, tuple) and any(each is not None for each in found[1:]):
                raise ValueError(f"{block} passes on more than its hidden states, so it cannot be calibrated")
            is_tuple.append(isinstance(found, tuple))
        return (state, None, None) if is_tuple[0] else state

    with contextlib.ExitStack() as stack:
        for block in blocks:
            module = model.get_submodule(block)
            run = getattr(module, "_old_forward", module.forward)
            stack.enter_context(with_forward(module, functools.partial(record, block, run)))
        for arguments, named in calls:
            with contextlib.suppress(_Reached):
                model(*arguments, **named)
    if any(len(own) != len(calls) for own in others.values()):
        raise ValueError("the model does not run each of its blocks once, so it cannot be calibrated")
    return states, others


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
    states, others = list[Any](), {"": calls}
    if blocks != [""]:
        with evaluating(model):
            states, others = _recorded(model, blocks, calls, rounder)

    def run(block: str) -> Iterator[Any]:
        for number, (arguments, named) in enumerate(others[block]):
            found = model.get_submodule(block)(
                *[s.clone() for s in states[number : number + 1]], *arguments, **named
            )
            yield found[0] if isinstance(found, tuple) else found

    for block in blocks:
        own = {
            name: weights
            for name, weights in chosen.items()
            if not block or f"{name}.".startswith(f"{block}.")
        }
        with rounder.loaded(block):
            weights = {name: weight_named(model, name) for name in parameters(own)}
            hessians = {name: Hessians(weight, weight.device, total) for name, weight in weights.items()}
            with intercepted(model, own, Gatherer(hessians)):
                for _ in () if rounder.has(list(weights)) else run(block):
                    pass
            rounded = rounder.round(hessians)
            with intercepted(model, own, lambda name, x, counts, by, new=rounded: by(new[name].to(x.dtype))):  # type: ignore[misc]
                for number, state in enumerate(run(block) if block != blocks[-1] else ()):
                    states[number] = state
        del weights, hessians, rounded
        advance(block, 1 / len(blocks))
