"""Permuting and combining with Triton kernels."""

import functools
from typing import Any

import torch
from torch import Tensor

from qgen.runtime.core.archs import dependent_launch
from qgen.runtime.core.dtypes import VALUE_FORMATS
from qgen.runtime.core.shapes import ceil_div, round_up
from qgen.runtime.jit import triton_program
from qgen.runtime.jit.dispatch import Launcher
from qgen.runtime.jit.triton_program import I32, Scalar, TritonProgram, pointer
from qgen.runtime.kernels.common.tiling import ceil_log2
from qgen.runtime.kernels.common.triton.format_config import format_config
from qgen.runtime.kernels.gemm.triton.kernel_config import result_config
from qgen.runtime.kernels.moe.problem import Combine, Permute, Permuted
from qgen.runtime.kernels.moe.triton import kernel as kernels

FEW, SORTED_AT_ONCE, MOST_SHARES, SUMMED_COLUMNS = 1024, 256, 128, 1024
FEWEST = 64
"""So many assignments fit one warp, which needs no barrier."""


def unsupported(problem: Permute | Combine) -> str | None:
    return "it needs whole vectors" if isinstance(problem, Combine) and not problem.aligned else None


def programs(problem: Permute | Combine) -> list[TritonProgram]:
    target = triton_program.target_of(problem)
    return _programs(problem, target, dependent_launch(target))


@functools.cache
def _programs(problem: Permute | Combine, target: str | None, overlaps: bool) -> list[TritonProgram]:
    """To permute, there are two kernels for few assignments and two for more."""

    def program(kernel: Any, types: tuple[Any, ...], threads: int = 256, **constants: Any) -> TritonProgram:
        arguments = dict(zip(kernel.arg_names, types, strict=False))
        constants["OVERLAPS"] = overlaps
        return TritonProgram(kernel.__name__, kernel, arguments, constants, target, threads, overlaps)

    if isinstance(problem, Combine):
        values, format = pointer(problem.dtype.itemsize, 16), format_config(VALUE_FORMATS[problem.dtype])
        out = result_config(problem.dtype, True, target)
        return [
            program(
                kernels.combine, (values, values, I32, I32), 128, FORMAT=format, OUT=out, BLOCK=SUMMED_COLUMNS
            )
        ]
    ids, mapping = pointer(problem.id_size), pointer(problem.map_size or problem.id_size)
    weights = Scalar("*fp32")
    results, sizes = Permuted._make([*[pointer(4)] * 3, weights]), kernels.Counts(I32, I32, I32, I32)
    few, mapped = (ids, weights, mapping, results, sizes), problem.map_size > 0
    shared: dict[str, Any] = {"MAPPED": mapped, "BLOCK": SORTED_AT_ONCE, "GROUPS": _groups(problem)}
    return [
        program(kernels.sort_few, few, 32, MAPPED=mapped, BLOCK=FEWEST),
        program(kernels.sort_few, few, MAPPED=mapped, BLOCK=FEW),
        program(kernels.count_shares, (ids, mapping, pointer(4), sizes, I32), **shared),
        program(kernels.sort_shares, (ids, weights, mapping, pointer(4, 16), results, sizes, I32), **shared),
    ]


def _groups(problem: Permute) -> int:
    """With one for assignments that have no expert and one past the last, and at least a warp's."""
    return max(64, 1 << ceil_log2(problem.experts + 2))


def bind(problem: Permute | Combine) -> Launcher:
    launches, address = [each.load(problem.device) for each in programs(problem)], triton_program.addresses()

    def combine(each: Tensor, out: Tensor) -> None:
        tokens, choices, width = each.shape
        launches[0](
            tokens * ceil_div(width, SUMMED_COLUMNS), address(each), address(out), choices, width // 8
        )

    def permute(
        ids: Tensor, weights: Tensor, expert_map: Tensor | None, choices: int, found: Permuted
    ) -> None:
        assert isinstance(problem, Permute)
        (fewest, few, count, many), mapped = launches, ids if expert_map is None else expert_map
        read, results = tuple(map(address, (ids, weights, mapped))), Permuted._make(map(address, found))
        sizes = kernels.Counts(len(ids), problem.experts, len(mapped), choices)
        if len(ids) <= FEW:
            return (fewest if len(ids) <= FEWEST else few)(problem.experts + 1, *read, results, sizes)
        share = round_up(ceil_div(len(ids), MOST_SHARES), SORTED_AT_ONCE)
        table = ids.new_empty((shares := ceil_div(len(ids), share), _groups(problem)), dtype=torch.int32)
        count(shares, read[0], read[2], address(table), sizes, share)
        many(shares, *read, address(table), results, sizes, share)

    return lambda sizes: permute if isinstance(problem, Permute) else combine
