"""Writing a file or a folder whole or not at all, from one process or several."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

Result = TypeVar("Result")


class Ranks:
    """The processes that write together: those of `group`, or with None this one alone."""

    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        self.group = group
        self.rank, self.count = (
            (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
        )

    def each(self, work: Callable[[], Result]) -> list[Result]:
        """Every rank's result. If one fails, all do."""
        if self.group is None:
            return [work()]
        result = failure = None
        try:
            result = work()
        except Exception as error:
            failure = error
        outcomes: list[Any] = [None] * self.count
        dist.all_gather_object(outcomes, (result, failure and str(failure)), self.group)
        if failure:
            raise failure
        if failed := [(rank, text) for rank, (_, text) in enumerate(outcomes) if text is not None]:
            raise ValueError("rank {} failed: {}".format(*failed[0]))
        return [result for result, _ in outcomes]

    def first(self, work: Callable[[], Result]) -> Result:
        """The first rank does it, for all."""
        return self.each(lambda: work() if self.rank == 0 else None)[0]  # type: ignore[return-value]


def check_free(path: Path, overwrite: bool) -> None:
    if not os.path.lexists(path) or (path.is_dir() and not any(path.iterdir())):
        return
    if not overwrite:
        raise FileExistsError(f"{path} exists: choose another place, or ask to overwrite it")
    if path.is_dir() and not any(path.glob("*.safetensors")):
        raise FileExistsError(f"{path} is a folder with no checkpoint in it, which is never overwritten")


@contextmanager
def staged(path: Path, overwrite: bool, ranks: Ranks) -> Iterator[Path]:
    """Yields a hidden place beside `path` to write to, and moves that there once all have finished."""
    path = path.resolve()

    def start() -> Path:
        check_free(path, overwrite)
        path.parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=f".{path.name}.partial-", dir=path.parent))

    def finish() -> None:
        check_free(path, overwrite)
        if os.path.lexists(path):
            path.rename(scratch / "old")
        (scratch / "new").rename(path)

    scratch = ranks.first(start)
    try:
        yield scratch / "new"
        ranks.first(finish)
    finally:
        if ranks.rank == 0:
            if os.path.lexists(scratch / "old") and not os.path.lexists(path):
                (scratch / "old").rename(path)
            shutil.rmtree(scratch, ignore_errors=True)
