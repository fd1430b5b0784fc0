"""Where a prepared tensor's bits lie.

A chunk holds 16 rows by 128 columns, with their fields. Chunks are ordered by matrix, then along K, then
along N, so that any block of threads copies one run of bytes for each step. Lane `4 * quad + t` of a warp
multiplies rows `2 * quad` and `2 * quad + 1`. Of each 16 columns it has 2t, 2t + 8, 2t + 1 and 2t + 9, whose
codes lie in the four bytes of a word, so that one instruction works on all four. Such four are a slot, and a
slice is the eight slots of 64 columns.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from qgen.dsl.ir.decoding import Decoding
from qgen.dsl.ir.levels import ALL
from qgen.dsl.ir.program import Field
from qgen.runtime.core.prepared.codes import Codes, codes_of
from qgen.runtime.core.scheme import Variant
from qgen.runtime.core.shapes import ceil_div, round_up

ROWS, DEPTH, SLOTS = 16, 128, 8
LANES, QUADS = 32, 8
LEAST_GROUP, MOST_TABLE_ENTRIES = 8, 512


class Run(NamedTuple):
    """Bits `low..low + width` of a slot's codes, from bit `at` in each byte of a slice's word."""

    slot: int
    word: int
    at: int
    low: int
    width: int


class Plane(NamedTuple):
    """`size` of each holder's bytes, from its byte `first`. All holders' lie together, from `offset`."""

    offset: int
    size: int
    first: int


@dataclass(frozen=True)
class Stream:
    """The bytes that each lane holds, or each quad, or the whole warp."""

    holders: int
    size: int
    planes: tuple[Plane, ...]


@dataclass(frozen=True)
class Held:
    """A field's values in its holders' stream: `count` for one row, then perhaps for the other."""

    field: Field
    holders: int
    position: int
    columns: int
    """That one value covers."""

    @property
    def count(self) -> int:
        return (DEPTH // 4 if self.holders == LANES else DEPTH) // self.columns

    @property
    def rows(self) -> int:
        return 1 if self.holders == 1 else 2

    @property
    def bits(self) -> int:
        return self.rows * self.count * self.field.format.bits


@dataclass(frozen=True)
class ChunkLayout:
    decoding: Decoding
    bits: int
    codes: Codes
    runs: tuple[Run, ...]
    group: int
    """The columns that share their terms. Up to 32, each lane finds those of a quarter of the chunk."""
    held: tuple[Held, ...]
    streams: tuple[Stream, ...]
    """That of the codes, then the fields' for lanes, quads and the warp."""
    size: int


def unsupported(variant: Variant) -> str | None:
    if variant.decoding is None:
        return "it does not decode as a function of the code, less an offset, times a scale, plus a shift"
    if _group(variant) < LEAST_GROUP:
        return f"its fields are not shared by multiples of {LEAST_GROUP} along K"
    if len(variant.decoding.tables) << variant.bits > MOST_TABLE_ENTRIES:
        return f"its formats have over {MOST_TABLE_ENTRIES} values in all"
    return "its records have raw bytes" if variant.record and variant.record.raw else None


def _group(variant: Variant) -> int:
    return math.gcd(DEPTH, *(field.level.columns for field in variant.fields))


def spanning_fields(variant: Variant) -> list[Field]:
    """They keep tensors of their own."""
    return [field for field in variant.fields if field.level.columns == ALL]


@functools.cache
def layout_of(variant: Variant) -> ChunkLayout:
    assert variant.decoding is not None
    group, held, filled = _group(variant), [], {LANES: 0, QUADS: 0, 1: 0}
    for field in sorted(variant.fields, key=lambda field: -field.format.bits):
        if field.level.columns != ALL or field.name in variant.decoding.fields:
            columns = math.gcd(DEPTH, field.level.columns)
            if group <= 32 and columns < DEPTH:
                holders, columns = LANES, min(columns, 32)
            else:
                holders = QUADS if field.level.rows % ROWS else 1
            held.append(Held(field, holders, filled[holders], columns))
            filled[holders] += held[-1].bits
    sizes = [(LANES, 8 * variant.bits), *((holders, ceil_div(bits, 8)) for holders, bits in filled.items())]
    streams, size = _streams(sizes)
    codes = codes_of(variant.decoding, variant.bits)
    return ChunkLayout(
        variant.decoding, variant.bits, codes, _runs(variant.bits), group, tuple(held), streams, size
    )


def _runs(bits: int) -> tuple[Run, ...]:
    """Most codes lie whole in a byte. The rest are made of the bytes' spare top bits, highest run first."""
    whole = [(word, at) for word in range(bits) for at in range(0, 9 - bits, bits)]
    runs = [Run(slot, word, at, 0, bits) for slot, (word, at) in enumerate(whole)]
    word, top = 0, 8
    for slot in range(len(whole), SLOTS):
        left = bits
        while left:
            width = min(left, top - 8 // bits * bits)
            left, top = left - width, top - width
            runs.append(Run(slot, word, top, left, width))
            if top == 8 // bits * bits:
                word, top = word + 1, 8
    return tuple(runs)


def _streams(sizes: list[tuple[int, int]]) -> tuple[tuple[Stream, ...], int]:
    """Each is cut into the widest loads. The widest planes come first, which aligns them all."""
    planes, offset = [list[Plane]() for _ in sizes], 0
    for width in (16, 8, 4, 2, 1):
        for own, (holders, size) in zip(planes, sizes, strict=True):
            for first in range(sum(plane.size for plane in own), size - width + 1, width):
                own.append(Plane(offset, width, first))
                offset += holders * width
    return tuple(Stream(*size, tuple(own)) for size, own in zip(sizes, planes, strict=True)), round_up(
        offset, 16
    )
