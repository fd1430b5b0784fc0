"""A stand-in for the CUDA driver that compiles kernels with the host's C++ compiler and runs them there."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

from qgen.runtime.jit import cache, cuda_program, driver, headers
from qgen.runtime.jit.backends import BACKENDS
from qgen.runtime.kernels.common.cuda import traits

HERE = Path(__file__).parent
COMPILE = (
    "g++",
    "-std=c++17",
    "-fPIC",
    "-w",
    "-pipe",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fno-exceptions",
    "-fno-use-linker-plugin",
)
# Static data must stay within its own kernel's library, and the machine reports what the sanitizers find.
KERNEL_OPTIONS = (
    "-O0",
    "-fvisibility=hidden",
    "-fno-gnu-unique",
    "-nostdlib",
    "-fsanitize=alignment,bounds",
    "-fsanitize-undefined-trap-on-error",  # compiles faster than calls to handlers
)
DEADLOCKED, TRAPPED = -1, -2
if "libasan" in os.environ.get("LD_PRELOAD", ""):  # the threads' stacks are not ones that it can follow
    KERNEL_OPTIONS += ("-fsanitize=address", "--param=asan-stack=0", "--param=asan-globals=0")


def _path(text, options, suffix):
    return cache.folder() / "host" / f"{cache.digest(text, *COMPILE, *options)}{suffix}"


def _compile(path, *arguments, text=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        done = subprocess.run([*COMPILE, *arguments, "-o", draft], input=text, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr[:4000]
        draft.replace(path)


def _precompiled(text, options):
    header = _path(text, options, ".h")
    if not (compiled := header.with_suffix(".h.gch")).exists():
        cache.write_atomically(header, text.encode())
        _compile(compiled, *options, "-x", "c++-header", header)
    return header


def _library(text, options, mode=ctypes.RTLD_LOCAL, common=""):
    """`common` is a start of the text that many others have, and is parsed once for all of them."""
    path = _path(text, options, ".so")
    if not path.exists():
        included = ("-include", _precompiled(common, options)) if common else ()
        _compile(path, *options, *included, "-shared", "-x", "c++", "-", text=text.removeprefix(common))
    return ctypes.CDLL(str(path), mode)


@functools.cache
def _machine():
    return _library(_read("machine.cpp"), ("-O2", "-U_FORTIFY_SOURCE"), ctypes.RTLD_GLOBAL)


def _read(name):
    return (HERE / name).read_text()


def _for_the_host(text):
    stand_ins = {"hardware.cuh": _read("shim.h"), "ampere.cuh": _read("hopper.h"), "hopper.cuh": ""}
    for header, stand_in in stand_ins.items():
        text = text.replace(headers.body((traits.FOLDER / header).read_text()), stand_in)
    return text


class Function:
    """Stands in for the driver's."""

    def __init__(self, program):
        _machine()
        text, options, self.threads = program.source, KERNEL_OPTIONS, program.threads
        self.waits = program.shared_bytes > 0
        if self.waits:
            text, options = (
                f"#define SHARED_BYTES {program.shared_bytes}\n{text}",
                (*options, "-fno-threadsafe-statics"),
            )
        template = headers.joined(program.includes[:1]).strip()
        common = "" if self.waits else text[: text.index(template) + len(template)]
        text += f"""
extern "C" __attribute__((visibility("default")))
void entry(const qg::Kernel::Arguments* arguments) {{ {program.name}(*arguments); }}
"""
        self._compile = functools.partial(
            _library, _for_the_host(text), options, common=_for_the_host(common)
        )

    @functools.cached_property
    def entry(self):
        """Most of the kernels that a call loads are for other sizes, and never run."""
        return self._compile().entry

    def launcher(self, cluster=0):
        def launch(blocks, arguments):
            room = ctypes.create_string_buffer(ctypes.sizeof(arguments) + 64)
            aligned = ctypes.byref(room, -ctypes.addressof(room) % 64)
            ctypes.memmove(aligned, ctypes.byref(arguments), ctypes.sizeof(arguments))
            run = _machine().launch_clusters if self.waits else _machine().launch
            faults = run(self.entry, blocks, self.threads, aligned, cluster or 1)
            assert faults != DEADLOCKED, "a deadlock"
            assert faults != TRAPPED, "a misaligned access, an index out of bounds or a failed assertion"
            assert not faults, f"{faults} divergent barriers"

        return launch

    def resident_clusters(self, cluster):
        return 4 // (cluster or 1)


class TensorMaps:
    def __init__(self, rows, columns, pitch, box, index):
        self.shape = rows, columns, pitch, *box

    def __getitem__(self, address):
        _, _, pitch, box_rows, box_columns = self.shape
        assert address % 16 == pitch % 16 == 0 and box_rows <= 256 and box_columns in driver.SWIZZLES
        return headers.TensorMap(address, *self.shape)


def install():
    """From now on the "cuda" backend runs CPU tensors, and only those."""
    cuda_program.load = functools.cache(lambda program, device: Function(program))
    driver.TensorMaps, driver.processors = TensorMaps, lambda device: 4
    driver.bandwidth = lambda device: 3.1e6
    BACKENDS["cuda"] = BACKENDS["cuda"]._replace(unavailable=lambda device: None)
