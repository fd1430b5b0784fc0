"""Running a conversion with CUDA kernels."""

import functools
from collections.abc import Callable, Iterable, Sequence
from types import MethodType
from typing import Any

import torch

from qgen.runtime.core import storage
from qgen.runtime.core.layouts import Buffer
from qgen.runtime.core.operand import Sizes
from qgen.runtime.core.shapes import Triple, ceil_div
from qgen.runtime.jit import cuda_program, driver, headers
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
    return [
        *(each for parts in launches for each in _programs(parts)),
        *[source.clearing(problem.target)] * clears,
    ]


def sources(problem: ConvertProblem) -> list[str]:
    """Each launch's kernel, as a file that stands alone."""
    return [_program(parts).source for parts in passes.launches(problem, KERNELS)]


def bind(problem: ConvertProblem) -> Launcher:
    return passes.bind(problem, KERNELS)


def _shaped(part: Part, bulk: bool = False) -> source.Shaped:
    kernel = part.each.kernel
    return source.Shaped(kernel, shapes.unroll(part.problem, kernel.tiling, kernel.gathers, bulk), bulk)


def threads(part: Part) -> int:
    return _shaped(part).threads


def _program(parts: Sequence[Part], bulk: bool = False) -> CudaProgram:
    """Its blocks lack the warps that would lie past the end of a row."""
    shaped, problem = tuple(_shaped(part, bulk) for part in parts), parts[0].problem
    (kernel, unroll, _), launched = shaped[0], shaped[0].threads
    if len(parts) == 1 and traits.has_partial_warps(kernel):
        launched = min(launched, 32 * ceil_div(problem.size[2], 32 * unroll * kernel.tiling.chunk))
    return source.program(launched, shaped, problem.target)


def _programs(parts: Sequence[Part]) -> list[CudaProgram]:
    """The one for any size, and then the one for bulk, if there is one."""
    has_bulk = shapes.has_bulk(parts[0].each.kernel) and (len(parts) == 1 or parts[0].problem.both_ways)
    return [_program(parts, bulk) for bulk in (False, True)[: 1 + has_bulk]]


def launcher(*parts: Part) -> Launcher:
    problem, programs, pointers = parts[0].problem, _programs(parts), _pointers(parts)
    functions, twin = cuda_program.load_all(programs, problem.device), programs[0].arguments
    usual, bulk = functions[0].launcher(), functions[-1].launcher()
    resident = functions[0].resident_clusters(0)
    few = resident if programs[0].threads != programs[-1].threads else 0
    described, copy, is_merged = twin(), twin.from_buffer_copy, parts[0].schedule.merged
    resize, described.first.sizes.resident = _resizer(parts[0], described.first), resident
    point, first = headers.writer(twin, "first", "arrays", count=len(described.first.arrays))

    def sized(sizes: Sizes) -> Run:
        blocks = resize((filled := copy(described)).first.sizes, *sizes)
        is_bulk = blocks > few and (is_merged or sizes.size[0] == 1)
        return MethodType(run, (filled, blocks, bulk if is_bulk else usual))

    def run(bound: tuple[Any, int, driver.Launch], arrays: list[Any]) -> None:
        filled, blocks, launch = bound
        point(arguments := copy(filled), first, *pointers(arrays))
        launch(blocks, arguments)

    if not problem.paired or len(parts) == 1:
        return sized
    resize_second, own = _resizer(parts[1], described.second), len(parts[0].schedule.arrays)
    described.second.sizes.resident = resident

    def both_sized(sizes: Sizes) -> Run:
        filled, launch = copy(described), bulk if sizes.size[0] == 1 else usual
        second = filled.second.sizes
        more = resize_second(second, (sizes.size[0], *parts[1].problem.size[1:]), ())
        blocks = resize(filled.first.sizes, *sizes) + (0 if problem.both_ways else more)
        second.share = 0 if problem.both_ways else ceil_div(more << 32, blocks)

        def run_both(arrays: list[Any]) -> None:
            arguments, found = copy(filled), list(pointers(arrays))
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
    fixed.rows_ahead = shapes.rows_ahead(each.kernel, planned.size[2], driver.bandwidth(problem.device))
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


def _pointers(parts: Sequence[Part]) -> Callable[[list[Any]], Iterable[int]]:
    problem, kernel, address = parts[0].problem, parts[0].each.kernel, torch.Tensor.data_ptr
    if kernel.routing and isinstance(problem.routing, Members):
        lists, unused = len(problem.input.arrays), [0] * (kernel.routing.capacity - problem.routing.count)
        return lambda arrays: [
            *[0] * lists,
            *map(address, arrays[lists:]),
            *[pointer for each in arrays[:lists] for pointer in (*map(address, each), *unused)],
        ]
    if all(all(part.each.kernel.arrays) for part in parts):
        return functools.partial(map, address)
    return lambda arrays: [
        passes.number_bits(v) if isinstance(v, (float, int)) else address(v) for v in arrays
    ]


def keys(problem: ConvertProblem) -> Callable[[int, bool], torch.Tensor]:
    program, allocate = source.clearing(problem.target), storage.allocator(problem.device)
    launch = cuda_program.load(program, problem.device).launcher()

    def make(count: int, meet: bool) -> torch.Tensor:
        [made] = allocate([tuple.__new__(Buffer, ((count,), (1,), torch.int32))])
        if meet:
            launch(-(-count // program.threads), program.arguments(made.data_ptr(), count))
        return made

    return make


KERNELS = passes.Kernels(shapes, threads, launcher, keys)
