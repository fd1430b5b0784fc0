"""Sorting an expert layer's (token, choice) pairs, and adding up each token's results."""

import triton
import triton.language as tl

from qgen.runtime.triton.device.formats import decode
from qgen.runtime.triton.device.grouped import follow_stream
from qgen.runtime.triton.device.matmul import result_bits


@triton.jit
def groups_of(
    ids: tl.tensor, pair: tl.tensor, sizes: tl.tuple, expert_map: tl.tensor, MAPPED: tl.constexpr
) -> tl.tensor:
    """Each pair's expert; the number of experts where it has none, and one more past the last pair."""
    pairs, experts, mapped, _ = sizes
    found = tl.load(ids + pair, pair < pairs, -1)
    if MAPPED:
        found = tl.load(expert_map + found, (found >= 0) & (found < mapped), -1)
    return tl.where(pair < pairs, tl.where((found >= 0) & (found < experts), found, experts), experts + 1).to(
        tl.int32
    )


@triton.jit
def sort_pairs(
    ids: tl.tensor,
    weights: tl.tensor,
    expert_map: tl.tensor,
    results: tl.tuple,
    sizes: tl.tuple,
    MAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Each program finds one group's pairs, which needs no scratch memory and no atomics.

    `sizes` is (pairs, experts, the map's length, choices), and `results` is a `Sorted`.
    """
    follow_stream(OVERLAPS)
    group, lane = tl.program_id(0), tl.arange(0, BLOCK)
    earlier, own = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, sizes[0], BLOCK):
        found = groups_of(ids, start + lane, sizes, expert_map, MAPPED)
        earlier, own = earlier + (found < group).to(tl.int32), own + (found == group).to(tl.int32)
    first, count = tl.sum(earlier, 0), tl.sum(own, 0)
    tl.store(results[0] + group, count, group < sizes[1])
    end = first
    for start in range(0, tl.where(count > 0, sizes[0], 0), BLOCK):
        is_own = groups_of(ids, start + lane, sizes, expert_map, MAPPED) == group
        tl.store(results[1] + (end - 1 + tl.cumsum(is_own.to(tl.int32), 0)), start + lane, is_own)
        end += tl.sum(is_own.to(tl.int32), 0)
    tl.debug_barrier()
    for start in range(first, end, 1024):
        place = start + tl.arange(0, 1024)
        pair = tl.load(results[1] + place, place < end, 0)
        tl.store(results[2] + place, pair // sizes[3], place < end)
        tl.store(results[3] + place, tl.load(weights + pair, place < end), place < end)


@triton.jit
def add_choices(
    aligned_each: tl.tensor,
    aligned_out: tl.tensor,
    choices: tl.tensor,
    vectors: tl.tensor,
    FORMAT: tl.constexpr,
    OUT: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """From [tokens, choices, 8 * vectors], in order and in fp32."""
    follow_stream(OVERLAPS)
    width = 8 * vectors
    token = (tl.program_id(0) // tl.cdiv(width, BLOCK)).to(tl.int64)
    column = tl.program_id(0) % tl.cdiv(width, BLOCK) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((1, BLOCK), tl.float32)
    for first in range(0, choices, 8):
        for i in tl.static_range(8):
            row = token * choices + first + i
            bits = tl.load(aligned_each + row * width + column, (column < width) & (first + i < choices), 0)
            total += decode(bits.to(tl.int32), FORMAT, OUT)
    tl.store(aligned_out + token * width + column, result_bits(total, aligned_out, OUT), column < width)
