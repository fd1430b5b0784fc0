"""Compiling CUDA source with NVRTC, which needs neither a toolkit nor a GPU."""

import functools
import logging
from typing import Any

from qgen.runtime import cache
from qgen.runtime.devices import capability

log = logging.getLogger("qgen")

OPTIONS = ("--std=c++17", "--fmad=false")


class CompileError(RuntimeError):
    pass


@functools.cache
def obstacle() -> str | None:
    try:
        version()
    except (ImportError, OSError, RuntimeError) as error:
        return f"NVRTC is not available ({error}); a CUDA build of torch brings it"
    return None


@functools.cache
def version() -> str:
    from cuda.bindings import nvrtc

    return "{}.{}".format(*_result(nvrtc.nvrtcVersion()))


def cubin(source: str, arch: str, name: str, specific: bool = False) -> bytes:
    """`specific` allows the instructions that later architectures lack."""
    options = (*OPTIONS, f"--gpu-architecture=sm_{capability(arch)}{'a' * specific}")
    return cache.cached(cache.digest(source, version(), *options), lambda: _compile(source, options, name))


def _compile(source: str, options: tuple[str, ...], name: str) -> bytes:
    from cuda.bindings import nvrtc

    log.info("compiling %s with NVRTC %s", name, options[-1])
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
