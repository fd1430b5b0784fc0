"""Checking an attention call's arguments, and describing it as a problem."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgen.runtime.core.archs import arch_of, check_arch
from qgen.runtime.core.dtypes import check_value_dtype
from qgen.runtime.core.operand import Matrix, Sizes, indices
from qgen.runtime.core.storage import check_tensor
from qgen.runtime.jit import backends, dispatch
from qgen.runtime.kernels import attention as family
from qgen.runtime.kernels.attention.problem import AttentionProblem, Call, Columns
from qgen.runtime.ops import launchers, paging
from qgen.runtime.ops.launchers import describe
from qgen.runtime.ops.rotation import rotate, rotation_of

LONGEST = 1 << 30
"""Of a sequence, and of a query's tokens times its heads."""


class Source(NamedTuple):
    """Some columns of a cache, with the caller's name for it."""

    cache: Matrix
    name: str
    first: int
    width: int


def check_numbers(scale: Any, window: Any, softcap: Any) -> None:
    if not isinstance(scale, float | int | torch.SymFloat) or not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be a finite number, not {scale!r}")
    if window is not None and (not isinstance(window, int | torch.SymInt) or window < 1):
        raise ValueError(f"window must be a positive integer or None, not {window!r}")
    if softcap is not None and (
        not isinstance(softcap, float | int | torch.SymFloat) or not 0 < softcap < math.inf
    ):
        raise ValueError(f"softcap must be a positive number or None, not {softcap!r}")


def check_query(query: Tensor) -> None:
    check_tensor(query, "query")
    check_value_dtype(query.dtype, "query")
    if query.ndim != 3:
        raise ValueError(f"query must be [tokens, heads, head size], not {list(query.shape)}")


def _check_batch(
    query: Tensor, table: Tensor, lengths: Tensor, starts: Tensor | None, block_size: int
) -> None:
    indices(table, "block_table", query.device, 2)
    indices(lengths, "seq_lens", query.device, 1)
    if len(lengths) != len(table):
        raise ValueError(
            f"seq_lens must have a length for each of block_table's {len(table)} rows, not {len(lengths)}"
        )
    if starts is None and len(query) != len(table):
        raise ValueError(
            f"query must have a token for each of {len(table)} sequences, not {len(query)}, "
            "or else come with query_starts"
        )
    if starts is not None:
        indices(starts, "query_starts", query.device, 1)
        if len(starts) != len(table) + 1:
            raise ValueError(f"query_starts must have {len(table) + 1} entries, not {len(starts)}")
    if max(table.shape[1] * block_size, len(query) * query.shape[1]) >= LONGEST:
        raise ValueError(
            "block_table must reach fewer than 2^30 tokens, and query hold fewer than 2^30 heads"
        )


def attend(
    query: Tensor,
    sources: tuple[Source, Source | None, Source | None],
    indexing: tuple[Tensor, Tensor, Tensor | None],
    sinks: Tensor | None,
    numbers: tuple[float, float | None, float | None],
    options: tuple[bool, str | None, str | None],
    out: Tensor,
    log_sums: Tensor | None,
) -> None:
    """The sources are the key, its rotary part and the value. `options`: batch_invariant, backend, arch."""
    (table, lengths, starts), (scale, window, cap), key = indexing, numbers, sources[0].cache
    _check_batch(query, table, lengths, starts, key.shape[1])
    if sinks is not None:
        check_tensor(sinks, "sinks")
        check_value_dtype(sinks.dtype, "sinks")
        if sinks.shape != query.shape[1:2] or sinks.device != query.device:
            raise ValueError(
                f"sinks must have shape [{query.shape[1]}] on {query.device}, "
                f"not {list(sinks.shape)} on {sinks.device}"
            )
        sinks = sinks.detach().float().contiguous()
    sizes = table.itemsize, lengths.itemsize, 0 if starts is None else starts.itemsize
    form = query.dtype, query.shape[1:], query.device, out.shape[2], sizes, cap is not None, *options
    settings = (("attention", *form, *[each and (describe(each.cache), *each[2:]) for each in sources]),)
    run = launchers.find(settings) or launchers.make(settings, _bind, sources, *form)
    if out.numel():
        caches: Any = tuple([each and each.cache for each in sources])
        table = table if table.stride(1) == 1 else table.contiguous()
        listed = table, lengths.contiguous(), None if starts is None else starts.contiguous(), sinks
        reach = LONGEST if window is None else int(min(window, LONGEST))
        own = torch.empty_like(out) if out.data_ptr() % 16 or _shares_memory(out, query) else out
        query = _rotated(query, key, *options[1:]) if rotation_of(key) else _aligned(query)
        run(Call(query, caches, *listed, own, log_sums, float(scale), reach, float(cap or 0)))
        if undone := rotation_of((sources[2] or sources[0]).cache):
            rotate(own, out, None, *options[1:], undone)
        elif own is not out:
            out.copy_(own)


