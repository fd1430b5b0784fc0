"""Programs as C++ over a tile's arrays, in terms of runtime/api.hpp.

Neighbouring operations of one level share a loop over its cells, and only what leaves a loop gets an array.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

from qgen.dsl.ir.cxx import level_type
from qgen.dsl.ir.formats import Cast, Format
from qgen.dsl.ir.levels import ELEMENT, Level
from qgen.dsl.ir.program import SEED, Field, Node, Reduction, Turns
from qgen.dsl.passes.loops import enclosing
from qgen.templates.cuda import number
from qgen.templates.names import Namer
from qgen.templates.printer import COMPARISONS, OPERATORS, Function, Printer

RESULTS = -1
"""Among the numbers of the statistics that a step serves."""
LOADS = {"x": "tile.x()", "codes": "tile.codes()"}


@dataclass(eq=False)
class Step:
    """An operation, or the copy of a value into an array that must have it at some level."""

    index: int
    level: Level
    reads: list["Step"]
    loop: int | None
    name: str
    kind: str
    """"node", "copy", "reduce" or "loop"; or "held" for what is an array or a constant from the start."""
    serves: set[int] = field(default_factory=set)
    users: list["Step"] = field(default_factory=list)
    height: int = 0
    """How many loops over cells must follow its own."""
    kept: bool = False


def _level(level: Level) -> str:
    return "Element" if level == ELEMENT else level_type(level)


class CpuPrinter(Printer):
    operators: ClassVar[dict[str, str]] = OPERATORS | {"div": "/"}
    spelling: ClassVar[dict[str, str]] = {
        "given": "given(given{number}, at, {0})",
        "round_input": "tile.round_input({0})",
        "narrow": "tile.narrow({0})",
        "count": "tile.count()",
        "index": "tile.template index<{rows}, {columns}>(at)",
        "turn": "turn(i, {start}, {step})",
        "neg": "(-{0})",
        "not": "(~{0})",
        "function": "NAME({all})",
    }

    def function(self) -> Function:
        self.nodes, self.namer, self.within = self.program.nodes, Namer(), enclosing(self.program)
        self.steps, self.of, self.loads = list[Step](), list[Step](), dict[str, str]()
        for index, node in enumerate(self.nodes):
            self.of.append(self._add(index, node))
        is_terms = self.role == "terms"
        levels = [self.nodes[index].level for index in self.program.results] if is_terms else [ELEMENT]
        levels += [each.level for each in self.fields] if self.fields else [ELEMENT]
        results = [
            self._copy(self.of[index], level, None, RESULTS)
            for index, level in zip(self.program.results, levels, strict=False)
        ]
        if not is_terms:
            self.loads[results[0].name] = "tile.result()"
        for step in reversed(self.steps):
            self._place(step)
        lines = list(self._body(None))
        for step in self.steps:
            if step.kept and step.name not in self.loads:
                item = "int" if self._is_bits(step.index) else "float"
                self.loads[step.name] = f"tile.template array<{item}, {_level(step.level)}>()"
        handed = results if self.role in ("quantize", "terms") else results[1:]
        return Function(list(self.loads.items()), [("", line) for line in lines], [s.name for s in handed])

    def _step(self, index: int, level: Level, reads: list[Step], loop: int | None, kind: str) -> Step:
        step = Step(index, level, reads, loop, self.namer.fresh(self._name(index)), kind, kept=kind != "node")
        for read in reads:
            read.users.append(step)
        self.steps.append(step)
        return step

    def _copy(self, source: Step, level: Level, loop: int | None, *serves: int) -> Step:
        step = self._step(source.index, level, [source], loop, "copy")
        step.serves.update(serves)
        return step

    def _add(self, index: int, node: Node) -> Step:
        reads, loop, detail = [self.of[each] for each in node.args], self.within[index], node.detail
        if isinstance(detail, Reduction):
            ready = reads[0].level == detail.over and self.nodes[reads[0].index].op not in ("const", "turn")
            source = reads[0] if ready else self._copy(reads[0], detail.over, reads[0].loop)
            step = self._step(index, node.level, [source], loop, "reduce")
            step.serves.add(self.statistics.index(index))
            return step
        if node.op == "loop":
            turn, carried = node.args[0], reads[1::2]
            first = [self._copy(self.of[self.nodes[c.index].args[0]], c.level, loop) for c in carried]
            then = [self._copy(v, c.level, turn) for c, v in zip(carried, reads[2::2], strict=True)]
            for copy, own in zip(first, carried, strict=True):
                copy.name = own.name
            return self._step(index, node.level, [*first, *then], loop, "loop")
        if node.op == "final":
            step = self._step(index, reads[1].level, reads[:1], loop, "held")
            step.name = reads[1].name
            return step
        if node.op in ("const", "turn", "carried", "field", "noise", *LOADS):
            step = self._step(index, node.level, [], loop, "held")
            step.kept = node.op == "carried"
            if node.op == "field":
                self.loads[step.name] = (
                    f"tile.template field<{[f.name for f in self.fields].index(str(detail))}>()"
                )
            elif node.op == "noise":
                self.loads[step.name] = f"tile.template noise<{self.arguments.index(SEED)}>({detail})"
            elif node.op in LOADS:
                self.loads[step.name] = LOADS[node.op]
            return step
        if node.op in ("input", "given"):
            place = self.arguments.index(str(detail))
            self.loads[f"given{place}"] = f"tile.template given<{place}>()"
        return self._step(index, node.level, reads, loop, "node")

    def _place(self, step: Step) -> None:
        """As late as its users allow. One within a deeper loop stands for that loop."""
        for user in step.users:
            if step.kind != "reduce":
                step.serves |= user.serves
            while user.loop != step.loop and user.loop is not None:
                turn = user.loop
                user = next(s for s in self.steps if s.kind == "loop" and self.nodes[s.index].args[0] == turn)
            if user.loop == step.loop:
                step.height = max(step.height, user.height + (not _joins(step, user)))

    def _body(self, loop: int | None) -> Iterator[str]:
        own = [step for step in self.steps if step.loop == loop and step.kind != "held"]
        for step in own:  # a result that nothing reads can leave with its value
            if step.kind == "copy" and not step.users and _joins(step.reads[0], step):
                step.height = step.reads[0].height
        stages = defaultdict[tuple[int, Level | Step], list[Step]](list)
        for step in own:
            stages[step.height, step if step.kind in ("reduce", "loop") else step.level].append(step)
        for _, stage in sorted(stages.items(), key=lambda item: -item[0][0]):
            first, served = stage[0], sorted(set[int]().union(*(step.serves for step in stage)))
            guard = f"if constexpr (Tile::needs({', '.join(map(str, served))}))"
            if isinstance(detail := self.nodes[first.index].detail, Reduction) and first.kind == "reduce":
                called = f"reduce<{served[0]}, {detail.statistic.capitalize()}>"
                yield f"tile.template {called}({first.reads[0].name}, {first.name});"
            elif first.kind == "loop":
                yield from self._repeat(first, guard)
            else:
                yield f"{guard} tile.template each<{_level(first.level)}>([=](auto at) QG_LAMBDA {{"
                yield from (f"  {line}" for step in stage for line in self._statements(step, stage))
                yield "});"

    def _repeat(self, step: Step, guard: str) -> Iterator[str]:
        turn, half = self.nodes[step.index].args[0], len(step.reads) // 2
        turns, step.kept = self.nodes[turn].detail, False
        assert isinstance(turns, Turns)
        yield f"{guard} for (int i{turn} = 0; i{turn} < {turns.count}; ++i{turn}) {{"
        yield from (f"  {line}" for line in self._body(turn))
        yield from (
            f"  swap({a.name}, {b.name});" for a, b in zip(step.reads, step.reads[half:], strict=False)
        )
        yield "}"

    def _statements(self, step: Step, stage: list[Step]) -> Iterator[str]:
        args = [self._read(read, stage) for read in step.reads]
        if step.kind == "copy":
            yield f"{step.name}.set(at, {args[0]});"
            return
        yield f"const auto {step.name}v = {self._expression(step.index, args)};"
        if any(user not in stage for user in step.users):
            step.kept = True
            yield f"{step.name}.set(at, {step.name}v);"

    def _read(self, step: Step, stage: list[Step]) -> str:
        if step.kind == "held" and self.nodes[step.index].op in ("const", "turn"):
            return self._expression(step.index, []).replace("turn(i,", f"turn(i{step.index},")
        return f"{step.name}v" if step.kind == "node" and step in stage else f"{step.name}[at]"

    def _is_bits(self, index: int) -> bool:
        node = self.nodes[index]
        if node.op in ("where", "final", "carried"):
            return self._is_bits(node.args[node.op != "carried"])
        return node.op in (*COMPARISONS, "not", "encode", "nearest", "codes", "field")

    def constant(self, value: float) -> str:
        return f"one({number(value)})"

    def cast(self, op: str, value: str, cast: Cast, not_nan: bool, any_zero: bool) -> str:
        return f"{self.symbols.of(cast.format)}::{op}({value}, {number(cast.low)}, {number(cast.high)})"

    def dither(self, value: str, noise: str, cast: Cast) -> str:
        return f"{self.symbols.of(cast.format)}::dither({value}, {noise}, {number(cast.high)})"

    def codebook(self, op: str, value: str, book: Field, number: int) -> str:
        self.loads["book"] = f"tile.template codebook<{number}>()"
        return f"{op}(book.row(at), {f'{book.level.entries}, ' * (op == 'nearest')}{value})"

    def decode(self, bits: str, format: Format) -> str:
        return f"{self.symbols.of(format)}::decode({bits})"

    def reduce(self, value: str, number: int, reduction: Reduction, node: Node) -> str:
        raise AssertionError("a statistic is a step of its own")


def _joins(step: Step, user: Step) -> bool:
    """Whether one loop over cells can have both."""
    alike = step.level == user.level and step.loop == user.loop
    return alike and step.kind == "node" and user.kind in ("node", "copy")
