"""The backends, and the choice among them."""

import functools
import importlib
import logging
import warnings
from typing import Protocol, cast

import torch

from qgen.runtime import cache, rehearsal
from qgen.runtime.devices import arch_of, capability
from qgen.runtime.job import Job, Run

log = logging.getLogger("qgen")
if cache.is_set("QGEN_LOG"):
    log.addHandler(_handler := logging.StreamHandler())
    _handler.setFormatter(logging.Formatter("qgen: %(message)s"))
    log.setLevel(logging.INFO)

MODULES = {
    "cuda": "qgen.runtime.cuda.backend",
    "triton": "qgen.runtime.triton.backend",
    "torch": "qgen.runtime.reference.backend",
}


class Backend(Protocol):
    def obstacle(self, device: torch.device) -> str | None:
        """Why this backend cannot run on `device`, if it cannot."""

    def prepare(self, *jobs: Job) -> Run:
        """Compile what the jobs need. Two that do not touch each other's memory may share a launch."""


class Compiler(Backend, Protocol):
    """A backend with kernels."""

    def sources(self, job: Job) -> list[str]:
        """Files that stand alone, and together hold the job's kernels."""

    def compile_for(self, *jobs: Job) -> list[bytes]:
        """Each launch's machine code for the jobs' `arch`, which need not be present."""


def load(name: str) -> Backend:
    if not isinstance(name, str) or name not in MODULES:
        raise ValueError(f"backend must be one of {', '.join(MODULES)}, not {name!r}")
    return cast(Backend, importlib.import_module(MODULES[name]))


def preference(arch: str | None) -> tuple[str, ...]:
    """The backends for an architecture, fastest first."""
    if capability(arch) >= 80:
        return ("cuda", "triton", "torch")
    return ("triton", "torch") if arch and arch.startswith("gfx") else ("torch",)


@functools.cache
def default(device: torch.device, without: str | None = None) -> str:
    """`without` names a backend that lacks the op."""
    passed_over = []
    for name in (each for each in preference(arch_of(device)) if each != without):
        if (obstacle := load(name).obstacle(device)) is None:
            break
        passed_over.append(f"{name}: {obstacle}")
    if passed_over:
        warn_once(f"qgen uses its slower {name} backend on {device} ({'; '.join(passed_over)})")
    return name


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=3)


def report(what: str, name: str | None, device: torch.device) -> None:
    """Once for each kind of call."""
    log.info("%s on %s: the %s backend", what, device, name or default(device))


def choose(name: str | None, device: torch.device) -> Backend:
    if rehearsal.is_on():
        return rehearsal.Backend()
    backend = load(default(device) if name is None else name)
    if obstacle := backend.obstacle(device):
        raise ValueError(f"backend {name!r} cannot run on {device}: {obstacle}")
    return backend
