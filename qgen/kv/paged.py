"""Paged caches of keys and values."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from qgen.dsl.ir.formats import Cast
from qgen.runtime.core import casts, packing
from qgen.runtime.core.archs import arch_of
from qgen.runtime.core.dtypes import SIGNED, check_value_dtype
from qgen.runtime.core.operand import Matrix
from qgen.runtime.core.scheme import Scheme
from qgen.runtime.core.storage import check_tensor
from qgen.runtime.core.tensor import QuantizedTensor, assemble, checked_shape, empty
from qgen.runtime.ops import given as given_values
from qgen.runtime.ops import paging
from qgen.runtime.ops.given import Given, present
from qgen.runtime.ops.library import op
from qgen.runtime.ops.paging import Move, check_cache


def allocate(
    scheme: Scheme | str,
    shape: Sequence[int],
    *,
    head_major: bool = False,
    device: torch.device | str | None = None,
    arch: str | None = None,
    **static: Given,
) -> QuantizedTensor:
    """A cache of zero bytes: [blocks, block size, heads, head size], or for MLA [blocks, block size, width].

    Args:
        head_major: keep each block's memory as [heads, block size, head size]. The shape stays the same.
        static: the fields that the scheme has per head or per tensor. One whose name ends in "scale" is
            1 if left out, and any other is 0. A codebook is required.
    """
    size, device = checked_shape(shape), torch.empty(0, device=device).device
    if len(size) != 4 and (len(size) != 3 or head_major):
        raise ValueError(f"shape must be [blocks, block size, heads, head size], not {list(size)}")
    form = empty(scheme, size, device="meta", arch=arch or arch_of(device))
    variant, names = form.variant, paging.static_fields(form.variant)
    if unknown := [name for name in static if name not in names]:
        raise TypeError(
            f"{variant.scheme} has no static field {unknown[0]}; it has {', '.join(names) or 'none'}"
        )
    parts = {name: _zeros(part, head_major, device) for name, part in form.parts.items()}
    for field in variant.fields:
        if field == variant.codebook and static.get(field.name) is None:
            raise TypeError(f"{variant.scheme} needs the codebook {field.name}")
        if field.name in names:
            value = present(static).get(field.name, float(field.name.endswith("scale")))
            on_device = value.to(device) if isinstance(value, Tensor) else value
            _, convert = given_values.passing(field, on_device, tuple(size), device)
            numbers = torch.as_tensor(convert(on_device), dtype=torch.float32, device=device).flatten()
            stored = packing.narrowed(casts.encode(numbers, Cast.to(field.format)), field.format)
            parts[field.name].view(stored.dtype).copy_(stored)
    return assemble(variant.key, variant.names, list(parts.values()), size, "row_major")


def _zeros(form: Tensor, head_major: bool, device: torch.device) -> Tensor:
    swapped = head_major and form.ndim == 4
    shape = form.transpose(1, 2).shape if swapped else form.shape
    zeros = torch.zeros(shape, dtype=SIGNED[form.element_size()], device=device).view(form.dtype)
    return zeros.transpose(1, 2) if swapped else zeros


def store(
    key: Tensor,
    value: Tensor,
    key_cache: Matrix,
    value_cache: Matrix,
    slot_mapping: Tensor,
    *,
    backend: str | None = None,
    arch: str | None = None,
    **given: Given,
) -> None:
    """Quantize each token's key and value into its slot of the caches, in one launch.

    Args:
        key: [tokens, heads, head size], as is `value`. Tokens beyond `slot_mapping` are ignored.
        key_cache: a quantized tensor of [blocks, block size, heads, head size], or a plain one to copy into.
        slot_mapping: int32 or int64. A token whose slot is negative is skipped. One past the cache's
            end fails as PyTorch's indexing does: with an IndexError on the CPU, and an assertion on a GPU.
        given: the inputs of both caches' schemes.
    """
    _kv_store(
        key, value, key_cache, value_cache, slot_mapping, backend, arch, present(given) if given else given
    )


@op("key_cache", "value_cache")
def _kv_store(
    key: Tensor,
    value: Tensor,
    key_cache: Matrix,
    value_cache: Matrix,
    slot_mapping: Tensor,
    backend: str | None,
    arch: str | None,
    given: Mapping[str, Given],
) -> None:
    moves = Move(key, key_cache, ("key", "key_cache")), Move(value, value_cache, ("value", "value_cache"))
    paging.store(moves, slot_mapping, backend, arch, given)


def gather(
    key_cache: Matrix,
    value_cache: Matrix,
    block_table: Tensor,
    seq_lens: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    length: int | None = None,
    backend: str | None = None,
    arch: str | None = None,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The keys and values of each sequence, as [sequences, length, heads, head size], in one launch.

    Args:
        block_table: int32 or int64 [sequences, blocks of a sequence]. A block out of range reads as 0.
        seq_lens: each sequence's token count. Later tokens read as 0.
        dtype: by default that of `out`, or of a plain cache, or else fp32.
        length: how many tokens of each sequence; by default those of `out`, or all that the table reaches.
        out: the two tensors to fill and return.
    """
    if out is not None and (not isinstance(out, tuple | list) or len(out) != 2):
        raise TypeError("out must be a pair of tensors, for the keys and the values")
    check_cache(key_cache, "key_cache")
    check_cache(value_cache, "value_cache")
    keys = gathered(key_cache, key_cache.shape[2:], block_table, dtype, length, out[0] if out else None)
    values = gathered(value_cache, value_cache.shape[2:], block_table, dtype, length, out[1] if out else None)
    _kv_gather(key_cache, value_cache, block_table, seq_lens, keys, values, backend, arch)
    return keys, values


def gathered(
    cache: Matrix,
    token: Sequence[int],
    block_table: Tensor,
    dtype: torch.dtype | None,
    length: int | None,
    out: Tensor | None,
) -> Tensor:
    """The tensor for a gather to fill, each of whose tokens has the shape `token`."""
    check_tensor(block_table, "block_table")
    if block_table.ndim != 2:
        raise ValueError(f"block_table must be [sequences, blocks], not {list(block_table.shape)}")
    if out is not None:
        check_tensor(out, "out")
    if length is None:
        length = out.shape[1] if out is not None and out.ndim > 1 else block_table.shape[1] * cache.shape[1]
    elif not isinstance(length, int | torch.SymInt) or length < 0:
        raise ValueError(f"length must be an integer that is not negative, not {length!r}")
    shape = (block_table.shape[0], length, *token)
    if out is None:
        dtype = dtype or (cache.dtype if isinstance(cache, Tensor) else torch.float32)
        check_value_dtype(dtype, "dtype")
        return torch.empty(shape, dtype=dtype, device=cache.device)
    if out.shape != shape or out.device != cache.device:
        raise ValueError(
            f"out must have shape {list(shape)} on {cache.device}, not {list(out.shape)} on {out.device}"
        )
    if dtype is not None and out.dtype != dtype:
        raise TypeError(f"out has dtype {out.dtype}, but dtype is {dtype}")
    return out


@op("keys", "values")
def _kv_gather(
    key_cache: Matrix,
    value_cache: Matrix,
    table: Tensor,
    lengths: Tensor | None,
    keys: Tensor,
    values: Tensor,
    backend: str | None,
    arch: str | None,
) -> None:
    moves = Move(keys, key_cache, ("out", "key_cache")), Move(values, value_cache, ("out", "value_cache"))
    paging.gather(moves, table, lengths, backend, arch)
