"""Tiles: the part of a matrix that one block of threads holds.

A tile is a power-of-two grid of slots, so that a cell's slots are told apart by their low bits and reduce by
halving. A level whose extent is not a power of two leaves gaps in the grid.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from qgen.dsl.ir.levels import ALL, Level


def ceil_log2(n: int) -> int:
    return (n - 1).bit_length()


def divisor(value: int) -> tuple[int, int, int]:
    """`value`, and the multiplier and shift that divide any number below 2 ** 31 by it."""
    shift = 31 + (value - 1).bit_length()
    return value, -(-(1 << shift) // value), shift


@dataclass(frozen=True)
class Axis:
    """2 ** `bits` slots. In a gap (bits, extent), outermost first, 2 ** bits slots hold `extent` places."""

    bits: int
    gaps: tuple[tuple[int, int], ...] = ()

    @classmethod
    def nesting(cls, extents: Iterable[int]) -> "Axis":
        """The least axis that holds a whole cell of each extent. Each extent divides the next larger."""
        axis = cls(0)
        for extent in sorted(set(extents)):
            axis = axis.covering(extent)
            if axis.extent != extent:
                axis = cls(axis.bits, ((axis.bits, extent), *axis.gaps))
        return axis

    def covering(self, extent: int) -> "Axis":
        return self.grown(self.bits + ceil_log2(-(-extent // self.extent)))

    def grown(self, bits: int) -> "Axis":
        return Axis(max(bits, self.bits), self.gaps)

    @property
    def extent(self) -> int:
        return self.extent_of(self.bits)

    def extent_of(self, bits: int) -> int:
        """How many places the low `bits` of a slot's number tell apart."""
        gap_bits, extent = next((gap for gap in self.gaps if gap[0] <= bits), (0, 1))
        return extent << (bits - gap_bits)

    def bits_of(self, extent: int) -> int | None:
        """How many low bits span exactly one cell of `extent`, if any do."""
        if extent == ALL:
            return self.bits
        found = next((bits for bits in range(self.bits + 1) if self.extent_of(bits) == extent), None)
        return found if found is not None and self._repeats(found) else None

    def _repeats(self, bits: int) -> bool:
        return all(extent % self.extent_of(bits) == 0 for gap_bits, extent in self.gaps if gap_bits > bits)

    def widest_patch(self, start: int, within: int) -> int:
        """Doubling the cell of `start` bits, how far it still divides `within` and meets no new gap."""
        bits = start
        while bits < self.bits and self.extent_of(bits + 1) == 2 * self.extent_of(bits):
            if not self._repeats(bits + 1) or within % self.extent_of(bits + 1):
                break
            bits += 1
        return bits


@dataclass(frozen=True)
class Style:
    """The shape that a backend would like, where the scheme leaves it free."""

    slots: int
    run: int
    """Of those, how many along a row."""


@dataclass(frozen=True)
class Tiling:
    rows: Axis
    columns: Axis
    chunk: int
    """A run of one row that crosses no cell's boundary, bar those of levels one column wide."""

    @property
    def slots(self) -> int:
        return 1 << (self.rows.bits + self.columns.bits)


def least_axes(levels: Iterable[Level], span: int, columns: int) -> tuple[Axis, Axis]:
    """Those that hold whole cells of `levels`, and whole records of `span` elements."""
    levels = list(levels)
    down = Axis.nesting(level.rows for level in levels)
    widths = [level.columns for level in levels if level.columns != ALL]
    if len(widths) < len(levels):
        return down, Axis.nesting(widths).covering(columns)
    return down, Axis.nesting([*widths, max([span, *widths])])


def fit(down: Axis, across: Axis, columns: int, chunk: int, style: Style, max_slots: int) -> Tiling:
    """Grow the least axes to the backend's taste. The number of rows plays no part."""
    slots, whole_line = ceil_log2(style.slots), min(6, ceil_log2(max_slots) - down.bits)
    wanted = min(across.covering(columns).bits, ceil_log2(style.run), max(slots - down.bits, whole_line))
    across = across.grown(max(wanted, ceil_log2(chunk)))
    return Tiling(down.grown(slots - across.bits), across, chunk)
