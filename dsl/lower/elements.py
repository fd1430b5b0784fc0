"""The formats that a scheme's codes may have, and the bounds that they are clamped to."""

from collections.abc import Sequence
from dataclasses import replace

from qgen.dsl.errors import SpecError
from qgen.dsl.ir.expressions import Expr, FormatValue, Name
from qgen.dsl.ir.formats import Cast, Format, IntFormat, TableFormat
from qgen.dsl.ir.model import Choice, Variant
from qgen.dsl.ir.program import Field
from qgen.dsl.passes import fold
from qgen.dsl.passes.graph import Graph
from qgen.dsl.sema.evaluate import Evaluator, Value
from qgen.dsl.sema.printer import f32_text


def element_casts(variant: Variant) -> tuple[Cast, ...]:
    """One for each format that `dtype` can be."""
    dtype = variant.dtype
    if isinstance(dtype, FormatValue):
        formats, choice = [dtype.format], ""
    else:
        choice = dtype.text
        formats = [
            f for d in variant.definitions if isinstance(d, Choice) and d.name == choice for f in d.formats
        ]
    if not formats:
        raise SpecError(
            f"{choice} chooses among numbers", dtype.at, "a dtype is a format, or a choice of formats"
        )
    for format in formats:
        if format.bits > 8:
            raise SpecError(f"{format.name} has {format.bits} bits", dtype.at, "a code has 1 to 8 bits")
        if format.bits != formats[0].bits:
            widths = f"{formats[0].name} has {formats[0].bits} bits and {format.name} has {format.bits}"
            raise SpecError(widths, dtype.at, "the formats of a dtype must be equally wide")
    graph = Graph(dtype.at)
    return tuple(
        _cast(variant, format, _Candidate(graph, choice, index)) for index, format in enumerate(formats)
    )


def codebook(variant: Variant, casts: Sequence[Cast]) -> Field | None:
    if (book := variant.codebook) is None:
        return None
    format = casts[0].format
    if [*casts] != [Cast.to(IntFormat("", format.bits, signed=False))]:
        hint = "use a dtype such as uint4, and no qmax or qmin"
        raise SpecError(f"the codes count the entries of {book.name}", variant.dtype.at, hint)
    return Field(book.name, book.format, replace(book.level, entries=1 << format.bits))


def fact(name: Name, cast: Cast) -> float:
    format = cast.format
    if name.text != "mantissa_bits":
        return {"qmax": cast.high, "qmin": cast.low, "emax": fold.exponent(cast.high)}[name.text]
    if isinstance(format, TableFormat):
        raise SpecError(f"{format.name} is a table, so it has no mantissa_bits", name.at, "use another rule")
    # For an integer, the bits that follow the leading one of its largest value.
    return format.bits - format.signed - 1 if isinstance(format, IntFormat) else format.mantissa


class _Candidate(Evaluator):
    """Constants, among them the index of one candidate format."""

    def __init__(self, graph: Graph, choice: str, index: int) -> None:
        super().__init__(graph)
        self._choice, self._index = choice, index

    def read(self, name: Name) -> Value:
        return Value(self.graph.const(self._index)) if name.text == self._choice else super().read(name)


def _cast(variant: Variant, format: Format, constants: Evaluator) -> Cast:
    low, high = format.min, format.max
    if variant.qmax is not None:
        high = _bound("qmax", constants.constant(variant.qmax), format, variant.qmax)
    if variant.qmin is not None:
        low = _bound("qmin", constants.constant(variant.qmin), format, variant.qmin)
    elif variant.qmax is not None and low < 0:
        low = -high
        if not fold.holds(format, low):
            message = f"qmin would be {f32_text(low)}, which is not a value of {format.name}"
            raise SpecError(message, variant.qmax.at, "set qmin too")
    if low >= high:
        at = (variant.qmin or variant.qmax or variant).at
        raise SpecError(f"qmin {f32_text(low)} is not below qmax {f32_text(high)}", at, "widen the range")
    return Cast(format, low, high)


def _bound(name: str, value: float, format: Format, expr: Expr) -> float:
    if fold.holds(format, value):
        return value
    given, nearest = (
        f"{name} {f32_text(value)}",
        f32_text(fold.rounded(value, Cast(format, format.min, format.max))),
    )
    if format.min <= value <= format.max:
        raise SpecError(f"{given} is not a value of {format.name}", expr.at, f"the nearest is {nearest}")
    end, side, edge = (
        ("lowest", "more", format.min) if value < format.min else ("largest", "less", format.max)
    )
    message = f"{given} is beyond {format.name}, whose {end} finite value is {f32_text(edge)}"
    raise SpecError(
        message, expr.at, f"use {f32_text(edge)} or {side}, or leave it out to take the format's own"
    )
