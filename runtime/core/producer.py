"""A built producer, as its generated module describes it to the runtime."""

import importlib
from dataclasses import dataclass, field
from typing import Any

from qgen.dsl.ir.program import Input
from qgen.runtime.core.built import Built, Registry
from qgen.runtime.core.scheme import Needs, Reduce


@dataclass(eq=False, repr=False)
class Producer(Built):
    """What a fused op computes from its inputs, and then quantizes."""

    inputs: tuple[Input, ...]
    """`x`, or `gate` and `up`; then `residual` if it is used; then the declared ones."""
    statistics: tuple[Reduce, ...]
    needs: Needs
    writes_back: bool
    """Whether it replaces the residual."""
    names: tuple[str, ...] = field(init=False)
    gated: bool = field(init=False)

    def __post_init__(self) -> None:
        self.names = tuple(each.name for each in self.inputs)
        self.gated = "gate" in self.names
        super().__post_init__()

    def function(self, module: str) -> Any:
        return importlib.import_module(f"{self.package}.{module}").produce


PRODUCERS = Producer._registry = Registry(Producer, "producer", "a spec")
find_producers_with, resolve_producer = PRODUCERS.find_with, PRODUCERS.resolve
