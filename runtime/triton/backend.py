"""Running a job with Triton kernels, compiled or in Triton's interpreter."""

import functools
import importlib.util
import math
import os
import struct
from typing import Any

import torch

from qgen.runtime import passes
from qgen.runtime.devices import arch_of, capability, dependent_launch
from qgen.runtime.dtypes import SIGNED
from qgen.runtime.job import Job, Run
from qgen.runtime.schedule import Pass, Schedule, schedule
from qgen.runtime.tiling import divisor
from qgen.runtime.triton import shapes


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def obstacle(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    arch = arch_of(device)
    if arch is None and not (interpreting() and device.type == "cpu"):
        return "it needs a GPU, or TRITON_INTERPRET=1 for Triton's interpreter on the CPU"
    return "it needs sm80 or later" if 0 < capability(arch) < 80 else None


def prepare(job: Job) -> Run:
    planned = schedule(job, shapes)
    launches = [
        (_interpreter if interpreting() else _launcher)(job, planned, each) for each in planned.passes
    ]
    zeros = functools.partial(torch.zeros, dtype=torch.int32, device=job.device)
    return passes.chain(job, planned, launches, lambda count: functools.partial(zeros, count))


def sources(job: Job) -> list[str]:
    """The job's kernels, as one file that needs only Triton."""
    from qgen.runtime.triton import source

    return [source.text(job, schedule(job, shapes))]


def compile_for(job: Job) -> list[bytes]:
    """The job's machine code for `job.arch`, which need not be present. The interpreter must be off."""
    from qgen.runtime.triton.compiler import compiled

    kernels, arch = [each.kernel for each in schedule(job, shapes).passes], str(job.arch)
    return [
        compiled(k, shapes.threads(job, k.tiling, k.gathers), arch, capability(arch) >= 90).kernel
        for k in kernels
    ]


def _sizes(planned: Schedule, each: Pass) -> tuple[Any, ...]:
    strides = tuple(operand.strides if operand else (0, 0, 0) for operand in planned.operands)
    return strides, *planned.size[1:], *map(divisor, each.tiles[1:])


def _bits(number: float) -> int:
    return int(struct.unpack("i", struct.pack("f", number))[0])


def _launcher(job: Job, planned: Schedule, each: Pass) -> Run:
    from qgen.runtime.triton.compiler import compiled

    kernel, device = each.kernel, job.device
    threads = shapes.threads(job, kernel.tiling, kernel.gathers)
    with torch.cuda.device(device):
        binary = compiled(kernel, threads, str(arch_of(device)), dependent_launch(device), device.index)
        launch = binary[math.prod(each.tiles), 1, 1]
    rest = (*_sizes(planned, each), None, None, None)

    def run(operands: list[Any]) -> None:
        with torch.cuda.device(device):
            launch(tuple(_bits(v) if isinstance(v, float) else v.data_ptr() for v in operands), *rest)

    return run


def _interpreter(job: Job, planned: Schedule, each: Pass) -> Run:
    import numpy as np

    from qgen.runtime.triton.compiler import constants
    from qgen.runtime.triton.device.kernel import move_tile

    fixed = constants(each.kernel, None, False)

    def as_integers(value: Any, itemsize: int) -> Any:
        return value.detach().as_strided((1,), (1,)).view(SIGNED[itemsize]) if itemsize else _bits(value)

    def run(operands: list[Any]) -> None:
        with np.errstate(all="ignore"):
            arguments = tuple(map(as_integers, operands, each.kernel.operands))
            move_tile[(math.prod(each.tiles),)](arguments, *_sizes(planned, each), **fixed)

    return run
