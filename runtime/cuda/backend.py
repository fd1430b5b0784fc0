"""Running a job with CUDA kernels."""

import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from qgen.runtime import passes
from qgen.runtime.cuda import driver, nvrtc, shapes, source
from qgen.runtime.job import Job, Members, Run
from qgen.runtime.layouts import Buffer
from qgen.runtime.passes import Part
from qgen.runtime.schedule import page_sizes
from qgen.runtime.storage import allocator
from qgen.runtime.tiling import divisor

CLEAR_THREADS = 256


def obstacle(device: torch.device) -> str | None:
    return driver.obstacle(device)


def prepare(*jobs: Job) -> Run:
    return passes.prepare(jobs, shapes, _threads, _launcher, _keys)


def sources(*jobs: Job) -> list[str]:
    """Each launch's kernel, as a file that stands alone."""
    launches = passes.launches(jobs, shapes, _threads)
    return [
        source.preamble(parts[0].each.kernel) + source.body(_launched(parts), *map(_shaped, parts))
        for parts in launches
    ]


def clearing() -> str:
    """The kernel that zeroes the keys between passes, likewise."""
    return source.header("hardware") + source.header("clear")


def compile_for(*jobs: Job) -> list[bytes]:
    """The machine code for the jobs' `arch`, which need not be present."""
    return [nvrtc.cubin(text, str(jobs[0].arch), "a kernel") for text in sources(*jobs)]


def _shaped(part: Part) -> source.Shaped:
    kernel = part.each.kernel
    return kernel, shapes.unroll(part.job, kernel.tiling, kernel.gathers)


def _threads(part: Part) -> int:
    return source.threads(*_shaped(part))


def _launched(parts: Sequence[Part]) -> int:
    """A block's threads, without the warps that would lie past the end of a row."""
    (kernel, unroll), threads = _shaped(parts[0]), _threads(parts[0])
    if len(parts) > 1 or not source.has_partial_warps(kernel):
        return threads
    return min(threads, 32 * -(-parts[0].planned.size[2] // (32 * unroll * kernel.tiling.chunk)))


@functools.cache
def _function(threads: int, shaped: tuple[source.Shaped, ...], device: torch.device) -> Any:
    first = shaped[0][0]
    return driver.load(source.preamble(first), source.body(threads, *shaped), first.name, device)


def sizes_of(part: Part, launched: int) -> bytes:
    """This is qg::Sizes."""
    job, planned, each = part
    steps = [(*o.strides, o.outer, o.itemsize) if o else (0,) * 5 for o in planned.operands]
    strides = [stride * itemsize for *own, itemsize in steps for stride in own]
    *divisors, blocks = page_sizes(job, planned)
    small = [*divisor(each.tiles[2]), *divisor(each.tiles[1]), each.blocks, planned.keys_meet]
    small += [*itertools.chain(*divisors), blocks, -(-(each.blocks << 32) // launched) % (1 << 32)]
    return struct.pack(f"={len(strides) + 2}q{len(small)}I", *strides, *planned.size[1:], *small)


def _launcher(*parts: Part) -> Run:
    job, kernel, threads = parts[0].job, parts[0].each.kernel, _launched(parts)
    blocks = sum(part.each.blocks for part in parts)
    kinds = ["Q" if operand else "f4x" for part in parts for operand in part.planned.operands]
    listed = source.arguments(kernel) - len(kernel.operands)
    launch = driver.launcher(
        _function(threads, tuple(map(_shaped, parts)), job.device),
        blocks,
        threads,
        struct.Struct("=" + "".join(kinds) + "Q" * listed),
        b"".join(sizes_of(part, blocks) for part in parts),
        job.device,
    )
    if isinstance(job.routing, Members):
        lists = len(job.source.operands)
        unused = [0] * (listed // lists - job.routing.count)
        return lambda operands: launch(
            *[0] * lists,
            *map(torch.Tensor.data_ptr, operands[lists:]),
            *[
                pointer
                for each in operands[:lists]
                for pointer in (*map(torch.Tensor.data_ptr, each), *unused)
            ],
        )
    if "f4x" not in kinds:
        return lambda operands: launch(*map(torch.Tensor.data_ptr, operands))
    return lambda operands: launch(*[v if isinstance(v, float) else v.data_ptr() for v in operands])


def _keys(count: int, must_be_zero: bool, device: torch.device) -> Callable[[], torch.Tensor]:
    allocate = allocator([Buffer((count,), (1,), torch.int32)], device)
    if not must_be_zero:
        return lambda: allocate()[0]
    blocks = -(-count // CLEAR_THREADS)
    launch = driver.launcher(
        _clear(device), blocks, CLEAR_THREADS, struct.Struct("=Q"), struct.pack("=Q", count), device
    )

    def zeros() -> torch.Tensor:
        [keys] = allocate()
        launch(keys.data_ptr())
        return keys

    return zeros


@functools.cache
def _clear(device: torch.device) -> Any:
    return driver.load(source.header("hardware"), source.header("clear"), "qgen_clear", device)
