"""Finding the regularity in where a record places its bits, so that kernels need no tables."""

import functools
import itertools
import math
from dataclasses import dataclass

from qgen.dsl.ir.records import Piece, Record


@dataclass(frozen=True)
class Segment:
    """From `start` on, a position is `base` plus each term's `(index >> shift) % 2 ** bits * stride`."""

    start: int
    base: int
    terms: tuple[tuple[int, int, int], ...]


@functools.cache
def segments(positions: tuple[int, ...], start: int = 0) -> tuple[Segment, ...]:
    """One segment where each bit of the index adds its own stride, as in most formats; else by halves."""
    bits = (len(positions) - 1).bit_length()
    strides = [positions[1 << bit] - positions[0] for bit in range(bits)]
    if any(
        at != positions[0] + sum(s for b, s in enumerate(strides) if i >> b & 1)
        for i, at in enumerate(positions)
    ):
        half = 1 << (bits - 1)
        return segments(positions[:half], start) + segments(positions[half:], start + half)
    terms: list[tuple[int, int, int]] = []
    for bit, stride in enumerate(strides):
        if terms and stride == terms[-1][2] << terms[-1][1]:
            shift, width, lowest = terms.pop()
            terms.append((shift, width + 1, lowest))
        else:
            terms.append((bit, 1, stride))
    return (Segment(start, positions[0], tuple(terms)),)


@dataclass(frozen=True)
class Pattern:
    """Sets of values that lie alike: within `extent` bits, which start `lead` before the first value's."""

    lead: int
    extent: int
    starts: tuple[int, ...]

    @property
    def max_shift(self) -> int:
        """How far into a byte a set may start."""
        return max(start % 8 for start in self.starts)


@functools.cache
def pattern(piece: Piece, mask: int) -> Pattern | None:
    """That of each set of values whose indices differ only in the bits of `mask`, if they share one."""
    if len(piece.positions) % (1 << mask.bit_length()):
        return None
    members = [i for i in range(mask + 1) if i & mask == i]
    firsts = [i for i in range(len(piece.positions)) if not i & mask]
    sets = [[piece.positions[first + i] for i in members] for first in firsts]
    shapes = {tuple(at - min(each) for at in each) for each in sets}
    if len(shapes) > 1:
        return None
    [shape] = shapes
    return Pattern(shape[0], max(shape) + piece.width, tuple(min(each) for each in sets))


def widest_chunk(piece: Piece, most: int) -> int:
    """How many neighbouring values a thread can move as one short run of bits."""
    while most > 1 and not ((found := pattern(piece, most - 1)) and found.extent <= 16 * most):
        most //= 2
    return most


def load_unit(found: Pattern, record: Record, alignment: int) -> int:
    """The most bytes that one aligned load of a pattern can take."""
    enough = 1 << ((found.extent + 7) // 8 - 1).bit_length()
    return math.gcd(enough, alignment, record.size, *(start // 8 for start in found.starts))


@dataclass(frozen=True)
class Run:
    """`count` sets of `width` neighbouring values, `step` apart, that fill `size` words of their own."""

    count: int
    step: int
    width: int
    size: int
    word: int
    """In bytes."""
    lead: int


@functools.cache
def runs(piece: Piece, alignment: int) -> tuple[Run, ...]:
    """Those of up to eight bytes: the widest words first, and then the fewest values."""
    powers = [1 << bit for bit in range(len(piece.positions).bit_length())]
    found = []
    for count, step, width in itertools.product(powers, repeat=3):
        bits = count * width * piece.width
        if bits > 64 or bits % 8 or not (step == width if count == 1 else step > width):
            continue
        laid = pattern(piece, (count - 1) * step | width - 1)
        if laid and laid.extent == bits and not laid.max_shift:
            word = math.gcd(4, alignment, bits // 8, *(start // 8 for start in laid.starts))
            found.append(Run(count, step, width, bits // 8 // word, word, laid.lead))
    return tuple(sorted(found, key=lambda run: (-run.word, run.count * run.width)))
