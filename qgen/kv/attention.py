"""Attention that reads a paged cache as it is stored."""

from typing import Any

import torch
from torch import Tensor

from qgen.kv import mla
from qgen.runtime.core.operand import Matrix
from qgen.runtime.core.shapes import Shape
from qgen.runtime.core.storage import check_tensor
from qgen.runtime.kernels.common.tiling import ceil_log2
from qgen.runtime.ops import attention
from qgen.runtime.ops.attention import Source
from qgen.runtime.ops.library import op
from qgen.runtime.ops.paging import check_cache

ROTARY_WIDTH = 64
"""DeepSeek's."""


def attend(
    query: Tensor,
    key_cache: Matrix,
    value_cache: Matrix,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    query_starts: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
    arch: str | None = None,
) -> Any:
    """Causal attention, as [tokens, heads, the values' head size] in the query's dtype. It never waits.

    Args:
        query: [tokens, heads, head size]. Its tokens are the last of their sequences, and are in the cache.
        key_cache: [blocks, block size, KV heads, head size], plain or quantized, as is `value_cache`.
        block_table: int32 or int64 [sequences, blocks of a sequence]. A block out of range reads as 0.
        seq_lens: each sequence's token count. An empty one gives zeros.
        query_starts: [sequences + 1], which marks off each sequence's tokens. By default each has one.
        scale: of the scores; by default head size ** -0.5.
        window: how many tokens each one sees, itself included.
        softcap: scores become `softcap * tanh(score / softcap)`.
        sinks: for each head, one more score, which has no value.
        return_lse: also give the natural log-sum-exp of the scores and the sink, as fp32 [tokens, heads].
        batch_invariant: keep each sequence's bits independent of its batch.
        out: a contiguous tensor for the result.
    """
    attention.check_query(query)
    check_cache(key_cache, "key_cache")
    check_cache(value_cache, "value_cache")
    numbers = max(1, query.shape[2]) ** -0.5 if scale is None else scale, window, softcap
    attention.check_numbers(*numbers)
    out, log_sums = _results(query, value_cache.shape[3:], return_lse, out)
    indexing = block_table, seq_lens, query_starts
    options = bool(batch_invariant), backend, arch
    _kv_attend(query, key_cache, value_cache, indexing, sinks, numbers, *options, out, log_sums)
    return (out, log_sums) if return_lse else out


def _results(
    query: Tensor, width: Shape, with_log_sums: bool, out: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    log_sums = query.new_empty(query.shape[:2], dtype=torch.float32) if with_log_sums else None
    shape = (*query.shape[:2], *width)
    if out is None:
        return query.new_empty(shape), log_sums
    check_tensor(out, "out")
    if (out.shape, out.dtype, out.device) != (shape, query.dtype, query.device) or not out.is_contiguous():
        raise ValueError(f"out must be a contiguous {query.dtype} tensor of {list(shape)} on {query.device}")
    return out, log_sums


@op("out", "log_sums")
def _kv_attend(
    query: Tensor,
    key_cache: Matrix,
    value_cache: Matrix,
    indexing: tuple[Any, Any, Any],
    sinks: Tensor | None,
    numbers: tuple[Any, Any, Any],
    batch_invariant: bool,
    backend: str | None,
    arch: str | None,
    out: Tensor,
    log_sums: Tensor | None,
) -> None:
    key = Source(key_cache, "key_cache", 0, key_cache.shape[3])
    value = Source(value_cache, "value_cache", 0, value_cache.shape[3])
    attention.attend(
        query, (key, None, value), indexing, sinks, numbers, (batch_invariant, backend, arch), out, log_sums
    )


def attend_mla(
    query: Tensor,
    cache: Matrix,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    scale: float,
    latent: int | None = None,
    raw_dtype: torch.dtype | None = None,
    query_starts: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
    arch: str | None = None,
) -> Any:
    """As `attend`, where a token's key is its whole entry and its value the latent part, for all heads.

    Args:
        query: [tokens, heads, R + P], with the keys' projection absorbed. The result is [tokens, heads, R].
        latent: R. By default it is the cache's width if its records have raw bytes, and else 64 less.
        raw_dtype: that of the `k_pe` in those bytes; by default the query's, or bf16 if that is fp32.
    """
    attention.check_query(query)
    check_cache(cache, "cache", rank=3)
    attention.check_numbers(scale, window, softcap)
    width, has_raw = cache.shape[2], mla.raw_bytes(cache) > 0
    latent = (width if has_raw else width - ROTARY_WIDTH) if latent is None else latent
    if not isinstance(latent, int) or not 0 < latent <= width or (has_raw and latent != width):
        raise ValueError(
            f"latent must be {'' if has_raw else 'from 1 to '}{width} for this cache, not {latent!r}"
        )
    raw_dtype = raw_dtype or (query.dtype if query.itemsize == 2 else torch.bfloat16)
    out, log_sums = _results(query, (latent,), return_lse, out)
    indexing, numbers = (block_table, seq_lens, query_starts), (scale, window, softcap)
    options = bool(batch_invariant), backend, arch
    _kv_attend_mla(query, cache, raw_dtype, indexing, sinks, numbers, *options, out, log_sums)
    return (out, log_sums) if return_lse else out


@op("out", "log_sums")
def _kv_attend_mla(
    query: Tensor,
    cache: Matrix,
    raw_dtype: torch.dtype,
    indexing: tuple[Any, Any, Any],
    sinks: Tensor | None,
    numbers: tuple[Any, Any, Any],
    batch_invariant: bool,
    backend: str | None,
    arch: str | None,
    out: Tensor,
    log_sums: Tensor | None,
) -> None:
    entries, width, latent = mla.with_one_head(cache), cache.shape[2], out.shape[2]
    key, rotary = Source(entries, "cache", 0, width), None
    if mla.raw_bytes(cache) and (halves := mla.halves(entries, latent, raw_dtype)):
        key, rotary = (Source(half, "cache", 0, half.shape[3]) for half in halves)
    elif latent < width and latent % max(16, 1 << ceil_log2(width - latent)) == 0:  # where a tile can start
        key, rotary = key._replace(width=latent), Source(entries, "cache", latent, width - latent)
    attention.attend(
        query, (key, rotary, None), indexing, sinks, numbers, (batch_invariant, backend, arch), out, log_sums
    )
