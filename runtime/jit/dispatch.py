"""The interface of every kernel, and the one choice among a family's implementations."""

import contextlib
import contextvars
import functools
import logging
import pkgutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from qgen.runtime.core.archs import arch_of
from qgen.runtime.core.operand import Sizes
from qgen.runtime.jit import backends, cache, nvrtc

log = logging.getLogger("qgen")
if cache.is_set("QGEN_LOG"):
    log.addHandler(_handler := logging.StreamHandler())
    _handler.setFormatter(logging.Formatter("qgen: %(message)s"))
    log.setLevel(logging.INFO)

Run = Callable[..., None]
"""Takes a call's tensors, and launches."""
Launcher = Callable[[Sizes], Run]
"""It compiles nothing, and takes a few integer operations."""


@dataclass(frozen=True, kw_only=True)
class Problem:
    """One call with everything but its data. Each family adds its operands."""

    device: torch.device
    arch: str | None
    """Whose casts and instructions to use: the device's, unless the caller named another."""

    @property
    def target(self) -> str | None:
        """What to compile for. On the meta device that is `arch`, which need not be present."""
        return self.arch if self.device.type == "meta" else arch_of(self.device)


class Program(Protocol):
    """One kernel, for one architecture."""

    def compile(self) -> bytes:
        """Its machine code, through the cache."""


class Avoidable(str):
    """A reason that lies in a call's strides or sizes rather than its formats, and so is worth a warning."""


@dataclass(frozen=True)
class Impl:
    """One way to run a family. `home` names a module or an object that has these three methods itself.

    It is imported at its first use, so that an absent backend costs nothing.
    """

    backend: str
    home: str

    @functools.cached_property
    def code(self) -> Any:
        return pkgutil.resolve_name(self.home)

    def unsupported(self, problem: Problem) -> str | None:
        """Why it cannot run the problem, if it cannot."""
        return self.code.unsupported(problem)  # type: ignore[no-any-return]

    def programs(self, problem: Problem, *config: Any) -> list[Program]:
        """All that `bind` loads: enough for any number of tokens."""
        return self.code.programs(problem, *config)  # type: ignore[no-any-return]

    def bind(self, problem: Problem, *config: Any) -> Launcher:
        return self.code.bind(problem, *config)  # type: ignore[no-any-return]

    def __str__(self) -> str:
        return self.home.removeprefix("qgen.runtime.kernels.").replace(":", ".").removesuffix(".impl")


class Noted(NamedTuple):
    """What a call would have bound."""

    impl: Impl
    problem: Any

    def programs(self) -> list[Program]:
        return self.impl.programs(self.problem)


_noted = contextvars.ContextVar[list[Noted] | None]("noted", default=None)


@contextlib.contextmanager
def noting() -> Iterator[list[Noted]]:
    """Meanwhile nothing is compiled or run, and the list gains what would have been."""
    token = _noted.set(found := list[Noted]())
    try:
        yield found
    finally:
        _noted.reset(token)


def is_dry() -> bool:
    return _noted.get() is not None


def select(impls: Sequence[Impl], problem: Problem, backend: str | None = None) -> Iterator[Impl]:
    """Those that can run the problem, fastest first: of the named backend, or else of the target's."""
    backends.check(backend, problem.device)
    dry = is_dry()
    allowed = (
        (backend,) if backend else backends.preference(problem.target if dry else arch_of(problem.device))
    )
    reasons, found = list[tuple[Impl, str]](), False
    for impl in (each for each in impls if each.backend in allowed):
        missing = None if dry else backends.BACKENDS[impl.backend].unavailable(problem.device)
        if missing and arch_of(problem.device):  # a GPU is expected to have its compilers
            missing = Avoidable(missing)
        if reason := missing or impl.unsupported(problem):
            reasons.append((impl, reason))
            continue
        avoidable = dict.fromkeys(
            f"{each.backend}: {why}" for each, why in reasons if isinstance(why, Avoidable)
        )
        if avoidable and not (found or dry or backend):
            warn_once(
                f"qgen uses its slower {impl.backend} kernels on {problem.device} ({'; '.join(avoidable)})"
            )
        found = True
        yield impl
    if not found:
        nearest: list[str] = [why for _, why in reasons if isinstance(why, Avoidable)] or [
            why for _, why in reasons
        ]
        why = "; or ".join(dict.fromkeys(nearest)) or "it has no such kernel"
        raise ValueError(f"backend {backend!r} cannot run {problem}: {why}")


def bind(
    impls: Sequence[Impl],
    problem: Problem,
    backend: str | None,
    binder: Callable[[Impl, Any], Launcher] = Impl.bind,
) -> Launcher:
    """The first that `select` gives and that compiles. A family may bring its own way to bind one."""
    failure = None
    for impl in select(impls, problem, backend):
        if (noted := _noted.get()) is not None:
            noted.append(Noted(impl, problem))
            return nothing
        log.info("%s on %s: the %s backend", problem, problem.device, impl.backend)
        try:
            return binder(impl, problem)
        except nvrtc.CompileError as error:
            if backend:
                raise
            warn_once(f"qgen passes over its {impl} kernel: {(failure := error)}")
    raise failure or AssertionError


def nothing(sizes: Sizes) -> Run:
    return lambda *arguments: None


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=3)
