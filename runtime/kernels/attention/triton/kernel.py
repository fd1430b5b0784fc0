"""Attention's kernel template. The tile reader loads keys and values, and generated code decodes them.

A program has some rows, each a query token and one of a KV head's query heads. Scores are in base 2.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from qgen.runtime.kernels.common.triton.arguments import Paged, Tile
from qgen.runtime.kernels.common.triton.formats import decode, encode, narrow
from qgen.runtime.kernels.common.triton.reader import follow_stream, whole_tile
from qgen.runtime.kernels.common.triton.routing import route, row_address

LOG2_E, LN_2, LEAST = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453), tl.constexpr(-1e30)


class Cache(NamedTuple):
    arrays: Any
    strides: Any


class Batch(NamedTuple):
    table: Any
    table_stride: Any
    lengths: Any
    starts: Any
    sequences: Any
    tokens: Any
    capacity: Any
    """The tokens that a row of the table reaches."""
    blocks: Any


class Query(NamedTuple):
    start: Any
    token_stride: Any
    head_stride: Any
    scale: Any
    cap: Any
    window: Any


class Result(NamedTuple):
    out: Any
    log_sums: Any
    sinks: Any
    has_log_sums: Any
    has_sinks: Any
    splits: Any
    parts: Any
    part_sums: Any


@triton.jit
def tokens_of(batch: tl.tuple, sequence: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """Its first and its count, in the query. Those after the last sequence count as one more."""
    if CONFIG.has_starts:
        first = tl.minimum(tl.maximum(tl.load(batch.starts + sequence), 0), batch.tokens).to(tl.int32)
        end = tl.load(batch.starts + sequence + 1, sequence < batch.sequences, batch.tokens)
        return first, tl.minimum(tl.maximum(end, first), batch.tokens).to(tl.int32) - first
    else:
        return sequence, sequence * 0 + 1


@triton.jit
def find_block(batch: tl.tuple, number: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """A sequence, and which of its blocks. Each has a spare number, so none depends on those before."""
    low, high = number * 0, batch.sequences + 1
    while low + 1 < high:
        middle = (low + high) // 2
        reached = tokens_of(batch, middle, CONFIG)[0] * CONFIG.group // CONFIG.rows + middle <= number
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low, number - tokens_of(batch, low, CONFIG)[0] * CONFIG.group // CONFIG.rows - low


@triton.jit
def for_tensor_cores(v: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """The interpreter has no bf16, so it rounds in fp32."""
    if CONFIG.interpreted:
        return tl.reshape(narrow(v, CONFIG), v.shape)
    else:
        return v.to(CONFIG.item)


@triton.jit
def exp2(x: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """A weight needs no subnormals, which take three more instructions."""
    if CONFIG.ptx:
        return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        return tl.exp2(x)


@triton.jit
def load_plain(
    address: tl.tensor, wanted: tl.tensor, FORMAT: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    if CONFIG.interpreted or FORMAT.item != CONFIG.item:
        bits = tl.load(address, wanted, 0).to(tl.int32)
        v = decode(bits if FORMAT.own.bits == 32 else bits & 0xFFFF, FORMAT.own, CONFIG)
        return for_tensor_cores(tl.reshape(v, bits.shape), CONFIG)
    else:
        return tl.load(address.to(tl.pointer_type(CONFIG.item)), wanted, 0.0)


@triton.jit
def load_query(
    rows: tl.tensor, exists: tl.tensor, scale: tl.tensor, FIRST: tl.constexpr, SIDE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """With the scale's sign, so that the scale's size can wait until the largest score is known."""
    column = tl.arange(0, SIDE.padded)[None, :]
    q = load_plain(rows[:, None] + FIRST + column, exists[:, None] & (column < SIDE.width), CONFIG, CONFIG)
    return tl.where(scale < 0, -q, q)


@triton.jit
def load_cache(
    cache: tl.tuple, paged: tl.tuple, head: tl.tensor, first: tl.tensor, end: tl.tensor,
    DEQUANTIZE: tl.constexpr, SIDE: tl.constexpr, CONFIG: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As [keys, columns]. Whatever is not the sequence's is zero, since 0 x NaN is NaN."""
    tile = Tile(
        cache.arrays,
        cache.strides,
        head,
        first,
        head * 0 + SIDE.first,
        end,
        head * 0 + SIDE.head_size,
        paged,
        head,
    )
    row, column = first + tl.arange(0, CONFIG.keys)[:, None], tl.arange(0, SIDE.padded)[None, :]
    wanted = route(tile, row, SIDE.config)[0]
    if SIDE.width < SIDE.padded:
        wanted &= column < SIDE.width
    if SIDE.item is None:
        v = tl.reshape(whole_tile(DEQUANTIZE(tile, SIDE.config), SIDE.config), (CONFIG.keys, SIDE.padded))
        if CONFIG.item == tl.float16:  # as dequantizing does
            v = tl.clamp(v, -65504.0, 65504.0, tl.PropagateNan.ALL)
        return for_tensor_cores(tl.where(wanted, v, 0.0), CONFIG)
    else:
        step = 1 if SIDE.config.aligned else tl.cast(cache.strides[0].column, tl.int64)
        return load_plain(
            row_address(tile, 0, head, row, SIDE.config) + (SIDE.first + column) * step, wanted, SIDE, CONFIG
        )


