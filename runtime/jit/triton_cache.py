"""Triton's kernels, kept in qgen's cache: its own trusts damaged entries, and cannot move or be read-only."""

import contextlib
import functools
import io
import os
import tempfile
import threading
import zipfile
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from qgen.runtime.core.archs import capability, features
from qgen.runtime.jit import backends, cache

KEPT = (".json", ".cubin", ".hsaco", ".ptx")

_compiling = threading.Lock()


def target_of(arch: str) -> GPUTarget:
    if capability(arch):
        return GPUTarget("cuda", capability(arch), 32)
    return GPUTarget("hip", arch, features(arch).warp_size)


def binary(source: ASTSource, arch: str, options: dict[str, Any], name: str) -> Any:
    _find_room()
    key = cache.digest(source.hash(), triton.__version__, arch, repr(sorted(options.items())))
    packed = cache.cached(key, lambda: _compile(source, arch, options), f"{name} with Triton for {arch}")
    with (
        tempfile.TemporaryDirectory(prefix="qgen-") as scratch,
        zipfile.ZipFile(io.BytesIO(packed)) as archive,
    ):
        files = {each: archive.extract(each, scratch) for each in archive.namelist()}
        return CompiledKernel(source, files, key)


def _compile(source: ASTSource, arch: str, options: dict[str, Any]) -> bytes:
    if reason := backends.triton_cannot_compile(arch):
        raise ValueError(f"backend 'triton' cannot compile for {arch}: {reason}")
    with _compiling:
        knobs = triton.knobs.compilation
        before, knobs.always_compile = knobs.always_compile, True
        try:
            kernel = triton.compile(source, target_of(arch), options)
        except (OSError, ValueError):  # its disk is full, or its index is damaged
            _leave_its_cache()
            kernel = triton.compile(source, target_of(arch), options)
        finally:
            knobs.always_compile = before
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, path in sorted(kernel.metadata_group.items()):
            if name.endswith(KEPT):
                archive.writestr(zipfile.ZipInfo(name), Path(path).read_bytes(), zipfile.ZIP_DEFLATED)
    return packed.getvalue()


@functools.cache
def _find_room() -> None:
    """Triton writes to its cache even to load a kernel."""
    with contextlib.suppress(OSError):
        os.makedirs(triton.knobs.cache.dir, exist_ok=True)
        with tempfile.TemporaryFile(dir=triton.knobs.cache.dir, buffering=0) as probe:
            probe.write(b"room")
            return
    _leave_its_cache()


def _leave_its_cache() -> None:
    """For the rest of the process, as another thread may be using the new place."""
    triton.knobs.cache.dir = str(cache.scratch() / "triton")
