"""Running a conversion with CUDA kernels."""

from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch

from qgen.runtime.core import storage
from qgen.runtime.core.layouts import Buffer
from qgen.runtime.core.operand import Sizes
from qgen.runtime.core.shapes import Triple, ceil_div
from qgen.runtime.jit import cuda_program
from qgen.runtime.jit.cuda_program import CudaProgram
from qgen.runtime.jit.dispatch import Launcher, Run
from qgen.runtime.kernels.common.cuda import traits
from qgen.runtime.kernels.common.reader import column_major
from qgen.runtime.kernels.common.tiling import divisor
from qgen.runtime.kernels.convert import passes
from qgen.runtime.kernels.convert.cuda import shapes, source
from qgen.runtime.kernels.convert.passes import Part
from qgen.runtime.kernels.convert.problem import ConvertProblem, Members
from qgen.runtime.kernels.convert.schedule import page_sizes


def unsupported(problem: ConvertProblem) -> str | None:
    return passes.unsupported(problem, shapes)


def programs(problem: ConvertProblem) -> list[CudaProgram]:
    launches = passes.launches(problem, KERNELS)
    clears = any(parts[0].schedule.keys for parts in launches)
    return [*map(_program, launches), *[source.clearing(problem.target)] * clears]


def sources(problem: ConvertProblem) -> list[str]:
    """Each launch's kernel, as a file that stands alone."""
    return [_program(parts).source for parts in passes.launches(problem, KERNELS)]


def bind(problem: ConvertProblem) -> Launcher:
    return passes.bind(problem, KERNELS)


def _shaped(part: Part) -> source.Shaped:
    kernel = part.each.kernel
    return kernel, shapes.unroll(part.problem, kernel.tiling, kernel.gathers)


def threads(part: Part) -> int:
    return source.threads(*_shaped(part))


def _program(parts: Sequence[Part]) -> CudaProgram:
    """Its blocks lack the warps that would lie past the end of a row."""
    (kernel, unroll), launched, problem = _shaped(parts[0]), threads(parts[0]), parts[0].problem
    if len(parts) == 1 and traits.has_partial_warps(kernel):
        launched = min(launched, 32 * ceil_div(problem.size[2], 32 * unroll * kernel.tiling.chunk))
    return source.program(launched, tuple(map(_shaped, parts)), problem.target)


def launcher(*parts: Part) -> Launcher:
    program, problem = _program(parts), parts[0].problem
    launch, described = cuda_program.load(program, problem.device).launcher(), program.arguments()
    copy, resize, pointers = (
        program.arguments.from_buffer_copy,
        _resizer(parts[0], described.first),
        _pointers(parts),
    )

    def sized(sizes: Sizes) -> Run:
        filled = copy(described)
        return MethodType(run, (filled, resize(filled.first.sizes, *sizes)))

    def run(bound: tuple[Any, int], arrays: list[Any]) -> None:
        arguments = copy(bound[0])
        arguments.first.arrays[:] = pointers(arrays)
        launch(bound[1], arguments)

    if not problem.paired or len(parts) == 1:
        return sized
    resize_second, own = _resizer(parts[1], described.second), len(parts[0].schedule.arrays)

    def both_sized(sizes: Sizes) -> Run:
        filled = copy(described)
        second = filled.second.sizes
        more = resize_second(second, (sizes.size[0], *parts[1].problem.size[1:]), ())
        blocks = resize(filled.first.sizes, *sizes) + (0 if problem.both_ways else more)
        second.share = 0 if problem.both_ways else ceil_div(more << 32, blocks)

        def run_both(arrays: list[Any]) -> None:
            arguments, found = copy(filled), pointers(arrays)
            arguments.first.arrays[:], arguments.second.arrays[:] = found[:own], found[own:]
            launch(blocks, arguments)

        return run_both

    return both_sized


def _resizer(part: Part, arguments: Any) -> Callable[[Any, Triple, Sequence[int]], int]:
    """Fills in what is fixed. The result fills in the rest of a `qg::Sizes`, and gives its blocks."""
    (problem, planned, each), fixed = part, arguments.sizes
    traits.describe(fixed, planned.arrays, planned.size)
    pages = fixed.pages
    pages.heads, pages.block_size, pages.length, pages.blocks = page_sizes(problem)
    fixed.tiles_across, fixed.matrices = divisor(each.across), divisor(planned.size[0])
    pitched, size_of, tiles = column_major(planned.arrays), planned.size_of, each.tiles

    def resize(sizes: Any, size: Triple, pitches: Sequence[int]) -> int:
        down, blocks = tiles(size := size_of(size))
        sizes.rows, sizes.tiles, by = size[1], blocks, sizes.tiles_down
        by.value, by.multiplier, by.shift = divisor(down)  # a third of the time of assigning the struct
        if planned.keys:
            sizes.keys_meet = planned.keys_meet(size)
        if pitches:
            for (index, unit), pitch in zip(pitched, pitches, strict=False):
                sizes.strides[index].column = pitch * unit
        return blocks

    return resize


def _pointers(parts: Sequence[Part]) -> Callable[[list[Any]], list[int]]:
    problem, kernel, address = parts[0].problem, parts[0].each.kernel, torch.Tensor.data_ptr
    if kernel.routing and isinstance(problem.routing, Members):
        lists, unused = len(problem.input.arrays), [0] * (kernel.routing.capacity - problem.routing.count)
        return lambda arrays: [
            *[0] * lists,
            *map(address, arrays[lists:]),
            *[pointer for each in arrays[:lists] for pointer in (*map(address, each), *unused)],
        ]
    if all(all(part.each.kernel.arrays) for part in parts):
        return lambda arrays: list(map(address, arrays))
    return lambda arrays: [
        passes.number_bits(v) if isinstance(v, (float, int)) else address(v) for v in arrays
    ]


def keys(problem: ConvertProblem) -> Callable[[int, bool], torch.Tensor]:
    program, allocate = source.clearing(problem.target), storage.allocator(problem.device)
    launch = cuda_program.load(program, problem.device).launcher()

    def make(count: int, meet: bool) -> torch.Tensor:
        [made] = allocate([Buffer((count,), (1,), torch.int32)])
        if meet:
            launch(ceil_div(count, program.threads), program.arguments(first=made.data_ptr(), count=count))
        return made

    return make


KERNELS = passes.Kernels(shapes, threads, launcher, keys)
