"""Compiling schemes for GPUs that need not be present."""

import functools
import importlib.util
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch

from qgen.dsl.levels import COLUMN, ELEMENT
from qgen.runtime import backends, calls, fused
from qgen.runtime.cuda import nvrtc
from qgen.runtime.job import Job
from qgen.runtime.producer import Producer
from qgen.runtime.scheme import Scheme, Variant
from qgen.runtime.tensor import empty
from qgen.verify import workers
from qgen.verify.named import Named

SHAPE = (4096, 4096)


@dataclass(frozen=True)
class Target:
    backend: str
    arch: str

    def __str__(self) -> str:
        return f"{self.backend} for {self.arch}"


def targets(archs: Iterable[str]) -> list[Target]:
    """Each architecture with each backend that has kernels for it."""
    return [Target(name, arch) for arch in archs for name in backends.preference(arch) if name != "torch"]


def listed(targets: Iterable[Target]) -> str:
    """Such as "cuda for sm80, sm90 and triton for gfx942"."""
    archs: dict[str, list[str]] = {}
    for target in targets:
        archs.setdefault(target.backend, []).append(target.arch)
    return " and ".join(f"{backend} for {', '.join(names)}" for backend, names in archs.items())


def obstacle(backend: str) -> str | None:
    """Why `backend` cannot compile here, if it cannot."""
    if backend == "cuda":
        return nvrtc.obstacle()
    return None if importlib.util.find_spec("triton") else "Triton is not installed"


def compiler(backend: str) -> backends.Compiler:
    return cast(backends.Compiler, backends.load(backend))


def required_inputs(variant: Variant) -> dict[str, Any]:
    """A stand-in for each input that has no default."""
    return {declared.name: 1.0 for declared in variant.inputs if declared.default is None}


def job_of(
    scheme: Scheme,
    op: str,
    arch: str,
    shape: Sequence[int] = SHAPE,
    dtype: torch.dtype = torch.bfloat16,
    layout: str = "row_major",
) -> Job:
    """What a call of `op`, "quantize" or "dequantize", would run on `arch`."""
    if op == "dequantize":
        q = empty(scheme, shape, scale_layout=layout, device="meta", arch=arch)
        return calls.dequantizing(q, dtype, arch).job
    x = torch.empty(shape, dtype=dtype, device="meta")
    return calls.quantizing(x, scheme, dtype, layout, arch, given=required_inputs(scheme.on(arch))).job


def fused_job_of(
    producer: Producer, scheme: Scheme, arch: str, shape: Sequence[int], dtype: torch.dtype, layout: str
) -> Job:
    """With every input of the producer given, and values of `shape`."""
    values = torch.empty(shape, dtype=dtype, device="meta")
    stand_ins = {ELEMENT: values, COLUMN: values.new_empty(shape[-1])}
    given = {each.name: stand_ins.get(each.level, 1.0) for each in producer.inputs[1 + producer.gated :]}
    x = torch.cat([values] * (1 + producer.gated), -1)
    return fused.producing(
        x, producer, scheme, layout, arch, given=required_inputs(scheme.on(arch)) | given
    ).job


def failures(tasks: Sequence[tuple[Named, Target]], jobs: int | None = None) -> Iterator[str | None]:
    """Compiles each task's quantizer and dequantizer in parallel, and yields what went wrong, or None."""
    for result in workers.each(_compile, tasks, jobs):
        yield f"the compiler crashed: {result.last_words}" if isinstance(result, workers.Crash) else result


def _compile(task: tuple[Named, Target]) -> str | None:
    named, target = task
    scheme = _built(named)
    for op in ("quantize", "dequantize") if scheme.on(target.arch).quantizer else ("dequantize",):
        try:
            compiler(target.backend).compile_for(job_of(scheme, op, target.arch))
        except Exception as error:
            return f"{op}: {summary(error)}"
    return None


@functools.cache
def _built(named: Named) -> Scheme:
    """From the spec, since a built-in's generated package may be the stale one that a build replaces."""
    from qgen.build import build_and_import

    built: Scheme = build_and_import(named.lowered()).SCHEME
    return built


def summary(error: BaseException) -> str:
    """Triton wraps the cause in one error for each function that it was compiling."""
    while error.__cause__:
        error = error.__cause__
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: " + "\n".join(
        lines if len(lines) < 9 else [*lines[:4], "...", *lines[-4:]]
    )
