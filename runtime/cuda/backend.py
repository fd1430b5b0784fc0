"""Running a job with CUDA kernels."""

import functools
import math
import struct
from collections.abc import Callable
from typing import Any

import torch

from qgen.runtime import passes
from qgen.runtime.cuda import driver, nvrtc, shapes, source
from qgen.runtime.job import Job, Run
from qgen.runtime.kernel import Kernel
from qgen.runtime.layouts import Buffer
from qgen.runtime.schedule import Pass, Schedule, schedule
from qgen.runtime.storage import allocator
from qgen.runtime.tiling import divisor

CLEAR_THREADS = 256


def obstacle(device: torch.device) -> str | None:
    return driver.obstacle(device)


def prepare(job: Job) -> Run:
    planned = schedule(job, shapes)
    launches = [_launcher(job, planned, each) for each in planned.passes]
    keys = functools.partial(_zeros if planned.keys_meet else _unset, device=job.device)
    return passes.chain(job, planned, launches, keys)


def sources(job: Job) -> list[str]:
    """Each of the job's kernels, as a file that stands alone."""
    kernels = [each.kernel for each in schedule(job, shapes).passes]
    return [source.preamble(kernel) + source.body(kernel, _unroll(job, kernel)) for kernel in kernels]


def compile_for(job: Job) -> list[bytes]:
    """The job's machine code for `job.arch`, which need not be present."""
    return [nvrtc.cubin(text, str(job.arch), "a kernel") for text in sources(job)]


def _unroll(job: Job, kernel: Kernel) -> int:
    return shapes.unroll(job, kernel.tiling, kernel.gathers)


@functools.cache
def _function(kernel: Kernel, unroll: int, device: torch.device) -> Any:
    return driver.load(source.preamble(kernel), source.body(kernel, unroll), kernel.name, device)


def _launcher(job: Job, planned: Schedule, each: Pass) -> Run:
    kernel, (_, rows, columns), blocks = each.kernel, planned.size, math.prod(each.tiles)
    unroll = _unroll(job, kernel)
    threads = source.threads(kernel, unroll)
    if source.has_partial_warps(kernel):
        threads = min(threads, 32 * -(-columns // (32 * unroll * kernel.tiling.chunk)))

    # This is qg::Arguments.
    changing = struct.Struct("=" + "".join("Q" if operand else "f4x" for operand in planned.operands))
    strides = [n * o.itemsize if o else 0 for o in planned.operands for n in (o.strides if o else range(3))]
    divisors = *divisor(each.tiles[2]), *divisor(each.tiles[1])
    fixed = struct.pack(
        f"={len(strides) + 2}q8I", *strides, rows, columns, *divisors, blocks, planned.keys_meet
    )
    launch = driver.launcher(
        _function(kernel, unroll, job.device), blocks, threads, changing, fixed, job.device
    )

    if all(planned.operands):
        return lambda operands: launch(*map(torch.Tensor.data_ptr, operands))
    return lambda operands: launch(*[v if isinstance(v, float) else v.data_ptr() for v in operands])


def _unset(count: int, device: torch.device) -> Callable[[], torch.Tensor]:
    allocate = allocator([Buffer((count,), (1,), torch.int32)], device)
    return lambda: allocate()[0]


def _zeros(count: int, device: torch.device) -> Callable[[], torch.Tensor]:
    blocks = -(-count // CLEAR_THREADS)
    launch = driver.launcher(
        _clear(device), blocks, CLEAR_THREADS, struct.Struct("=Q"), struct.pack("=Q", count), device
    )
    allocate = _unset(count, device)

    def zeros() -> torch.Tensor:
        keys = allocate()
        launch(keys.data_ptr())
        return keys

    return zeros


@functools.cache
def _clear(device: torch.device) -> Any:
    return driver.load(source.header("hardware"), source.header("clear"), "qgen_clear", device)
