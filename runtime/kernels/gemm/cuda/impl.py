"""An implementation made of sm90's kernel templates: choosing a config, and launching it."""

import bisect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from qgen.runtime.core.operand import Matrix, Quantized, Sizes, parts_of
from qgen.runtime.core.shapes import ceil_div
from qgen.runtime.jit import backends, cuda_program, driver
from qgen.runtime.jit.dispatch import Avoidable, Launcher, Program, Run
from qgen.runtime.kernels.common.cuda import traits
from qgen.runtime.kernels.common.reader import column_major
from qgen.runtime.kernels.common.tiling import ceil_log2, divisor
from qgen.runtime.kernels.gemm.cuda import costs
from qgen.runtime.kernels.gemm.cuda.template import (
    ARCH,
    Template,
    describe,
    pitch_of,
    pitches,
    program,
    readers,
)
from qgen.runtime.kernels.gemm.problem import GemmConfig, GemmProblem, Routes

TALLEST_BAND = 8
LADDER = (
    1,
    2,
    4,
    *range(8, 64, 8),
    *range(64, 256, 32),
    *range(256, 4096, 64),
    *(int(2 ** (n / 8)) for n in range(96, 137)),
)
"""The default config is found beforehand for these numbers of rows, and any other takes the next one's."""


@dataclass(frozen=True)
class Hopper:
    templates: tuple[Template, ...]
    unsupported_formats: Callable[[GemmProblem], str | None]

    def unsupported(self, problem: GemmProblem) -> str | None:
        if problem.arch != ARCH or problem.target not in (ARCH, None):
            return f"it needs {ARCH}"
        if problem.batch_invariant:
            return "its tiles depend on the number of rows, so it is not batch-invariant"
        if problem.grouping.masked if problem.grouping else problem.b_size[0] > 1:
            return "it needs each operand to be one matrix"
        reason = self.unsupported_formats(problem)
        return reason or ((reason := _unsupported_layout(problem)) and Avoidable(reason))

    def takes(self, problem: GemmProblem, config: GemmConfig) -> bool:
        return any(
            replace(config, split_k=1) in t.tunable and config.split_k in t.splits for t in self.templates
        )

    def configs(self, problem: GemmProblem) -> list[GemmConfig]:
        """The default first."""
        tried = [
            replace(c, split_k=n) for t in self.templates for c in t.tunable for n in t.splits_for(problem, c)
        ]
        return list(dict.fromkeys([self._chooser(problem)(problem.m), *tried]))

    def programs(self, problem: GemmProblem, config: GemmConfig | None = None) -> list[Program]:
        configs = [config] if config else [each for own in self.templates for each in own.times]
        found: list[Program] = [program(self.template_of(each), describe(problem, each)) for each in configs]
        return [*found, _groups().arranging(problem)] if problem.grouping else found

    def bind(self, problem: GemmProblem, config: GemmConfig | None = None) -> Launcher:
        if config:
            return _launcher(problem, self.template_of(config), config)
        ladder = list(map(self._chooser(problem), LADDER))
        launchers = {each: self.bind(problem, each) for each in set(ladder)}
        rungs, last, rows_at = [launchers[each] for each in ladder], len(LADDER) - 1, problem.rows_at
        return lambda sizes: rungs[bisect.bisect_left(LADDER, rows_at(sizes.size), hi=last)](sizes)

    def template_of(self, config: GemmConfig) -> Template:
        return next(own for own in self.templates if replace(config, split_k=1) in own.tunable)

    def _chooser(self, problem: GemmProblem) -> Callable[[int], GemmConfig]:
        """Of the fastest by estimate, for any number of rows. It loads them all."""
        listed = [(own, config) for own in self.templates for config in own.times]
        functions = cuda_program.load_all(
            [program(t, describe(problem, c)) for t, c in listed], problem.device
        )
        split = {(c, n): replace(c, split_k=n) for own, c in listed for n in own.splits}
        processors = driver.processors(problem.device)

        def estimates(m: int) -> Iterator[tuple[float, GemmConfig]]:
            sized = problem.with_rows(m)
            for (own, whole), function in zip(listed, functions, strict=True):
                for config in (split[whole, n] for n in own.splits_for(sized, whole)):
                    resident, times = (
                        function.resident_clusters(own.cluster(config)),
                        costs.Times(*own.times[whole]),
                    )
                    grid = own.grid(sized, m, config, resident or 1)
                    yield (
                        costs.estimate(sized, config, times, grid, resident, processors)
                        if resident
                        else math.inf,
                        config,
                    )

        return lambda m: min(estimates(m), key=lambda each: each[0])[1]


