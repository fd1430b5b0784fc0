"""A built scheme, as its generated module describes it to the runtime."""

import copy
import importlib
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from qgen.dsl.ir.decoding import Decoding
from qgen.dsl.ir.formats import Format
from qgen.dsl.ir.levels import Level
from qgen.dsl.ir.program import Field, Input, Statistic
from qgen.dsl.ir.records import Record
from qgen.dsl.ir.rotation import Rotation
from qgen.runtime.core.built import Built, Registry

Needs = tuple[int | str, ...]
"""What a value is directly made from: statistics by number, and fields that can be given by name."""


@dataclass(frozen=True)
class Reduce:
    """One statistic of the quantizer: over the cells of `over`, for each cell of `level`."""

    statistic: Statistic
    over: Level
    level: Level
    needs: Needs = ()
    of_input: bool = False
    in_loop: bool = False

    @property
    def ordered(self) -> bool:
        return self.statistic in ("sum", "peak")


@dataclass(frozen=True)
class Quantizer:
    """What the runtime must know of the quantizing program to cut it into passes."""

    statistics: tuple[Reduce, ...]
    givable: dict[str, Needs]
    """The fields that a caller may give, and what computing them would need."""
    needs: Needs
    work: int = 0
    """Roughly how many operations it spends on each element."""
    unused: tuple[int, ...] = ()
    """The codes that lie beyond its bounds."""

    @property
    def loops(self) -> bool:
        """Whether a loop takes a statistic at each turn."""
        return any(reduce.in_loop for reduce in self.statistics)

    def behind(self, needs: Needs, given: Collection[str], known: Collection[int] = ()) -> set[int]:
        """The statistics that `needs` takes, but not those behind a given field or a known statistic."""
        found: set[int] = set()
        seen, waiting = set(needs), list(needs)
        while waiting:
            need = waiting.pop()
            if isinstance(need, str):
                more = () if need in given else self.givable[need]
            else:
                found.add(need)
                more = () if need in known else self.statistics[need].needs
            waiting += set(more) - seen
            seen.update(more)
        return found

    def after(self, statistics: tuple[Reduce, ...], needs: Needs) -> "Quantizer":
        """With a producer's statistics numbered first. All that follows needs the producer's value."""

        def moved(own: Needs) -> Needs:
            return (*needs, *(need + len(statistics) if isinstance(need, int) else need for need in own))

        later = tuple(
            replace(reduce, needs=moved(reduce.needs), of_input=False) for reduce in self.statistics
        )
        givable = {name: moved(own) for name, own in self.givable.items()}
        return Quantizer(statistics + later, givable, moved(self.needs), self.work)


@dataclass(frozen=True)
class Linear:
    """Decoding is `(code - offset) * scale`, where the scale is made of fields alone."""

    offset: str | float
    """A field's name, or a number."""
    factors: tuple[str, ...]
    """The fields that the scale is proportional to."""


@dataclass(eq=False)
class Variant:
    """A scheme on the architectures of one branch. `suffix` ends the names of its generated functions."""

    archs: tuple[str, ...]
    suffix: str
    formats: tuple[Format, ...]
    levels: tuple[Level, ...]
    fields: tuple[Field, ...]
    inputs: tuple[Input, ...]
    record: Record | None
    quantizer: Quantizer | None
    linear: Linear | None = None
    decoding: Decoding | None = None
    rotation: Rotation | None = None
    """All else here describes the rotated values."""
    scheme: "Scheme" = field(init=False, repr=False)
    key: str = field(init=False)

    @property
    def bits(self) -> int:
        return self.formats[0].bits

    @cached_property
    def separate_fields(self) -> tuple[Field, ...]:
        """The fields that have a tensor of their own."""
        return tuple(f for f in self.fields if not (self.record and self.record.pieces_of(f.name)))

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Those of a quantized tensor's parts."""
        return ("codes", *(f.name for f in self.separate_fields))

    @cached_property
    def arguments(self) -> dict[str, Input | Field]:
        """What a caller may pass, in the order that the generated code numbers it."""
        if self.quantizer is None:
            return {}
        givable = (f for f in self.fields if f.name in self.quantizer.givable or f == self.codebook)
        return {each.name: each for each in self.inputs} | {each.name: each for each in givable}

    @cached_property
    def codebook(self) -> Field | None:
        return next((field for field in self.fields if field.level.entries > 1), None)

    @property
    def required(self) -> list[Input | Field]:
        """The arguments without which it cannot quantize."""
        own = self.arguments.values()
        return [
            each
            for each in own
            if each == self.codebook or (isinstance(each, Input) and each.default is None)
        ]

    @cached_property
    def without_raw(self) -> "Variant":
        """For a row of one record, whose raw bytes another kernel moves."""
        assert self.record is not None
        trimmed = copy.copy(self)
        trimmed.record = replace(self.record, size=self.record.size - self.record.raw, raw=0)
        trimmed.key = f"{self.key} without raw"
        return VARIANTS.setdefault(trimmed.key, trimmed)

    @property
    def arch(self) -> str | None:
        """What `Scheme.on` finds it by."""
        return next(iter(self.archs), None)

    @property
    def cannot_quantize(self) -> str | None:
        """Why it cannot quantize a tensor with nothing given, if it cannot."""
        if self.quantizer is None:
            return "it is decode-only: its spec does not say how to quantize"
        return f"its input {self.required[0].name} has no default" if self.required else None

    def row_bytes(self, columns: int) -> int:
        if self.record:
            return (columns + self.record.span - 1) // self.record.span * self.record.size
        return (columns * self.bits + 7) // 8

    def function(self, module: str, name: str) -> Any:
        """A generated function of this branch."""
        return getattr(importlib.import_module(f"{self.scheme.package}.{module}"), name + self.suffix)


@dataclass(eq=False, repr=False)
class Scheme(Built):
    """A scheme that is ready to run. `text` is a spec that stands alone and rebuilds it."""

    variants: tuple[Variant, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        for variant in self.variants:
            variant.scheme, variant.key = self, self.key + variant.suffix
            VARIANTS[variant.key] = variant

    def on(self, arch: str | None) -> Variant:
        return next((v for v in self.variants if arch in v.archs), self.variants[0])


SCHEMES = Scheme._registry = Registry(Scheme, "scheme", "load_spec")
find_schemes_with, resolve, restore = SCHEMES.find_with, SCHEMES.resolve, SCHEMES.restore
VARIANTS: dict[str, Variant] = {}
"""By key, for traced graphs."""
