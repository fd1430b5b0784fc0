"""The cache on disk, of compiled kernels and of schemes built from users' specs."""

import contextlib
import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

log = logging.getLogger("qgen")


def folder() -> Path:
    """QGEN_CACHE_DIR, or `qgen` in the user's cache folder. It need not exist or be writable."""
    if chosen := os.environ.get("QGEN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "qgen"


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode("utf-8", "surrogatepass")).hexdigest()


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old file or the whole new one, however many processes write."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".tmp") as scratch:
        draft = Path(scratch) / path.name
        draft.write_bytes(data)
        draft.replace(path)


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """The bytes kept under `key`. A damaged entry is made again, and a disk that refuses is done without."""
    path = folder() / "kernels" / key
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[32:]).digest() == entry[:32]:
            return entry[32:]
    data = make()
    try:
        write_atomically(path, hashlib.sha256(data).digest() + data)
    except OSError as error:
        log.info("could not cache a kernel: %s", error)
    return data
