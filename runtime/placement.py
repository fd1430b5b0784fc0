"""Finding the regularity in where a record places its bits, so that kernels need no tables."""

import functools
import math
from dataclasses import dataclass

from qgen.dsl.records import Piece, Record


@dataclass(frozen=True)
class Segment:
    """From index `start` on, a position is `base` plus each term's `(index >> shift) % 2 ** bits * stride`."""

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
    """Sets of values that all lie alike: within `extent` bits, which start `lead` before the first value's."""

    lead: int
    extent: int
    starts: tuple[int, ...]


@functools.cache
def pattern(piece: Piece, count: int, step: int = 1) -> Pattern | None:
    """That of each `count` values whose indices are `step` apart, if they share one."""
    if len(piece.positions) % (count * step):
        return None
    firsts = [i for i in range(len(piece.positions)) if i // step % count == 0]
    sets = [piece.positions[first : first + count * step : step] for first in firsts]
    shapes = {tuple(at - min(each) for at in each) for each in sets}
    if len(shapes) > 1:
        return None
    [shape] = shapes
    return Pattern(shape[0], max(shape) + piece.width, tuple(min(each) for each in sets))


def widest_chunk(piece: Piece, most: int) -> int:
    """How many neighbouring values a thread can move as one short run of bits."""
    while most > 1 and not ((found := pattern(piece, most)) and found.extent <= 16 * most):
        most //= 2
    return most


def load_unit(found: Pattern, record: Record, alignment: int) -> int:
    """The most bytes that one aligned load of a pattern can take."""
    enough = 1 << ((found.extent + 7) // 8 - 1).bit_length()
    return math.gcd(enough, alignment, record.size, *(start // 8 for start in found.starts))


@dataclass(frozen=True)
class Run:
    """`count` values whose indices are `step` apart fill `size` whole bytes, as `pattern` lays them."""

    count: int
    step: int
    size: int
    lead: int


@functools.cache
def byte_run(piece: Piece) -> Run | None:
    """The fewest values that fill bytes of their own, up to eight bytes."""
    for count in (1, 2, 4, 8, 16, 32, 64):
        for step in (1 << bit for bit in range(len(piece.positions).bit_length())):
            found = pattern(piece, count, step)
            whole = found and found.extent == count * piece.width <= 64 and found.extent % 8 == 0
            if found and whole and all(start % 8 == 0 for start in found.starts):
                return Run(count, step, found.extent // 8, found.lead)
    return None
