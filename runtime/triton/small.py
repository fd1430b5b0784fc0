"""Compiling and launching the small kernels around a grouped matmul, which know no scheme."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.compiler import ASTSource

from qgen.runtime.devices import arch_of, capability, dependent_launch
from qgen.runtime.triton import binaries, compiler, matmul
from qgen.runtime.triton.backend import interpreting


class Small(NamedTuple):
    """Its last argument is `OVERLAPS`, and those whose names start with `aligned` are so to 16 bytes."""

    kernel: Any
    signature: tuple[Any, ...]
    constants: tuple[tuple[str, Any], ...]
    threads: int = 256

    def launcher(self, device: torch.device) -> Callable[..., None]:
        """It takes the number of programs, and then the kernel's arguments."""
        if interpreting():
            fixed = dict(self.constants) | {"OVERLAPS": False}
            return lambda programs, *arguments: self.kernel[(programs,)](*arguments, **fixed)
        binary, unused = _loaded(self, device, dependent_launch(device)), [None] * (len(self.constants) + 1)

        def launch(programs: int, *arguments: Any) -> None:
            with matmul.on(device):
                binary[programs, 1, 1](*arguments, *unused)

        return launch

    def compile_for(self, arch: str, overlaps: bool | None = None) -> Any:
        """That GPU need not be present."""
        overlaps = capability(arch) >= 90 if overlaps is None else overlaps
        fixed = dict(self.constants) | {"OVERLAPS": overlaps}
        types = dict(zip(self.kernel.arg_names, (*self.signature, *["constexpr"] * len(fixed)), strict=True))
        hints = {
            (i,): [["tt.divisibility", 16]] for i, name in enumerate(types) if name.startswith("aligned")
        }
        options = compiler.options(self.threads, arch, overlaps)
        return binaries.binary(
            ASTSource(self.kernel, types, fixed, hints), arch, options, self.kernel.__name__
        )


@functools.cache
def _loaded(small: Small, device: torch.device, overlaps: bool) -> Any:
    binary = small.compile_for(str(arch_of(device)), overlaps)
    with torch.cuda.device(device):
        binary[1, 1, 1]  # loads it on this device
    return binary


def pointer(tensor: Tensor, items: torch.dtype | None = None) -> Any:
    return tensor.detach().view(items or tensor.dtype) if interpreting() else tensor.data_ptr()
