"""Programs as plain PyTorch, in terms of the runtime's `arithmetic`, `casts` and `Grid`."""

import math
from typing import ClassVar

from qgen.dsl.ir.formats import Cast, Format
from qgen.dsl.ir.levels import ALL, ELEMENT, Level
from qgen.dsl.ir.program import APPROXIMATE, Field, Node, Reduction
from qgen.dsl.passes.graph import finest
from qgen.templates.names import shortest
from qgen.templates.printer import OPERATORS, Printer


class ReferencePrinter(Printer):
    operators: ClassVar[dict[str, str]] = OPERATORS | {"div": "/"}
    spelling: ClassVar[dict[str, str]] = {
        "x": "x",
        "codes": "codes",
        "field": "fields[{number}]",
        "given": 'grid.given("{name}", {0})',
        "round_input": "grid.round_input({0})",
        "narrow": "grid.narrow({0})",
        "count": "grid.constant(grid.size[2])",
        **{name: f"arithmetic.in_double(torch.{name}, {{0}})" for name in APPROXIMATE},
        "index": "grid.index({rows}, {columns})",
        "noise": "grid.noise({stream})",
        "turn": "grid.turn(i, {start}, {step})",
        "neg": "(-{0})",
        "not": "(~{0})",
        "round_even": "torch.round({0})",
        "min": "arithmetic.minimum({all})",
        "max": "arithmetic.maximum({all})",
        **{name: "torch." + name + "({all})" for name in ("abs", "floor", "ceil", "trunc", "where")},
        "function": "arithmetic.NAME({all})",
    }

    def operand(self, text: str, operand: Node, user: Node) -> str:
        return self._spread(
            text, operand.level, user.detail.over if isinstance(user.detail, Reduction) else user.level
        )

    def result(self, text: str, node: Node, place: int) -> str:
        if self.role == "terms":
            return self._spread(text, node.level, finest(each.level for each in self.program.nodes))
        return self._spread(
            text, node.level, self.fields[place - 1].level if place and self.fields else ELEMENT
        )

    def _spread(self, text: str, coarse: Level, fine: Level) -> str:
        if all(outer in (ALL, inner) for outer, inner in zip(coarse.extents, fine.extents, strict=True)):
            return text
        return f"grid.spread({text}, {self.symbols.of(coarse)}, {self.symbols.of(fine)})"

    def constant(self, value: float) -> str:
        return f"grid.constant({shortest(value) if math.isfinite(value) else self.symbols.python(value)})"

    def cast(self, op: str, value: str, cast: Cast, not_nan: bool, any_zero: bool) -> str:
        return f"casts.{'round_to' if op == 'round' else op}({value}, {self.symbols.of(cast)})"

    def dither(self, value: str, noise: str, cast: Cast) -> str:
        return f"casts.dither({value}, {noise}, {self.symbols.of(cast)})"

    def codebook(self, op: str, value: str, book: Field, number: int) -> str:
        given = f'grid.given("{book.name}", {self.constant(0)})'
        return (
            f"casts.{op}({self.decode(f'fields[{number}]', book.format) if self.decodes else given}, {value})"
        )

    def decode(self, bits: str, format: Format) -> str:
        return f"casts.decode({bits}, {self.symbols.of(format)})"

    def reduce(self, value: str, number: int, reduction: Reduction, node: Node) -> str:
        levels = ", ".join(map(self.symbols.of, (reduction.over, node.level)))
        return f'grid.reduce("{reduction.statistic}", {value}, {levels})'
