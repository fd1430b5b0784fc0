"""A decoding in the form that a matmul wants."""

from dataclasses import dataclass

from qgen.dsl.ir.formats import Format
from qgen.dsl.ir.levels import Level

Values = Format | tuple[float, ...]
"""That of each code."""


@dataclass(frozen=True)
class Decoding:
    """`((tables[choice][code] - offset) * scale + shift) * row_scale`. `terms` gives those five."""

    tables: tuple[Values, ...]
    level: Level
    """The finest of the terms' levels."""
    fields: tuple[str, ...]
    """Those that any term but the row's scale reads."""
    scale_bits: int
    """How many bits of the scale can be significant, or 0 where it is always 1."""
    offset: Format | None
    """One that holds it, unless it is always 0."""
    shifts: bool
    lookups: tuple[int, ...]
    """The bits of each table format that the terms decode or round to."""
