"""Writing a file or a folder whole or not at all, from one process or several."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from filelock import FileLock

Result = TypeVar("Result")

DRAFT = re.compile(r"\.(.+)\.partial-\w{8}")
PARTS = re.compile(r"lock|started|new|old|\.tmp\w+")
"""What a draft holds. The last is safetensors' own temporary file."""
ABANDONED_SECONDS = 24 * 3600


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

    def total(self, own: torch.Tensor) -> torch.Tensor:
        """The sum of every rank's, which may overwrite `own`."""
        if self.group is None:
            return own
        dist.all_reduce(summed := own.cpu().contiguous(), group=self.group)
        return summed.to(own.device)

    def first(self, work: Callable[[], Result]) -> Result:
        """The first rank does it, for all."""
        return self.each(lambda: work() if self.rank == 0 else None)[0]  # type: ignore[return-value]


@contextmanager
def staged(path: Path, check: Callable[[], None], ranks: Ranks) -> Iterator[Path]:
    """Yields a hidden place beside `path` to write to, and moves that there once all have finished.

    `check` raises if what is at `path` may not be replaced.
    """
    path = path.resolve()

    def start() -> Path:
        clear_dead_drafts(path.parent)
        check()
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=f".{path.name}.partial-", dir=path.parent))
        stack.callback(shutil.rmtree, draft, ignore_errors=True)
        stack.enter_context(FileLock(draft / "lock"))
        stack.callback(_empty, draft, path)
        (draft / "started").touch()
        return draft

    def finish() -> None:
        check()
        if os.path.lexists(path):
            path.rename(draft / "old")
        (draft / "new").rename(path)

    with ExitStack() as stack:
        draft = ranks.first(start)
        yield draft / "new"
        ranks.first(finish)


def clear_dead_drafts(folder: Path) -> None:
    """A live writer holds its draft's lock, which the system frees however the writer ends."""
    for draft in folder.glob(".*.partial-*"):
        if not (match := DRAFT.fullmatch(draft.name)) or draft.is_symlink():
            continue
        with suppress(OSError):  # it is locked, another user's, or gone already
            inside = {each.name for each in draft.iterdir()}
            if any(not PARTS.fullmatch(name) for name in inside):
                continue
            if "started" not in inside:  # no lock speaks for it, so only its age can
                changed = max(each.lstat().st_mtime for each in (draft, *draft.rglob("*")))
                if time.time() - changed < ABANDONED_SECONDS:
                    continue
            with FileLock(draft / "lock", timeout=0):
                _empty(draft, folder / match[1])
            shutil.rmtree(draft)


def _empty(draft: Path, path: Path) -> None:
    """If the writer stopped between its two moves, the draft has the only copy of what was at `path`."""
    if os.path.lexists(draft / "old") and os.path.lexists(draft / "new") and not os.path.lexists(path):
        (draft / "old").rename(path)
    for name in ("old", "new"):
        shutil.rmtree(draft / name, ignore_errors=True)
