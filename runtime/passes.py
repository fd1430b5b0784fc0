"""Running a schedule's kernels in order, with the memory that they share."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from qgen.runtime.job import Job, Plain, Run
from qgen.runtime.reference.grid import Grid
from qgen.runtime.schedule import Schedule
from qgen.runtime.shapes import round_up

Keys = Callable[[int], Callable[[], torch.Tensor]]
"""Given a count, a function that makes so many int32 keys on the job's device, ready for the kernels."""


def chain(job: Job, schedule: Schedule, launches: list[Run], make_keys: Keys) -> Run:
    own = len(job.source.operands) + len(job.sink.operands) + len(job.given)
    if len(schedule.operands) == own:
        return launches[0]
    grid, spare = Grid(schedule.size, job.device), [None] * (len(schedule.operands) - own)
    *starts, total = itertools.accumulate((round_up(n, 4) for n in schedule.keys.values()), initial=0)
    fresh_keys = make_keys(total) if total else None
    folds = [fold for each in schedule.passes for fold in each.folds]

    def run(operands: list[Any]) -> None:
        operands += spare
        for index, plain in schedule.offsets.items():
            operands[index] = _matrix_offsets(plain, job.device)
        for fold in folds:
            parts = torch.empty(fold.patch.cells(*grid.size), dtype=torch.float32, device=job.device)
            operands[fold.parts] = operands[fold.totals] = parts
        if fresh_keys:
            keys = fresh_keys()
            for index, start in zip(schedule.keys, starts, strict=True):
                operands[index] = keys[start:] if start else keys
        for each, launch in zip(schedule.passes, launches, strict=True):
            launch(operands)
            for fold in each.folds:
                totals = grid.reduce(
                    fold.reduce.statistic, operands[fold.parts], fold.patch, fold.reduce.level
                )
                operands[fold.totals] = totals.contiguous()

    return run


def _matrix_offsets(plain: Plain, device: torch.device) -> torch.Tensor:
    """In items. They are computed on the device, so that a CUDA graph can capture them."""
    offsets = torch.zeros((), dtype=torch.int64, device=device)
    for size, stride in plain.scattered:
        offsets = offsets[..., None] + torch.arange(size, device=device) * stride
    return offsets
