"""Running a job with Triton kernels, compiled or in Triton's interpreter."""

import functools
import importlib.util
import os
import struct
import subprocess
from collections.abc import Callable, Sequence
from typing import Any

import torch

from qgen.runtime import passes
from qgen.runtime.devices import arch_of, capability, dependent_launch
from qgen.runtime.dtypes import SIGNED
from qgen.runtime.job import Job, Members, Run
from qgen.runtime.kernel import Kernel
from qgen.runtime.passes import Part
from qgen.runtime.schedule import page_sizes, schedule
from qgen.runtime.tiling import divisor
from qgen.runtime.triton import shapes

Pointer = Callable[[torch.Tensor, int], Any]
"""Given a tensor and the size of its items, what a kernel takes for it."""


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def obstacle(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    arch = arch_of(device)
    if arch is None and not (interpreting() and device.type == "cpu"):
        return "it needs a GPU, or TRITON_INTERPRET=1 for Triton's interpreter on the CPU"
    return None if arch is None or interpreting() else cannot_compile(arch)


@functools.cache
def cannot_compile(arch: str) -> str | None:
    """Asked beforehand, since LLVM ends the process where it does not know a GPU."""
    import triton
    from triton.backends.nvidia.compiler import get_ptxas

    if not capability(arch):
        return "it needs gfx908 or later" if int(arch[3:], 16) < 0x908 else None
    if capability(arch) < 80:
        return "it needs sm80 or later"
    known = subprocess.run(
        [get_ptxas(capability(arch)).path, "--help"], capture_output=True, text=True
    ).stdout
    if f"'sm_{capability(arch)}'" not in known:
        return f"Triton {triton.__version__} cannot compile for {arch}: upgrade Triton or torch"
    return None


def prepare(*jobs: Job) -> Run:
    return passes.prepare(jobs, shapes, _threads, _interpreter if interpreting() else _launcher, _keys)


def sources(job: Job) -> list[str]:
    """The job's kernels, as one file that needs only Triton."""
    from qgen.runtime.triton import source

    return [source.text(job, schedule(job, shapes))]


def compile_for(*jobs: Job) -> list[bytes]:
    """The machine code for the jobs' `arch`, which need not be present. The interpreter must be off."""
    from qgen.runtime.triton.compiler import compiled

    arch, launches = str(jobs[0].arch), passes.launches(jobs, shapes, _threads)
    return [
        compiled(_kernels(parts), _threads(parts[0]), arch, capability(arch) >= 90).kernel
        for parts in launches
    ]


def _keys(count: int, must_be_zero: bool, device: torch.device) -> Callable[[], torch.Tensor]:
    return functools.partial(torch.zeros, count, dtype=torch.int32, device=device)


def _kernels(parts: Sequence[Part]) -> tuple[Kernel, ...]:
    return tuple(part.each.kernel for part in parts)


def _threads(part: Part) -> int:
    return shapes.threads(part.job, part.each.kernel.tiling, part.each.kernel.gathers)


def _bits(number: float) -> int:
    return int(struct.unpack("i", struct.pack("f", number))[0])


def _job(part: Part, pointer: Pointer) -> Callable[[list[Any]], tuple[Any, ...]]:
    """A function from the operands to the skeleton's `job`."""
    job, planned, each = part
    strides = tuple((*o.strides, o.outer) if o else (0, 0, 0, 0) for o in planned.operands)
    fixed = (strides, *planned.size[1:], *map(divisor, each.tiles[1:]))
    matrices, *pages = page_sizes(job, planned)
    routing, sizes = each.kernel.routing, tuple(pages) if job.routing else 0

    def plain(operands: list[Any]) -> tuple[Any, ...]:
        typed = zip(operands, each.kernel.operands, strict=True)
        return tuple(pointer(v, size) if size else _bits(v) for v, size in typed), *fixed, sizes

    def listed(operands: list[Any]) -> tuple[Any, ...]:
        assert routing is not None
        lists, offsets = operands[: len(routing.routed)], []
        for tensors, size in zip(lists, each.kernel.operands, strict=False):
            first = tensors[0].data_ptr()
            offsets += [(t.data_ptr() - first) // size for t in tensors] + [0] * (
                routing.capacity - len(tensors)
            )
        firsts = [tensors[0] for tensors in lists] + operands[len(lists) :]
        return *plain(firsts)[:-1], (matrices, tuple(offsets))

    return listed if isinstance(job.routing, Members) else plain


def _arguments(parts: Sequence[Part], pointer: Pointer) -> Callable[[list[Any]], list[Any]]:
    jobs, own = [_job(part, pointer) for part in parts], len(parts[0].planned.operands)
    if len(parts) == 1:
        return lambda operands: [jobs[0](operands)]
    return lambda operands: [jobs[0](operands[:own]), jobs[1](operands[own:]), parts[0].each.blocks]


def _launcher(*parts: Part) -> Run:
    from qgen.runtime.triton.compiler import compiled

    device, arguments = parts[0].job.device, _arguments(parts, lambda tensor, _: tensor.data_ptr())
    with torch.cuda.device(device):
        arch, overlap = str(arch_of(device)), dependent_launch(device)
        binary = compiled(_kernels(parts), _threads(parts[0]), arch, overlap, device.index)
        launch = binary[sum(part.each.blocks for part in parts), 1, 1]
    constants = [None] * 3 * len(parts)

    def run(operands: list[Any]) -> None:
        with torch.cuda.device(device):
            launch(*arguments(operands), *constants)

    return run


def _interpreter(*parts: Part) -> Run:
    import numpy as np

    from qgen.runtime.triton.compiler import constants, skeleton

    def as_integers(value: torch.Tensor, itemsize: int) -> torch.Tensor:
        return value.detach().as_strided((1,), (1,)).view(SIGNED[itemsize])

    kernels, arguments = _kernels(parts), _arguments(parts, as_integers)
    fixed, launch = (
        constants(kernels, None, False),
        skeleton(kernels)[(sum(part.each.blocks for part in parts),)],
    )

    def run(operands: list[Any]) -> None:
        with np.errstate(all="ignore"):
            launch(*arguments(operands), **fixed)

    return run
