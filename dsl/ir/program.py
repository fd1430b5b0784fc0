"""A scheme as programs: all that a target needs to know, and nothing of any target."""

from dataclasses import dataclass, field
from typing import Literal

from qgen.dsl.ir.formats import Cast, Format, f32
from qgen.dsl.ir.levels import Level
from qgen.dsl.ir.records import Record
from qgen.dsl.ir.rotation import Rotation

SEED = "seed"

Statistic = Literal["amax", "max", "min", "sum", "peak"]
"""`amax` is the largest magnitude and `peak` the first value that has it. All keep NaN."""

Op = Literal[
    # Sources.
    "const",  # detail: the value, already fp32
    "x",  # the element being quantized
    "codes",  # the stored bits of each element
    "field",  # detail: a field's name; its stored bits
    "input",  # (default,); detail: an input's name; the caller's value if there is one
    "given",  # (computed,); detail: a field's name; the caller's value if there is one
    "index",  # detail: the block; each element's place in it
    "noise",  # detail: a stream's number; for each element an odd multiple of 2 ** -16, within -0.5..0.5
    # Numbers to a number, rounded once. min and max keep NaN and put -0 below +0.
    "neg", "abs", "add", "sub", "mul", "div", "sqrt", "min", "max",
    "floor", "ceil", "trunc", "round_even", "round_away",  # a zero result keeps the operand's sign
    "exponent",  # floor(log2 |v|), exact for subnormals too; -inf for 0, and |v| if that is not finite
    "pow2",  # 2 ** floor(v), which is 0 below 2 ** -149 and inf from 2 ** 128
    "pow2_floor", "pow2_ceil",  # the power of two at most, or at least, |v|; |v| for 0, inf and NaN
    # Truth values.
    "lt", "le", "eq", "ne", "and", "or", "not",
    "where",  # (truth, a, b), where a and b are both numbers or both bits
    # Formats.
    "encode",  # detail: a Cast; number to bits
    "decode",  # detail: a Format; bits to number
    "round",  # detail: a Cast; encode, then decode
    "dither",  # (v, noise); detail: a Cast; the clamped magnitude plus `noise` steps, rounded to those steps
    "entry", "nearest",  # detail: a codebook's Field; bits to its number, and a number to the nearest's bits
    "round_input",  # round to the dtype of the tensor being quantized, as Cast.to does
    "reduce",  # detail: a Reduction
    # Loops.
    "turn",  # detail: Turns; the number of the turn at hand
    "carried",  # (first, turn); what the turn before left
    "loop",  # (turn, carried, what a turn leaves in it, carried, ...)
    "final",  # (loop, carried); what the last turn left
    # Only in producers.
    "count",  # the number of elements in a row
    "product",  # a multiplication that a backend may fuse into an addition or a sum that follows
    "narrow",  # round to the input's dtype as PyTorch does, overflowing to infinity
    "exp", "log", "erf", "rsqrt", "sigmoid",  # approximate: backends may differ in the last bits
]  # fmt: skip

APPROXIMATE: tuple[Op, ...] = ("exp", "log", "erf", "rsqrt", "sigmoid")


@dataclass(frozen=True)
class Reduction:
    """A statistic over the cells of level `over` that lie in one cell of the node's own level.

    A sum adds neighbouring pairs, then pairs of those, along each row; then likewise over the rows, and over
    the matrices. A value with no partner passes on unchanged. A sum spans one step of the scheme's levels.
    """

    statistic: Statistic
    over: Level


@dataclass(frozen=True)
class Turns:
    """Turn `i` has the number `start + i * step`, in double precision and then rounded."""

    count: int
    start: float = 0.0
    step: float = 1.0
    name: str = ""
    """It tells apart a scheme's repeats."""

    @property
    def values(self) -> list[float]:
        return [f32(self.start + i * self.step) for i in range(self.count)]


@dataclass(frozen=True)
class Field:
    name: str
    format: Format
    level: Level


Detail = float | int | str | Cast | Format | Reduction | Level | Field | Turns | None


@dataclass(frozen=True)
class Node:
    op: Op
    args: tuple[int, ...]
    """Positions of earlier nodes."""
    level: Level
    """The node has one value for each cell of this level. Constants are at TENSOR."""
    detail: Detail = None
    name: str = field(default="", compare=False)
    """The spec's name for this value, if it has one."""
    line: int = field(default=0, compare=False)
    file: str = field(default="", compare=False)

    @property
    def format(self) -> Format | None:
        """The one that it casts to, or decodes from."""
        found = self.detail.format if isinstance(self.detail, Cast) else self.detail
        return found if isinstance(found, Format) else None


@dataclass(frozen=True)
class Program:
    """Nodes in order of evaluation, without repeats, unused nodes or operations on constants alone."""

    nodes: tuple[Node, ...]
    results: tuple[int, ...]
    """Quantizing: the bits of the codes, then of each field. Dequantizing: the value.
    Producing: the value, then the new residual if there is one."""


@dataclass(frozen=True)
class Input:
    name: str
    level: Level
    default: float | None
    """None if the caller must pass it; its node then has a NaN constant as its default."""
    is_seed: bool = False


@dataclass(frozen=True)
class Branch:
    """A scheme as it is on some architectures."""

    archs: tuple[str, ...]
    """Empty for the default branch."""
    formats: tuple[Format, ...]
    """The element format, or the equally wide formats that the scheme chooses among."""
    levels: tuple[Level, ...]
    """The block, then each coarser level in use. Each lies within the next."""
    fields: tuple[Field, ...]
    inputs: tuple[Input, ...]
    record: Record | None
    """None where the codes are a dense bit stream along each row, low bits first."""
    quantize: Program | None
    """None for a decode-only scheme."""
    dequantize: Program
    rotation: Rotation | None = None
    """The programs see only rotated values."""


@dataclass(frozen=True)
class Lowered:
    name: str
    """As a user writes it: `a_name`, or `a_name(size=64)` with the parameters not at their defaults."""
    description: str
    text: str
    """A spec that stands alone and says the same, with rules, parents and parameters resolved."""
    branches: tuple[Branch, ...]
    """The default branch comes first."""


@dataclass(frozen=True)
class LoweredProducer:
    name: str
    description: str
    text: str = field(compare=False)
    """A spec that stands alone and says the same."""
    inputs: tuple[Input, ...]
    """`x`, or `gate` and `up`; then `residual` if it is used; then the declared ones that it reads."""
    program: Program
