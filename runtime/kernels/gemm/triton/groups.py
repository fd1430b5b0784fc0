"""Launching the kernel that lays out a grouped matmul's rows."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from qgen.runtime.core.archs import dependent_launch
from qgen.runtime.core.shapes import ceil_div
from qgen.runtime.jit import triton_program
from qgen.runtime.jit.triton_program import I32, I64, TritonProgram, pointer
from qgen.runtime.kernels.common.tiling import ceil_log2
from qgen.runtime.kernels.common.triton.constexpr import Config
from qgen.runtime.kernels.gemm.problem import GemmProblem, Routes
from qgen.runtime.kernels.gemm.triton.grouped_kernel import Gather, Groups, lay_out_groups

GATHERED_ROWS, GATHERED_WORDS = 16, 256


def arranger(
    problem: GemmProblem, height: int
) -> Callable[[int, Routes, Tensor | None], tuple[Tensor, Tensor | None]]:
    """For so many grouped rows, it gives the table of their blocks; and any `rows`, gathered."""
    launch, address = arranging(problem).load(problem.device), triton_program.addresses()

    def arrange(m: int, routes: Routes, rows: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if rows is None and height in routes.tables:
            return routes.tables[height], None
        blocks = problem.row_blocks(m, height)
        table = routes.tables[height] = torch.empty((blocks + 1, 3), dtype=torch.int32, device=problem.device)
        listed = address(routes.counts), address(table), Groups(problem.b_size[0], m, height, blocks)
        if rows is None or routes.sources is None:
            launch(1, *listed, Gather(0, 0, 0, 0, 0))
            return table, None
        pitch, width = (n * rows.element_size() for n in (rows.stride(0), rows.shape[1]))
        if rows.stride(1) != 1 or rows.data_ptr() % 16 or pitch % 16:
            rows, pitch = rows.new_empty(rows.shape).copy_(rows), width
        found = table.new_empty((m, width // 4))
        tiles = ceil_div(m, GATHERED_ROWS) * ceil_div(found.shape[1], GATHERED_WORDS)
        moved = address(rows), address(routes.sources), address(found)
        launch(1 + tiles, *listed, Gather(*moved, width // 16, pitch // 16))
        return table, found

    return arrange


def arranging(problem: GemmProblem) -> TritonProgram:
    assert problem.grouping is not None
    target, groups = triton_program.target_of(problem), 1 << ceil_log2(problem.b_size[0] + 1)
    return _program(
        problem.grouping.count_size, problem.grouping.masked, groups, target, dependent_launch(target)
    )


@functools.cache
def _program(count_size: int, masked: bool, groups: int, target: str | None, overlaps: bool) -> TritonProgram:
    arguments = {
        "counts": pointer(count_size),
        "table": pointer(4),
        "sizes": Groups(I32, I32, I32, I64),
        "gather": Gather(pointer(4, 16), pointer(4), pointer(4, 16), I32, I64),
    }
    tile = Config(rows=GATHERED_ROWS, words=GATHERED_WORDS)
    constants = {"MASKED": masked, "GROUPS": groups, "TILE": tile, "OVERLAPS": overlaps}
    return TritonProgram("lay_out_groups", lay_out_groups, arguments, constants, target, 256, overlaps)
