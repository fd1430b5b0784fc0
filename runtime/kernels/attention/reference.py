"""Attention in plain PyTorch, in float64 where the device has it. It waits for the lengths."""

import itertools
import math

import torch
from torch import Tensor

from qgen.runtime.core.dtypes import SIGNED
from qgen.runtime.core.operand import Matrix, parts_of
from qgen.runtime.core.tensor import assemble
from qgen.runtime.jit.dispatch import Launcher, Program
from qgen.runtime.kernels.attention.problem import AttentionProblem, Call, Columns
from qgen.runtime.kernels.gemm.reference import values_of

TOKENS_AT_ONCE = 256


def unsupported(problem: AttentionProblem) -> str | None:
    return None


def programs(problem: AttentionProblem) -> list[Program]:
    return []


def bind(problem: AttentionProblem) -> Launcher:
    return lambda sizes: lambda call: _attend(problem, call)


@torch.no_grad()
def _attend(problem: AttentionProblem, call: Call) -> None:
    tokens, capacity = len(call.query), call.table.shape[1] * problem.block_size
    starts = range(tokens + 1) if call.starts is None else call.starts.clamp(0, tokens).tolist()
    call.out.zero_()
    if call.log_sums is not None:
        call.log_sums.copy_(torch.tensor(-math.inf) if call.sinks is None else call.sinks)
    lengths = call.lengths.clamp(0, capacity).tolist()
    for blocks, length, (start, end) in zip(call.table, lengths, itertools.pairwise(starts), strict=True):
        for first in range(start, end, TOKENS_AT_ONCE):
            own = slice(first, min(first + TOKENS_AT_ONCE, end))
            _attend_some(problem, call, own, blocks, range(length - end + own.start, length - end + own.stop))


def _attend_some(problem: AttentionProblem, call: Call, own: slice, blocks: Tensor, places: range) -> None:
    """`places` are those of the query's tokens in their sequence."""
    if places.stop <= 0:
        return
    seen = torch.arange(max(0, places.start + 1 - call.window), places.stop, device=problem.device)
    key, rotary, value = (
        _read(problem, columns, cache, blocks, seen) if columns and cache is not None else None
        for columns, cache in zip(problem.columns, call.caches, strict=True)
    )
    assert key is not None
    value = key[..., : problem.value_width] if value is None else value
    key = key if rotary is None else torch.cat([key, rotary], -1)
    query = call.query[own].to(key.dtype).unflatten(1, (problem.kv_heads, -1))
    scores = torch.einsum("qhgd,khd->qhgk", query, key).flatten(1, 2) * call.scale
    scores = torch.tanh(scores / call.cap) * call.cap if problem.caps else scores
    behind = torch.arange(places.start, places.stop, device=problem.device)[:, None, None] - seen
    scores = scores.masked_fill((behind < 0) | (behind >= call.window), -math.inf)
    total = scores.logsumexp(-1)
    total = total if call.sinks is None else total.logaddexp(call.sinks.to(total.dtype))
    weights = (scores - total.masked_fill(total == -math.inf, 0)[..., None]).exp()
    call.out[own] = torch.einsum(
        "qhgk,khd->qhgd", weights.unflatten(1, (problem.kv_heads, -1)), value
    ).flatten(1, 2)
    if call.log_sums is not None:
        call.log_sums[own] = total


def _read(
    problem: AttentionProblem, columns: Columns, cache: Matrix, blocks: Tensor, tokens: Tensor
) -> Tensor:
    """As [tokens, heads, width]. A block that the cache lacks reads as zero."""
    block, slot = blocks[tokens // problem.block_size].long(), tokens % problem.block_size
    exists = (block >= 0) & (block < problem.blocks)
    parts = [
        part.view(SIGNED[part.itemsize])[block * exists, slot].view(part.dtype) if part.ndim > 1 else part
        for part in parts_of(cache)
    ]
    shape = torch.Size((len(tokens), *cache.shape[2:]))
    found = (
        parts[0]
        if isinstance(cache, Tensor)
        else assemble(cache._key, cache._names, parts, shape, "row_major")
    )
    return values_of(found).narrow(-1, columns.first, columns.width).masked_fill(~exists[:, None, None], 0)
