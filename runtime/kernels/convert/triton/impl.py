"""Running a conversion with Triton kernels, compiled or in Triton's interpreter."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from qgen.runtime.core.archs import dependent_launch, features
from qgen.runtime.core.operand import Sizes
from qgen.runtime.core.shapes import Triple
from qgen.runtime.jit import triton_program
from qgen.runtime.jit.dispatch import Launcher, Run
from qgen.runtime.jit.triton_program import I32, Scalar, TritonProgram
from qgen.runtime.kernels.common.reader import Values
from qgen.runtime.kernels.common.tiling import divisor
from qgen.runtime.kernels.common.triton.arguments import Divisor, Listed, Pages
from qgen.runtime.kernels.common.triton.reader_config import array_strides, array_types, generated
from qgen.runtime.kernels.convert import passes
from qgen.runtime.kernels.convert.kernel import Computed, Emit, Kernel
from qgen.runtime.kernels.convert.passes import Part
from qgen.runtime.kernels.convert.problem import ConvertProblem
from qgen.runtime.kernels.convert.schedule import page_sizes
from qgen.runtime.kernels.convert.triton import shapes, source
from qgen.runtime.kernels.convert.triton.config import config_of
from qgen.runtime.kernels.convert.triton.kernel import (
    Conversion,
    move_tile,
    move_tile_both_ways,
    move_tile_of_either,
)

DIVISOR = Divisor(I32, Scalar("u32"), I32)


def unsupported(problem: ConvertProblem) -> str | None:
    return passes.unsupported(problem, shapes)


def programs(problem: ConvertProblem) -> list[TritonProgram]:
    return list(map(_program_of, passes.launches(problem, KERNELS)))


def sources(problem: ConvertProblem) -> list[str]:
    """Its kernels, as one file that needs only Triton."""
    return [source.text(programs(problem))]


def bind(problem: ConvertProblem) -> Launcher:
    return passes.bind(problem, KERNELS)


def keys(problem: ConvertProblem) -> Callable[[int, bool], torch.Tensor]:
    """Its kernels raise even a key that only one patch has."""
    return lambda count, meet: torch.zeros(count, dtype=torch.int32, device=problem.device)


def threads(part: Part) -> int:
    return shapes.threads(part.problem, part.each.kernel.tiling, part.each.kernel.gathers)


def _program_of(parts: Sequence[Part]) -> TritonProgram:
    target = triton_program.target_of(parts[0].problem)
    return _program(
        tuple(part.each.kernel for part in parts), threads(parts[0]), target, dependent_launch(target)
    )


@functools.cache
def _program(kernels: tuple[Kernel, ...], threads: int, target: str | None, overlaps: bool) -> TritonProgram:
    first, constants, extra = kernels[0], {}, dict[str, Any]()
    for prefix, kernel in zip(("", "OTHER_"), kernels, strict=False):
        produce = (
            kernel.input.producer.function("triton_kernels") if isinstance(kernel.input, Computed) else None
        )
        constants[f"{prefix}INPUT"] = produce or generated(kernel.input, "dequantize")
        constants[f"{prefix}QUANTIZE"] = generated(kernel.output, "quantize")
        constants[f"{prefix}CONFIG"] = config_of(kernel, target, overlaps)
    if first.routing and first.routing.kind == "slots":
        extra |= {"debug": True, "sanitize_overflow": False}
    if features(target).ptx and (most := shapes.registers(first, threads)):
        extra["maxnreg"] = most
    arguments: dict[str, Any] = dict(zip(("problem", "other"), map(_types, kernels), strict=False))
    entry, more = (move_tile, {}) if len(kernels) == 1 else (move_tile_of_either, {"tiles": I32})
    entry = move_tile_both_ways if first.side else entry
    return TritonProgram(
        first.name, entry, arguments | more, constants, target, threads, overlaps, tuple(extra.items())
    )


def _types(kernel: Kernel) -> Conversion:
    ends: list[object] = [
        *kernel.given,
        *(use.to if isinstance(use, Emit) else use for use in kernel.statistics),
    ]
    ends = [each for each in ends if not isinstance(each, Values)]
    inputs = kernel.input.tensors if isinstance(kernel.input, Computed) else [kernel.input]
    ends += *(() if kernel.side == "transposed" else inputs), kernel.output
    (arrays, strides, columns), routing = array_types(kernel, ends), kernel.routing
    sizes: Any = Pages(DIVISOR, DIVISOR, DIVISOR, I32) if routing else I32
    if routing and routing.kind == "members":
        sizes = Listed(
            DIVISOR, tuple(strides[i].matrix for i in routing.routed for _ in range(routing.capacity))
        )
    return Conversion(arrays, strides, Scalar(columns.type), columns, DIVISOR, DIVISOR, sizes)


def _resizer(part: Part) -> Callable[[Triple, Sequence[int]], tuple[int, Callable[[list[Any]], Conversion]]]:
    """For a size, it gives the blocks and a function from the arrays to the kernel's argument."""
    (problem, planned, each), address = part, triton_program.addresses()
    routing, itemsizes, strides_at = each.kernel.routing, each.kernel.arrays, array_strides(planned.arrays)
    across, pages = divisor(each.across), Pages(*page_sizes(problem)) if routing else 0

    def resize(size: Triple, pitches: Sequence[int]) -> tuple[int, Callable[[list[Any]], Conversion]]:
        down, blocks = each.tiles(size := planned.size_of(size))
        fixed = strides_at(pitches), *size[1:], divisor(down), across

        def argument(arrays: list[Any]) -> Conversion:
            sizes: Any = pages
            if routing and routing.capacity:
                lists, offsets = arrays[: len(routing.routed)], []
                for tensors, itemsize in zip(lists, itemsizes, strict=False):
                    offsets += [(t.data_ptr() - tensors[0].data_ptr()) // itemsize for t in tensors]
                    offsets += [0] * (routing.capacity - len(tensors))
                arrays, sizes = (
                    [t[0] for t in lists] + arrays[len(lists) :],
                    Listed(divisor(size[0]), tuple(offsets)),
                )
            passed = tuple(
                [passes.number_bits(v) if isinstance(v, (float, int)) else address(v) for v in arrays]
            )
            return Conversion(passed, *fixed, sizes)

        return blocks, argument

    return resize


def launcher(*parts: Part) -> Launcher:
    launch, own = _program_of(parts).load(parts[0].problem.device), len(parts[0].schedule.arrays)
    resize, *paired = map(_resizer, parts)

    def sized(sizes: Sizes) -> Run:
        blocks, first = resize(*sizes)
        if not paired:
            return lambda arrays: launch(blocks, first(arrays))
        more, second = paired[0]((sizes.size[0], *parts[1].problem.size[1:]), ())
        more = 0 if parts[0].problem.both_ways else more
        return lambda arrays: launch(blocks + more, first(arrays[:own]), second(arrays[own:]), blocks)

    return sized


KERNELS = passes.Kernels(shapes, threads, launcher, keys)
