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
def place_pairs(
    pair: tl.tensor,
    place: tl.tensor,
    wanted: tl.tensor,
    weight: tl.tensor,
    results: tl.tuple,
    sizes: tl.tuple,
) -> None:
    tl.store(results[1] + place, pair, wanted)
    tl.store(results[2] + place, pair // sizes[3], wanted)
    tl.store(results[3] + place, weight, wanted)


@triton.jit
def sort_few(
    ids: tl.tensor,
    weights: tl.tensor,
    expert_map: tl.tensor,
    results: tl.tuple,
    sizes: tl.tuple,
    MAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Each program finds one group's pairs, among at most `BLOCK`.

    `sizes` is (pairs, experts, the map's length, choices), and `results` is a `Sorted`.
    """
    follow_stream(OVERLAPS)
    group, pair = tl.program_id(0), tl.arange(0, BLOCK)
    weight, found = tl.load(weights + pair, pair < sizes[0]), groups_of(ids, pair, sizes, expert_map, MAPPED)
    own = (found == group).to(tl.int32)
    both = tl.sum((found < group).to(tl.int32) << 16 | own, 0)
    place_pairs(pair, (both >> 16) + tl.cumsum(own, 0) - 1, found == group, weight, results, sizes)
    tl.store(results[0] + group, both & 0xFFFF, group < sizes[1])


@triton.jit
def count_shares(
    ids: tl.tensor,
    expert_map: tl.tensor,
    table: tl.tensor,
    sizes: tl.tuple,
    share: tl.tensor,
    MAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """For more pairs, each program first counts the groups in its share of them."""
    follow_stream(OVERLAPS)
    first, counts = tl.program_id(0) * share, tl.zeros((GROUPS,), tl.int32)
    for start in range(first, first + share, BLOCK):
        counts += tl.histogram(groups_of(ids, start + tl.arange(0, BLOCK), sizes, expert_map, MAPPED), GROUPS)
    tl.store(table + tl.program_id(0) * GROUPS + tl.arange(0, GROUPS), counts)


@triton.jit
def sort_shares(
    ids: tl.tensor,
    weights: tl.tensor,
    expert_map: tl.tensor,
    aligned_table: tl.tensor,
    results: tl.tuple,
    sizes: tl.tuple,
    share: tl.tensor,
    MAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Then it knows where its pairs of each group start, and sorts them a block at a time."""
    follow_stream(OVERLAPS)
    program, group, lane = tl.program_id(0), tl.arange(0, GROUPS), tl.arange(0, BLOCK)
    everyone, earlier = tl.zeros((8, GROUPS), tl.int32), tl.zeros((8, GROUPS), tl.int32)
    for first in range(0, tl.num_programs(0), 8):
        other = first + tl.arange(0, 8)[:, None]
        theirs = tl.load(aligned_table + other * GROUPS + group[None, :], other < tl.num_programs(0), 0)
        everyone, earlier = everyone + theirs, earlier + tl.where(other < program, theirs, 0)
    counts = tl.sum(everyone, 0)
    # Here and below, no scalar condition joins a mask: Triton 3.9's interpreter would spread it as integers.
    tl.store(results[0] + group, counts, group < tl.where(program == 0, sizes[1], 0))
    places = tl.cumsum(counts, 0) - counts + tl.sum(earlier, 0)
    for start in range(program * share, (program + 1) * share, BLOCK):
        found = groups_of(ids, start + lane, sizes, expert_map, MAPPED)
        keys, counts = tl.sort(found * BLOCK + lane), tl.histogram(found, GROUPS)
        pair = start + keys % BLOCK
        place = tl.gather(places - (tl.cumsum(counts, 0) - counts), keys // BLOCK, 0) + lane
        place_pairs(pair, place, pair < sizes[0], tl.load(weights + pair, pair < sizes[0]), results, sizes)
        places += counts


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
            exists = column < tl.where(first + i < choices, width, 0)
            bits = tl.load(aligned_each + row * width + column, exists, 0, eviction_policy="evict_first")
            total += decode(bits.to(tl.int32), FORMAT, OUT)
    tl.store(aligned_out + token * width + column, result_bits(total, aligned_out, OUT), column < width)
