"""Compiling the Triton skeleton for a kernel.

Signature and alignment are stated here rather than inferred from each call's arguments, as Triton would:
no size or stride can then cause another compile, and absent GPUs are compiled for in the same way.
"""

import functools
import logging
import math
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from qgen.runtime.devices import capability
from qgen.runtime.kernel import Cells, Emit, Kernel, Storage, Values
from qgen.runtime.triton.device.kernel import move_tile
from qgen.runtime.triton.plan import plan

log = logging.getLogger("qgen")


def constants(kernel: Kernel, runs_on: str | None, dependent_launch: bool) -> dict[str, Any]:
    """Each of a scheme's functions is an argument of its own, or its source would not count in the cache."""

    def function(end: Values | Storage, name: str) -> Any:
        return end.variant.function("triton_kernels", name) if isinstance(end, Storage) else None

    return {
        "DEQUANTIZE": function(kernel.source, "dequantize"),
        "QUANTIZE": function(kernel.sink, "quantize"),
        "PLAN": plan(kernel, runs_on, dependent_launch),
    }


def options(threads: int, arch: str, dependent_launch: bool) -> dict[str, Any]:
    exact = {"num_warps": max(1, threads // _target(arch).warp_size), "enable_fp_fusion": False}
    return exact | ({"enable_reflect_ftz": False, "launch_pdl": dependent_launch} if capability(arch) else {})


@functools.cache
def compiled(
    kernel: Kernel, threads: int, arch: str, dependent_launch: bool, device_index: int | None = None
) -> Any:
    """Triton loads the result on the device that is current at its first launch, so each has its own."""
    log.info("compiling %s with Triton for %s", kernel.name, arch)
    index = "i64" if kernel.wide else "i32"
    fixed = constants(kernel, arch, dependent_launch)
    signature = {
        "operands": tuple(f"*i{8 * size}" if size else "i32" for size in kernel.operands),
        "strides": (("i64", index, index),) * len(kernel.operands),
        "rows": index,
        "columns": index,
        "tiles_down": ("i32", "u32", "i32"),
        "tiles_across": ("i32", "u32", "i32"),
    } | dict.fromkeys(fixed, "constexpr")
    multiples = {path: [["tt.divisibility", n]] for path, n in _multiples(kernel).items() if n > 1}
    source = ASTSource(move_tile, signature, fixed, multiples)
    return triton.compile(source, _target(arch), options(threads, arch, dependent_launch))


def _target(arch: str) -> GPUTarget:
    if capability(arch):
        return GPUTarget("cuda", capability(arch), 32)
    return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)


def _multiples(kernel: Kernel) -> dict[tuple[int, ...], int]:
    """What each argument is known to be a multiple of, by its place in the signature."""
    arrays: list[object] = [
        *kernel.given,
        *(use.to if isinstance(use, Emit) else use for use in kernel.statistics),
    ]
    row_alignment = {}
    for end in (kernel.source, kernel.sink):
        if isinstance(end, Storage):
            row_alignment[end.operand] = end.alignment
            arrays += end.fields
        elif kernel.aligned:
            row_alignment[end.operand] = math.gcd(16, kernel.tiling.chunk * kernel.dtype.itemsize)
    for cells in arrays:
        if isinstance(cells, Cells) and cells.packed:
            row_alignment[cells.operand] = math.gcd(16, kernel.tiling.chunk * cells.itemsize)
    found: dict[tuple[int, ...], int] = {(3,): kernel.tiling.chunk if kernel.aligned else 1}
    for operand, alignment in row_alignment.items():
        found[0, operand] = alignment
        found[1, operand, 0] = found[1, operand, 1] = alignment // kernel.operands[operand]
    return found
