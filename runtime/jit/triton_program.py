"""A Triton kernel, compiled or interpreted.

Its arguments' types and alignments are stated rather than inferred from each call, as Triton would: no size
or stride can then cause another compile, and absent GPUs are compiled for in the same way.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from triton.compiler import ASTSource

from qgen.runtime.core.archs import features
from qgen.runtime.jit import backends, triton_cache
from qgen.runtime.jit.dispatch import Problem, Run

ITEMS = {
    "*i8": torch.int8,
    "*i16": torch.int16,
    "*i32": torch.int32,
    "*i64": torch.int64,
    "*fp32": torch.float32,
}


@dataclass(frozen=True)
class Scalar:
    """The type of an argument, or of a member of a tuple of them, and what it is a multiple of."""

    type: str
    multiple: int = 1


I32, I64 = Scalar("i32"), Scalar("i64")


def pointer(itemsize: int, alignment: int = 1) -> Scalar:
    return Scalar(f"*i{8 * itemsize}", alignment)


def addresses() -> Callable[[torch.Tensor], Any]:
    """Gives what a launch takes for a tensor. It takes 0 for one that is absent."""
    return torch.Tensor.detach if backends.interpreting() else torch.Tensor.data_ptr


def target_of(problem: Problem) -> str | None:
    """None for the interpreter."""
    return None if backends.interpreting() and problem.device.type != "meta" else problem.target


@dataclass(frozen=True, eq=False)
class TritonProgram:
    name: str
    kernel: Any
    arguments: dict[str, Any]
    """Scalars, and tuples of them, by the names of the kernel's first parameters."""
    constants: dict[str, Any]
    """The others. Each generated function is one of its own, or its source would not count in the cache."""
    arch: str | None
    threads: int
    dependent_launch: bool
    extra: tuple[tuple[str, Any], ...] = ()

    @property
    def options(self) -> dict[str, Any]:
        exact = {
            "num_warps": max(1, self.threads // features(self.arch).warp_size),
            "enable_fp_fusion": False,
        }
        nvidia = {"enable_reflect_ftz": False, "launch_pdl": self.dependent_launch}
        return exact | (nvidia if features(self.arch).ptx else {}) | dict(self.extra)

    def binary(self) -> Any:
        assert [*self.arguments, *self.constants] == self.kernel.arg_names, self.kernel.arg_names
        signature = {name: _mapped(lambda each: each.type, own) for name, own in self.arguments.items()}
        signature |= dict.fromkeys(self.constants, "constexpr")
        leaves = _leaves(tuple(self.arguments.values()), ())
        hints = {path: [["tt.divisibility", each.multiple]] for path, each in leaves if each.multiple > 1}
        source = ASTSource(self.kernel, signature, self.constants, hints)
        return triton_cache.binary(source, str(self.arch), self.options, self.name)

    def compile(self) -> bytes:
        return bytes(self.binary().kernel)

    @functools.cache  # noqa: B019 - programs are cached for the life of the process too
    def load(self, device: torch.device) -> Run:
        """The result takes the number of programs, and then the arguments."""
        if self.arch is None:
            return self._interpret
        binary, constants = self.binary(), [None] * len(self.constants)
        with torch.cuda.device(device):
            binary[1, 1, 1]  # loads it on this device

        def launch(programs: int, *arguments: Any) -> None:
            with torch.cuda.device(device):
                binary[programs, 1, 1](*arguments, *constants)

        return launch

    def _interpret(self, programs: int, *arguments: Any) -> None:
        import numpy as np

        with np.errstate(all="ignore"):
            typed = _mapped(_typed, tuple(self.arguments.values()), arguments)
            self.kernel[(programs,)](*typed, **self.constants)


def _mapped(function: Callable[..., Any], types: Any, *values: Any) -> Any:
    if isinstance(types, Scalar):
        return function(types, *values)
    members = [_mapped(function, *each) for each in zip(types, *values, strict=True)]
    return getattr(types, "_make", tuple)(members)


def _leaves(types: Any, path: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Scalar]]:
    if isinstance(types, Scalar):
        yield path, types
    for place, member in enumerate(() if isinstance(types, Scalar) else types):
        yield from _leaves(member, (*path, place))


def _typed(scalar: Scalar, value: Any) -> Any:
    """The interpreter takes a pointer's type from its tensor."""
    if (items := ITEMS.get(scalar.type)) is None:
        return value
    if not isinstance(value, torch.Tensor):
        return torch.zeros(1, dtype=items)
    offset = value.storage_offset() * value.element_size() // items.itemsize
    return value.new_empty(0, dtype=items).set_(value.untyped_storage(), offset, (1,), (1,))
