"""Builds a program's nodes: shared when equal, folded when constant, and dropped when unused."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import PurePath

from qgen.dsl import limits
from qgen.dsl.errors import Location, beyond_limit
from qgen.dsl.ir.formats import Cast, Format, f32
from qgen.dsl.ir.levels import TENSOR, Level
from qgen.dsl.ir.program import Detail, Node, Op, Program, Reduction, Statistic, Turns
from qgen.dsl.passes import fold
from qgen.dsl.passes.loops import Loops, loops_of


def finest(levels: Iterable[Level]) -> Level:
    """The coarsest level that lies within them all."""
    found = TENSOR
    for level in levels:
        if level is not found and not found.within(level):
            found = level if level.within(found) else Level(*map(math.gcd, level.extents, found.extents))
    return found


def _has_exact_reciprocal(value: float) -> bool:
    return abs(math.frexp(value)[0]) == 0.5 and abs(value) >= 2.0**-127


class Graph:
    """Nodes are known by position. No rewrite here changes a bit of any result."""

    def __init__(self, at: Location, nodes: Iterable[Node] = ()) -> None:
        """`nodes` are outside any loop."""
        self.at = at
        """The text that new nodes are credited to."""
        self.nodes = list(nodes)
        self.loops = [Loops()] * len(self.nodes)
        self._known: dict[object, int] = {}
        self._requests = 0

    def add(self, op: Op, *args: int, detail: Detail = None, level: Level | None = None) -> int:
        self.spend()
        level = level or finest(self.nodes[arg].level for arg in args)
        # As keys, floats would merge the two zeros and keep NaNs apart.
        key = op, args, level, detail.hex() if isinstance(detail, float) else detail
        position = (
            len(self.nodes) if op in ("turn", "carried") else self._known.setdefault(key, len(self.nodes))
        )
        if position == len(self.nodes):
            file = PurePath(self.at.source.file).name
            self.nodes.append(Node(op, args, level, detail, line=self.at.line, file=file))
            self.loops.append(loops_of(self.nodes[-1], position, self.loops))
        return position

    def spend(self) -> None:
        self._requests += 1
        if self._requests > limits.UNROLLED:
            raise beyond_limit("too many operations", limits.UNROLLED, self.at, "try fewer candidates")

    def const(self, value: float) -> int:
        return self.add("const", detail=math.nan if math.isnan(value) else f32(value))

    def constant(self, position: int) -> float | None:
        detail = self.nodes[position].detail
        return detail if isinstance(detail, float) else None

    def apply(self, op: Op, *args: int) -> int:
        """An operation on numbers or truth values."""
        values = [self.constant(arg) for arg in args]
        known = [value for value in values if value is not None]
        if len(known) == len(args):
            return self.const(fold.apply(op, *known))
        if known and op in ("and", "or"):
            other = args[values.index(None)]
            return other if bool(known[0]) == (op == "and") else self.const(known[0])
        if known == [1] and op == "mul":
            return args[values.index(None)]
        if op == "div" and values[1] is not None and _has_exact_reciprocal(values[1]):
            return self.apply("mul", args[0], self.const(1 / values[1]))
        return self.add(op, *args)

    def where(self, condition: int, a: int, b: int) -> int:
        truth = self.constant(condition)
        if truth is not None:
            return a if truth else b
        return a if a == b else self.add("where", condition, a, b)

    def round(self, value: int, cast: Cast) -> int:
        known = self.constant(value)
        return (
            self.add("round", value, detail=cast) if known is None else self.const(fold.rounded(known, cast))
        )

    def encode(self, value: int, cast: Cast) -> int:
        node = self.nodes[value]
        is_redundant = node.op == "round" and node.detail == Cast.to(cast.format)
        return self.add("encode", node.args[0] if is_redundant else value, detail=cast)

    def stored(self, value: int, format: Format) -> int:
        """What a field reads back as."""
        if self.constant(value) is not None:
            return self.round(value, Cast.to(format))
        return self.add("decode", self.encode(value, Cast.to(format)), detail=format)

    def reduce(self, statistic: Statistic, value: int, over: Level, level: Level) -> int:
        node = self.nodes[value]
        if statistic != "sum" and level.within(node.level):
            return self.apply("abs", value) if statistic == "amax" else value
        if statistic == "max" and node.op == "abs":
            statistic, value = "amax", node.args[0]
        return self.add("reduce", value, detail=Reduction(statistic, over), level=level)

    def turn(self, turns: Turns) -> int:
        """Starts a loop."""
        return self.add("turn", detail=turns)

    def carried(self, first: int, turn: int, level: Level) -> int:
        return self.add("carried", first, turn, level=level)

    def loop(self, turn: int, then: Mapping[int, int]) -> list[int]:
        """Ends it, and gives the last value of each that it carries."""
        loop = self.add("loop", turn, *(node for pair in then.items() for node in pair), level=TENSOR)
        return [self.add("final", loop, carried) for carried in then]

    def name(self, position: int, name: str) -> int:
        node = self.nodes[position]
        if not node.name and node.op not in ("const", "x"):
            self.nodes[position] = replace(node, name=name)
        return position

    def program(self, results: Iterable[int]) -> Program:
        results = tuple(results)
        used = set(results)
        for position in reversed(range(len(self.nodes))):
            if position in used:
                used.update(self.nodes[position].args)
        moved = {old: new for new, old in enumerate(sorted(used))}
        nodes = (
            replace(self.nodes[old], args=tuple(moved[arg] for arg in self.nodes[old].args)) for old in moved
        )
        return Program(tuple(nodes), tuple(moved[result] for result in results))
