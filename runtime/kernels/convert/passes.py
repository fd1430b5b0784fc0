"""Running a schedule's kernels in order, with the memory that they share."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from qgen.dsl.ir.formats import f32_bits
from qgen.runtime.core.grid import Grid
from qgen.runtime.core.operand import Quantized, Sizes
from qgen.runtime.core.shapes import Triple, round_up
from qgen.runtime.jit.dispatch import Avoidable, Launcher, Run
from qgen.runtime.kernels.convert.problem import ConvertProblem
from qgen.runtime.kernels.convert.schedule import Pass, Schedule, Shapes, TooLong, Unfusable, schedule


class Part(NamedTuple):
    """One kernel of a launch."""

    problem: ConvertProblem
    schedule: Schedule
    each: Pass


class Kernels(NamedTuple):
    """What a backend with kernels supplies."""

    shapes: Shapes
    threads: Callable[[Part], int]
    launcher: Callable[..., Launcher]
    """Of the parts of one launch. Its `Run` takes a list with a tensor or a number for each array."""
    keys: Callable[[ConvertProblem], Callable[[int, bool], torch.Tensor]]
    """Makes so many int32 keys, given whether several patches meet in one."""


def unsupported(problem: ConvertProblem, shapes: Shapes) -> str | None:
    for each in problem.pair:
        quantizer = each.output.variant.quantizer if isinstance(each.output, Quantized) else None
        if quantizer and quantizer.loops:
            try:
                schedule(each, shapes)
            except TooLong as reason:
                if problem.both_ways:
                    raise Unfusable from None
                return Avoidable(reason)
    return None


def number_bits(number: float) -> int:
    """A number travels as its bits, as an int32. An integer is a seed's key, and is those already."""
    bits = number if isinstance(number, int) else f32_bits(number)
    return bits - (bits >> 31 << 32)


def launches(problem: ConvertProblem, kernels: Kernels) -> list[list[Part]]:
    """A pair shares one if each is a single kernel with no memory of its own, and their blocks are alike.

    A tensor and its transpose share every one.
    """
    schedules = [(each, schedule(each, kernels.shapes)) for each in problem.pair]
    parts = [[Part(own, planned, each) for each in planned.passes] for own, planned in schedules]
    if problem.both_ways and len(parts[0]) != len(parts[1]):
        raise Unfusable
    alone = all(len(planned.arrays) == len(own.arrays) for own, planned in schedules)
    if problem.both_ways or (
        problem.paired and alone and len({kernels.threads(own[0]) for own in parts}) == 1
    ):
        return [list(together) for together in zip(*parts, strict=True)]
    return [[part] for own in parts for part in own]


def bind(problem: ConvertProblem, kernels: Kernels) -> Launcher:
    found = launches(problem, kernels)
    if len(found[0]) > 1:
        return _chain(found, kernels)
    own = ([parts for parts in found if parts[0].problem is each] for each in problem.pair)
    return in_turn(problem, [_chain(each, kernels) for each in own])


def _chain(launches: Sequence[Sequence[Part]], kernels: Kernels) -> Launcher:
    launchers = [kernels.launcher(*parts) for parts in launches]
    if all(len(planned.arrays) == len(problem.arrays) for problem, planned, _ in launches[0]):
        return launchers[0]
    memories = [_Memory(problem, planned, kernels) for problem, planned, _ in launches[0]]

    def launcher(sizes: Sizes) -> Run:
        runs = [each(sizes) for each in launchers]
        own = [
            memory.sized(memory.problem.size if place else sizes.size)
            for place, memory in enumerate(memories)
        ]

        def run_alone(arrays: list[Any]) -> None:
            arrays = own[0][1](arrays)
            for launch in runs:
                launch(arrays)

        def run(arrays: list[Any]) -> None:
            start, filled = 0, []
            for memory, (size, fill) in zip(memories, own, strict=True):
                filled.append((size, fill(arrays[start : (start := start + memory.count)])))
            for launch, parts in zip(runs, launches, strict=True):
                launch([array for _, some in filled for array in some])
                for part, (size, some) in zip(parts, filled, strict=True):
                    for fold in part.each.folds:
                        grid, reduce = Grid(size, part.problem.device), fold.reduce
                        totals = grid.reduce(reduce.statistic, some[fold.parts], fold.patch, reduce.level)
                        some[fold.totals] = totals.contiguous()

        return run_alone if len(memories) == 1 and not memories[0].folds else run

    return launcher


class _Memory:
    """The arrays that exist only while a schedule runs."""

    def __init__(self, problem: ConvertProblem, planned: Schedule, kernels: Kernels) -> None:
        self.problem, self.planned, self.count = problem, planned, len(problem.arrays)
        self.make_keys = kernels.keys(problem) if planned.keys else None
        self.folds = [fold for each in planned.passes for fold in each.folds]

    def sized(self, size: Triple) -> tuple[Triple, Callable[[list[Any]], list[Any]]]:
        """The size as the kernels count it, and what adds those arrays to the problem's own."""
        planned, device, make_keys = self.planned, self.problem.device, self.make_keys
        size, total, keyed, spare = planned.size_of(size), 0, [], [None] * (len(planned.arrays) - self.count)
        for index, (level, _) in planned.keys.items():
            keyed.append((index, total))
            total += round_up(math.prod(level.cells(*size)), 4)
        meet = planned.keys_meet(size)

        def fill(arrays: list[Any]) -> list[Any]:
            arrays += spare
            for index, plain in planned.offsets.items():
                arrays[index] = plain.matrix_offsets(device)
            for fold in self.folds:
                patches = torch.empty(fold.patch.cells(*size), dtype=torch.float32, device=device)
                arrays[fold.parts] = arrays[fold.totals] = patches
            if make_keys:
                keys = make_keys(total, meet)
                for index, start in keyed:
                    arrays[index] = keys[start:] if start else keys
            return arrays

        return size, fill


def in_turn(problem: ConvertProblem, launchers: Sequence[Launcher]) -> Launcher:
    """A pair, on one list of all their arrays."""
    if (paired := problem.paired) is None:
        return launchers[0]

    def launcher(sizes: Sizes) -> Run:
        first, second = launchers[0](sizes), launchers[1](Sizes((sizes.size[0], *paired.size[1:])))

        def run(arrays: list[Any]) -> None:
            first(arrays[:own])
            second(arrays[own:])

        return run

    own = len(problem.arrays)
    return launcher
