"""Moving tokens into and out of paged caches, one or two caches in one launch.

A cache is a plain or a quantized tensor of [blocks, block size, heads, head size], with any strides.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgen.dsl.ir.levels import ALL, HEAD, TENSOR
from qgen.runtime.core.archs import arch_of, check_arch
from qgen.runtime.core.batch import Batch
from qgen.runtime.core.dtypes import VALUE_FORMATS, check_value_dtype
from qgen.runtime.core.layouts import field_layouts
from qgen.runtime.core.operand import (
    Array,
    Matrix,
    Operand,
    Plain,
    Quantized,
    Sizes,
    indices,
    parts_of,
    plain,
)
from qgen.runtime.core.scheme import Variant
from qgen.runtime.core.storage import check_tensor
from qgen.runtime.core.tensor import QuantizedTensor
from qgen.runtime.jit import backends, dispatch
from qgen.runtime.jit.dispatch import Run
from qgen.runtime.kernels.convert.problem import BlockTable, ConvertProblem, Slots
from qgen.runtime.kernels.convert.reference import routing as reference
from qgen.runtime.ops import calls, launchers
from qgen.runtime.ops import given as given_values
from qgen.runtime.ops.launchers import describe


class Move(NamedTuple):
    """A cache and the values that go into it or come out of it, with the caller's names for both."""

    values: Tensor
    cache: Matrix
    names: tuple[str, str]


def store(
    moves: Sequence[Move], slots: Tensor, backend: str | None, arch: str | None, given: Mapping[str, Any]
) -> None:
    """Each move's values are [tokens, heads, head size]. Tokens beyond the slots are left out."""
    caches = [describe(move.cache) for move in moves]
    settings = "store", backend, arch, *given, *map(describe, given.values()), *caches
    key = settings, describe(slots), *[describe(move.values) for move in moves]
    call = launchers.find(key) or launchers.make(key, _bind_store, moves, slots, backend, arch, given)
    call(moves, slots, given)


def gather(
    moves: Sequence[Move], table: Tensor, lengths: Tensor | None, backend: str | None, arch: str | None
) -> None:
    """Each move's values are [sequences, length, heads, head size]."""
    settings = "gather", backend, arch, *[describe(move.cache) for move in moves]
    key = settings, describe(table), describe(lengths), *[describe(move.values) for move in moves]
    call = launchers.find(key) or launchers.make(key, _bind_gather, moves, table, lengths, backend, arch)
    call(moves, [table] if lengths is None else [table, lengths])


def check_cache(cache: Matrix, name: str, rank: int = 4) -> None:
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
    if (book := variant.codebook) and book.level.matrices != ALL:
        raise ValueError(f"{variant.scheme} does not fit a cache, which can have only one codebook")
    for level in (*variant.levels, *(field.level for field in variant.fields if field != book)):
        if level not in (HEAD, TENSOR) and level.rows != 1:
            raise ValueError(
                f"{variant.scheme} does not fit a cache: it shares values per {level}, and a cache can share "
                "them only within a token's head, or statically for each head or the whole tensor"
            )
    return [field.name for field in variant.fields if field.level.matrices == ALL]


def cache_operand(cache: Matrix, name: str, device: torch.device) -> Operand:
    check_cache(cache, name)
    if cache.device != device:
        raise ValueError(f"{name} must be on {device}, not {cache.device}")
    if cache.shape[0] * cache.shape[1] >= 1 << 31:
        raise ValueError(f"{name} has 2^31 slots or more")
    if isinstance(cache, Tensor):
        return Plain(_array(cache), cache.dtype)
    for part in cache._parts:
        check_tensor(part, name)
    static_fields(cache.variant)
    if cache.scale_layout != "row_major":
        raise ValueError(f"{name} must have scale_layout 'row_major', with any strides")
    return Quantized(
        cache.variant, field_layouts(cache.variant, "row_major"), tuple(map(_array, cache._parts))
    )


def _array(part: Tensor) -> Array:
    size, address = part.element_size(), part.data_ptr() % 16
    if part.ndim == 1:
        return Array((0, part.stride(0), part.stride(0)), size, address)
    block, slot, head, column = part.stride()
    return Array((slot, head * (part.shape[2] > 1), column if part.shape[3] > 1 else 1), size, address, block)


def _bind(problems: list[ConvertProblem], backend: str | None, device: torch.device) -> Callable[[int], Run]:
    """For a number of matrices."""
    if any(each.size[0] * each.size[1] >= 1 << 30 for each in problems):
        raise ValueError("one call can move fewer than 2^30 heads")
    backends.check(backend, device)
    if not problems:
        return lambda matrices: dispatch.nothing(Sizes((0, 0, 0)))
    first, second = problems[0], problems[1] if len(problems) > 1 else None
    launcher, rest = calls.bind(replace(first, paired=second), backend), first.size[1:]
    return lambda matrices: launcher(Sizes((matrices, *rest)))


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


