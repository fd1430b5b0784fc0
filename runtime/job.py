"""One call of an op, with everything but the data: what a backend is asked to prepare."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from qgen.runtime.layouts import Layout
from qgen.runtime.scheme import Variant
from qgen.runtime.shapes import Triple

Run = Callable[[list[Any]], None]
"""Takes the source's tensors, the sink's, and then each given tensor or number. It may extend the list."""


@dataclass(frozen=True)
class Operand:
    """An array in memory. Its strides, of matrices, rows and columns, count items."""

    strides: Triple
    itemsize: int
    address: int = 0
    """Its first byte's, modulo 16."""


@dataclass(frozen=True)
class Plain:
    values: Operand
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
class Job:
    size: Triple
    dtype: torch.dtype
    """That of the values on their way from the source to the sink."""
    source: Plain | Quantized
    sink: Plain | Quantized
    given: dict[str, Operand | None]
    """fp32 arrays; None for a number."""
    device: torch.device
    arch: str | None
    """Whose casts to use: the device's, unless the caller named another."""

    @property
    def variants(self) -> list[Variant]:
        return [end.variant for end in (self.source, self.sink) if isinstance(end, Quantized)]

    @property
    def work(self) -> int:
        """Roughly how many operations the sink spends on each element."""
        quantizer = self.sink.variant.quantizer if isinstance(self.sink, Quantized) else None
        return quantizer.work if quantizer else 0
