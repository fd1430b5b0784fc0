"""Small blocks of several kinds, each at every magnitude that fp32 has."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from qgen.dsl.ir.levels import ALL, Level
from qgen.verify.findings import Topic
from qgen.verify.samples import LARGEST, MOST_VALUES

EXPONENTS = range(-149, 127)
ORDINARY = 10
"""The largest exponent, either way, that is neither tiny nor huge."""


@dataclass(frozen=True)
class Sweep:
    phrase: str
    """Says what a case is, with a place for its magnitude."""
    exponents: list[int]
    """From the mildest to the most extreme."""
    cases: Tensor
    """[cases, matrices, rows, columns]"""

    def describe(self, case: int) -> str:
        exponent = self.exponents[case]
        size = f"{2.0**exponent:g}" if abs(exponent) <= ORDINARY else f"2^{exponent}"
        return self.phrase.format(size)

    def topic(self, case: int) -> Topic:
        if "{}" not in self.phrase:
            return "zero"
        exponent = self.exponents[case]
        return "ordinary" if abs(exponent) <= ORDINARY else "huge" if exponent > 0 else "tiny"


def block_shape(block: Level) -> tuple[int, ...]:
    """Enough of a block for its sums to matter."""
    columns = min(block.columns or 64, 128)
    return 1, min(block.rows or 64, max(2, 32 // columns)), columns


def ramp(shape: Sequence[int]) -> Tensor:
    """Uneven values of both signs, of which the first is 1 and the second -1."""
    values = (torch.arange(max(2, math.prod(shape))) * 2.4).cos()
    values[1] = -1
    return values[: math.prod(shape)].view(tuple(shape))


def mixed(block: Level) -> Sweep:
    return _sweep("a block of values up to {}", ramp(block_shape(block)))


def sweeps(levels: Sequence[Level]) -> Iterator[Sweep]:
    """Simpler cases come first."""
    values = ramp(block_shape(levels[0]))
    yield Sweep("an all-zero block", [0, 0], torch.stack([values.abs() * 0, values * 0]))
    yield mixed(levels[0])
    yield _sweep("a block of values just under {}", values * (1 - 2**-24))
    yield _sweep("a constant block of {}", torch.ones_like(values))
    yield _sweep("a constant block of -{}", -torch.ones_like(values))
    yield _sweep("a block of zeros and one value of {}", (values == 1).float())
    for inner, outer in pairwise(levels):
        first, second = _neighbours(inner, outer)
        yield _sweep("an all-zero block beside one of values up to {}", second)
        yield _sweep("a block of values up to {} beside one of ordinary values", first, second)
        yield _sweep("a block of values up to {} beside one of huge values", first, second * LARGEST)


def _neighbours(inner: Level, outer: Level) -> tuple[Tensor, Tensor]:
    """Two tensors of one shape, with values in different cells of `inner` within one cell of `outer`."""
    axes = [axis for axis in range(3) if ALL != inner.extents[axis] != outer.extents[axis]]
    axis = min(axes, key=lambda axis: inner.extents[axis])
    shape, extent = list(block_shape(inner)), inner.extents[axis]
    shape[axis] = extent + 1
    first, second = ramp(shape), torch.zeros(shape)
    first.narrow(axis, extent, 1).zero_()
    beyond = second.narrow(axis, extent, 1)
    beyond.copy_(ramp(beyond.shape))
    return first, second


def _sweep(phrase: str, scaled: Tensor, fixed: Tensor | float = 0.0) -> Sweep:
    step = -(-len(EXPONENTS) * scaled.numel() // MOST_VALUES)
    exponents = sorted({0, *EXPONENTS[::step], EXPONENTS[-1]}, key=lambda e: (abs(e), e))
    factors = torch.tensor([2.0**exponent for exponent in exponents]).view(-1, 1, 1, 1)
    return Sweep(phrase, exponents, scaled * factors + fixed)
