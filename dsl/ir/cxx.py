"""Formats and levels as the C++ types of the kernels' headers."""

from qgen.dsl.ir.formats import FloatFormat, Format, IntFormat
from qgen.dsl.ir.levels import Level


def instance(name: str, *arguments: object) -> str:
    return f"{name}<{', '.join(str(a).lower() if isinstance(a, bool) else str(a) for a in arguments)}>"


def level_type(level: Level) -> str:
    return instance("Level", *(extent or "all" for extent in level.extents))


def format_type(format: Format, name: str = "") -> str:
    """A table's values are in a struct that has its `name` and then "data"."""
    if isinstance(format, IntFormat):
        return instance("Int", format.bits, format.signed)
    if isinstance(format, FloatFormat):
        unusual = () if format.signed and format.zero else (format.signed, format.zero)
        sizes = format.exponent, format.mantissa, format.bias
        return instance("Float", *sizes, f"Specials::{format.specials}", *unusual)
    return instance("Table", f"{name}data", format.bits, format.ranked == tuple(range(len(format.ranked))))
