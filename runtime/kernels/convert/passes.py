"""Running a schedule's kernels in order, with the memory that they share."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from qgen.runtime.core.grid import Grid
from qgen.runtime.core.operand import Plain, Sizes
from qgen.runtime.core.shapes import round_up
from qgen.runtime.jit.dispatch import Launcher, Run
from qgen.runtime.kernels.convert.problem import ConvertProblem
from qgen.runtime.kernels.convert.schedule import Pass, Schedule, Shapes, schedule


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


def launches(problem: ConvertProblem, kernels: Kernels) -> list[list[Part]]:
    """A pair shares one if each is a single kernel with no memory of its own, and their blocks are alike."""
    schedules = [(each, schedule(each, kernels.shapes)) for each in problem.pair]
    parts = [Part(own, planned, each) for own, planned in schedules for each in planned.passes]
    alone = all(len(planned.arrays) == len(own.arrays) for own, planned in schedules)
    if problem.paired and alone and kernels.threads(parts[0]) == kernels.threads(parts[1]):
        return [parts]
    return [[part] for part in parts]


def bind(problem: ConvertProblem, kernels: Kernels) -> Launcher:
    found = launches(problem, kernels)
    if len(found[0]) > 1:
        return kernels.launcher(*found[0])
    own = ([part for [part] in found if part.problem is each] for each in problem.pair)
    return in_turn(problem, [_chain(parts, kernels) for parts in own])


def _chain(parts: Sequence[Part], kernels: Kernels) -> Launcher:
    (problem, planned, _), launchers = parts[0], list(map(kernels.launcher, parts))
    device, spare = problem.device, [None] * (len(planned.arrays) - len(problem.arrays))
    if not spare:
        return launchers[0]
    folds = [fold for each in planned.passes for fold in each.folds]
    make_keys = kernels.keys(problem) if planned.keys else None

    def launcher(sizes: Sizes) -> Run:
        size, total, keyed = planned.size_of(sizes.size), 0, []
        for index, (level, _) in planned.keys.items():
            keyed.append((index, total))
            total += round_up(math.prod(level.cells(*size)), 4)
        meet, launches = planned.keys_meet(size), [each(sizes) for each in launchers]

        def run(arrays: list[Any]) -> None:
            arrays += spare
            for index, plain in planned.offsets.items():
                arrays[index] = _matrix_offsets(plain, device)
            for fold in folds:
                patches = torch.empty(fold.patch.cells(*size), dtype=torch.float32, device=device)
                arrays[fold.parts] = arrays[fold.totals] = patches
            if make_keys:
                keys = make_keys(total, meet)
                for index, start in keyed:
                    arrays[index] = keys[start:] if start else keys
            for launch, each in zip(launches, planned.passes, strict=True):
                launch(arrays)
                for fold in each.folds:
                    reduce, patches = fold.reduce, arrays[fold.parts]
                    totals = Grid(size, device).reduce(reduce.statistic, patches, fold.patch, reduce.level)
                    arrays[fold.totals] = totals.contiguous()

        return run

    return launcher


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


def _matrix_offsets(plain: Plain, device: torch.device) -> torch.Tensor:
    """In items. They are computed on the device, so that a CUDA graph can capture them."""
    offsets = torch.zeros((), dtype=torch.int64, device=device)
    for size, stride in plain.scattered:
        offsets = offsets[..., None] + torch.arange(size, device=device) * stride
    return offsets
