"""One conversion, with everything but the data."""

from dataclasses import dataclass

import torch

from qgen.dsl.ir.rotation import Rotation
from qgen.runtime.core.operand import Array, Operand, Plain, Quantized
from qgen.runtime.core.producer import Producer
from qgen.runtime.core.scheme import Variant
from qgen.runtime.core.shapes import Triple
from qgen.runtime.jit.dispatch import Problem


@dataclass(frozen=True)
class Produced:
    producer: Producer
    tensors: dict[str, Plain]
    """The inputs that vary along a row, read in their own dtypes."""
    given: dict[str, Array | None]
    """The others: fp32 arrays, and None for a number."""
    rotation: None = None

    @property
    def arrays(self) -> tuple[Array | None, ...]:
        return (*(plain.values for plain in self.tensors.values()), *self.given.values())


@dataclass(frozen=True)
class ValidRows:
    """Only so many rows of each matrix count. The others read as zero, and are not written."""

    counts: Array

    @property
    def arrays(self) -> tuple[Array, ...]:
        return (self.counts,)


@dataclass(frozen=True)
class Slots:
    """The output is a paged cache. Each matrix goes to its slot, unless that is negative."""

    slots: Array
    blocks: int
    block_size: int

    @property
    def arrays(self) -> tuple[Array, ...]:
        return (self.slots,)


@dataclass(frozen=True)
class BlockTable:
    """The input is a paged cache, and the matrices are `length` for each row of the table.

    One that is past its sequence's end, or in a block that the cache lacks, reads as zero.
    """

    table: Array
    lengths: Array | None
    blocks: int
    block_size: int
    length: int

    @property
    def arrays(self) -> tuple[Array, ...]:
        return (self.table, self.lengths) if self.lengths else (self.table,)


@dataclass(frozen=True)
class Members:
    """Each of the input's arrays is a list of so many tensors, which fill the output one after another."""

    count: int
    arrays: tuple[Array, ...] = ()


@dataclass(frozen=True)
class ConvertProblem(Problem):
    size: Triple
    dtype: torch.dtype
    """That of the values on their way from the input to the output."""
    input: Operand | Produced
    output: Operand
    given: dict[str, Array | None]
    """fp32 arrays, but for a seed or a codebook; None for a number."""
    routing: ValidRows | Slots | BlockTable | Members | None = None
    paired: "ConvertProblem | None" = None
    """Another with as many matrices, which may share its launch. Its arrays follow these."""
    is_transposed: bool = False
    """It is paired with one whose input it has the transpose of."""

    @property
    def both_ways(self) -> bool:
        return (self.paired or self).is_transposed

    @property
    def pair(self) -> list["ConvertProblem"]:
        return [self, self.paired] if self.paired else [self]

    @property
    def arrays(self) -> tuple[Array | None, ...]:
        routing = self.routing.arrays if self.routing else ()
        return (*self.input.arrays, *self.output.arrays, *self.given.values(), *routing)

    def __str__(self) -> str:
        input = self.input.producer if isinstance(self.input, Produced) else self.input
        return f"{input} to {self.output} {list(self.size)}"

    @property
    def variants(self) -> list[Variant]:
        return [end.variant for end in (self.input, self.output) if isinstance(end, Quantized)]

    @property
    def rotations(self) -> tuple[Rotation | None, Rotation | None]:
        """The input's, which is undone, and the output's. Plain values can stay under the same one."""
        undone, applied = (
            end.rotation and end.rotation.within(self.size[2]) for end in (self.input, self.output)
        )
        return (None, None) if undone == applied and isinstance(self.output, Plain) else (undone, applied)

    @property
    def work(self) -> int:
        """Roughly how many operations the output spends on each element."""
        quantizer = self.output.variant.quantizer if isinstance(self.output, Quantized) else None
        return quantizer.work if quantizer else 0
