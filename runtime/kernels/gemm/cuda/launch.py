"""Filling the arguments that every CUDA matmul has: `GemmSizes`, `Result` and the reader of a."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from qgen.runtime.core.operand import Matrix, Operand, Sizes, parts_of
from qgen.runtime.core.shapes import Triple, ceil_div, round_up
from qgen.runtime.jit import cuda_program, headers
from qgen.runtime.jit.driver import Launch
from qgen.runtime.kernels.common.cuda import traits
from qgen.runtime.kernels.common.reader import column_major, read
from qgen.runtime.kernels.common.tiling import ceil_log2, divisor
from qgen.runtime.kernels.gemm.problem import GemmConfig, GemmProblem, Routes
from qgen.runtime.kernels.gemm.templated import Template

TALLEST_BAND = 8


def pitch_of(operand: Operand, size: Triple) -> int | None:
    """The bytes from one row to the next, if TMA can step through those of all matrices."""
    first, (matrices, rows, _), width = operand.arrays[0], size, operand.row_bytes(size[2])
    matrix, row = (stride * first.itemsize for stride in first.strides[:2])
    pitch = row if rows > 1 else matrix if matrices > 1 else round_up(width, 16)
    if first.strides[2] != 1 or first.address or (matrices > 1 and matrix != rows * pitch):
        return None
    return pitch if pitch % 16 == 0 and pitch >= width else None


def pitch_of_a(problem: GemmProblem) -> int | None:
    """Rows that are gathered first are dense. For batch invariance, one row passes only as several would."""
    width, first = problem.a.row_bytes(problem.k), problem.a.arrays[0]
    if problem.gathers:
        return None if width % 16 else width
    if problem.batch_invariant and (first.strides[1] * first.itemsize or width) % 16:
        return None
    return pitch_of(problem.a, problem.a_size)


def _describe(arguments: Any, problem: GemmProblem, config: GemmConfig) -> None:
    arrays, sizes = read(problem.a, problem.a_size, problem.arch, True)[1], arguments.sizes
    traits.describe(arguments.a.sizes, arrays.all, arrays.size)
    sizes.out_stride = problem.out.dtype.itemsize * (problem.out_row_stride or 0)
    sizes.n, sizes.k, sizes.splits = problem.n, problem.k, divisor(config.split_k)
    arguments.result.pitch = pitch_of_a(problem)


def load(
    template: Template, problem: GemmProblem, config: GemmConfig, gathers: bool
) -> tuple[Launch, Any, Callable[[Sizes], tuple[Any, int, int]]]:
    """The kernel's launch; the arguments that all calls share, which the template completes; and `resize`.

    That gives a copy of them with all that follows the number of rows, that number, and the clusters.
    `gathers` says that the kernel fetches a's rows itself.
    """
    function = cuda_program.load(compiled := template.program(problem, config), problem.device)
    cluster = template.cluster(config)
    start, resident = function.launcher(cluster), function.resident_clusters(cluster)
    _describe(described := compiled.arguments(), problem, template.spread(config))
    pitched, copy = column_major(problem.a.arrays), compiled.arguments.from_buffer_copy
    rows_at, row_blocks, height = problem.rows_at, problem.row_blocks, config.block_m

    def order(m: int) -> tuple[int, bool]:
        """The rows of tiles in a band, and whether b is read about once."""
        if not problem.grouping:
            return TALLEST_BAND, m <= config.block_m
        blocks = ceil_div(problem.group_rows(m), config.block_m)
        if blocks == 1 and (config.swap_ab or gathers):
            return 1, True
        return min(max(2, 1 << ceil_log2(blocks)), TALLEST_BAND), False

    by_blocks: dict[tuple[int, int], tuple[Any, int]] = {}

    def tiled(m: int) -> tuple[Any, int]:
        down, across, clusters, halved = template.grid(problem, m, config, resident)
        band, streams = order(m)
        counts = (filled := copy(described)).sizes
        counts.tiles_down, counts.tiles_across, counts.halved = down, across, halved
        counts.band, counts.streams = band, streams
        counts.clusters, counts.band_tiles = divisor(clusters), divisor(band * across)
        return filled, clusters

    def resize(sizes: Sizes) -> tuple[Any, int, int]:
        m = rows_at(size := sizes[0])
        key = row_blocks(m, height), -(-problem.group_rows(m) // height)
        tiling, clusters = by_blocks.get(key) or by_blocks.setdefault(key, tiled(m))
        of_a = (filled := copy(tiling)).a.sizes
        filled.sizes.m, of_a.rows = m, size[0] * size[1]
        if sizes[1]:
            for (array, unit), pitch in zip(pitched, sizes[1], strict=False):
                of_a.strides[array].column = pitch * unit
        return filled, m, clusters

    return start, described, resize


def addresser(twin: Any, problem: GemmProblem, config: GemmConfig, gathers: bool) -> Callable[..., Tensor]:
    """It sets a call's addresses but b's, and gives a's rows, which must be kept until the launch."""
    address, arrange, copies = Tensor.data_ptr, None, problem.gathers and not gathers
    set_result, result = headers.writer(twin, "result", count=7)
    set_a, of_a = headers.writer(twin, "a", "arrays", count=len(twin().a.arrays))
    if problem.grouping:
        from qgen.runtime.kernels.gemm.triton.groups import arranger

        arrange = arranger(problem, config.block_m)

    def point(
        arguments: Any, m: int, a: Matrix, out: Tensor, bias: Tensor | None, routes: Routes | None
    ) -> Tensor:
        rows, tables = (parts := parts_of(a))[0], [0, 0, 0, 0]
        if arrange and routes:
            blocks, gathered = arrange(m, routes, rows if copies else None)
            rows = rows if gathered is None else gathered
            tables = [0 if v is None else address(v) for v in (blocks, *routes[2:])]
        set_result(
            arguments, result, address(out), 0 if bias is None else address(bias), *tables, address(rows)
        )
        set_a(arguments, of_a, *map(address, parts))
        return rows

    return point
