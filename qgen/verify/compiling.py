"""Compiling schemes for GPUs that need not be present."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from qgen.compiler.named import Named
from qgen.dsl.ir.levels import COLUMN, ELEMENT
from qgen.runtime.core.archs import as_option
from qgen.runtime.core.producer import Producer
from qgen.runtime.core.scheme import Scheme, Variant
from qgen.runtime.core.tensor import empty
from qgen.runtime.jit import backends
from qgen.runtime.jit.backends import BACKENDS
from qgen.runtime.jit.dispatch import Noted
from qgen.runtime.ops import launchers
from qgen.runtime.ops.convert import dequantize, quantize
from qgen.runtime.ops.fused import fused_quantize
from qgen.verify import samples, workers

SHAPE = (4096, 4096)


@dataclass(frozen=True)
class Target:
    backend: str
    arch: str

    def __str__(self) -> str:
        return f"{self.backend} for {self.arch}"


def targets(archs: Iterable[str]) -> list[Target]:
    """Each architecture with each backend that has kernels for it."""
    return [
        Target(name, arch)
        for arch in archs
        for name in backends.preference(as_option(arch))
        if BACKENDS[name].cannot_compile
    ]


def listed(targets: Iterable[Target]) -> str:
    """Such as "cuda for sm80, sm90 and triton for gfx942"."""
    archs: dict[str, list[str]] = {}
    for target in targets:
        archs.setdefault(target.backend, []).append(target.arch)
    return " and ".join(f"{backend} for {', '.join(names)}" for backend, names in archs.items())


def cannot_compile(backend: str) -> str | None:
    """Why `backend` cannot compile here, if it cannot."""
    ask = BACKENDS[backend].cannot_compile
    return ask(None) if ask else None


def required_inputs(variant: Variant, device: torch.device | None = None) -> dict[str, Any]:
    """A stand-in for each argument that has no default."""
    return {each.name: samples.stand_in(each, device) for each in variant.required}


def stand_ins(producer: Producer, like: torch.Tensor) -> dict[str, Any]:
    """All the inputs from which it makes values like these: tensors in their dtype, and numbers."""
    by_level = {ELEMENT: torch.empty_like(like), COLUMN: like.new_empty(like.shape[-1])}
    others = {each.name: by_level.get(each.level, 1.0) for each in producer.inputs[1 + producer.gated :]}
    return {"x": torch.cat([like] * (1 + producer.gated), -1), **others}


def dry_run(
    scheme: Scheme,
    op: str | Producer,
    target: Target,
    shape: Sequence[int] = SHAPE,
    dtype: torch.dtype = torch.bfloat16,
    layout: str = "row_major",
) -> Noted:
    """What "quantize", "dequantize" or a producer with all its inputs would run, for values of `shape`."""
    options: dict[str, Any] = {"backend": target.backend, "arch": as_option(target.arch)}
    with launchers.dry_run() as noted:
        x, given = torch.empty(shape, dtype=dtype), required_inputs(scheme.on(target.arch))
        if isinstance(op, Producer):
            given |= stand_ins(op, x)
            fused_quantize(producer=op, scheme=scheme, scale_layout=layout, **options, **given)
        elif op == "quantize":
            quantize(x, scheme, scale_layout=layout, **options, **given)
        else:
            dequantize(empty(scheme, shape, scale_layout=layout, arch=options["arch"]), dtype, **options)
    return noted[0]


def failures(tasks: Sequence[tuple[Named, Target]], jobs: int | None = None) -> Iterator[str | None]:
    """Compiles each task's quantizer and dequantizer in parallel, and yields what went wrong, or None."""
    for result in workers.each(_compile, tasks, jobs):
        yield f"the compiler crashed: {result.last_words}" if isinstance(result, workers.Crash) else result


def _compile(task: tuple[Named, Target]) -> str | None:
    named, target = task
    scheme = _built(named)
    for op in ("quantize", "dequantize") if scheme.on(target.arch).quantizer else ("dequantize",):
        try:
            for program in dry_run(scheme, op, target).programs():
                program.compile()
        except Exception as error:
            return f"{op}: {summary(error)}"
    return None


@functools.cache
def _built(named: Named) -> Scheme:
    """From the spec, since a built-in's generated package may be the stale one that a build replaces."""
    from qgen.compiler.build import build_scheme

    return build_scheme(named.lowered())


def summary(error: BaseException) -> str:
    """Triton wraps the cause in one error for each function that it was compiling."""
    while error.__cause__:
        error = error.__cause__
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: " + "\n".join(
        lines if len(lines) < 9 else [*lines[:4], "...", *lines[-4:]]
    )
