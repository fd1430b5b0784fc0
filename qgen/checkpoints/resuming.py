"""What a long calibration has finished, kept in a folder of its own until it ends."""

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

STAMP = "qgen-calibration"


def _part(stage: str | None, number: int | str) -> str:
    return f"done-{'*' if stage is None else cache.digest(stage)[:16]}-{number}.safetensors"


class Progress:
    """Tensors, by the stage of the work that made them. All ranks call each method.

    What a run with another model or other `settings` left is dropped.
    """

    def __init__(self, dest: Path | None, source: Checkpoint, settings: Sequence[str], ranks: Ranks) -> None:
        """The folder lies beside `dest`, or without one in the cache."""
        files = sorted(source.source.files.values())
        model = [f"{file.resolve()} {file.stat().st_size} {file.stat().st_mtime_ns}" for file in files]
        self.key = cache.digest(json.dumps(source.config, sort_keys=True), *model, *settings)
        self.ranks = ranks
        if dest is None:
            self.folder = cache.folder() / "calibrations" / self.key
        else:
            self.folder = dest.resolve().with_name(f".{dest.resolve().name}.calibration")
        self._lock = FileLock(self.folder / "lock", timeout=0)

    def __enter__(self) -> "Progress":
        self.ranks.first(self._start)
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
        if not stamp.exists() or stamp.read_bytes() != self.key.encode():
            self._clear()
            stamp.write_bytes(self.key.encode())

    def _parts(self, stage: str | None = None) -> list[Path]:
        return sorted(self.folder.glob(_part(stage, "*")))

    def _clear(self, stage: str | None = None) -> None:
        clear_dead_drafts(self.folder)
        for file in self._parts(stage):
            file.unlink()

    def __exit__(self, failure: Any, *_: Any) -> None:
        if not failure:
            self._wait()
        if self.ranks.rank:
            return
        if not failure or not self._parts():
            self._clear()
            (self.folder / STAMP).unlink()
            self._lock.release()
            (self.folder / "lock").unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # someone put a file of their own there
                self.folder.rmdir()
        self._lock.release()

    def add(self, stage: str, tensors: Mapping[str, Matrix]) -> None:
        self.ranks.first(lambda: save(tensors, self.folder / _part(stage, len(self._parts(stage)))))

    def done(self, stage: str) -> Mapping[str, Any]:
        """The first rank lists the parts, as it may be adding one by the time that another looks."""
        return ChainMap(*map(load, self.ranks.first(lambda: self._parts(stage))))  # type: ignore[arg-type]

    def drop(self, stage: str) -> None:
        self._wait()
        self.ranks.first(lambda: self._clear(stage))

    def _wait(self) -> None:
        """Until no rank reads the parts any more."""
        self.ranks.each(lambda: None)
