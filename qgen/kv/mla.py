"""MLA caches, [blocks, block size, width]: each token's latent vector, then its rotary part.

Where the scheme's record ends in raw bytes, the width is the latent's alone, and the rotary part is copied
into those bytes unquantized.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from qgen.dsl.ir.levels import HEAD, TENSOR
from qgen.kv.paged import gathered
from qgen.runtime.core.dtypes import check_value_dtype
from qgen.runtime.core.operand import Matrix
from qgen.runtime.core.scheme import VARIANTS
from qgen.runtime.core.storage import check_tensor
from qgen.runtime.core.tensor import QuantizedTensor, assemble
from qgen.runtime.core.tracing import constant_when_traced
from qgen.runtime.ops import paging
from qgen.runtime.ops.given import Given, present
from qgen.runtime.ops.library import op
from qgen.runtime.ops.paging import Move, check_cache


def store_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    cache: Matrix,
    slot_mapping: Tensor,
    *,
    backend: str | None = None,
    arch: str | None = None,
    **given: Given,
) -> None:
    """As `store`, for `kv_c` of [tokens, R] and `k_pe` of [tokens, P]."""
    check_cache(cache, "cache", rank=3)
    _kv_store_mla(kv_c, k_pe, cache, slot_mapping, backend, arch, present(given))


@op("cache")
def _kv_store_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    cache: Matrix,
    slot_mapping: Tensor,
    backend: str | None,
    arch: str | None,
    given: Mapping[str, Given],
) -> None:
    for name, x in (("kv_c", kv_c), ("k_pe", k_pe)):
        check_tensor(x, name)
        check_value_dtype(x.dtype, name)
        if x.ndim != 2:
            raise ValueError(f"{name} must be [tokens, width], not {list(x.shape)}")
    latent, rotary, raw = kv_c.shape[1], k_pe.shape[1], raw_bytes(cache)
    if raw and (latent != cache.shape[2] or rotary * k_pe.element_size() not in (0, raw)):
        found = f"{latent} and {rotary} of {k_pe.dtype}"
        raise ValueError(f"cache holds {cache.shape[2]} values of kv_c and {raw} bytes of k_pe, not {found}")
    if not raw and latent + rotary != cache.shape[2]:
        raise ValueError(f"kv_c and k_pe have {latent} + {rotary} values, but cache holds {cache.shape[2]}")

    entries = with_one_head(cache)
    if rotary and (both := halves(entries, latent, k_pe.dtype)):
        moves = [
            Move(kv_c[:, None], both[0], ("kv_c", "cache")),
            Move(k_pe[:, None], both[1], ("k_pe", "cache")),
        ]
    else:
        tokens = min(len(kv_c), len(k_pe))
        whole = torch.cat((kv_c[:tokens], k_pe[:tokens]), 1) if rotary else kv_c
        moves = [Move(whole[:, None], entries, ("kv_c", "cache"))]
    paging.store(moves, slot_mapping, backend, arch, given)


def gather_mla(
    cache: Matrix,
    block_table: Tensor,
    seq_lens: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    length: int | None = None,
    raw_dtype: torch.dtype = torch.bfloat16,
    backend: str | None = None,
    arch: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Each sequence's tokens, as [sequences, length, R + P]. The rest is as in `gather`.

    Args:
        raw_dtype: that of the `k_pe` which was copied into a record's raw bytes.
    """
    check_cache(cache, "cache", rank=3)
    check_value_dtype(raw_dtype, "raw_dtype")
    width = cache.shape[2] + raw_bytes(cache) // raw_dtype.itemsize
    out = gathered(cache, (width,), block_table, dtype, length, out)
    _kv_gather_mla(cache, block_table, seq_lens, out, raw_dtype, backend, arch)
    return out


@op("out")
def _kv_gather_mla(
    cache: Matrix,
    table: Tensor,
    lengths: Tensor | None,
    out: Tensor,
    raw_dtype: torch.dtype,
    backend: str | None,
    arch: str | None,
) -> None:
    entries, tokens, latent = with_one_head(cache), out[:, :, None], cache.shape[2]
    moves = [Move(tokens, entries, ("out", "cache"))]
    if raw_bytes(cache) and (both := halves(entries, latent, raw_dtype)):
        outs = tokens[..., :latent], tokens[..., latent:]
        moves = [Move(part, half, ("out", "cache")) for part, half in zip(outs, both, strict=True)]
    paging.gather(moves, table, lengths, backend, arch)


def raw_bytes(cache: Matrix) -> int:
    if isinstance(cache, Tensor):
        return 0
    span, raw = _record(cache._key)
    if raw and cache.shape[2] != span:
        raise ValueError(f"a cache with raw bytes must be one record wide, {span}, not {cache.shape[2]}")
    return raw


@constant_when_traced
def _record(key: str) -> tuple[int, int]:
    record = VARIANTS[key].record
    return (record.span, record.raw) if record else (0, 0)


def with_one_head(cache: Matrix) -> Matrix:
    if isinstance(cache, Tensor):
        return cache[:, :, None]
    if HEAD in cache.variant.levels:
        raise ValueError(f"{cache.scheme} shares values per head, and an MLA cache has no heads")
    parts = [part[:, :, None] if part.ndim > 1 else part for part in cache._parts]
    shape = torch.Size((*cache.shape[:2], 1, cache.shape[2]))
    return assemble(cache._key, cache._names, parts, shape, cache.scale_layout)


def halves(cache: Matrix, latent: int, raw_dtype: torch.dtype) -> tuple[Matrix, Matrix] | None:
    """Views for the latent and the rotary part, unless the two may share a dynamic field or a byte."""
    if isinstance(cache, Tensor):
        return cache[..., :latent], cache[..., latent:]
    variant, (codes, *fields) = cache.variant, cache._parts

    def view(key: str, codes: Tensor, width: int) -> QuantizedTensor:
        return assemble(
            key, cache._names, [codes, *fields], torch.Size((*cache.shape[:3], width)), cache.scale_layout
        )

    if variant.record and (raw := variant.record.raw):
        tail = codes[..., -raw:]
        if tail.stride(3) != 1 or any(
            n % raw_dtype.itemsize for n in (raw, tail.storage_offset(), *tail.stride()[:3])
        ):
            raise ValueError(f"the raw bytes of cache must be contiguous, and aligned for {raw_dtype}")
        return view(variant.without_raw.key, codes[..., :-raw], latent), tail.view(raw_dtype)
    if (
        variant.record
        or variant.rotation
        or variant.decoding is None
        or variant.bits != 8
        or variant.levels != (TENSOR,)
    ):
        return None
    return view(variant.key, codes[..., :latent], latent), view(
        variant.key, codes[..., latent:], cache.shape[3] - latent
    )
