"""What every target's printer shares: which values get a name, and how a program's parts are numbered."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from qgen.dsl.ir.formats import Cast, Format
from qgen.dsl.ir.levels import Level
from qgen.dsl.ir.program import SEED, Branch, Field, Node, Program, Reduction, Turns
from qgen.dsl.passes.analysis import Analysis
from qgen.dsl.passes.loops import enclosing
from qgen.dsl.passes.needs import statistics
from qgen.templates.names import Namer, Symbols

LONGEST_INLINE = 48
COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "&", "or": "|"}
OPERATORS = {"add": "+", "sub": "-", "mul": "*", "product": "*", **COMPARISONS}
NOUNS = {
    "add": "total",
    "sub": "difference",
    **dict.fromkeys(("mul", "product"), "product"),
    "div": "ratio",
    "count": "count",
    "where": "chosen",
    **dict.fromkeys(("encode", "nearest"), "bits"),
    "noise": "noise",
    "turn": "turn",
    **dict.fromkeys(("round", "round_input", "narrow", "decode", "dither"), "rounded"),
    **dict.fromkeys(("min", "max"), "bounded"),
    **dict.fromkeys((*COMPARISONS, "not"), "test"),
}
"""What to call a value that the spec does not name."""


@dataclass(frozen=True)
class Function:
    loads: list[tuple[str, str]]
    """These come first, so that every load is on its way before anything waits."""
    statements: list[tuple[str, str]]
    """Each name, and its expression. One with no name is a line of a loop, as it stands."""
    results: list[str]


def givable(branch: Branch) -> list[str]:
    given = (
        {node.detail for node in branch.quantize.nodes if node.op == "given"} if branch.quantize else set()
    )
    books = [field.name for field in branch.fields if branch.quantize and field.level.entries > 1]
    return [field.name for field in branch.fields if field.name in given] + books


class Printer(ABC):
    """Subclasses spell the operations; `spelling` gives those that are a plain pattern."""

    operators: ClassVar[dict[str, str]] = OPERATORS
    spelling: ClassVar[dict[str, str]]
    prints_terms: ClassVar[bool] = True

    def __init__(
        self,
        program: Program,
        symbols: Symbols,
        arguments: Sequence[str],
        fields: Sequence[Field] = (),
        role: str = "produce",
    ) -> None:
        """`arguments` names what a caller may pass, in the order that the runtime numbers it."""
        self.program, self.symbols, self.arguments, self.fields = program, symbols, arguments, fields
        self.role, self.analysis = role, Analysis(program)
        self.statistics = statistics(program)
        self.decodes = role in ("dequantize", "terms")

    def function(self) -> Function:
        nodes, namer, within = self.program.nodes, Namer(), enclosing(self.program)
        loads: list[tuple[str, str]] = []
        bodies = defaultdict[int | None, list[tuple[str, str]]](list)
        texts: list[str] = []
        for index, node in enumerate(nodes):
            statements, users = bodies[within[index]], self.analysis.users[index]
            if node.op in ("carried", "final", "loop"):
                texts.append(texts[node.args[1]] if node.op == "final" else namer.fresh(self._name(index)))
                if node.op == "loop":
                    statements += [("", line) for line in self._loop(node, texts, bodies[node.args[0]])]
                continue
            args = [self.operand(texts[a], nodes[a], node) for a in node.args]
            text = self._expression(index, args + self._bounds(index, texts))
            uses = len(users) + self.program.results.count(index)
            stands_alone = node.name or uses > 1 or len(text) > LONGEST_INLINE or node.op == "reduce"
            stands_alone = stands_alone or any(within[user] != within[index] for user in users)
            if node.op in ("codes", "field"):
                loads.append((namer.fresh(f"{node.detail}_bits" if node.detail else "codes"), text))
                text = loads[-1][0]
            elif node.op == "turn" and not node.name:  # a repeat's, which nothing reads
                text = ""
            elif node.op not in ("const", "x") and (stands_alone or index in self.program.results):
                statements.append((namer.fresh(self._name(index)), _bare(text)))
                text = statements[-1][0]
            texts.append(text)
        results = [self.result(texts[i], nodes[i], place) for place, i in enumerate(self.program.results)]
        return Function(loads, bodies[None], results)

    def _loop(self, loop: Node, texts: list[str], body: list[tuple[str, str]]) -> list[str]:
        nodes, (turn, *pairs) = self.program.nodes, loop.args

        def held(value: int, carried: int) -> str:
            return self.carried(
                self.operand(texts[value], nodes[value], nodes[carried]), nodes[carried].level
            )

        turns, names = nodes[turn].detail, [texts[carried] for carried in pairs[::2]]
        assert isinstance(turns, Turns)
        first = [held(nodes[carried].args[0], carried) for carried in pairs[::2]]
        lines = [self.assignment(name, text) if name else text for name, text in body]
        return self.loop(turns.count, names, first, lines, list(map(held, pairs[1::2], pairs[::2])))

    def assignment(self, name: str, text: str) -> str:
        return f"{name} = {text}"

    def loop(
        self, count: int, names: list[str], first: list[str], body: list[str], then: list[str]
    ) -> list[str]:
        """`names` start as `first`, and after each turn of the body all at once become `then`."""
        last = self.assignment(", ".join(names), ", ".join(then))
        counter = "i" if any("turn(i, " in line for line in body[:1]) else "_"
        heading = *map(self.assignment, names, first), f"for {counter} in range({count}):"
        return [*heading, *(f"    {line}" for line in (*body, last))]

    def _bounds(self, index: int, texts: list[str]) -> list[str]:
        """The least and the largest of a division's numerators, where they are known and of use."""
        if self.shortcut(index) != "bounded_division" or "bounded_division" not in self.spelling:
            return []
        *sizes, factors = self.analysis.scaled_codes[index]
        return [" * ".join([self.constant(size), *(texts[factor] for factor in factors)]) for size in sizes]

    def _name(self, index: int) -> str:
        node = self.program.nodes[index]
        if node.op == "encode" and index in self.program.results:
            place = self.program.results.index(index)
            return f"{self.fields[place - 1].name}_bits" if place else "codes"
        if isinstance(node.detail, Reduction):
            return node.name or node.detail.statistic
        if node.op == "given":
            return f"unrounded_{node.detail}"
        return node.name or (node.detail if isinstance(node.detail, str) else NOUNS.get(node.op, "value"))

    def _expression(self, index: int, args: list[str]) -> str:
        node = self.program.nodes[index]
        op, detail = node.op, node.detail
        bare = [_bare(text) for text in args]
        if shortcut := self.spelling.get(self.shortcut(index)):
            return shortcut.format(*bare)
        if op in self.operators:
            return f"({args[0]} {self.operators[op]} {args[1]})"
        if isinstance(detail, float):
            return self.constant(detail)
        if isinstance(detail, Turns):
            return self.spelling["turn"].format(start=repr(detail.start), step=repr(detail.step))
        if isinstance(detail, Level):
            return self.spelling["index"].format(rows=detail.rows, columns=detail.columns)
        if isinstance(detail, int):
            return self.spelling["noise"].format(number=self.arguments.index(SEED), stream=detail)
        if isinstance(detail, Field):
            number = self.fields.index(detail) if self.decodes else self.arguments.index(detail.name)
            return self.codebook(op, bare[0], detail, number)
        if isinstance(detail, Cast) and op == "dither":
            return self.dither(bare[0], bare[1], detail)
        if isinstance(detail, Cast):
            not_nan, any_zero = node.args[0] in self.analysis.never_nan, index in self.analysis.any_zero
            return self.cast(op, bare[0], detail, not_nan, any_zero)
        if isinstance(detail, Format):
            return self.decode(bare[0], detail)
        if isinstance(detail, Reduction):
            return self.reduce(bare[0], self.statistics.index(index), detail, node)
        if isinstance(detail, str):
            number = ([f.name for f in self.fields] if op == "field" else self.arguments).index(detail)
            return self.spelling["field" if op == "field" else "given"].format(
                *bare, number=number, part=number + 1, name=detail
            )
        pattern = self.spelling.get(op) or self.spelling["function"].replace("NAME", op)
        return pattern.format(*(bare if "(" in pattern[1:] else args), all=", ".join(bare))

    def shortcut(self, index: int) -> str:
        """A faster form of the operation, for the targets that spell it."""
        if index in self.analysis.quotients:
            return "quotient_or_zero" if index in self.analysis.never_nan else "quotient"
        if index in self.analysis.shared_divisions:
            return "bounded_division" if index in self.analysis.scaled_codes else "shared_division"
        return "product_or_zero" if index in self.analysis.products else ""

    def operand(self, text: str, operand: Node, user: Node) -> str:
        return text

    def result(self, text: str, node: Node, place: int) -> str:
        return text

    def carried(self, text: str, level: Level) -> str:
        """In the one form that a loop needs, whatever the value."""
        return _bare(text)

    @abstractmethod
    def codebook(self, op: str, value: str, book: Field, number: int) -> str:
        """`number` is the field's while decoding, and else the argument's."""

    @abstractmethod
    def dither(self, value: str, noise: str, cast: Cast) -> str: ...

    @abstractmethod
    def constant(self, value: float) -> str: ...

    @abstractmethod
    def cast(self, op: str, value: str, cast: Cast, not_nan: bool, any_zero: bool) -> str: ...

    @abstractmethod
    def decode(self, bits: str, format: Format) -> str: ...

    @abstractmethod
    def reduce(self, value: str, number: int, reduction: Reduction, node: Node) -> str: ...


def _bare(text: str) -> str:
    """Only an operator's result is wrapped in parentheses, and only another operator needs them."""
    return text[1:-1] if text.startswith("(") else text
