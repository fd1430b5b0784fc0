"""A kernel as data: all that is fixed when it is compiled, for either GPU backend to spell."""

from dataclasses import dataclass
from typing import Literal

from qgen.dsl.ir.levels import Level
from qgen.dsl.ir.rotation import Rotation
from qgen.runtime.core.producer import Producer
from qgen.runtime.kernels.common.reader import Cells, Storage, Tiled, Values


@dataclass(frozen=True)
class ByValue:
    array: int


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


@dataclass(frozen=True, kw_only=True)
class Kernel(Tiled):
    input: Values | Storage | Computed
    output: Values | Storage
    given: tuple[Passed, ...]
    statistics: tuple[InTile | Emit | Cells | None, ...]
    """How each is had, the producer's first: Cells are fetched, and None is not needed."""
    gathers: bool
    """It only leaves statistics for a later pass."""
    follows_own: bool
    """It runs right after another kernel of the same op."""
    backwards: bool
    side: Literal["first", "transposed"] | None
    """Where one kernel quantizes its input both ways."""
    undone: Rotation | None
    applied: Rotation | None

    @property
    def produced(self) -> int:
        """How many of the statistics are the producer's."""
        return len(self.input.producer.statistics) if isinstance(self.input, Computed) else 0

    @property
    def name(self) -> str:
        if isinstance(self.output, Values):
            return "qgen_copy" if isinstance(self.input, Values) else "qgen_dequantize"
        return "qgen_statistics" if self.gathers else "qgen_quantize"
