"""The weights that a long conversion has finished, kept beside its destination until it ends."""

import contextlib
import json
from collections import ChainMap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from qgen.checkpoints.checkpoint import Checkpoint
from qgen.checkpoints.read import load
from qgen.checkpoints.staging import Ranks, clear_dead_drafts
from qgen.checkpoints.write import save
from qgen.runtime.core.operand import Matrix
from qgen.runtime.jit import cache

STAMP, PARTS = "qgen-calibration", "done-*.safetensors"


class Progress:
    """What a run with another model or other `settings` left is dropped. All ranks call each method."""

    def __init__(self, dest: Path, source: Checkpoint, settings: Sequence[str], ranks: Ranks) -> None:
        files = sorted(source.source.files.values())
        model = [f"{file.resolve()} {file.stat().st_size} {file.stat().st_mtime_ns}" for file in files]
        self.key = cache.digest(json.dumps(source.config, sort_keys=True), *model, *settings).encode()
        self.folder, self.ranks = dest.resolve().with_name(f".{dest.resolve().name}.calibration"), ranks
        self._lock = FileLock(self.folder / "lock", timeout=0)

    def __enter__(self) -> "Progress":
        self.ranks.first(self._start)
        self.earlier = self.done()
        return self

    def _start(self) -> None:
        stamp = self.folder / STAMP
        if (
            not stamp.exists()
            and self.folder.exists()
            and {each.name for each in self.folder.iterdir()} - {"lock"}
        ):
            raise ValueError(f"{self.folder} was not made by qgen: move it")
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise ValueError(f"another calibration is writing {self.folder}") from None
        if not stamp.exists() or stamp.read_bytes() != self.key:
            self._clear()
            stamp.write_bytes(self.key)

    def _clear(self) -> None:
        clear_dead_drafts(self.folder)
        for file in self.folder.glob(PARTS):
            file.unlink()

    def __exit__(self, failure: Any, *_: Any) -> None:
        if self.ranks.rank:
            return
        if not failure or not any(self.folder.glob(PARTS)):
            self._clear()
            (self.folder / STAMP).unlink()
            self._lock.release()
            (self.folder / "lock").unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # someone put a file of their own there
                self.folder.rmdir()
        self._lock.release()

    def add(self, tensors: Mapping[str, Matrix]) -> None:
        def write() -> None:
            save(tensors, self.folder / PARTS.replace("*", str(len(list(self.folder.glob(PARTS))))))

        self.ranks.first(write)

    def done(self) -> Mapping[str, Any]:
        return ChainMap(*map(load, sorted(self.folder.glob(PARTS))))  # type: ignore[arg-type]