def _bind_store(
    moves: Sequence[Move], slots: Tensor, backend: str | None, arch: str | None, given: Mapping[str, Any]
) -> tuple[launchers.Resize, bool]:
    check_tensor(moves[0].values, moves[0].names[0])
    device = moves[0].values.device
    mapping, tokens = indices(slots, "slot_mapping", device, 1), len(slots)
    if given and all(isinstance(move.cache, Tensor) for move in moves):
        raise TypeError(f"{moves[0].names[1]} is not quantized, and takes no {next(iter(given))}")
    problems, steps, resizable = [], [], tokens > 1
    for place, (x, cache, (name, cache_name)) in enumerate(moves):
        check_tensor(x, name)
        check_value_dtype(x.dtype, name)
        output = cache_operand(cache, cache_name, device)
        if x.ndim != 3 or len(x) < tokens or x.shape[1:] != cache.shape[2:] or x.device != device:
            wanted = f"[{tokens} tokens or more, {cache.shape[2]}, {cache.shape[3]}] on {device}"
            raise ValueError(
                f"{name} must be {wanted} to suit {cache_name}, not {list(x.shape)} on {x.device}"
            )
        for part in parts_of(cache):
            if part.ndim > 1:
                calls.check_writable(part, cache_name)
        whole = {} if isinstance(cache, Tensor) else _static_given(cache.variant, cache, given)
        size = tokens, x.shape[1], x.shape[2]
        arguments = output.variant.arguments if isinstance(output, Quantized) else {}
        passed_as = {n: given_values.passing(arguments[n], value, size, device) for n, value in whole.items()}
        suited = (given_values.suits_any_batch(arguments[n], v, Batch(size)) for n, v in whole.items())
        resizable = resizable and len(x) == tokens and all(suited)
        if tokens and math.prod(cache.shape):
            routing, passed = Slots(mapping, *cache.shape[:2]), {n: o for n, (o, _) in passed_as.items()}
            chosen = check_arch(arch) or arch_of(device)
            problems.append(
                ConvertProblem(size, x.dtype, plain(x), output, passed, routing, device=device, arch=chosen)
            )
            steps.append((place, len(x) > tokens, [(n, convert) for n, (_, convert) in passed_as.items()]))
    sized, capacity = _bind(problems, backend, device), min(math.prod(move.cache.shape[:2]) for move in moves)
    on_host = device.type == "cpu" and tokens > 0

    def call(run: Run, moves: Sequence[Move], slots: Tensor, given: Mapping[str, Any]) -> None:
        if on_host and (last := int(slots.max())) >= capacity:
            raise IndexError(f"slot_mapping has slot {last}, which is out of bounds for {capacity} slots")
        if tokens and not capacity:  # there is no kernel to assert it
            reference.check_slots(slots, capacity)
        arrays: list[Any] = []
        for place, longer, converters in steps:
            x, cache, _ = moves[place]
            arrays += x[:tokens] if longer else x, *parts_of(cache)
            arrays += [convert(given[n] if n in given else getattr(cache, n)) for n, convert in converters]
            arrays.append(slots)
        run(arrays)

    return lambda count, _: functools.partial(call, sized(count or tokens)), resizable


def _bind_gather(
    moves: Sequence[Move], table: Tensor, lengths: Tensor | None, backend: str | None, arch: str | None
) -> tuple[launchers.Resize, bool]:
    device = moves[0].cache.device
    blocks = indices(table, "block_table", device, 2)
    ends = None if lengths is None else indices(lengths, "seq_lens", device, 1)
    if lengths is not None and len(lengths) != len(table):
        raise ValueError(f"seq_lens must have a length for each of block_table's {len(table)} rows")
    problems, moved, blank = [], [], []
    for place, (out, cache, (name, cache_name)) in enumerate(moves):
        input = cache_operand(cache, cache_name, device)
        check_value_dtype(out.dtype, name)
        calls.check_writable(out, name)
        output, (sequences, length, heads, width) = plain(out), out.shape
        if length > table.shape[1] * cache.shape[1]:
            raise ValueError(f"block_table reaches {table.shape[1] * cache.shape[1]} tokens, not {length}")
        if output.scattered:
            raise ValueError(f"one stride must step through the sequences and tokens of {name}")
        if out.numel() and cache.shape[0]:
            routing = BlockTable(blocks, ends, cache.shape[0], cache.shape[1], length)
            size, chosen = (sequences * length, heads, width), check_arch(arch) or arch_of(device)
            problems.append(
                ConvertProblem(size, out.dtype, input, output, {}, routing, device=device, arch=chosen)
            )
            moved.append(place)
        else:
            blank.append(place)
    sized = _bind(problems, backend, device)

    def call(run: Run, moves: Sequence[Move], routes: list[Tensor]) -> None:
        arrays: list[Tensor] = []
        for place in moved:
            arrays += *parts_of(moves[place].cache), moves[place].values, *routes
        run(arrays)
        for place in blank:
            moves[place].values.zero_()

    return lambda count, _: functools.partial(call, sized((count or len(table)) * length)), len(table) > 1
