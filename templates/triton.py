"""Programs as Triton, in terms of the runtime's Triton functions."""

import math
from typing import ClassVar

from qgen.dsl.ir.formats import Cast, Format, f32_bits
from qgen.dsl.ir.levels import Level
from qgen.dsl.ir.program import Field, Node, Reduction
from qgen.templates.names import shortest
from qgen.templates.printer import Printer


class TritonPrinter(Printer):
    prints_terms = False
    spelling: ClassVar[dict[str, str]] = {
        "x": "x",
        "codes": "load_part(tile, 0, CONFIG)",
        "field": "load_part(tile, {part}, CONFIG)",
        "given": "given({0}, tile, {number}, CONFIG)",
        "round_input": "round_to({0}, CONFIG.dtype, CONFIG)",
        "narrow": "narrow({0}, CONFIG)",
        "count": "row_width(tile)",
        "index": "index_in(tile, {rows}, {columns}, CONFIG)",
        "noise": "noise(tile, {number}, {stream}, CONFIG)",
        "turn": "turn(i, {start}, {step})",
        **{name: f"tl.{name}({{0}})" for name in ("exp", "log", "rsqrt")},
        "neg": "negated({0})",
        "not": "(~{0})",
        "abs": "tl.abs({0})",
        "sqrt": "tl.sqrt_rn({0})",
        "where": "tl.where({all})",
        "div": "divide({all})",
        "min": "minimum({all}, CONFIG)",
        "max": "maximum({all}, CONFIG)",
        **{name: name + "({0})" for name in ("exponent", "pow2_floor", "pow2_ceil")},
        "shared_division": "divide_shared({0}, {1}, CONFIG)",
        "bounded_division": "divide_bounded({0}, {1}, {2}, {3}, CONFIG)",
        "quotient": "quotient({0}, {1}, CONFIG)",
        "quotient_or_zero": "quotient({0}, {1}, CONFIG, NOT_NAN=True)",
        "quotient_by_power": "quotient({0}, {1}, CONFIG, BY_POWER=True)",
        "quotient_or_zero_by_power": "quotient({0}, {1}, CONFIG, NOT_NAN=True, BY_POWER=True)",
        "product_or_zero": "product_or_zero({0}, {1})",
        "function": "NAME({all}, CONFIG)",
    }

    def shortcut(self, index: int) -> str:
        return super().shortcut(index) + ("_by_power" if index in self.analysis.by_powers else "")

    def constant(self, value: float) -> str:
        if f32_bits(value) == 0 or (math.isfinite(value) and 2.0**-125 <= abs(value) <= 2.0**127):
            return f"number({shortest(value)})"
        return f"number_of_bits(0x{f32_bits(value):08X})"

    def cast(self, op: str, value: str, cast: Cast, not_nan: bool, any_zero: bool) -> str:
        name, known = "round_to" if op == "round" else op, ", NOT_NAN=True" if not_nan else ""
        known += ", ANY_ZERO=True" if any_zero else ""
        return f"{name}({value}, {self.symbols.of(cast)}CONFIG, CONFIG{known})"

    def dither(self, value: str, noise: str, cast: Cast) -> str:
        return f"dither({value}, {noise}, {self.symbols.of(cast)}CONFIG, CONFIG)"

    def codebook(self, op: str, value: str, book: Field, number: int) -> str:
        cells = f"CONFIG.input.parts[{number + 1}]" if self.decodes else f"CONFIG.given[{number}]"
        size = f" {book.level.entries}," * (op == "nearest")
        return f"{op}({value}, tile, {cells}, {self.symbols.of(book.format)}CONFIG,{size} CONFIG)"

    def carried(self, text: str, level: Level) -> str:
        return f"carried({super().carried(text, level)}, {level.rows}, {level.columns}, CONFIG)"

    def decode(self, bits: str, format: Format) -> str:
        return f"decode({bits}, {self.symbols.of(format)}CONFIG, CONFIG)"

    def reduce(self, value: str, number: int, reduction: Reduction, node: Node) -> str:
        return f'reduce({value}, tile, {number}, "{reduction.statistic}", CONFIG)'
