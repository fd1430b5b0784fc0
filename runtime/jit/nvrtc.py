"""Compiling CUDA source with NVRTC, which needs neither a toolkit nor a GPU."""

import functools
from typing import Any

from qgen.runtime.core.archs import capability
from qgen.runtime.jit import cache

OPTIONS = ("--std=c++17", "--fmad=false")


class CompileError(RuntimeError):
    pass


@functools.cache
def unavailable(arch: str | None = None) -> str | None:
    try:
        from cuda.bindings import nvrtc

        [known] = _result(nvrtc.nvrtcGetSupportedArchs())
    except (ImportError, OSError, RuntimeError) as error:
        return f"NVRTC is not available ({error}); a CUDA build of torch brings it"
    if arch and capability(arch) not in known:
        return f"NVRTC {version()} cannot compile for {arch}: upgrade torch to a build with a later CUDA"
    return None


@functools.cache
def version() -> str:
    from cuda.bindings import nvrtc

    return "{}.{}".format(*_result(nvrtc.nvrtcVersion()))


def options_for(arch: str, specific: bool = False) -> tuple[str, ...]:
    """nvcc takes them too. `specific` allows the instructions that later architectures lack."""
    return *OPTIONS, f"--gpu-architecture=sm_{capability(arch)}{'a' * specific}"


def built_key(source: str, options: tuple[str, ...]) -> str:
    """That of a kernel built ahead of time, whose compiler need not be present where it runs."""
    return cache.digest(source, *options)


def cubin(source: str, arch: str, name: str, specific: bool = False) -> bytes:
    options, what = options_for(arch, specific), f"{name} in CUDA for {arch}"
    if found := cache.built(built_key(source, options)):
        return found
    if reason := unavailable(arch):
        cache.check_may_compile(what)
        raise CompileError(f"{what} is not in QGEN_KERNELS, and {reason}")
    return cache.cached(
        cache.digest(source, version(), *options), lambda: compile_source(source, options, name), what
    )


def compile_source(source: str, options: tuple[str, ...], name: str) -> bytes:
    from cuda.bindings import nvrtc

    [program] = _result(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        [status] = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status:
            text = bytearray(*_result(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, text)
            raise CompileError(
                f"NVRTC could not compile {name}:\n{text.decode(errors='replace').rstrip(chr(0))}"
            )
        binary = bytearray(*_result(nvrtc.nvrtcGetCUBINSize(program)))
        _result(nvrtc.nvrtcGetCUBIN(program, binary))
        return bytes(binary)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _result(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if returned[0]:
        raise CompileError(f"NVRTC failed with {returned[0].name}")
    return returned[1:]
