"""Cutting a conversion into passes over tiles, and writing each as a type of convert.hpp.

A statistic whose cell no tile holds takes an earlier pass, which leaves a part for each patch.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import torch

from qgen.dsl.ir.cxx import format_type, instance, level_type
from qgen.dsl.ir.formats import f32_bits
from qgen.dsl.ir.levels import ALL, ROW, Level
from qgen.dsl.ir.program import Field, Input
from qgen.dsl.ir.rotation import Rotation
from qgen.runtime.core.dtypes import VALUE_FORMATS
from qgen.runtime.core.operand import Plain, Quantized
from qgen.runtime.core.producer import Producer
from qgen.runtime.core.scheme import Quantizer, Reduce, Variant
from qgen.runtime.jit import headers
from qgen.runtime.jit.cxx import CpuProgram
from qgen.runtime.kernels.common.cpu import traits
from qgen.runtime.kernels.convert.problem import ConvertProblem, Produced, Slots

HEADER = Path(__file__).with_name("convert.hpp")
LONGEST_ROW = 1 << 16
"""A longer one's statistics take a pass of their own."""
BAND, TALL_TILE = 64, 256
"""The rows of a tile whose cells are columns, and about the columns of one with many rows."""


@dataclass(frozen=True)
class Fold:
    reduce: Reduce
    patch: Level
    array: int
    """It holds the parts, and then the totals."""


@dataclass(frozen=True)
class Pass:
    program: CpuProgram
    rows: int
    columns: int
    folds: tuple[Fold, ...]


def passes(problem: ConvertProblem) -> list[Pass]:
    return _Planner(problem).passes()


