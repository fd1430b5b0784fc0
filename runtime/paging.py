"""Moving tokens into and out of paged caches, several caches in one launch.

A cache is a plain or a quantized tensor of [blocks, block size, heads, head size], with any strides.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgen.dsl.levels import ALL, HEAD, TENSOR
from qgen.runtime import backends, calls, plans
from qgen.runtime import given as given_values
from qgen.runtime.devices import arch_of, check_arch
from qgen.runtime.dtypes import VALUE_FORMATS, check_value_dtype
from qgen.runtime.job import BlockTable, Job, Operand, Plain, Quantized, Run, Slots
from qgen.runtime.layouts import field_layouts
from qgen.runtime.reference import routing as reference
from qgen.runtime.scheme import Variant
from qgen.runtime.storage import check_tensor
from qgen.runtime.tensor import QuantizedTensor

Cache = Tensor | QuantizedTensor


class Move(NamedTuple):
    """A cache and the values that go into it or come out of it, with the caller's names for both."""

    values: Tensor
    cache: Cache
    names: tuple[str, str]


def store(
    moves: Sequence[Move], slots: Tensor, backend: str | None, arch: str | None, given: Mapping[str, Any]
) -> None:
    """Each move's values are [tokens, heads, head size]. Tokens beyond the slots are left out."""
    described = map(plans.describe, (slots, *given.values(), *[each for move in moves for each in move[:2]]))
    key = ("store", backend, arch, *given, *described)
    plan = plans.find(key) or plans.keep(key, _store_plan(moves, slots, backend, arch, given))
    plan(moves, slots, given)


def gather(
    moves: Sequence[Move], table: Tensor, lengths: Tensor | None, backend: str | None, arch: str | None
) -> None:
    """Each move's values are [sequences, length, heads, head size]."""
    described = map(plans.describe, (table, lengths, *[each for move in moves for each in move[:2]]))
    key = ("gather", backend, arch, *described)
    plan = plans.find(key) or plans.keep(key, _gather_plan(moves, table, lengths, backend, arch))
    plan(moves, [table] if lengths is None else [table, lengths])


def check_cache(cache: Cache, name: str, rank: int = 4) -> None:
    if not isinstance(cache, QuantizedTensor):
        check_tensor(cache, name)
        if cache.dtype not in VALUE_FORMATS:
            hint = "wrap quantized bytes in a QuantizedTensor"
            raise TypeError(f"{name} must be bfloat16, float16 or float32, not {cache.dtype}; {hint}")
    if len(cache.shape) != rank:
        meaning = "[blocks, block size, heads, head size]" if rank == 4 else "[blocks, block size, width]"
        raise ValueError(f"{name} must be {meaning}, not {list(cache.shape)}")


def static_fields(variant: Variant) -> list[str]:
    """The fields that belong to the whole cache. A scheme that does not fit a cache is refused."""
    for level in variant.levels:
        if level not in (HEAD, TENSOR) and level.rows != 1:
            raise ValueError(
                f"{variant.scheme} does not fit a cache: it shares values per {level}, and a cache can share "
                "them only within a token's head, or statically for each head or the whole tensor"
            )
    return [field.name for field in variant.fields if field.level.matrices == ALL]


def _parts(cache: Cache) -> list[Tensor]:
    return [cache] if isinstance(cache, Tensor) else cache._parts


def _end(cache: Cache, name: str, device: torch.device) -> Plain | Quantized:
    check_cache(cache, name)
    if cache.device != device:
        raise ValueError(f"{name} must be on {device}, not {cache.device}")
    if cache.shape[0] * cache.shape[1] >= 1 << 31:
        raise ValueError(f"{name} has 2^31 slots or more")
    if isinstance(cache, Tensor):
        return Plain(_operand(cache), cache.dtype)
    for part in cache._parts:
        check_tensor(part, name)
    static_fields(cache.variant)
    if cache.scale_layout != "row_major":
        raise ValueError(f"{name} must have scale_layout 'row_major', with any strides")
    return Quantized(
        cache.variant, field_layouts(cache.variant, "row_major"), tuple(map(_operand, cache._parts))
    )


def _operand(part: Tensor) -> Operand:
    size, address = part.element_size(), part.data_ptr() % 16
    if part.ndim == 1:
        return Operand((0, part.stride(0), 1), size, address)
    block, slot, head, column = part.stride()
    return Operand(
        (slot, head * (part.shape[2] > 1), column if part.shape[3] > 1 else 1), size, address, block
    )


def _launch(jobs: list[Job], backend: str | None, device: torch.device) -> Run:
    if any(job.size[0] * job.size[1] >= 1 << 30 for job in jobs):
        raise ValueError("one call can move fewer than 2^30 heads")
    chosen = backends.choose(backend, device)
    backends.report("a paged cache's move", backend, device)
    return chosen.prepare(*jobs) if jobs else lambda operands: None


