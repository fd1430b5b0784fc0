"""One attention call, without its data or the size of its batch. Its `Run` takes a `Call`."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from qgen.dsl.ir.levels import TENSOR
from qgen.runtime.core.operand import Array, Matrix, Operand
from qgen.runtime.jit.dispatch import Problem
from qgen.runtime.kernels.common.reader import levels_of

SHORT_ROWS, SHORT_TOKENS = 32, 8
"""A sequence with at most so many query tokens, and so many rows for a KV head, has its keys split."""


@dataclass(frozen=True)
class Columns:
    """Some of each head of a cache. Its arrays' strides are those of a slot, a head, a column and a block."""

    cache: Operand
    first: int
    width: int
    head_size: int
    """The cache's."""

    @property
    def arrays(self) -> list[Array]:
        """A value for the whole cache is the same for every head."""
        own = zip(self.cache.arrays, levels_of(self.cache), strict=True)
        return [
            replace(array, strides=(0, 0, array.strides[2])) if level.extents == TENSOR.extents else array
            for array, level in own
        ]


@dataclass(frozen=True)
class AttentionProblem(Problem):
    dtype: torch.dtype
    heads: int
    kv_heads: int
    blocks: int
    block_size: int
    key: Columns
    rotary: Columns | None
    """More of each key, which meets the rest of the query."""
    value: Columns | None
    """None where the values are the first `value_width` of the key's columns."""
    value_width: int
    index_sizes: tuple[int, int, int]
    """The item sizes of the table, the lengths and the starts. The last is 0 for one token a sequence."""
    caps: bool
    batch_invariant: bool

    @property
    def columns(self) -> tuple[Columns, Columns | None, Columns | None]:
        return self.key, self.rotary, self.value

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def query_width(self) -> int:
        return self.key.width + (self.rotary.width if self.rotary else 0)

    @property
    def short_tokens(self) -> int:
        """The most that a short sequence has in the query."""
        return max(1, min(SHORT_TOKENS, SHORT_ROWS // self.group)) if self.index_sizes[2] else 1

    def row_blocks(self, rows: int) -> int:
        """Of so many rows, that a short sequence has for a KV head."""
        return -(-self.short_tokens * self.group // rows)

    def __str__(self) -> str:
        caches = " and ".join(dict.fromkeys(str(each.cache) for each in (self.key, self.value or self.key)))
        return f"attention over {caches}, {self.heads} heads on {self.kv_heads} of {self.query_width}"


class Call(NamedTuple):
    """The query's heads are contiguous. So are the results, the index vectors and the table's rows."""

    query: Tensor
    caches: tuple[Matrix, Matrix | None, Matrix | None]
    """Those of the key, the rotary part and the value."""
    table: Tensor
    lengths: Tensor
    starts: Tensor | None
    sinks: Tensor | None
    """In fp32."""
    out: Tensor
    log_sums: Tensor | None
    scale: float
    window: int
    cap: float