class _Planner:
    def __init__(self, problem: ConvertProblem) -> None:
        self.problem, self.input, self.output = problem, problem.input, problem.output
        variant = self.output.variant if isinstance(self.output, Quantized) else None
        self.quantizer = (variant and variant.quantizer) or Quantizer((), {}, ())
        needed = sorted(self.quantizer.behind(self.quantizer.needs, problem.given))
        statistics = {index: self.quantizer.statistics[index] for index in needed}
        rows = [reduce for reduce in statistics.values() if reduce.level == ROW]
        self.holds_rows = (isinstance(self.input, Produced) and bool(self.input.producer.statistics)) or (
            bool(rows) and (problem.size[2] <= LONGEST_ROW or any(reduce.in_loop for reduce in rows))
        )
        self.holds_rows |= isinstance(problem.routing, Slots)
        self.rows = math.lcm(*(level.rows for level in (variant.levels if variant else ()) if level.rows))
        runs = math.lcm(*(rotation.size for rotation in problem.rotations if rotation))
        least = traits.TILE if self.rows == 1 else TALL_TILE
        self.columns = traits.tile_columns(self.input, self.output, unit=runs, least=least)
        # A tree of sums is cut only at a power of two.
        counts = (
            self.columns // r.over.columns for r in statistics.values() if self._is_cut(r) and r.ordered
        )
        self.holds_rows |= any(count & (count - 1) for count in counts)
        self.stages: dict[int, int] = {}
        for index, reduce in statistics.items():
            if ALL in reduce.level.extents[:2] or (reduce.level.columns == ALL and not self.holds_rows):
                behind = self.quantizer.behind(reduce.needs, problem.given)
                self.stages[index] = 1 + max((self.stages.get(i, 0) for i in behind), default=0)
        self.places = {index: place for place, index in enumerate(self.stages, len(problem.arrays))}

    def _is_cut(self, reduce: Reduce) -> bool:
        return reduce.level.columns == ALL != reduce.over.columns

    def passes(self) -> list[Pass]:
        last = max(self.stages.values(), default=0) + 1
        return [self._pass(stage, stage == last) for stage in range(1, last + 1)]

    def _pass(self, stage: int, stores: bool) -> Pass:
        statistics, emitted = self.quantizer.statistics, [i for i, own in self.stages.items() if own == stage]
        known = [index for index, own in self.stages.items() if own < stage]
        needed = self.quantizer.behind(tuple(emitted) or self.quantizer.needs, self.problem.given, known)
        by_column = any(statistics[i].level.rows == ALL != statistics[i].level.columns for i in emitted)
        rows, columns = BAND if by_column else self.rows, ALL if self.holds_rows else self.columns
        uses = [
            instance("Fetch", self.places[i])
            if i in needed and i in known
            else "InTile"
            if i in needed
            else "Skip"
            for i in range(len(statistics))
        ]
        folds = []
        for index in emitted:
            over, level = statistics[index].over, statistics[index].level
            across = columns if self._is_cut(statistics[index]) else level.columns
            patch = Level(over.matrices, over.rows if level.columns == ALL else rows, across)
            folds.append(Fold(statistics[index], patch, self.places[index]))
            uses[index] = instance("Emit", self.places[index], level_type(patch))
        return Pass(self._program(uses, stores), rows, columns or self.problem.size[2], tuple(folds))

    def _program(self, uses: list[str], stores: bool) -> CpuProgram:
        problem, input, output = self.problem, self.input, self.output
        (undone, applied), first = problem.rotations, len(input.arrays)
        if isinstance(output, Plain):
            stored, rounds = instance("Plain", traits.values(first, output.dtype)), not applied
            rounds = rounds and output.dtype != problem.dtype
        else:
            places = dict(
                zip(problem.given, range(first + len(output.arrays), len(problem.arrays)), strict=False)
            )
            arguments = (_argument(each, places.get(n)) for n, each in output.variant.arguments.items())
            storage = traits.storage(first, output, isinstance(problem.routing, Slots))
            scheme, context = traits.generated(output.variant)[1], self._context(*arguments)
            stored, rounds = instance("Quantized", scheme, context, storage, stores, *uses), True
        rounding = problem.dtype if rounds and isinstance(input, Quantized) else torch.float32
        loaded = self._produced(input, stores) if isinstance(input, Produced) else traits.reading(0, input)
        count = len(problem.arrays) + len(self.places)
        between = _rotation(undone), format_type(VALUE_FORMATS[rounding]), _rotation(applied)
        owners: list[Producer | Variant] = [
            *([input.producer] if isinstance(input, Produced) else []),
            *problem.variants,
        ]
        return CpuProgram(
            (HEADER, *(traits.generated(owner)[0] for owner in owners)),
            instance("Convert", count, loaded, *between, stored),
            headers.struct(HEADER, "ConvertArguments", count),
        )

    def _context(self, *arguments: str) -> str:
        return instance("Context", format_type(VALUE_FORMATS[self.problem.dtype]), *arguments)

    def _produced(self, input: Produced, stores: bool) -> str:
        found = {name: traits.values(i, own.dtype) for i, (name, own) in enumerate(input.tensors.items())}
        places = {name: place for place, name in enumerate(input.given, len(found))}
        arguments = (found.get(e.name) or _argument(e, places.get(e.name)) for e in input.producer.inputs)
        residual = found["residual"] if stores and input.producer.writes_back else "Unwritten"
        return instance("Produced", traits.generated(input.producer)[1], self._context(*arguments), residual)


def _argument(argument: Input | Field, place: int | None) -> str:
    if place is None:
        return "Absent"
    if isinstance(argument, Input) and argument.is_seed:
        return instance("Seed", place)
    if isinstance(argument, Field) and argument.level.entries > 1:
        return traits.codebook(place, argument)
    return instance("Cells", place, level_type(argument.level), "int")


def _rotation(rotation: Rotation | None) -> str:
    if rotation is None:
        return "NoRotation"
    flips = sum(rotation.flips << shift for shift in range(0, 32, rotation.size))
    words = (hex(flips >> first & 0xFFFFFFFF) for first in range(0, rotation.size, 32))
    return instance("Rotation", rotation.size, hex(f32_bits(rotation.factor)), *words)
