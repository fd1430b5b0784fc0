"""The quantized keys and values of a batch whose sequences all have one length."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qgen import kv
from qgen.plugins.transformers.cache_scales import Range
from qgen.runtime.core.shapes import ceil_div
from qgen.runtime.core.tensor import QuantizedTensor, assemble
from qgen.sharding import bits_of

BLOCK = 16


class Pages:
    """Tokens from position `start` to `end`, under one set of static fields.

    Block `n` of sequence `s` is block `n * sequences + s` of the caches.
    """

    def __init__(self, ranges: Sequence[Range], like: Sequence[Tensor], start: int) -> None:
        """`ranges` and `like` are pairs, for keys and values. `like` is shaped as for `append`."""
        self.ranges = ranges
        self.caches = [each.allocate(x, BLOCK) for each, x in zip(ranges, like, strict=True)]
        self.dtypes = [x.dtype for x in like]
        self.start = self.end = start
        self._number(len(like[0]), 0)

    @property
    def sequences(self) -> int:
        return len(self._table)

    def append(self, key: Tensor, value: Tensor) -> None:
        """Both are [sequences, heads, tokens, head size]."""
        held, count = self.end - self.start, key.shape[2]
        if held + count > self._slots.shape[1]:
            self._move(self._table, held + count)
        key, value = (x.transpose(1, 2).flatten(0, 1) for x in (key, value))
        kv.store(key, value, self.caches[0], self.caches[1], self._slots[:, held : held + count].flatten())
        self.end += count

    def read(self, first: int) -> list[Tensor]:
        """The keys and values from position `first` on, shaped as for `append`."""
        skipped, held = max(first - self.start, 0), self.end - self.start
        # Whole blocks are gathered, so that most steps have the shape, and so the launcher, of the last.
        table = self._table[:, skipped // BLOCK : ceil_div(held, BLOCK)]
        keys, values = (
            torch.empty((len(table), table.shape[1] * BLOCK, *q.shape[2:]), dtype=dtype, device=q.device)
            for q, dtype in zip(self.caches, self.dtypes, strict=True)
        )
        kv.gather(self.caches[0], self.caches[1], table, out=(keys, values))
        return [x.narrow(1, skipped % BLOCK, held - skipped).transpose(1, 2) for x in (keys, values)]

    def select(self, sequences: Tensor) -> None:
        self._move(self._table[sequences.to(self._table.device)], self.end - self.start)

    def forget(self, first: int) -> None:
        """Free the blocks before position `first`, once they are enough to pay for the copy."""
        spent = (first - self.start) // BLOCK
        if 4 * spent > self._table.shape[1]:
            self.start += spent * BLOCK
            self._move(self._table[:, spent:], self.end - self.start)

    def _move(self, table: Tensor, tokens: int) -> None:
        """Copy the table's blocks to caches for this many tokens. Doubling would undo what 8 bits save."""
        blocks = ceil_div(tokens + tokens // 4, BLOCK)
        kept = table[:, :blocks].T.flatten()
        self.caches = [_copied(q, kept, blocks * len(table)) for q in self.caches]
        self._number(len(table), blocks)

    def _number(self, sequences: int, blocks: int) -> None:
        device = self.caches[0].device
        self._table = torch.arange(blocks * sequences, device=device).view(blocks, sequences).T.contiguous()
        self._slots = (self._table[..., None] * BLOCK + torch.arange(BLOCK, device=device)).flatten(1)


def _copied(cache: QuantizedTensor, kept: Tensor, blocks: int) -> QuantizedTensor:
    """A cache of `blocks` that begins with the bytes of those in `kept`."""
    parts = []
    for part in cache.parts.values():
        if part.ndim > 1:  # the others are static
            old = bits_of(part)
            new = old.new_zeros((blocks, *part.shape[1:]))
            new[: len(kept)] = old[kept]
            part = new.view(part.dtype)
        parts.append(part)
    shape = torch.Size((blocks, *cache.shape[1:]))
    return assemble(cache.variant.key, cache.variant.names, parts, shape, cache.scale_layout)
