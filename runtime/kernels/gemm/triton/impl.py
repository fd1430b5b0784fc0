"""Running a matmul with Triton kernels."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qgen.runtime.core.archs import dependent_launch, features
from qgen.runtime.core.operand import Matrix, Prepared, Sizes, parts_of
from qgen.runtime.core.shapes import ceil_div
from qgen.runtime.jit import triton_program
from qgen.runtime.jit.dispatch import Launcher, Run
from qgen.runtime.jit.triton_program import I32, I64, Scalar, TritonProgram, pointer
from qgen.runtime.kernels.common.reader import Routing, read
from qgen.runtime.kernels.common.triton.arguments import Strides
from qgen.runtime.kernels.common.triton.reader_config import array_strides, array_types, generated
from qgen.runtime.kernels.gemm import method as methods
from qgen.runtime.kernels.gemm.problem import GemmConfig, GemmProblem, Routes
from qgen.runtime.kernels.gemm.triton import groups, tables
from qgen.runtime.kernels.gemm.triton.grouped_kernel import Grouped, multiply_groups
from qgen.runtime.kernels.gemm.triton.kernel import Result, Rows, Vector, multiply
from qgen.runtime.kernels.gemm.triton.kernel_config import GemmKernel, config_of, is_direct


class _Layout:
    """A problem as its kernels index it. Against one matrix, a's are one tall one where strides allow."""

    def __init__(self, problem: GemmProblem) -> None:
        self.problem, self.target = problem, triton_program.target_of(problem)
        merge = problem.b_size[0] == 1 and problem.out_row_stride is not None and not problem.grouping
        self.a, self.a_arrays = read(problem.a, problem.a_size, problem.arch, merge)
        self.b, self.b_arrays = read(problem.stored_b, problem.b_size, problem.arch, False)
        if problem.gathers:
            self.a = replace(self.a, routing=Routing("gathered", ()))
        matrix, row, column = problem.out.values.strides
        self.out_strides = Strides(
            *((0, problem.out_row_stride) if self.a_arrays.merged else (matrix, row)), column, 0
        )
        self.method = method = methods.choose(problem, self.target)
        self.kind = tables.kind_of(method, not (is_direct(self.a, method.a) and is_direct(self.b, method.b)))
        # Sums of codes that the kernel finds do not travel with the parts.
        finds_sums = (method.a.corrects or method.b.corrects) and not problem.sums
        self.can_split = not (problem.batch_invariant or problem.grouping) and (
            method.promotes or not finds_sums
        )

    def table(self, config: GemmConfig | None = None) -> dict[int, GemmConfig]:
        """The configs by the most rows that each serves."""
        table = {0: config} if config else tables.defaults(self.kind, self.target)
        if self.problem.batch_invariant:
            table = {0: tables.for_rows(table, tables.INVARIANT_ROWS)}
        table = tables.for_groups(table) if self.problem.grouping else table
        return {most: tables.fitted(each, self.method) for most, each in table.items()}

    def programs(self, config: GemmConfig) -> dict[str, TritonProgram]:
        """By their stage."""
        problem, out, strides = self.problem, self.problem.out.values, self.out_strides
        places = out.address, problem.n, strides.matrix * out.itemsize, strides.row * out.itemsize
        kernel = functools.partial(
            GemmKernel,
            a=self.a,
            b=self.b,
            method=self.method,
            config=replace(config, split_k=0, min_blocks=0),
            ragged=problem.k % config.block_k != 0,
            out_dtype=problem.out.dtype,
            out_aligned=strides.column == 1 and not any(n % 16 for n in places),
            bias_dtype=problem.bias.dtype if problem.bias else None,
            sums_size=problem.sums.itemsize if problem.sums and not self.method.promotes else 0,
            grouping=problem.grouping and replace(problem.grouping, repeats=1),
        )
        stages = ("whole", "split", "join") if self.can_split and config.split_k != 1 else ("whole",)
        return {
            each: _program(kernel(stage=each), self.target, dependent_launch(self.target)) for each in stages
        }


def unsupported(problem: GemmProblem) -> str | None:
    if isinstance(problem.b, Prepared):
        return "it needs weights as they are stored"
    return "it takes dimensions below 2^30" if max(problem.m, problem.n, problem.k) >= 1 << 30 else None


def takes(problem: GemmProblem, config: GemmConfig) -> bool:
    return True


def configs(problem: GemmProblem) -> list[GemmConfig]:
    """The default first."""
    layout = _Layout(problem)
    tried = (tables.fitted(each, layout.method) for each in tables.candidates(layout.kind, problem.m))
    return list(dict.fromkeys([tables.for_rows(layout.table(), problem.m), *tried]))


