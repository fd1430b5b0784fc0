"""A stand-in for the CUDA driver that compiles kernels with the host's C++ compiler and runs them there."""

import ctypes
import functools
import os
import struct
import subprocess
import tempfile
from pathlib import Path

from qgen.runtime import cache
from qgen.runtime.cuda import driver, source

HERE = Path(__file__).parent
COMPILE = (
    "g++",
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-w",
    "-pipe",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fno-exceptions",
)
# Static data must stay within its own kernel's library, and the machine reports what the sanitizers find.
KERNEL_OPTIONS = ("-O0", "-fvisibility=hidden", "-fsanitize=alignment,bounds", "-fno-gnu-unique", "-nostdlib")
if "libasan" in os.environ.get("LD_PRELOAD", ""):  # the threads' stacks are not ones that it can follow
    KERNEL_OPTIONS += ("-fsanitize=address", "--param=asan-stack=0", "--param=asan-globals=0")


def _library(text, options, mode=ctypes.RTLD_LOCAL):
    path = cache.folder() / "host" / f"{cache.digest(text, *COMPILE, *options)}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, "kernel.so")
            command = [*COMPILE, *options, "-o", draft, "-x", "c++", "-"]
            done = subprocess.run(command, input=text, text=True, capture_output=True)
            assert done.returncode == 0, done.stderr[:4000]
            draft.replace(path)
    return ctypes.CDLL(str(path), mode)


@functools.cache
def _machine():
    return _library((HERE / "machine.cpp").read_text(), ("-O2", "-U_FORTIFY_SOURCE"), ctypes.RTLD_GLOBAL)


def _load(preamble, body, name, device, options=KERNEL_OPTIONS):
    _machine()
    entry = f"""
template <class A> void call(void (*kernel)(A), const void* a) {{ kernel(*static_cast<const A*>(a)); }}
extern "C" __attribute__((visibility("default"))) void entry(const void* a) {{ call({name}, a); }}
"""
    shim = preamble.replace(source.header("hardware"), (HERE / "shim.h").read_text())
    return _library(shim + body + entry, options).entry


def _load_hopper(preamble, body, name, device, shared_bytes):
    shim = f"#define SHARED_BYTES {shared_bytes}\n{(HERE / 'hopper.h').read_text()}"
    body = body.replace(source.header("hopper"), shim)
    return _load(preamble, body, name, device, (*KERNEL_OPTIONS, "-fno-threadsafe-statics"))


def _tensor_map(address, rows, columns, pitch, box, index):
    assert address % 16 == pitch % 16 == 0 and box[0] <= 256 and box[1] in driver.SWIZZLES
    return struct.pack("=6Q80x", address, rows, columns, pitch, *box)


def _launcher(function, blocks, threads, changing, fixed, device, shared_bytes=0, cluster=0):
    def launch(*values):
        data = changing.pack(*values) + fixed
        room = ctypes.create_string_buffer(len(data) + 512)
        argument = ctypes.byref(room, -ctypes.addressof(room) % 64)
        ctypes.memmove(argument, data, len(data))
        run = _machine().launch_clusters if cluster else _machine().launch
        faults = run(function, blocks, threads, argument, cluster)
        assert faults >= 0, "a deadlock"
        assert not faults, f"{faults} misaligned accesses, indices out of bounds or divergent barriers"

    return launch


def install():
    """From now on the "cuda" backend runs CPU tensors, and only those."""
    driver.load, driver.load_hopper, driver.launcher = _load, _load_hopper, _launcher
    driver.tensor_map, driver.obstacle = _tensor_map, lambda device: None
    driver.processors = lambda device: 4
    driver.resident_clusters = lambda function, threads, shared_bytes, cluster, index: 4 // cluster