def _static_given(variant: Variant, cache: QuantizedTensor, given: Mapping[str, Any]) -> dict[str, Any]:
    """The caller's values, and the cache's own static fields."""
    scheme, quantizer, static = variant.scheme, variant.quantizer, static_fields(variant)
    if quantizer is None:
        raise ValueError(f"scheme {scheme} is decode-only: its spec does not say how to quantize")
    if twice := [name for name in static if name in given]:
        raise ValueError(f"{twice[0]} is the cache's own: set it in the cache, not in the call")
    whole = {**given, **{name: cache.parts[name] for name in static}}
    given_values.check_names(variant, whole)
    for index in quantizer.behind(quantizer.needs, whole):
        if (level := quantizer.statistics[index].level).matrices == ALL:
            raise ValueError(
                f"{scheme} does not fit a cache: it needs a statistic per {level} that no field holds"
            )
    return whole


def _store_plan(
    moves: Sequence[Move], slots: Tensor, backend: str | None, arch: str | None, given: Mapping[str, Any]
) -> Callable[..., None]:
    check_tensor(moves[0].values, moves[0].names[0])
    device = moves[0].values.device
    mapping, tokens = calls.indices(slots, "slot_mapping", device, 1), len(slots)
    if given and all(isinstance(move.cache, Tensor) for move in moves):
        raise TypeError(f"{moves[0].names[1]} is not quantized, and takes no {next(iter(given))}")
    jobs, steps = [], []
    for place, (x, cache, (name, cache_name)) in enumerate(moves):
        check_tensor(x, name)
        check_value_dtype(x.dtype, name)
        sink = _end(cache, cache_name, device)
        if x.ndim != 3 or len(x) < tokens or x.shape[1:] != cache.shape[2:] or x.device != device:
            wanted = f"[{tokens} tokens or more, {cache.shape[2]}, {cache.shape[3]}] on {device}"
            raise ValueError(
                f"{name} must be {wanted} to suit {cache_name}, not {list(x.shape)} on {x.device}"
            )
        for part in _parts(cache):
            if part.ndim > 1:
                calls.check_writable(part, cache_name)
        whole = {} if isinstance(cache, Tensor) else _static_given(cache.variant, cache, given)
        size = tokens, x.shape[1], x.shape[2]
        arguments = sink.variant.arguments if isinstance(sink, Quantized) else {}
        planned = {n: given_values.plan(arguments[n], value, size, device) for n, value in whole.items()}
        if tokens and math.prod(cache.shape):
            routing, passed = Slots(mapping, *cache.shape[:2]), {n: o for n, (o, _) in planned.items()}
            chosen = check_arch(arch) or arch_of(device)
            jobs.append(Job(size, x.dtype, calls.plain(x), sink, passed, device, chosen, routing))
            steps.append((place, len(x) > tokens, [(n, convert) for n, (_, convert) in planned.items()]))
    run, capacity = _launch(jobs, backend, device), min(math.prod(move.cache.shape[:2]) for move in moves)
    on_host = device.type == "cpu" and tokens > 0

    def plan(moves: Sequence[Move], slots: Tensor, given: Mapping[str, Any]) -> None:
        if on_host and (last := int(slots.max())) >= capacity:
            raise IndexError(f"slot_mapping has slot {last}, which is out of bounds for {capacity} slots")
        if tokens and not capacity:  # there is no kernel to assert it
            reference.check_slots(slots, capacity)
        operands: list[Any] = []
        for place, longer, converters in steps:
            x, cache, _ = moves[place]
            operands += x[:tokens] if longer else x, *_parts(cache)
            operands += [convert(given[n] if n in given else getattr(cache, n)) for n, convert in converters]
            operands.append(slots)
        run(operands)

    return plan


def _gather_plan(
    moves: Sequence[Move], table: Tensor, lengths: Tensor | None, backend: str | None, arch: str | None
) -> Callable[..., None]:
    device = moves[0].cache.device
    blocks = calls.indices(table, "block_table", device, 2)
    ends = None if lengths is None else calls.indices(lengths, "seq_lens", device, 1)
    if lengths is not None and len(lengths) != len(table):
        raise ValueError(f"seq_lens must have a length for each of block_table's {len(table)} rows")
    jobs, moved, blank = [], [], []
    for place, (out, cache, (name, cache_name)) in enumerate(moves):
        source = _end(cache, cache_name, device)
        check_value_dtype(out.dtype, name)
        calls.check_writable(out, name)
        sink, (sequences, length, heads, width) = calls.plain(out), out.shape
        if length > table.shape[1] * cache.shape[1]:
            raise ValueError(f"block_table reaches {table.shape[1] * cache.shape[1]} tokens, not {length}")
        if sink.scattered:
            raise ValueError(f"one stride must step through the sequences and tokens of {name}")
        if out.numel() and cache.shape[0]:
            routing = BlockTable(blocks, ends, cache.shape[0], cache.shape[1], length)
            size, chosen = (sequences * length, heads, width), check_arch(arch) or arch_of(device)
            jobs.append(Job(size, out.dtype, source, sink, {}, device, chosen, routing))
            moved.append(place)
        else:
            blank.append(place)
    run = _launch(jobs, backend, device)

    def plan(moves: Sequence[Move], indices: list[Tensor]) -> None:
        run(
            [each for place in moved for each in (*_parts(moves[place].cache), moves[place].values, *indices)]
        )
        for place in blank:
            moves[place].values.zero_()

    return plan
