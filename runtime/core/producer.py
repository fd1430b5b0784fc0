"""A built producer, as its generated module describes it to the runtime."""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qgen.dsl.ir.program import Input
from qgen.runtime.core.scheme import Needs, Reduce


@dataclass(eq=False, repr=False)
class Producer:
    """What a fused op computes from its inputs, and then quantizes."""

    name: str
    description: str
    text: str
    """A spec that stands alone and rebuilds it."""
    digest: str
    package: str
    inputs: tuple[Input, ...]
    """`x`, or `gate` and `up`; then `residual` if it is used; then the declared ones."""
    statistics: tuple[Reduce, ...]
    needs: Needs
    writes_back: bool
    """Whether it replaces the residual."""
    key: str = field(init=False)
    names: tuple[str, ...] = field(init=False)
    gated: bool = field(init=False)

    def __post_init__(self) -> None:
        self.key, self.names = f"{self.name}@{self.digest}", tuple(each.name for each in self.inputs)
        self.gated = "gate" in self.names
        PRODUCERS[self.key] = self

    def function(self, module: str) -> Any:
        return importlib.import_module(f"{self.package}.{module}").produce

    @property
    def folder(self) -> Path:
        return Path(str(sys.modules[self.package].__file__)).parent

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<producer {self.name}>"

    def __eq__(self, other: object) -> bool:
        return self.key == other.key if isinstance(other, Producer) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.key)

    def __getstate__(self) -> tuple[str, str]:
        return self.name, self.text

    def __setstate__(self, state: tuple[str, str]) -> None:
        vars(self).update(vars(restore_producer(*state)))


PRODUCERS: dict[str, Producer] = {}
"""By key, and built-in ones by name too."""
_finders: list[Callable[..., Producer]] = []


def find_producers_with(by_name: Callable[[str], Producer], by_text: Callable[[str, str], Producer]) -> None:
    """The runtime knows no producer by name and compiles no spec; the front door tells it where to look."""
    _finders[:] = [by_name, by_text]


def restore_producer(name: str, text: str) -> Producer:
    """The producer that had this name and text, perhaps in another process."""
    known = (each for each in list(PRODUCERS.values()) if (each.name, each.text) == (name, text))
    return next(known, None) or _finders[1](name, text)


def resolve_producer(producer: Producer | str) -> Producer:
    if isinstance(producer, Producer):
        return producer
    if not isinstance(producer, str):
        raise TypeError(f"producer must be a name or a producer from a spec, not {type(producer).__name__}")
    return PRODUCERS.get(producer) or PRODUCERS.setdefault(producer, _finders[0](producer))