def _rotated(query: Tensor, key: Matrix, backend: str | None, arch: str | None) -> Tensor:
    """As the keys are. Any more of it meets a record's raw bytes, which are not."""
    width = key.shape[3]
    found = torch.empty(query.shape, dtype=query.dtype, device=query.device)
    if width < query.shape[2]:
        found[..., width:] = query.detach()[..., width:]
    rotate(query[..., :width], found[..., :width], rotation_of(key), backend, arch)
    return found


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _aligned(query: Tensor) -> Tensor:
    """As its contiguous copy would be."""
    token, head, column = query.stride()
    unit = math.gcd(16 // query.itemsize, query.shape[2])
    if column == 1 and not (token | head | query.data_ptr() // query.itemsize) % unit:
        return query
    return query.detach().clone(memory_format=torch.contiguous_format)


def _bind(
    sources: tuple[Source, Source | None, Source | None],
    dtype: torch.dtype,
    shape: tuple[int, int],
    device: torch.device,
    value_width: int,
    index_sizes: tuple[int, int, int],
    caps: bool,
    batch_invariant: bool,
    backend: str | None,
    arch: str | None,
) -> tuple[launchers.Resize, bool]:
    key, rotary, value = (
        each and Columns(paging.cache_operand(each.cache, each.name, device), *each[2:], each.cache.shape[3])
        for each in sources
    )
    assert key is not None
    (blocks, block_size, kv_heads, _), (heads, width), name = sources[0].cache.shape, shape, sources[0].name
    if 0 in sources[0].cache.shape:
        raise ValueError(f"{name} must not be empty, as one of {list(sources[0].cache.shape)} is")
    if sources[2] and sources[2].cache.shape[:3] != sources[0].cache.shape[:3]:
        found = list(sources[2].cache.shape)
        raise ValueError(
            f"value_cache must have key_cache's {blocks} blocks of {block_size} by {kv_heads} heads, "
            f"not {found}"
        )
    if heads % kv_heads:
        raise ValueError(f"query's {heads} heads must be a multiple of {name}'s {kv_heads}")
    members = key, rotary, value, value_width, index_sizes, caps, batch_invariant
    problem = AttentionProblem(
        dtype,
        heads,
        kv_heads,
        blocks,
        block_size,
        *members,
        device=device,
        arch=check_arch(arch) or arch_of(device),
    )
    if width != problem.query_width:
        raise ValueError(f"query must have {name}'s head size, {problem.query_width}, not {width}")
    if (rotation := rotation_of(sources[0].cache)) and not sources[2] and value_width % rotation.size:
        raise ValueError(f"latent must be a multiple of {rotation.size}, as {name} is rotated in such runs")
    backends.check(backend, device)
    launcher = dispatch.bind(family.IMPLS, problem, backend) if heads and value_width else dispatch.nothing
    return lambda *_: launcher(Sizes((1, 1, 1))), False