def _unsupported_layout(problem: GemmProblem) -> str | None:
    out, bias = problem.out.values, problem.bias
    if (isinstance(problem.a, Quantized) and readers(problem)[0][1].size[0] > 1) or None in pitches(problem):
        return "it needs each operand to be one matrix, whose rows are contiguous and aligned to 16 bytes"
    if (
        out.itemsize != 2
        or out.strides[2] != 1
        or out.address
        or problem.n % 8
        or (problem.out_row_stride or 1) % 8
    ):
        return "it needs a 16-bit result whose rows are whole, aligned vectors of 16 bytes"
    if max(problem.m, problem.b_size[0] * problem.n, problem.k) >= 1 << 30:
        return "it takes dimensions below 2^30"
    runs_groups = problem.grouping and problem.device.type != "meta"
    if runs_groups and (reason := backends.BACKENDS["triton"].unavailable(problem.device)):
        return f"Triton lays out its groups, and {reason}"
    return "it needs a contiguous bias" if bias and bias.values.strides[2] != 1 else None


def _groups() -> Any:
    from qgen.runtime.kernels.gemm.triton import groups

    return groups


def _order(problem: GemmProblem, m: int, config: GemmConfig, gathers: bool) -> tuple[int, bool]:
    """The rows of tiles in a band, and whether b is read about once."""
    if not problem.grouping:
        return TALLEST_BAND, m <= config.block_m
    blocks = ceil_div(problem.group_rows(m), config.block_m)
    if blocks == 1 and (config.swap_ab or gathers):
        return 1, True
    return min(max(2, 1 << ceil_log2(blocks)), TALLEST_BAND), False


def _launcher(problem: GemmProblem, own: Template, config: GemmConfig) -> Launcher:
    kernel, cluster, index = describe(problem, config), own.cluster(config), problem.device.index
    function = cuda_program.load(compiled := program(own, kernel), problem.device)
    launch, resident, described = (
        function.launcher(cluster),
        function.resident_clusters(cluster),
        compiled.arguments(),
    )
    (a_pitch, b_pitch), (a_box, b_box), fixed = pitches(problem), own.boxes(config), described.sizes
    for arguments, (_, arrays) in zip((described.a, described.b), readers(problem), strict=True):
        traits.describe(arguments.sizes, arrays.all, arrays.size)
    fixed.out_stride, described.result.pitch = 2 * (problem.out_row_stride or 0), a_pitch
    fixed.a_pitch = pitch_of(problem.a, problem.a_size) if kernel.gathers else 0
    fixed.n, fixed.k, fixed.splits = problem.n, problem.k, divisor(config.split_k)
    b_map = problem.b_size[0] * problem.n, problem.b.row_bytes(problem.k), b_pitch, b_box, index
    arrange = _groups().arranger(problem, config.block_m) if problem.grouping else None
    copies = problem.grouping and problem.grouping.gathers and not kernel.gathers
    copy, pitched, width = (
        compiled.arguments.from_buffer_copy,
        column_major(problem.a.arrays),
        problem.a.row_bytes(problem.k),
    )
    address = Tensor.data_ptr

    def launcher(sizes: Sizes) -> Run:
        size, filled = sizes.size, copy(described)
        down, across, clusters, halved = own.grid(problem, m := problem.rows_at(size), config, resident)
        band, streams = _order(problem, m, config, kernel.gathers)
        counts, of_a = filled.sizes, filled.a.sizes
        counts.m, counts.tiles_down, counts.tiles_across, counts.halved = m, down, across, halved
        counts.band, counts.streams, of_a.rows = band, streams, size[0] * size[1]
        counts.clusters, counts.band_tiles = divisor(clusters), divisor(band * across)
        for (array, unit), pitch in zip(pitched, sizes.pitches, strict=False):
            of_a.strides[array].column = pitch * unit
        # TMA is slow to fill in rows that do not exist.
        a_map = m, width, a_pitch, (min(a_box[0], m), a_box[1]) if config.swap_ab else a_box, index

        def run(
            a: Matrix, b: Matrix, out: Tensor, bias: Tensor | None, sums: None, routes: Routes | None
        ) -> None:
            arguments, left, right = copy(filled), [*map(address, parts_of(a))], [*map(address, parts_of(b))]
            result, rows = arguments.result, left[0]
            if arrange and routes:
                blocks, gathered = arrange(m, routes, parts_of(a)[0] if copies else None)
                result.blocks, rows = address(blocks), address(gathered) if copies else rows
                result.sources, result.targets, result.factors = [
                    0 if v is None else address(v) for v in routes[2:]
                ]
            result.out, result.bias, result.rows = address(out), 0 if bias is None else address(bias), rows
            arguments.a.arrays[:], arguments.b.arrays[:] = left, right
            arguments.a_map = driver.tensor_map(rows, *a_map)
            arguments.b_map = driver.tensor_map(right[0], *b_map)
            launch(clusters * cluster, arguments)

        return run

    return launcher
