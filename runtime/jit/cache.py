"""Compiled kernels on disk: those built ahead of time, and the cache, which also holds users' built specs."""

import atexit
import contextlib
import contextvars
import functools
import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from qgen.runtime.jit import eviction

log = logging.getLogger("qgen")

BUILT = "compiled-kernels"
"""The folder that `qgen build --arch` fills. No scheme can have this name."""

_recorded = contextvars.ContextVar[dict[str, bytes] | None]("recorded", default=None)


class NotCompiled(RuntimeError):
    """A kernel is missing, and QGEN_NO_COMPILE forbids compiling it."""


def folder() -> Path:
    """QGEN_CACHE_DIR, or `qgen` in the user's cache folder. It need not exist or be writable."""
    if chosen := os.environ.get("QGEN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "qgen"


@functools.cache
def scratch() -> Path:
    """A folder for the life of the process, for what needs files where no cache can be written."""
    made = tempfile.mkdtemp(prefix="qgen-")
    owner = os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # not in a fork, whose parent still needs it
            shutil.rmtree(made, ignore_errors=True)

    return Path(made)


def built_folders() -> list[Path]:
    """Those of QGEN_KERNELS, each of which is a build's output or a copy of a cache."""
    listed = filter(None, os.environ.get("QGEN_KERNELS", "").split(os.pathsep))
    return [Path(each, within) for each in listed for within in (BUILT, "kernels", "")]


def is_set(switch: str) -> bool:
    return os.environ.get(switch, "").lower() not in ("", "0", "false", "no", "off")


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode("utf-8", "surrogatepass")).hexdigest()


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old file or the whole new one, however many processes write."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".tmp") as scratch:
        draft = Path(scratch) / path.name
        draft.write_bytes(data)
        draft.replace(path)


def write_entry(path: Path, data: bytes) -> None:
    write_atomically(path, hashlib.sha256(data).digest() + data)


def read_entry(path: Path) -> bytes | None:
    """None if it is missing or damaged."""
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[32:]).digest() == entry[:32]:
            return entry[32:]
    return None


def built(key: str) -> bytes | None:
    return next((found for each in built_folders() if (found := read_entry(each / key)) is not None), None)


def cached(key: str, make: Callable[[], bytes], what: str = "a kernel") -> bytes:
    """The bytes kept under `key`. A damaged entry is made again, and a disk that refuses is done without."""
    path = folder() / "kernels" / key
    if (data := built(key)) is None and (data := read_entry(path)) is not None:
        eviction.touch(path)
    if data is None:
        check_may_compile(what)
        log.info("compiling %s", what)
        data = make()
        try:
            write_entry(path, data)
        except OSError as error:
            log.info("could not cache a kernel: %s", error)
        grew(len(data))
    if (recorded := _recorded.get()) is not None:
        recorded[key] = data
    return data


def grew(size: int) -> None:
    """Keeps the cache within its limit, unless it is also one of QGEN_KERNELS, which lose nothing."""
    if os.path.realpath(folder() / "kernels") not in map(os.path.realpath, built_folders()):
        eviction.grew(folder(), size)


def check_may_compile(what: str) -> None:
    if is_set("QGEN_NO_COMPILE"):
        searched = os.environ.get("QGEN_KERNELS", "unset")
        raise NotCompiled(
            f"QGEN_NO_COMPILE is set, but {what} is neither in QGEN_KERNELS ({searched}) nor in the cache. "
            "Build it with `qgen build --arch`, for this op, width, dtype and layout."
        )


@contextlib.contextmanager
def recording() -> Iterator[dict[str, bytes]]:
    """Yields the entries that are asked for meanwhile."""
    token = _recorded.set(found := dict[str, bytes]())
    try:
        yield found
    finally:
        _recorded.reset(token)
