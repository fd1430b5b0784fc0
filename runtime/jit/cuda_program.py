"""A CUDA kernel: its source, its machine code, and the function that launches it."""

import ctypes
import functools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from qgen.runtime.jit import driver, headers, nvrtc


@dataclass(frozen=True, kw_only=True)
class CudaProgram:
    name: str
    includes: tuple[Path, ...]
    declarations: str
    """They end in `Kernel`, a type with `Arguments` and a static `run` that takes them."""
    arguments: Any
    """The ctypes twin of those."""
    threads: int
    resident_blocks: int = 1
    """So many must fit a multiprocessor, which bounds the registers."""
    shared_bytes: int = 0
    arch: str | None
    specific: bool = False
    """It uses instructions that later architectures lack."""
    software_casts: bool = False

    @property
    def source(self) -> str:
        """A file that stands alone."""
        return f"""{"#define QG_SOFTWARE_CASTS" * self.software_casts}
{headers.joined(self.includes)}
namespace qg {{

{self.declarations}

static_assert(sizeof(Kernel::Arguments) == {ctypes.sizeof(self.arguments)}, "the host fills another struct");

}}  // namespace qg

extern "C" __global__ void __launch_bounds__({self.threads}, {self.resident_blocks})
{self.name}(const __grid_constant__ qg::Kernel::Arguments arguments) {{ qg::Kernel::run(arguments); }}
""".lstrip()

    @property
    def options(self) -> tuple[str, ...]:
        return nvrtc.options_for(str(self.arch), self.specific)

    def compile(self) -> bytes:
        return nvrtc.cubin(self.source, str(self.arch), self.name, self.specific)


@functools.cache
def load(program: CudaProgram, device: torch.device) -> driver.Function:
    return driver.Function(program.compile(), program.name, program.threads, program.shared_bytes, device)


def load_all(programs: Iterable[CudaProgram], device: torch.device) -> list[driver.Function]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda program: load(program, device), programs))
