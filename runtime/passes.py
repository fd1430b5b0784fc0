"""Running a schedule's kernels in order, with the memory that they share."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from qgen.runtime.job import Job, Plain, Run
from qgen.runtime.reference.grid import Grid
from qgen.runtime.schedule import Pass, Schedule, Taste, schedule
from qgen.runtime.shapes import round_up

Keys = Callable[[int, bool, torch.device], Callable[[], torch.Tensor]]
"""Given a count and whether they must be zero, a function that makes so many int32 keys."""


class Part(NamedTuple):
    """One kernel of a launch."""

    job: Job
    planned: Schedule
    each: Pass


def launches(jobs: Sequence[Job], taste: Taste, threads: Callable[[Part], int]) -> list[list[Part]]:
    """Two jobs share one if each is a single kernel with no memory of its own, and their blocks are alike."""
    plans = [(job, schedule(job, taste)) for job in jobs]
    parts = [Part(job, planned, each) for job, planned in plans for each in planned.passes]
    alone = all(len(planned.operands) == len(job.operands) for job, planned in plans)
    if len(jobs) == 2 and alone and threads(parts[0]) == threads(parts[1]):
        return [parts]
    return [[part] for part in parts]


def prepare(
    jobs: Sequence[Job],
    taste: Taste,
    threads: Callable[[Part], int],
    launcher: Callable[..., Run],
    keys: Keys,
) -> Run:
    """`launcher` takes the parts of one launch."""
    found = launches(jobs, taste, threads)
    if len(found[0]) > 1:
        return launcher(*found[0])
    own = [[part for [part] in found if part.job is job] for job in jobs]
    return in_turn(
        jobs, [_chain(parts[0].job, parts[0].planned, list(map(launcher, parts)), keys) for parts in own]
    )


def _chain(job: Job, schedule: Schedule, launches: list[Run], make_keys: Keys) -> Run:
    if len(schedule.operands) == len(job.operands):
        return launches[0]
    grid, spare = Grid(schedule.size, job.device), [None] * (len(schedule.operands) - len(job.operands))
    *starts, total = itertools.accumulate((round_up(n, 4) for n in schedule.keys.values()), initial=0)
    fresh_keys = make_keys(total, schedule.keys_meet, job.device) if total else None
    folds = [fold for each in schedule.passes for fold in each.folds]
    keyed = list(zip(schedule.keys, starts, strict=True))
    steps = [(launch, each.folds) for launch, each in zip(launches, schedule.passes, strict=True)]

    def run(operands: list[Any]) -> None:
        operands += spare
        for index, plain in schedule.offsets.items():
            operands[index] = _matrix_offsets(plain, job.device)
        for fold in folds:
            parts = torch.empty(fold.patch.cells(*grid.size), dtype=torch.float32, device=job.device)
            operands[fold.parts] = operands[fold.totals] = parts
        if fresh_keys:
            keys = fresh_keys()
            for index, start in keyed:
                operands[index] = keys[start:] if start else keys
        for launch, own_folds in steps:
            launch(operands)
            for fold in own_folds:
                totals = grid.reduce(
                    fold.reduce.statistic, operands[fold.parts], fold.patch, fold.reduce.level
                )
                operands[fold.totals] = totals.contiguous()

    return run


def in_turn(jobs: Sequence[Job], runs: Sequence[Run]) -> Run:
    """Several jobs, on one list of all their operands."""
    if len(runs) == 1:
        return runs[0]
    bounds = list(itertools.pairwise(itertools.accumulate((len(job.operands) for job in jobs), initial=0)))

    def run(operands: list[Any]) -> None:
        for each, (start, end) in zip(runs, bounds, strict=True):
            each(operands[start:end])

    return run


def _matrix_offsets(plain: Plain, device: torch.device) -> torch.Tensor:
    """In items. They are computed on the device, so that a CUDA graph can capture them."""
    offsets = torch.zeros((), dtype=torch.int64, device=device)
    for size, stride in plain.scattered:
        offsets = offsets[..., None] + torch.arange(size, device=device) * stride
    return offsets
