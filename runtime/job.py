"""One call of an op, with everything but the data: what a backend is asked to prepare."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from qgen.runtime.layouts import Layout
from qgen.runtime.producer import Producer
from qgen.runtime.scheme import Variant
from qgen.runtime.shapes import Triple

Run = Callable[[list[Any]], None]
"""Takes a tensor or a number for each of a job's operands. It may extend the list."""


@dataclass(frozen=True)
class Operand:
    """An array in memory. Its strides, of matrices, rows and columns, count items."""

    strides: Triple
    itemsize: int
    address: int = 0
    """Its first byte's, modulo 16."""
    outer: int = 0
    """The stride of a paged cache's blocks, or of the parts of a sink that a list of sources fills."""


@dataclass(frozen=True)
class Plain:
    values: Operand
    dtype: torch.dtype
    scattered: tuple[tuple[int, int], ...] = ()
    """(size, stride) of each leading dimension, where no one stride steps through the matrices."""

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.values,)


@dataclass(frozen=True)
class Quantized:
    variant: Variant
    layouts: tuple[Layout, ...]
    operands: tuple[Operand, ...]
    """The codes, then the separate fields."""


@dataclass(frozen=True)
class Produced:
    producer: Producer
    tensors: dict[str, Plain]
    """The inputs that vary along a row, read in their own dtypes."""
    given: dict[str, Operand | None]
    """The others: fp32 arrays, and None for a number."""

    @property
    def operands(self) -> tuple[Operand | None, ...]:
        return (*(plain.values for plain in self.tensors.values()), *self.given.values())


@dataclass(frozen=True)
class ValidRows:
    """Only so many rows of each matrix count. The others read as zero, and are not written."""

    counts: Operand

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.counts,)


@dataclass(frozen=True)
class Slots:
    """The sink is a paged cache. Each matrix goes to its slot, unless that is negative."""

    slots: Operand
    blocks: int
    block_size: int

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.slots,)


@dataclass(frozen=True)
class BlockTable:
    """The source is a paged cache, and the matrices are `length` for each row of the table.

    One that is past its sequence's end, or in a block that the cache lacks, reads as zero.
    """

    table: Operand
    lengths: Operand | None
    blocks: int
    block_size: int
    length: int

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.table, self.lengths) if self.lengths else (self.table,)


@dataclass(frozen=True)
class Members:
    """Each of the source's operands is a list of so many tensors, which fill the sink one after another."""

    count: int
    operands: tuple[Operand, ...] = ()


@dataclass(frozen=True)
class Job:
    size: Triple
    dtype: torch.dtype
    """That of the values on their way from the source to the sink."""
    source: Plain | Quantized | Produced
    sink: Plain | Quantized
    given: dict[str, Operand | None]
    """fp32 arrays; None for a number."""
    device: torch.device
    arch: str | None
    """Whose casts to use: the device's, unless the caller named another."""
    routing: ValidRows | Slots | BlockTable | Members | None = None

    @property
    def operands(self) -> tuple[Operand | None, ...]:
        routing = self.routing.operands if self.routing else ()
        return (*self.source.operands, *self.sink.operands, *self.given.values(), *routing)

    def __str__(self) -> str:
        def name(end: Plain | Quantized | Produced) -> object:
            if isinstance(end, Quantized):
                return end.variant.scheme
            return end.dtype if isinstance(end, Plain) else end.producer

        return f"{name(self.source)} to {name(self.sink)} {list(self.size)}"

    @property
    def variants(self) -> list[Variant]:
        return [end.variant for end in (self.source, self.sink) if isinstance(end, Quantized)]

    @property
    def work(self) -> int:
        """Roughly how many operations the sink spends on each element."""
        quantizer = self.sink.variant.quantizer if isinstance(self.sink, Quantized) else None
        return quantizer.work if quantizer else 0
