"""Sharing a short sequence's keys out among blocks. The lengths are only known on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from qgen.runtime.core.shapes import ceil_div
from qgen.runtime.kernels.attention.problem import AttentionProblem, Call

LEAST_KEYS, MOST_SPLITS = 128, 256
START = 200
"""A block's fixed work takes as long as so many keys."""


class Parts(NamedTuple):
    """Each split's result and its log-sum-exp in base 2, for each row: a sequence, its token and a head."""

    splits: int
    results: Tensor | None = None
    log_sums: Tensor | None = None


def split(problem: AttentionProblem, call: Call, blocks: int, resident: int) -> Parts:
    """For so many blocks without splitting, of which so many run at once. The table bounds the lengths."""
    keys = min(call.table.shape[1] * problem.block_size, call.window + problem.short_tokens)
    counts = {
        max(1, min(rounds * resident // blocks, keys // LEAST_KEYS, MOST_SPLITS))
        for rounds in (0, 1, 2, 3, 4)
    }
    count = min(
        sorted(counts), key=lambda n: ceil_div(n * blocks, resident) * (keys / n + START) + START * (n > 1)
    )
    if count == 1 or problem.batch_invariant:
        return Parts(1)
    rows = len(call.lengths) * problem.short_tokens * problem.heads
    log_sums = torch.empty((rows, count), dtype=torch.float32, device=problem.device)
    return Parts(count, log_sums.new_empty((rows, count, problem.value_width)), log_sums)
