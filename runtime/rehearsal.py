"""Calling ops on the meta device, to learn what they would run."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch

_noted = contextvars.ContextVar[list[Any] | None]("noted", default=None)


@contextlib.contextmanager
def rehearsing() -> Iterator[list[Any]]:
    """Yields a list that gains each tuple of jobs, each product, sort and sum that is planned meanwhile."""
    token = _noted.set(found := list[Any]())
    try:
        yield found
    finally:
        _noted.reset(token)


def is_on() -> bool:
    return _noted.get() is not None


def note(work: object) -> Callable[..., None]:
    """Returns a plan that does nothing."""
    noted = _noted.get()
    assert noted is not None
    noted.append(work)
    return lambda *arguments: None


class Backend:
    def obstacle(self, device: torch.device) -> str | None:
        return None

    def prepare(self, *jobs: object) -> Callable[..., None]:
        return note(jobs)
