"""Numbering a conversion's arrays: the input's, the output's, the given ones and the routing's."""

from collections.abc import Iterator
from typing import cast

from qgen.dsl.ir.levels import ALL, HEAD, Level
from qgen.runtime.core.operand import Quantized
from qgen.runtime.kernels.common.reader import Arrays, Cells, Routing, Storage, Values, levels_of
from qgen.runtime.kernels.common.tiling import ceil_log2
from qgen.runtime.kernels.convert.kernel import ByValue, Computed, Passed
from qgen.runtime.kernels.convert.problem import (
    BlockTable,
    ConvertProblem,
    Members,
    Produced,
    Slots,
    ValidRows,
)

LEAST_MEMBERS = 16
"""A kernel has room for a power of two of them, so that few lengths of list cause a compile."""


class ConvertArrays(Arrays):
    def __init__(self, problem: ConvertProblem, chunk: int) -> None:
        self.problem, input, (matrices, rows, columns) = problem, problem.input, problem.size
        self._output = len(input.arrays)
        self._given = self._output + len(problem.output.arrays)
        read = enumerate(input.tensors.values() if isinstance(input, Produced) else [input])
        statistics = (r for v in problem.variants if v.quantizer for r in v.quantizer.statistics)
        in_order = any(reduce.ordered and reduce.level.matrices == ALL for reduce in statistics)
        paged = isinstance(problem.routing, Slots | BlockTable)  # their kernels part each row's number again
        apart = in_order or paged or problem.both_ways or isinstance(problem.routing, ValidRows)
        levels = None if apart else list(self._levels())
        size = (1, matrices * rows, columns) if paged else problem.size
        operands = {**({} if problem.is_transposed else dict(read)), self._output: problem.output}
        super().__init__(problem.arrays, levels, operands, size, chunk)
        self.merged |= paged

    def input(self) -> Values | Storage | Computed:
        input = self.problem.input
        if not isinstance(input, Produced):
            return Values(0, self.problem.dtype) if self.problem.is_transposed else self.placed(0)
        found = {name: cast(Passed, self.placed(i)) for i, name in enumerate(input.tensors)}
        levels = {declared.name: declared.level for declared in input.producer.inputs}
        found |= {n: self._passed(i, levels[n]) for i, n in enumerate(input.given, len(input.tensors))}
        return Computed(input.producer, tuple(map(found.get, input.producer.names)))

    def output(self) -> Values | Storage:
        return self.placed(self._output)

    def given(self) -> tuple[Passed, ...]:
        """For each of the output's arguments."""
        output, given = self.problem.output, self.problem.given
        arguments = output.variant.arguments if isinstance(output, Quantized) else {}
        found = {n: self._passed(i, arguments[n].level) for i, n in enumerate(given, self._given)}
        return tuple(map(found.get, arguments))

    def routing(self, gathers: bool) -> Routing | None:
        first, read = self._given + len(self.problem.given), tuple(range(self._output))
        match self.problem.routing:
            case ValidRows():
                by_head = any(HEAD in variant.levels for variant in self.problem.variants)
                return Routing("valid rows", (first,), skips_tiles=not (gathers or by_head))
            case Slots():
                return Routing("slots", (first,), tuple(range(self._output, self._given)))
            case BlockTable(lengths=lengths):
                return Routing("block table", (first, first + 1) if lengths else (first,), read)
            case Members(count):
                return Routing("members", (), read, max(LEAST_MEMBERS, 1 << ceil_log2(count)))
        return None

    def _levels(self) -> Iterator[Level]:
        for end in (self.problem.input, self.problem.output):
            if isinstance(end, Produced):
                levels = {declared.name: declared.level for declared in end.producer.inputs}
                yield from (levels[name] for name in (*end.tensors, *end.given))
            else:
                yield from levels_of(end)
        yield from (self.problem.variants[-1].arguments[name].level for name in self.problem.given)

    def _passed(self, index: int, level: Level) -> Cells | ByValue:
        return self.cells(index, level) if self.all[index] else ByValue(index)