@triton.jit
def finish(
    result: tl.tuple, sums: tl.tensor, most: tl.tensor, total: tl.tensor, token: tl.tensor, head: tl.tensor,
    first: tl.tensor, exists: tl.tensor, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    """`sums` and their `total` weights are both over 2^`most`. A sink is one more weight, with no value."""
    sink = tl.load(result.sinks + head, exists & (result.has_sinks != 0), -float("inf")) * LOG2_E
    top = tl.maximum(most, sink)
    total = total * tl.exp2(most - top) + tl.exp2(sink - top)
    row, column = token.to(tl.int64) * CONFIG.heads + head, first + tl.arange(0, sums.shape[1])[None, :]
    values = sums * tl.where(total == 0, 0.0, tl.exp2(most - top) / total)[:, None]
    bits = (
        tl.reshape(encode(values, CONFIG.dtype, CONFIG), values.shape)
        if CONFIG.interpreted
        else values.to(CONFIG.item).to(result.out.dtype.element_ty, bitcast=True)
    )
    tl.store(
        result.out + row[:, None] * CONFIG.value_width + column,
        bits,
        exists[:, None] & (column < CONFIG.value_width),
    )
    tl.store(
        result.log_sums + row,
        (top + tl.log2(total)) * LN_2,
        exists & (result.has_log_sums != 0) & (first == 0),
    )


@triton.jit
def attend(
    query: tl.tuple, key: tl.tuple, rotary: tl.tuple, value: tl.tuple, batch: tl.tuple, result: tl.tuple,
    KEY: tl.constexpr, ROTARY: tl.constexpr, VALUE: tl.constexpr, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    """It splits the keys of the sequences with at most `CONFIG.short` query tokens, or takes the others."""
    follow_stream(CONFIG.dependent_launch)
    number, kv_head = tl.program_id(0) // CONFIG.kv_heads, tl.program_id(0) % CONFIG.kv_heads
    if CONFIG.takes_short:
        block, split = number % CONFIG.row_blocks, number // CONFIG.row_blocks % result.splits
        sequence = number // CONFIG.row_blocks // result.splits
    else:  # the last tokens, which see the most, start first
        sequence, block = find_block(batch, tl.num_programs(0) // CONFIG.kv_heads - 1 - number, CONFIG)
    first_token, count = tokens_of(batch, sequence, CONFIG)
    is_short = (count <= CONFIG.short) & (sequence < batch.sequences)
    if (is_short != CONFIG.takes_short) | (block < 0) | (block * CONFIG.rows >= count * CONFIG.group):
        return

    row = block * CONFIG.rows + tl.arange(0, CONFIG.rows)
    token, head, exists = (
        row // CONFIG.group,
        kv_head * CONFIG.group + row % CONFIG.group,
        row < count * CONFIG.group,
    )
    length = tl.load(batch.lengths + sequence, sequence < batch.sequences, 0)
    before = tl.minimum(tl.maximum(length, 0), batch.capacity).to(tl.int32) - count
    place, first_place = before + token, before + block * CONFIG.rows // CONFIG.group
    end = tl.maximum(before + tl.minimum(((block + 1) * CONFIG.rows - 1) // CONFIG.group + 1, count), 0)
    start = tl.maximum(first_place + 1 - query.window, 0)
    paged = Paged(batch.table + sequence.to(tl.int64) * batch.table_stride, start, batch.blocks)
    first, last = start // CONFIG.keys, tl.cdiv(end, CONFIG.keys)
    if CONFIG.takes_short:
        each = tl.cdiv(last - first, result.splits)
        first, last = first + split * each, tl.minimum(first + (split + 1) * each, last)

    rows = (
        query.start
        + (first_token + token).to(tl.int64) * query.token_stride
        + head.to(tl.int64) * query.head_stride
    )
    q = load_query(rows, exists, query.scale, 0, CONFIG.key, CONFIG)
    if CONFIG.rotary is not None:
        rotary_q = load_query(rows, exists, query.scale, CONFIG.key.width, CONFIG.rotary, CONFIG)
    most, total = tl.full((CONFIG.rows,), LEAST, tl.float32), tl.full((CONFIG.rows,), 0, tl.float32)
    sums = tl.full((CONFIG.rows, CONFIG.padded_values), 0, tl.float32)
    factor = query.cap * LOG2_E if CONFIG.caps else tl.maximum(tl.abs(query.scale) * LOG2_E, 1e-37)
    for step in range(first * CONFIG.keys, last * CONFIG.keys, CONFIG.keys):
        k = load_cache(key, paged, kv_head, step, end, KEY, CONFIG.key, CONFIG)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if CONFIG.rotary is not None:
            more = load_cache(rotary, paged, kv_head, step, end, ROTARY, CONFIG.rotary, CONFIG)
            scores = tl.dot(rotary_q, tl.trans(more), scores, input_precision="ieee")
        if CONFIG.caps:
            scores = tanh(scores * (tl.abs(query.scale) / query.cap))
        is_partly_hidden = (step + CONFIG.keys > first_place + 1) | (step + query.window < end)
        if is_partly_hidden:
            behind = place[:, None] - (step + tl.arange(0, CONFIG.keys)[None, :])
            scores = tl.where(behind.to(tl.uint32) < query.window.to(tl.uint32), scores, -float("inf"))
        top = tl.maximum(most, tl.max(scores, 1) * factor)
        weights, fading = exp2(tl.fma(scores, factor, -top[:, None]), CONFIG), exp2(most - top, CONFIG)
        most, total = top, total * fading + tl.sum(weights, 1)
        v = (
            k
            if CONFIG.values is None
            else load_cache(value, paged, kv_head, step, end, VALUE, CONFIG.values, CONFIG)
        )
        sums = tl.dot(for_tensor_cores(weights, CONFIG), v, sums * fading[:, None], input_precision="ieee")

    if CONFIG.takes_short:  # noqa: SIM102 (only this one is decided when compiling)
        if result.splits > 1:
            part = (
                (sequence * CONFIG.short + token).to(tl.int64) * CONFIG.heads + head
            ) * result.splits + split
            column, shares = tl.arange(0, CONFIG.padded_values)[None, :], tl.where(total == 0, 0.0, 1 / total)
            wanted = exists[:, None] & (column < CONFIG.value_width)
            tl.store(
                result.parts + part[:, None] * CONFIG.value_width + column, sums * shares[:, None], wanted
            )
            tl.store(result.part_sums + part, most + tl.log2(total), exists)
            return
    finish(result, sums, most, total, first_token + token, head, 0, exists, CONFIG)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """It cannot overflow. Near zero a series spares the cancellation."""
    small, square = tl.exp2(tl.abs(x) * (-2 * LOG2_E)), x * x
    far = tl.where(x < 0, small - 1, 1 - small) / (1 + small)
    return tl.where(square < 0.01, x * (1 + square * (square * (2 / 15) - 1 / 3)), far)


@triton.jit
def merge(batch: tl.tuple, result: tl.tuple, CONFIG: tl.constexpr) -> None:
    """A program adds the splits of some of a row's columns, in a fixed order."""
    follow_stream(CONFIG.dependent_launch)
    row, first = tl.program_id(0) // CONFIG.pieces, tl.program_id(0) % CONFIG.pieces * CONFIG.columns
    sequence, token = row // (CONFIG.heads * CONFIG.short), row // CONFIG.heads % CONFIG.short
    first_token, count = tokens_of(batch, sequence, CONFIG)
    if (count > CONFIG.short) | (token >= count):
        return
    split, column = tl.arange(0, CONFIG.splits), first + tl.arange(0, CONFIG.columns)[None, :]
    part, exists = row.to(tl.int64) * result.splits + split, split < result.splits
    sizes = tl.load(result.part_sums + part, exists, -float("inf"))
    wanted = exists[:, None] & (column < CONFIG.value_width)
    parts = tl.load(result.parts + part[:, None] * CONFIG.value_width + column, wanted, 0.0)
    most = tl.maximum(tl.max(sizes, 0, keep_dims=True), LEAST)
    weights, one = tl.exp2(sizes - most), tl.full((1,), 0, tl.int32)
    sums, total = tl.sum(weights[:, None] * parts, 0, keep_dims=True), tl.sum(weights, 0, keep_dims=True)
    head = one + row % CONFIG.heads
    finish(result, sums, most, total, one + first_token + token, head, first, one == 0, CONFIG)
