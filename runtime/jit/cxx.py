"""Kernels for the CPU: compiling C++ with the machine's compiler, and running it on torch's threads."""

import ctypes
import functools
import os
import platform
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from qgen.runtime.jit import cache, headers
from qgen.runtime.jit.nvrtc import CompileError

OPTIONS = (
    "-std=c++17", "-O2", "-ftree-vectorize", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing",
    "-fPIC", "-fvisibility=hidden", "-shared", "-pipe", "-w",
)  # fmt: skip
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
INSTRUCTIONS = {"AVX2": _AVX2, "AVX512": (*_AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq")}
"""By what torch finds the CPU to have. They are part of a kernel's key, so a shared cache is safe."""
TASK_VALUES = 1 << 15
"""A thread takes about so many values at a time, and fewer are not worth a second thread."""
ENTRY = """
extern "C" __attribute__((visibility("default"))) void entry(qg::Kernel::Arguments* call) {
  qg::Kernel::run(*call);
}
"""

_owner = os.getpid()


def compiler() -> str | None:
    chosen = os.environ.get("QGEN_CXX")
    return next(filter(None, map(shutil.which, [chosen] if chosen else ["c++", "g++", "clang++"])), None)


def cannot_compile(arch: str | None = None) -> str | None:
    if os.name != "posix" or platform.machine() not in ("x86_64", "aarch64", "arm64"):
        return "it needs Linux or macOS, on x86-64 or ARM64"
    if compiler():
        return None
    if chosen := os.environ.get("QGEN_CXX"):
        return f"QGEN_CXX names {chosen}, which is not found"
    return "it needs a C++ compiler: install g++ or clang++, and it is many times faster than torch"


def instructions() -> str:
    return torch.backends.cpu.get_cpu_capability()


def options() -> tuple[str, ...]:
    return *OPTIONS, *INSTRUCTIONS.get(instructions(), ())


def threads() -> int:
    """A fork has lost the threads of its parent's pool, and would wait for them for ever."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(torch.get_num_threads(), usable) if os.getpid() == _owner and _parallel() else 1


@functools.cache
def _parallel() -> Any:
    """The OpenMP runtime that torch runs on. A pool of our own would fight its spinning threads."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


@dataclass(frozen=True)
class CpuProgram:
    includes: tuple[Path, ...]
    kernel: str
    """A type that has `Arguments`, which start with a `Queue`, and `run`."""
    arguments: Any

    @functools.cached_property
    def source(self) -> str:
        return f"{headers.joined(self.includes)}namespace qg {{ using Kernel = {self.kernel}; }}\n{ENTRY}"

    def compile(self) -> bytes:
        flags, system = options(), (platform.system(), platform.machine(), *platform.libc_ver())
        key = cache.digest(self.source, *flags, *system)
        return cache.cached(key, lambda: compile_source(self.source, flags), "a kernel for the CPU")

    def load(self) -> Any:
        return _entry(self)

    def launch(self, arguments: Any, tasks: int, values: int) -> None:
        """Each task has about so many `values`."""
        queue, entry, address = arguments.queue, _entry(self), ctypes.byref(arguments)
        queue.count, queue.few = tasks, max(1, TASK_VALUES // values)
        if tasks > queue.few and (count := threads()) > 1:
            _parallel()(entry, address, count, 0)
        else:
            entry(address)
        if queue.failed:
            raise MemoryError("a kernel could not allocate its tile")


def compile_source(source: str, flags: tuple[str, ...]) -> bytes:
    if not (program := compiler()):
        raise CompileError(f"a kernel for the CPU is not in QGEN_KERNELS, and {cannot_compile()}")
    with tempfile.TemporaryDirectory() as folder:
        command = [program, *flags, "-x", "c++", "-", "-o", library := os.path.join(folder, "kernel.so")]
        done = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise CompileError(f"{program} could not compile a kernel:\n{done.stderr[:3000]}")
        return Path(library).read_bytes()


@functools.cache
def _entry(program: CpuProgram) -> Any:
    binary = program.compile()
    with tempfile.NamedTemporaryFile(suffix=".so", prefix=cache.digest(program.source)[:16]) as file:
        file.write(binary)
        file.flush()
        try:
            return ctypes.CDLL(file.name).entry
        except OSError as error:
            raise CompileError(f"a compiled kernel cannot be loaded: {error}") from None
