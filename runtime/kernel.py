"""A kernel as data: all that is fixed when it is compiled, for either GPU backend to spell."""

from dataclasses import dataclass
from typing import Literal

import torch

from qgen.dsl.levels import HEAD, Level
from qgen.runtime.layouts import Digits
from qgen.runtime.producer import Producer
from qgen.runtime.scheme import Variant
from qgen.runtime.tiling import Tiling


@dataclass(frozen=True)
class Cells:
    """An operand with a value for each cell of a level."""

    operand: int
    level: Level
    itemsize: int
    packed: bool = False
    """A chunk's values are neighbours, and aligned."""
    row_digits: Digits = ()
    column_digits: Digits = ()


@dataclass(frozen=True)
class Values:
    """A plain tensor. `offsets` is the operand that lists where its matrices start, if a stride cannot."""

    operand: int
    dtype: torch.dtype
    offsets: int | None = None


@dataclass(frozen=True)
class Storage:
    """A quantized tensor. A field that lies in the records has no cells of its own."""

    variant: Variant
    operand: int
    fields: tuple[Cells | None, ...]
    alignment: int
    """In bytes, of its rows of codes."""


@dataclass(frozen=True)
class ByValue:
    operand: int


Passed = Values | Cells | ByValue | None
"""What a caller passed for an input or a field."""


@dataclass(frozen=True)
class Computed:
    """A producer's values."""

    producer: Producer
    inputs: tuple[Passed, ...]

    @property
    def tensors(self) -> list[Values]:
        return [each for each in self.inputs if isinstance(each, Values)]

    @property
    def written(self) -> Passed:
        """The residual, if the producer replaces it."""
        return self.inputs[self.producer.names.index("residual")] if self.producer.writes_back else None


@dataclass(frozen=True)
class Routing:
    """How rows are found or masked on the device. The job's routings say what each kind means."""

    kind: Literal["valid rows", "slots", "block table", "members", "gathered"]
    indices: tuple[int, ...]
    """The operands that it reads."""
    routed: tuple[int, ...] = ()
    """Those that lie in the cache, or in the list."""
    capacity: int = 0
    """The longest list."""


@dataclass(frozen=True)
class InTile:
    """Reduce within patches of 2 ** row_bits by 2 ** column_bits slots."""

    row_bits: int
    column_bits: int


@dataclass(frozen=True)
class Emit:
    """Reduce within patches, and leave the results in memory for a later pass."""

    within: InTile
    patch: Level
    to: Cells


@dataclass(frozen=True)
class Kernel:
    source: Values | Storage | Computed
    sink: Values | Storage
    routing: Routing | None
    dtype: torch.dtype
    tiling: Tiling
    operands: tuple[int, ...]
    """The item size of each; 0 for a number."""
    given: tuple[Passed, ...]
    statistics: tuple[InTile | Emit | Cells | None, ...]
    """How each is had, the producer's first: Cells are fetched, and None is not needed."""
    aligned: bool
    """Rows are contiguous and are made of whole, aligned vectors."""
    wide: bool
    """Row and column numbers or strides need 64 bits."""
    gathers: bool
    """It only leaves statistics for a later pass."""
    follows_own: bool
    """It runs right after another kernel of the same op."""
    backwards: bool
    arch: str | None

    @property
    def variants(self) -> list[Variant]:
        return list(
            dict.fromkeys(end.variant for end in (self.source, self.sink) if isinstance(end, Storage))
        )

    @property
    def produced(self) -> int:
        """How many of the statistics are the producer's."""
        return len(self.source.producer.statistics) if isinstance(self.source, Computed) else 0

    @property
    def skips_tiles(self) -> bool:
        """Whether a tile with no valid row may stop at once, unless it is a matrix's first."""
        return not self.gathers and not any(HEAD in variant.levels for variant in self.variants)

    @property
    def name(self) -> str:
        if isinstance(self.sink, Values):
            return "qgen_copy" if isinstance(self.source, Values) else "qgen_dequantize"
        return "qgen_statistics" if self.gathers else "qgen_quantize"
