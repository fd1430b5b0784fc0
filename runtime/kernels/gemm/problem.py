"""One matmul, without its data. Its `Run` takes a, b, the result, the bias, the sums and the routes."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from qgen.runtime.core.operand import Array, Operand, Plain, Prepared
from qgen.runtime.core.shapes import Triple
from qgen.runtime.jit.dispatch import Problem


@dataclass(frozen=True)
class Grouping:
    """Each group of a's rows has its own matrix of b."""

    masked: bool
    """The groups are a's matrices, rather than runs of its rows."""
    count_size: int
    gathers: bool
    scatters: bool
    weighs: bool
    repeats: int = 1
    """The grouped rows for each of a's."""


class Routes(NamedTuple):
    """Contiguous vectors. All but the first have an entry for each grouped row, which is trusted."""

    counts: Tensor
    tables: dict[int, Tensor]
    """Of the groups' blocks, by their height. Matmuls with the same groups can share them."""
    sources: Tensor | None = None
    """Its row of a, as int32."""
    targets: Tensor | None = None
    """Its row of the result, likewise."""
    factors: Tensor | None = None
    """In fp32, to multiply its sums by."""


@dataclass(frozen=True)
class GemmProblem(Problem):
    """`a @ b.T`."""

    a: Operand
    b: Operand | Prepared
    a_size: Triple
    b_size: Triple
    out: Plain
    bias: Plain | None = None
    sums: Array | None = None
    batch_invariant: bool = False
    grouping: Grouping | None = None

    def __str__(self) -> str:
        return f"{'groups of ' * bool(self.grouping)}{self.key}, M={self.m}"

    @property
    def key(self) -> str:
        """Its name in a tuning table."""
        return f"{self.a} x {self.b}, N={self.n}, K={self.k}"

    @property
    def stored_b(self) -> Operand:
        """For the kernels that read b as it is stored."""
        assert not isinstance(self.b, Prepared)
        return self.b

    @property
    def gathers(self) -> bool:
        return self.grouping is not None and self.grouping.gathers

    def rows_at(self, size: Triple) -> int:
        """Those of the result, or of each masked group, if a had this size."""
        return size[1] * self.grouping.repeats if self.grouping else size[0] * size[1]

    def with_rows(self, m: int) -> "GemmProblem":
        """Only to estimate its time."""
        return replace(
            self, a_size=(1, m, self.k), grouping=self.grouping and replace(self.grouping, repeats=1)
        )

    def group_rows(self, m: int) -> int:
        """Of so many, the rows that meet one matrix of b, on average."""
        return m if not self.grouping or self.grouping.masked else -(-m // self.b_size[0])

    def row_blocks(self, m: int, height: int) -> int:
        """The most that so many rows can be cut into, by their groups and with the rows after those."""
        if not self.grouping:
            return -(-m // height)
        groups = self.b_size[0]
        return (
            groups * -(-m // height)
            if self.grouping.masked
            else min(m, (m + (groups + 1) * (height - 1)) // height)
        )

    @property
    def out_row_stride(self) -> int | None:
        """The one that steps through all rows of the result, if one does."""
        (matrices, rows, _), (matrix, row, _) = self.a_size, self.out.values.strides
        if self.m == 1:
            return self.n
        return row if matrices == 1 else matrix if rows == 1 else row if matrix == rows * row else None

    @property
    def m(self) -> int:
        return self.rows_at(self.a_size)

    @property
    def n(self) -> int:
        return self.b_size[1]

    @property
    def k(self) -> int:
        return self.b_size[2]


@dataclass(frozen=True)
class GemmConfig:
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    swap_ab: bool
    """b is the left operand. Tensor cores want 64 rows of that one, and can take it from registers."""
    split_k: int = 1
    """Into how many parts K is cut, each for a block of its own. 0 leaves it to `min_blocks`."""
    min_blocks: int = 0
    """K is cut until there are about so many blocks."""
    backend: str = "triton"
