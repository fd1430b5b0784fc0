"""Compiling the Triton skeleton for a kernel.

Signature and alignment are stated here rather than inferred from each call's arguments, as Triton would:
no size or stride can then cause another compile, and absent GPUs are compiled for in the same way.
"""

import functools
import math
from typing import Any

from triton.compiler import ASTSource

from qgen.runtime.devices import capability
from qgen.runtime.kernel import Cells, Computed, Emit, Kernel, Storage, Values
from qgen.runtime.triton import shapes
from qgen.runtime.triton.binaries import binary, target_of
from qgen.runtime.triton.device.kernel import move_tile, move_tile_of_either
from qgen.runtime.triton.plan import plan


def constants(kernels: tuple[Kernel, ...], runs_on: str | None, dependent_launch: bool) -> dict[str, Any]:
    """Each generated function is an argument of its own, or its source would not count in the cache."""

    def function(end: Values | Storage | Computed, name: str) -> Any:
        if isinstance(end, Computed):
            return end.producer.function("triton_kernels")
        return end.variant.function("triton_kernels", name) if isinstance(end, Storage) else None

    found = {}
    for prefix, kernel in zip(("", "OTHER_"), kernels, strict=False):
        found[f"{prefix}SOURCE"] = function(kernel.source, "dequantize")
        found[f"{prefix}QUANTIZE"] = function(kernel.sink, "quantize")
        found[f"{prefix}PLAN"] = plan(kernel, runs_on, dependent_launch)
    return found


def skeleton(kernels: tuple[Kernel, ...]) -> Any:
    return move_tile if len(kernels) == 1 else move_tile_of_either


def options(threads: int, arch: str, dependent_launch: bool) -> dict[str, Any]:
    exact = {"num_warps": max(1, threads // target_of(arch).warp_size), "enable_fp_fusion": False}
    return exact | ({"enable_reflect_ftz": False, "launch_pdl": dependent_launch} if capability(arch) else {})


def options_for(kernel: Kernel, threads: int, arch: str, dependent_launch: bool) -> dict[str, Any]:
    most = shapes.registers(kernel, threads) if capability(arch) else None
    asserts = (
        {"debug": True, "sanitize_overflow": False}
        if kernel.routing and kernel.routing.kind == "slots"
        else {}
    )
    return options(threads, arch, dependent_launch) | asserts | ({"maxnreg": most} if most else {})


@functools.cache
def compiled(
    kernels: tuple[Kernel, ...],
    threads: int,
    arch: str,
    dependent_launch: bool,
    device_index: int | None = None,
) -> Any:
    """Triton loads the result on the device that is current at its first launch, so each has its own."""
    fixed = constants(kernels, arch, dependent_launch)
    signature: dict[str, Any] = dict(zip(("job", "other"), map(signature_of, kernels), strict=False))
    signature |= ({"tiles": "i32"} if len(kernels) > 1 else {}) | dict.fromkeys(fixed, "constexpr")
    multiples = {
        (place, *path): [["tt.divisibility", n]]
        for place, kernel in enumerate(kernels)
        for path, n in multiples_of(kernel).items()
        if n > 1
    }
    source = ASTSource(skeleton(kernels), signature, fixed, multiples)
    return binary(source, arch, options_for(kernels[0], threads, arch, dependent_launch), kernels[0].name)


def signature_of(kernel: Kernel) -> tuple[Any, ...]:
    index, divisor, routing = "i64" if kernel.wide else "i32", ("i32", "u32", "i32"), kernel.routing
    sizes: Any = "i32"
    if routing and routing.kind == "members":
        sizes = divisor, ("i64",) * (len(routing.routed) * routing.capacity)
    elif routing:
        sizes = divisor, divisor, divisor, "i32"
    operands = tuple(f"*i{8 * size}" if size else "i32" for size in kernel.operands)
    return operands, (("i64", index, index, "i64"),) * len(operands), index, index, divisor, divisor, sizes


def multiples_of(kernel: Kernel) -> dict[tuple[int, ...], int]:
    """What each argument is known to be a multiple of, by its place in the signature."""
    arrays: list[object] = [
        *kernel.given,
        *(use.to if isinstance(use, Emit) else use for use in kernel.statistics),
    ]
    row_alignment = {}
    source = kernel.source
    for end in (*(source.tensors if isinstance(source, Computed) else [source]), kernel.sink):
        if isinstance(end, Storage):
            row_alignment[end.operand] = end.alignment
            arrays += end.fields
        elif kernel.aligned:
            row_alignment[end.operand] = math.gcd(16, kernel.tiling.chunk * end.dtype.itemsize)
    for cells in arrays:
        if isinstance(cells, Cells) and cells.packed:
            row_alignment[cells.operand] = math.gcd(16, kernel.tiling.chunk * cells.itemsize)
    found: dict[tuple[int, ...], int] = {(3,): kernel.tiling.chunk if kernel.aligned else 1}
    for operand, alignment in row_alignment.items():
        if operand >= len(kernel.operands):  # a matmul's kernels have no sink
            continue
        found[0, operand] = alignment
        items = alignment // kernel.operands[operand]
        found |= {(1, operand, stride): items for stride in (0, 1, 3)}
        if (routing := kernel.routing) and operand in routing.routed:
            found |= {
                (6, 1, operand * routing.capacity + member): items for member in range(routing.capacity)
            }
    return found
