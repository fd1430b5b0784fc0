"""Running many calls of a transformers model one block at a time, so that each block is needed only once."""

import contextlib
import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from qgen.models.attention import with_forward
from qgen.models.products import Chosen, evaluating, parameters, weight_named

Call = tuple[tuple[Any, ...], dict[str, Any]]
Loaded = Callable[[str], contextlib.AbstractContextManager[Any]]
"""Meanwhile the block of this name has its values."""

CALLS_AT_ONCE = 32
"""Bounds the activations and the KV caches that `outputs` holds."""


def blocks_of(model: nn.Module, chosen: Chosen) -> list[str]:
    """The members of the list that has most of the weights, if there is one."""
    sizes = {name: weight_named(model, name).numel() for name in parameters(chosen)}
    lists = {
        name: sum(size for layer, size in sizes.items() if layer.startswith(f"{name}."))
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and all(map(_has_forward, module))
    }
    if not hasattr(model, "config") or not any(lists.values()):  # only transformers' are known to be a chain
        return []
    name = max(lists, key=lists.__getitem__)
    return [f"{name}.{index}" for index, _ in model.get_submodule(name).named_children()]


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def cache_argument(model: nn.Module) -> str:
    """Its name depends on the version of transformers."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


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


def outputs(model: nn.Module, blocks: list[str], calls: Iterable[Call], loaded: Loaded) -> Iterator[Any]:
    """The model's, for each call. What lies outside the blocks runs within `loaded("")`."""
    waiting = iter(calls)
    while group := list(itertools.islice(waiting, CALLS_AT_ONCE if blocks else 1)):
        with loaded(""):
            chain = Chain(model, blocks, group, loaded)
        for block in blocks:
            with loaded(block):
                chain.step(block)
        for number in range(len(group)):
            with loaded(""):
                found = chain.end(number)
            yield found


class _Reached(Exception):
    """Nothing after this block is needed."""


class _Unused:
    """Stands for what a block gives beside its hidden states, such as attention weights."""

    @classmethod
    def __torch_function__(cls, *_: Any, **named: Any) -> NoReturn:
        raise ValueError("the model's blocks pass on more than their hidden states, so they cannot run apart")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self.__torch_function__()


class Chain:
    """`states` holds what each call gives to the next block. With no blocks, `end` runs the whole model."""

    def __init__(self, model: nn.Module, blocks: list[str], calls: Sequence[Call], loaded: Loaded) -> None:
        self.model, self.blocks, self.calls = model, blocks, calls
        self.states: list[Tensor] = []
        self._others = {block: list[Call]() for block in blocks}
        """Each block's other arguments, such as its own kind of mask."""
        self._beside: tuple[_Unused | None, ...] | None = None
        """What follows the hidden states, if a block gives a tuple."""
        if blocks and calls:
            self._record(loaded)

    def _record(self, loaded: Loaded) -> None:
        first = self.model.get_submodule(self.blocks[0])
        forward = getattr(first, "_old_forward", first.forward)

        def record(block: str, state: Tensor, others: Call) -> Tensor:
            if any(isinstance(each, _Unused) for each in tree_leaves(others)):
                _Unused.__torch_function__()
            self._others[block].append(others)
            if block == self.blocks[0]:
                if not self.states:
                    arguments, named = copy.deepcopy(others)  # a block writes to its cache
                    with loaded(block):
                        found = forward(state.clone(), *arguments, **named)
                    if isinstance(found, tuple):
                        self._beside = tuple(None if each is None else _Unused() for each in found[1:])
                self.states.append(state.clone())
            elif not torch.equal(state.to(self.states[-1]), self.states[-1]):
                raise ValueError(f"the model changes the input of {block}, so its blocks cannot run apart")
            if block == self.blocks[-1]:
                raise _Reached
            return state

        with self._standing_in(record):
            for arguments, named in self.calls:
                with contextlib.suppress(_Reached):
                    self.model(*arguments, **named)
        if any(len(own) != len(self.calls) for own in self._others.values()):
            raise ValueError("the model does not run each of its blocks once, so they cannot run apart")

    @contextlib.contextmanager
    def _standing_in(self, result: Callable[[str, Tensor, Call], Tensor]) -> Iterator[None]:
        def forward(block: str, *arguments: Any, **named: Any) -> Any:
            state, *rest = arguments or [named.pop("hidden_states")]
            state = result(block, state, (tuple(rest), named))
            return state if self._beside is None else (state, *self._beside)

        with contextlib.ExitStack() as stack:
            stack.enter_context(evaluating(self.model))
            for block in self.blocks:
                stack.enter_context(
                    with_forward(self.model.get_submodule(block), functools.partial(forward, block))
                )
            yield

    def start(self, number: int) -> Tensor:
        """Computes the first block's input again, as a gradient through it needs."""
        found = []

        def keep(block: str, state: Tensor, others: Call) -> Tensor:
            found.append(state)
            raise _Reached

        with contextlib.suppress(_Reached):
            self._call(number, keep)
        return found[0]

    def run(self, block: str, number: int, state: Tensor) -> Tensor:
        arguments, named = self._others[block][number]
        found = self.model.get_submodule(block)(state.clone(), *arguments, **named)
        return found if self._beside is None else found[0]  # type: ignore[no-any-return]

    def step(self, block: str) -> None:
        for number, state in enumerate(self.states):
            self.states[number] = self.run(block, number, state)

    def end(self, number: int) -> Any:
        """The model's output, once `states` has passed every block."""
        return self._call(number, lambda *_: self.states[number].clone())

    def _call(self, number: int, result: Callable[[str, Tensor, Call], Tensor]) -> Any:
        arguments, named = self.calls[number]
        if self.blocks:  # the cache is full by now, and would move the positions on
            cache = cache_argument(self.model)
            named = {name: value for name, value in named.items() if name != cache}
        with self._standing_in(result):
            return self.model(*arguments, **named)
