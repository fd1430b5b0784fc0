"""The backends: where each is the default, and why it may be unavailable. None knows a kernel family."""

import functools
import importlib.util
import os
import subprocess
from collections.abc import Callable
from typing import NamedTuple

import torch

from qgen.runtime.core.archs import arch_of, capability, features
from qgen.runtime.jit import cache, cxx, nvrtc


class Backend(NamedTuple):
    targets: Callable[[str | None], bool]
    """Whether it is a default on an architecture."""
    unavailable: Callable[[torch.device], str | None]
    """Why it cannot run on a device, if it cannot."""
    cannot_compile: Callable[[str | None], str | None] | None = None
    """Likewise for an architecture, or for any. A backend with no compiler has None."""


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _without_cuda(device: torch.device) -> str | None:
    if not features(arch_of(device)).ptx:
        return "it needs an NVIDIA GPU of sm80 or later"
    return None if cache.built_folders() else nvrtc.unavailable(arch_of(device))


def _without_triton(device: torch.device) -> str | None:
    arch = arch_of(device)
    if reason := triton_cannot_compile(None if interpreting() else arch):
        return reason
    if arch is None and not (interpreting() and device.type == "cpu"):
        return "it needs a GPU, or TRITON_INTERPRET=1 for Triton's interpreter on the CPU"
    return None


def _without_cpu(device: torch.device) -> str | None:
    if device.type != "cpu":
        return "it needs a tensor on the CPU"
    return None if cache.built_folders() else cxx.cannot_compile()


@functools.cache
def triton_cannot_compile(arch: str | None) -> str | None:
    """Asked beforehand, since LLVM ends the process where it does not know a GPU."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if not capability(arch):
        return "it needs gfx908 or later" if arch and int(arch[3:], 16) < 0x908 else None
    if not features(arch).ptx:
        return "it needs sm80 or later"
    import triton
    from triton.backends.nvidia.compiler import get_ptxas

    known = subprocess.run([get_ptxas(capability(arch)).path, "--help"], capture_output=True, text=True)
    if f"'sm_{capability(arch)}'" not in known.stdout:
        return f"Triton {triton.__version__} cannot compile for {arch}: upgrade Triton or torch"
    return None


BACKENDS = {
    "cuda": Backend(lambda arch: features(arch).ptx, _without_cuda, nvrtc.unavailable),
    "triton": Backend(
        lambda arch: features(arch).ptx or str(arch).startswith("gfx"), _without_triton, triton_cannot_compile
    ),
    "cpu": Backend(lambda arch: arch is None, _without_cpu, cxx.cannot_compile),
    "torch": Backend(lambda arch: True, lambda device: None),
}
"""Fastest first."""


def preference(arch: str | None) -> tuple[str, ...]:
    return tuple(name for name, backend in BACKENDS.items() if backend.targets(arch))


def default(device: torch.device) -> str:
    return next(name for name in preference(arch_of(device)) if not BACKENDS[name].unavailable(device))


def check(name: str | None, device: torch.device) -> None:
    """That a backend which a caller named exists, and runs there. The meta device runs nothing."""
    if name is None:
        return
    if not isinstance(name, str) or name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {name!r}")
    if device.type != "meta" and (reason := BACKENDS[name].unavailable(device)):
        raise ValueError(f"backend {name!r} cannot run on {device}: {reason}")
