"""Keeping the cache within its size. Only what has the name and place of an entry is ever removed."""

import contextlib
import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

if sys.platform != "win32":
    import fcntl

DEFAULT_MEGABYTES = 1024
KEPT_SHARE = 0.9
"""Of the limit, after a trim. The rest is what a process may write before it looks again."""
ABANDONED_SECONDS = 3600
MOST_LOCKS = 64
"""Each is an open file. A process with more packages locks all of them with one more."""

KERNEL = re.compile(r"[0-9a-f]{64}")
PACKAGE = re.compile(r"qgen_scheme_[0-9a-f]{24}")
DRAFT = re.compile(r"\.tmp[a-z0-9_]{8}")

_room: dict[Path, float] = {}
_locks: dict[Path, int] = {}


class Entry(NamedTuple):
    used: float
    size: int
    path: Path


def limit() -> int:
    """In bytes."""
    word = os.environ.get("QGEN_CACHE_MAX_MB", "").strip() or str(DEFAULT_MEGABYTES)
    if not word.isdecimal() or int(word) < 1:
        raise ValueError(f"QGEN_CACHE_MAX_MB must be a positive whole number of megabytes, not {word!r}")
    return int(word) << 20


def touch(path: Path) -> None:
    """Notes a use in the modification time, as many disks keep no access times."""
    with contextlib.suppress(OSError):
        os.utime(path)


def grew(cache: Path, size: int) -> None:
    """Lists the cache at a process's first write, and then only when the room that it found is used up."""
    _room[cache] = _room.get(cache, 0) - size
    if _room[cache] < 0:
        most = limit()
        _room[cache] = min(most - trim(cache, most), most * (1 - KEPT_SHARE))


def trim(cache: Path, most: int) -> int:
    """Removes the least recently used entries if there are over `most` bytes, and returns the bytes left."""
    for within in ("kernels", "tuning"):
        _remove_abandoned_drafts(cache / within)
    entries = sorted([*_kernels(cache), *_packages(cache)])
    total = sum(entry.size for entry in entries)
    goal = most * KEPT_SHARE if total > most else most
    for entry in entries:
        if total <= goal:
            break
        with contextlib.suppress(OSError):  # it is in use, or belongs to another user
            _remove(entry.path)
            total -= entry.size
    return total


def hold(package: Path) -> None:
    """Makes the folder, and keeps it while this process or a fork lives: its files are read on demand."""
    package.parent.mkdir(parents=True, exist_ok=True)
    kept = package if len(_locks) < MOST_LOCKS else package.parent
    # Where folders cannot be locked, no package is removed either.
    with contextlib.suppress(OSError), _locked(package.parent, exclusive=False):
        package.mkdir(exist_ok=True)
        if kept not in _locks:
            _locks[kept] = _lock(kept, exclusive=False)
    touch(package)


def _remove(path: Path) -> None:
    if KERNEL.fullmatch(path.name):
        path.unlink(missing_ok=True)  # a reader that has opened it still gets all of it
        return
    with _locked(path.parent, exclusive=True), _locked(path, exclusive=True):
        shutil.rmtree(path)


def _lock(folder: Path, exclusive: bool) -> int:
    """A shared lock waits, and an exclusive one does not."""
    if sys.platform == "win32":
        raise OSError("folders cannot be locked")
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


@contextlib.contextmanager
def _locked(folder: Path, exclusive: bool) -> Iterator[None]:
    descriptor = _lock(folder, exclusive)
    try:
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would leave it to a fork made meanwhile
        os.close(descriptor)


def _kernels(cache: Path) -> Iterator[Entry]:
    for path, status in _listed(cache / "kernels", KERNEL):
        if stat.S_ISREG(status.st_mode):
            yield Entry(status.st_mtime, status.st_size, path)


def _packages(cache: Path) -> Iterator[Entry]:
    for path, status in _listed(cache / "schemes", PACKAGE):
        if stat.S_ISDIR(status.st_mode):
            _remove_abandoned_drafts(path)
            files = [*_listed(path), *_listed(path / "__pycache__")]
            yield Entry(status.st_mtime, sum(each.st_size for _, each in files), path)


def _remove_abandoned_drafts(folder: Path) -> None:
    """A killed writer leaves a folder with at most one file."""
    for draft, status in _listed(folder, DRAFT):
        if stat.S_ISDIR(status.st_mode) and status.st_mtime < time.time() - ABANDONED_SECONDS:
            files = _listed(draft)
            if len(files) <= 1 and all(stat.S_ISREG(each.st_mode) for _, each in files):
                shutil.rmtree(draft, ignore_errors=True)


def _listed(folder: Path, names: re.Pattern[str] | None = None) -> list[tuple[Path, os.stat_result]]:
    """Anything may vanish meanwhile."""
    found = []
    with contextlib.suppress(OSError):
        for name in filter(names and names.fullmatch, os.listdir(folder)):
            with contextlib.suppress(OSError):
                found.append((folder / name, (folder / name).lstat()))
    return found
