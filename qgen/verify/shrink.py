"""Making a failing input small."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

MOST_TRIES = 120


def shrink(x: Tensor, fails: Callable[[Tensor], bool], keep_width: bool = False) -> Tensor:
    """Cuts `x` down, then zeroes what it can, for as long as it still fails."""
    tries = 0
    for simpler in (partial(_cuts, axes=x.dim() - keep_width), _zeroings):
        candidates = simpler(x)
        while tries < MOST_TRIES and (candidate := next(candidates, None)) is not None:
            tries += 1
            if fails(candidate):
                x, candidates = candidate, simpler(candidate)
    while x.dim() > 1 and len(x) == 1:
        x = x[0]
    return x


def _cuts(x: Tensor, axes: int) -> Iterator[Tensor]:
    for axis, size in enumerate(x.shape[:axes]):
        # Powers of two come first, since they tend to leave blocks whole.
        step = 1 << (size - 1).bit_length() >> 1
        while step:
            yield x.narrow(axis, 0, size - step).contiguous()
            yield x.narrow(axis, step, size - step).contiguous()
            step = step // 2 if step > size // 8 else min(step - 1, 1)


def _zeroings(x: Tensor) -> Iterator[Tensor]:
    places = x.flatten().nonzero().flatten()
    for parts in (1, 2, 4, 8) if len(places) else ():
        for part in places.chunk(parts):
            yield x.flatten().index_put((part,), torch.zeros((), dtype=x.dtype)).view(x.shape)