def programs(problem: GemmProblem, config: GemmConfig | None = None) -> list[TritonProgram]:
    layout = _Layout(problem)
    found = [each for own in layout.table(config).values() for each in layout.programs(own).values()]
    return [*found, groups.arranging(problem)] if problem.grouping else found


def bind(problem: GemmProblem, config: GemmConfig | None = None) -> Launcher:
    layout = _Layout(problem)
    launchers = {most: _launcher(layout, each) for most, each in layout.table(config).items()}

    def launcher(sizes: Sizes) -> Run:
        matrices, rows, _ = sizes.size
        matrices, rows = (1, matrices * rows) if layout.a_arrays.merged else (matrices, rows)
        served = problem.group_rows(problem.rows_at(sizes.size)) if problem.grouping else rows
        return tables.for_rows(launchers, served)(matrices, rows, sizes)

    return launcher


def _launcher(layout: _Layout, config: GemmConfig) -> Callable[[int, int, Sizes], Run]:
    problem, device, address = layout.problem, layout.problem.device, triton_program.addresses()
    launches = {stage: each.load(device) for stage, each in layout.programs(config).items()}
    a_strides_at, b_strides = array_strides(layout.a_arrays.all), array_strides(layout.b_arrays.all)(())
    bias_stride = problem.bias.values.strides[2] if problem.bias else 0
    sums_stride, n, k = problem.sums.strides[0] if problem.sums else 0, problem.n, problem.k
    arrange = groups.arranger(problem, config.block_m) if problem.grouping else None

    def place(tensor: Tensor | None) -> Any:
        return 0 if tensor is None else address(tensor)

    def launcher(matrices: int, rows: int, sizes: Sizes) -> Run:
        m, a_strides = problem.rows_at(sizes.size), a_strides_at(sizes.pitches)
        down = problem.row_blocks(m, config.block_m) if arrange else matrices * ceil_div(rows, config.block_m)
        blocks = down * ceil_div(n, config.block_n)
        splits = tables.split_count(config, blocks, k) if layout.can_split else 1
        room = blocks * splits * config.block_m * config.block_n

        def run(
            a: Matrix, b: Matrix, out: Tensor, bias: Tensor | None, sums: Tensor | None, routes: Routes | None
        ) -> None:
            parts = None if splits == 1 else torch.empty(room, dtype=torch.int32, device=device)
            left = Rows(tuple(map(address, parts_of(a))), a_strides, rows)
            right = Rows(tuple(map(address, parts_of(b))), b_strides, n)
            vectors = Vector(place(bias), bias_stride), Vector(place(sums), sums_stride)
            result = Result(address(out), layout.out_strides, *vectors, place(parts))
            if arrange and routes:
                table, _ = arrange(m, routes, None)
                return launches["whole"](
                    blocks, left, right, result, k, Grouped(*map(place, (table, *routes[2:])))
                )
            arguments = *((right, left) if config.swap_ab else (left, right)), result, k, splits
            launches["whole" if splits == 1 else "split"](blocks * splits, *arguments)
            if splits > 1:
                launches["join"](blocks, *arguments)

        return run

    return launcher


@functools.cache
def _program(kernel: GemmKernel, target: str | None, overlaps: bool) -> TritonProgram:
    config, size, known = kernel.config, kernel.out_dtype.itemsize, 16 if kernel.out_aligned else 1
    a, b = (array_types(each, [each.input]) for each in (kernel.a, kernel.b))
    operands = Rows(a[0], a[1], I32), Rows(b[0], b[1], Scalar("i32", known))
    step = Scalar("i64", max(1, known // size))
    bias = Vector(pointer(kernel.bias_dtype.itemsize if kernel.bias_dtype else 1), I64)
    sums = Vector(pointer(kernel.sums_size or 1), I64)
    shared = {
        "result": Result(pointer(size, known), Strides(step, step, I64, I64), bias, sums, pointer(4, 16)),
        "k": Scalar("i32", max(a[2].multiple, b[2].multiple)),
    }
    order, arguments = -1 if config.swap_ab else 1, dict[str, Any]()
    if kernel.grouping:
        routes = Grouped(pointer(4), pointer(4), pointer(4), Scalar("*fp32"))
        arguments |= dict(zip("ab", operands, strict=True)) | shared | {"routes": routes}
    else:
        arguments |= dict(zip(("left", "right"), operands[::order], strict=True)) | shared | {"splits": I32}
    left, right = (generated(each.input, "dequantize") for each in (kernel.a, kernel.b)[::order])
    return TritonProgram(
        "qgen_matmul",
        multiply_groups if kernel.grouping else multiply,
        arguments,
        {"LEFT": left, "RIGHT": right, "CONFIG": config_of(kernel, target, overlaps)},
        target,
        config.warps * features(target).warp_size,
        overlaps,
        (("num_stages", config.stages),),
    )
