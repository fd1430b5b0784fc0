"""What is kept of the calls that were seen before.

Checking a call and choosing its kernels takes far longer than launching them, so it is done once for each
signature: all that is known of the arguments but their number of tokens. A call's key is its settings, and
then a description of each batched argument. A call that comes again is kept whole, with its sizes.
Keeping every one would double a new call's time, most of it in the garbage collector.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from math import prod
from typing import Any

import torch

from qgen.runtime.core.operand import is_column_major
from qgen.runtime.core.prepared.tensor import PreparedTensor
from qgen.runtime.core.tensor import QuantizedTensor
from qgen.runtime.jit import dispatch
from qgen.runtime.jit.dispatch import Noted

Call = Callable[..., Any]
Resize = Callable[[int | None, Sequence[int]], Call]
"""Takes the tokens, or None for the very call that was bound, and the pitches of `Sizes`."""

MOST_KEPT = 8192
LONGEST = 1 << 29
"""A tensor with fewer elements, and a shorter span, needs no wider index than a small one."""

_calls: dict[Hashable, Call] = {}
_signatures: dict[Hashable, Resize] = {}
_seen: set[int] = set()


def find(key: Hashable) -> Call | None:
    try:
        return _calls.get(key)
    except TypeError:  # an unhashable argument is a wrong one, and binding will say which
        return None


def make(key: tuple[Any, ...], bind: Callable[..., tuple[Resize, bool]], *arguments: Any) -> Call:
    """`bind` checks the arguments, and says whether its result also serves other numbers of tokens."""
    signature, tokens, pitches = _signature(key)
    try:
        resize = _signatures.get(signature)
    except TypeError:
        resize = None
    if resize:
        call = resize(tokens, pitches)
        if (mark := id(resize) + (tokens << 48)) not in _seen:
            if len(_seen) >= MOST_KEPT:
                _seen.clear()
            _seen.add(mark)
            return call
    else:
        resize, resizable = bind(*arguments)
        call = resize(None, ())
        if len(_signatures) >= MOST_KEPT:
            _signatures.clear()
        if resizable and signature:
            _signatures[signature] = resize
    if len(_calls) >= MOST_KEPT:
        _calls.clear()
    _calls[key] = call
    return call


def _signature(key: tuple[Any, ...]) -> tuple[Hashable, int, list[int]]:
    """The tokens are the first argument's first extent above 1. The others' must be multiples of it."""
    signature, tokens, pitches = [key[0]], 0, list[int]()
    for each in key[1:]:
        if type(each) is int or not (shape := each[0]):
            signature.append(each)
            continue
        (_, strides, rest), extents, first = each, tuple(shape), 0
        while extents[first] == 1 and first + 1 < len(extents):
            first += 1
        count, after = extents[first], first - len(extents)
        tokens = tokens or count
        if type(rest[0]) is str:
            step, kept = strides[0][after], [strides[0][after:]]
            for own in strides[1:]:
                if is_column_major(own):
                    pitches.append(own[-1])
                    own = (*own[:-1], None)
                kept.append(own[after:])
            strides = tuple(kept)
        else:
            step, strides = strides[after], strides[after:]
        if tokens < 2 or count % tokens or count * step >= LONGEST or prod(extents) >= LONGEST:
            return None, 0, pitches
        signature += count // tokens, first, extents[first + 1 :], strides, rest
    return tuple(signature), tokens, pitches


def forget() -> None:
    """Bind every call afresh, as after a change of settings. Kernels stay compiled."""
    _calls.clear()
    _signatures.clear()
    _seen.clear()


@contextlib.contextmanager
def dry_run() -> Iterator[list[Noted]]:
    """For ops on the meta device. The list gains what each would run on its `arch`."""
    forget()
    try:
        with dispatch.noting() as noted, torch.device("meta"):
            yield noted
    finally:
        forget()


def describe_quantized(q: QuantizedTensor, argument: str) -> Hashable:
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"{argument} must be a QuantizedTensor, not {type(q).__name__}")
    strides, rest = [], [q._key, q.scale_layout, q._parts[0].device]
    for part in q._parts:  # one pass, as every eager call comes here
        strides.append(part.stride())
        rest += type(part), part.data_ptr() & 15
    return q.shape, tuple(strides), tuple(rest)


def describe(value: object) -> Hashable:
    """A tensor's shape, its strides and the rest; or a number that stands for any other type."""
    if value is None:
        return 0
    if type(value) is PreparedTensor:
        return value.shape, (), (value._key, value._held[0].device)
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return value.shape, value.stride(), (type(value), value.dtype, value.device, value.data_ptr() & 15)
    return describe_quantized(value, "") if isinstance(value, QuantizedTensor) else id(type(value))
