"""Running a conversion's passes. Every routing becomes an offset and a count of rows for each matrix."""

import functools
from typing import Any

import torch
from torch import Tensor

from qgen.runtime.core import shapes
from qgen.runtime.core.grid import Grid
from qgen.runtime.core.operand import Array, Plain
from qgen.runtime.core.shapes import Triple, ceil_div
from qgen.runtime.jit.dispatch import Launcher, Program
from qgen.runtime.kernels.common.cpu import traits
from qgen.runtime.kernels.convert import passes
from qgen.runtime.kernels.convert.cpu import source
from qgen.runtime.kernels.convert.problem import (
    BlockTable,
    ConvertProblem,
    Members,
    Produced,
    Slots,
    ValidRows,
)
from qgen.runtime.kernels.convert.reference import impl as reference
from qgen.runtime.kernels.convert.reference.routing import check_slots, places_of

NUMBER = Array((0, 0, 0), 4)


def unsupported(problem: ConvertProblem) -> str | None:
    return None


def programs(problem: ConvertProblem) -> list[Program]:
    return [each.program for own in problem.pair if not _copies(own) for each in source.passes(own)]


def sources(problem: ConvertProblem) -> list[str]:
    return [each.program.source for each in source.passes(problem)]


def bind(problem: ConvertProblem) -> Launcher:
    def launcher(own: ConvertProblem) -> Launcher:
        if _copies(own):
            return reference.bind_one(own)
        planned = source.passes(own)
        for each in planned:
            each.program.load()
        run = _run_members if isinstance(own.routing, Members) else _run
        return lambda sizes: functools.partial(run, own, planned, sizes.size)

    return passes.in_turn(problem, list(map(launcher, problem.pair)))


def _copies(problem: ConvertProblem) -> bool:
    """PyTorch does that at full speed, and keeps a NaN's bits."""
    input, output = problem.input, problem.output
    alike = isinstance(input, Plain) and isinstance(output, Plain) and input.dtype == output.dtype
    return alike and not any(problem.rotations)


def _run_members(
    problem: ConvertProblem, planned: list[source.Pass], size: Triple, arrays: list[Any]
) -> None:
    *members, out = arrays
    for *parts, own in zip(*members, out.unflatten(0, (len(members[0]), -1)), strict=True):
        _run(problem, planned, size, [*parts, own])


def _run(problem: ConvertProblem, planned: list[source.Pass], size: Triple, arrays: list[Any]) -> None:
    (matrices, height, width), span = size, traits.span(problem.input, problem.output)
    tensors = [each if isinstance(each, Tensor) else _number(each) for each in arrays]
    memories = list(map(traits.memory, tensors, [array or NUMBER for array in problem.arrays]))
    offsets, live = _routed(problem, height, tensors)
    for index, own in offsets.items():
        memories[index] = memories[index]._replace(offsets=own.data_ptr())
    found = dict[int, Tensor]()
    for each in planned:
        for fold in each.folds:
            found[fold.array] = torch.empty(fold.patch.cells(*size), dtype=torch.float32, device="cpu")
        rows, columns = min(each.rows, height), min(each.columns, width)
        arguments = each.program.arguments(
            live=0 if live is None else live.data_ptr(),
            skips_dead=isinstance(problem.routing, Slots),
            height=height,
            width=width,
            room=shapes.round_up(columns, span),
            rows=rows,
            columns=columns,
            arrays=tuple(memories),
        )
        for index, own in found.items():
            arguments.arrays[index] = traits.memory(own, Array(own.stride(), 4))  # type: ignore[arg-type]
        each.program.launch(
            arguments, matrices * ceil_div(height, rows) * ceil_div(width, columns), rows * columns
        )
        for fold in each.folds:
            found[fold.array] = _total(fold, found[fold.array], size)


def _number(number: float) -> Tensor:
    """An integer is a seed's key."""
    return torch.tensor(passes.number_bits(number) & 0xFFFFFFFF, device="cpu")


def _total(fold: source.Fold, parts: Tensor, size: Triple) -> Tensor:
    return Grid(size, parts.device).reduce(fold.reduce.statistic, parts, fold.patch, fold.reduce.level)


def _routed(
    problem: ConvertProblem, height: int, tensors: list[Tensor]
) -> tuple[dict[int, Tensor], Tensor | None]:
    """The offsets of the arrays that need some, and each matrix's live rows."""
    input, first, routing = problem.input, len(problem.input.arrays), problem.routing
    ends = dict(enumerate(input.tensors.values() if isinstance(input, Produced) else [input]))
    every = {index: traits.matrix_offsets(end) for index, end in (ends | {first: problem.output}).items()}
    offsets = {index: own for index, own in every.items() if own is not None}
    if isinstance(routing, ValidRows):
        return offsets, tensors[-1].reshape(-1).long().clamp(min=0).contiguous()
    if isinstance(routing, Slots):
        slots, paged = tensors[-1].long(), range(first, first + len(problem.output.arrays))
        check_slots(slots, routing.blocks * routing.block_size)
        block, place, live = slots // routing.block_size, slots % routing.block_size, slots >= 0
    elif isinstance(routing, BlockTable):
        paged, (block, place, live) = range(first), places_of(routing, *tensors[-len(routing.arrays) :])
    else:
        return offsets, None
    for index in paged:
        if (part := tensors[index]).ndim > 1:
            offsets[index] = ((block * part.stride(0) + place * part.stride(1)) * part.itemsize).flatten()
    return offsets, live.flatten() * height
