"""Programs as CUDA C++, in terms of runtime/cuda/include."""

import bisect
import math
from typing import ClassVar, NamedTuple

from qgen.dsl.ir.formats import Cast, Format, TableFormat, f32
from qgen.dsl.ir.levels import Level
from qgen.dsl.ir.program import Field, Node, Reduction
from qgen.templates.names import shortest
from qgen.templates.printer import OPERATORS, Printer

BUCKETS = 128
"""So many bytes of shared memory meet in no bank."""


def number(value: float) -> str:
    if math.isnan(value):
        return "not_a_number()"
    if math.isinf(value):
        return "infinity()" if value > 0 else "-infinity()"
    return f"{value.hex()}f" if 0 < abs(value) < 2.0**-126 else f"{shortest(value)}f"


def table_entries(format: TableFormat) -> list[list[str]]:
    """Values, thresholds and ranked codes. The skeleton puts NaN and infinity where a row ends early."""
    return [
        [number(float(v)) for v in row] or ["0.0f"]
        for row in (format.values, format.thresholds, format.ranked)
    ]


class Buckets(NamedTuple):
    """A number's bucket is `number * slope + intercept`, held to 0..1, times the last bucket, and rounded."""

    slope: float
    intercept: float
    starts: list[int]
    """The least rank of each."""
    steps: int
    """Of a binary search from there."""


def buckets(format: TableFormat) -> Buckets:
    slope = f32(1 / max(format.max - format.min, 2.0**-100))
    intercept = f32(-format.min * slope) if format.thresholds else 0.0
    places = [(each * slope + intercept) * (BUCKETS - 1) for each in format.thresholds]
    reach = 0.51  # with room for the two roundings
    starts = [0, *(bisect.bisect_left(places, bucket - reach) for bucket in range(1, BUCKETS))]
    ends = [*(bisect.bisect_right(places, bucket + reach) for bucket in range(BUCKETS - 1)), len(places)]
    return Buckets(
        slope, intercept, starts, max(b - a for a, b in zip(starts, ends, strict=True)).bit_length()
    )


class CudaPrinter(Printer):
    operators: ClassVar[dict[str, str]] = {op: sign for op, sign in OPERATORS.items() if op != "product"} | {
        "div": "/"
    }
    spelling: ClassVar[dict[str, str]] = {
        "x": "x",
        "codes": "tile.codes()",
        "field": "tile.template field<{number}>()",
        "given": "tile.template given<{number}>({0})",
        "round_input": "tile.round_input({0})",
        "narrow": "tile.narrow({0})",
        "count": "tile.count()",
        "index": "tile.template index<{rows}, {columns}>()",
        "noise": "tile.template noise<{number}, {stream}>()",
        "turn": "turn(i, {start}, {step})",
        "neg": "(-{0})",
        "not": "(!{0})",
        "bounded_division": "divide_bounded({0}, {1}, {2}, {3})",
        "quotient": "quotient({0}, {1})",
        "quotient_or_zero": "quotient<Operand::not_nan>({0}, {1})",
        "product_or_zero": "product_or_zero({0}, {1})",
        "function": "NAME({all})",
    }

    def constant(self, value: float) -> str:
        return f"one({number(value)})"

    def cast(self, op: str, value: str, cast: Cast, not_nan: bool, any_zero: bool) -> str:
        known = ", Operand::not_nan" if not_nan else ""
        if any_zero:
            known = (known or ", Operand::any") + ", Zeros::any_sign"
        return (
            f"{op}<{self.symbols.of(cast.format)}{known}>({value}, {number(cast.low)}, {number(cast.high)})"
        )

    def dither(self, value: str, noise: str, cast: Cast) -> str:
        return f"dither<{self.symbols.of(cast.format)}>({value}, {noise})"

    def codebook(self, op: str, value: str, book: Field, number: int) -> str:
        size = f", {book.level.entries}" * (op == "nearest")
        return f"{op}<{self.symbols.of(book.format)}{size}>(tile.template codebook<{number}>(), {value})"

    def carried(self, text: str, level: Level) -> str:
        return f"tile.template carried<{str(level.columns == 1).lower()}>({super().carried(text, level)})"

    def assignment(self, name: str, text: str) -> str:
        return f"const auto {name} = {text};"

    def loop(
        self, count: int, names: list[str], first: list[str], body: list[str], then: list[str]
    ) -> list[str]:
        body = [
            *body,
            *(self.assignment(f"{name}next", text) for name, text in zip(names, then, strict=True)),
        ]
        return [
            *(f"auto {name} = {text};" for name, text in zip(names, first, strict=True)),
            f"QG_ROLLED for (int i = 0; i < {count}; ++i) {{",
            *(f"  {line}" for line in (*body, *(f"{name} = {name}next;" for name in names))),
            "}",
        ]

    def decode(self, bits: str, format: Format) -> str:
        return f"decode<{self.symbols.of(format)}>({bits})"

    def reduce(self, value: str, number: int, reduction: Reduction, node: Node) -> str:
        return f"tile.template reduce<{number}, {reduction.statistic.capitalize()}>({value})"

    def tables(self) -> list[str]:
        """Those that the program looks things up in."""
        uses = [(node.format, node.op) for node in self.program.nodes if isinstance(node.format, TableFormat)]
        searched = {format for format, op in uses if op in ("round", "encode")}
        names = {self.symbols.of(format): format in searched for format, _ in uses}
        return [f"Searched<{name}>" if is_searched else name for name, is_searched in names.items()]
