"""Sorting an expert layer's assignments, and combining each token's results."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from qgen.runtime.kernels.common.triton.formats import decode
from qgen.runtime.kernels.common.triton.reader import follow_stream
from qgen.runtime.kernels.gemm.triton.kernel import result_bits


class Counts(NamedTuple):
    assignments: Any
    experts: Any
    mapped: Any
    """The length of the map."""
    choices: Any


@triton.jit
def groups_of(
    ids: tl.tensor, assignment: tl.tensor, sizes: tl.tuple, expert_map: tl.tensor, MAPPED: tl.constexpr
) -> tl.tensor:
    """Each assignment's expert; the number of experts where it has none, and one more past the last."""
    assignments, experts, mapped = sizes.assignments, sizes.experts, sizes.mapped
    found = tl.load(ids + assignment, assignment < assignments, -1)
    if MAPPED:
        found = tl.load(expert_map + found, (found >= 0) & (found < mapped), -1)
    return tl.where(
        assignment < assignments, tl.where((found >= 0) & (found < experts), found, experts), experts + 1
    ).to(tl.int32)


@triton.jit
def place_assignments(
    assignment: tl.tensor,
    place: tl.tensor,
    wanted: tl.tensor,
    weight: tl.tensor,
    results: tl.tuple,
    sizes: tl.tuple,
) -> None:
    tl.store(results.assignments + place, assignment, wanted)
    tl.store(results.tokens + place, assignment // sizes.choices, wanted)
    tl.store(results.weights + place, weight, wanted)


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
    """Each program finds one group's assignments, among at most `BLOCK`."""
    follow_stream(OVERLAPS)
    group, assignment = tl.program_id(0), tl.arange(0, BLOCK)
    weight, found = (
        tl.load(weights + assignment, assignment < sizes.assignments),
        groups_of(ids, assignment, sizes, expert_map, MAPPED),
    )
    own = (found == group).to(tl.int32)
    both = tl.sum((found < group).to(tl.int32) << 16 | own, 0)
    place_assignments(
        assignment, (both >> 16) + tl.cumsum(own, 0) - 1, found == group, weight, results, sizes
    )
    tl.store(results.counts + group, both & 0xFFFF, group < sizes.experts)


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
    """For more assignments, each program first counts the groups in its share of them."""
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
    table: tl.tensor,
    results: tl.tuple,
    sizes: tl.tuple,
    share: tl.tensor,
    MAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Then it knows where its assignments of each group start, and sorts them a block at a time."""
    follow_stream(OVERLAPS)
    program, group, lane = tl.program_id(0), tl.arange(0, GROUPS), tl.arange(0, BLOCK)
    everyone, earlier = tl.zeros((8, GROUPS), tl.int32), tl.zeros((8, GROUPS), tl.int32)
    for first in range(0, tl.num_programs(0), 8):
        other = first + tl.arange(0, 8)[:, None]
        theirs = tl.load(table + other * GROUPS + group[None, :], other < tl.num_programs(0), 0)
        everyone, earlier = everyone + theirs, earlier + tl.where(other < program, theirs, 0)
    counts = tl.sum(everyone, 0)
    # Here and below, no scalar condition joins a mask: Triton 3.9's interpreter would spread it as integers.
    tl.store(results.counts + group, counts, group < tl.where(program == 0, sizes.experts, 0))
    places = tl.cumsum(counts, 0) - counts + tl.sum(earlier, 0)
    for start in range(program * share, (program + 1) * share, BLOCK):
        found = groups_of(ids, start + lane, sizes, expert_map, MAPPED)
        keys, counts = tl.sort(found * BLOCK + lane), tl.histogram(found, GROUPS)
        assignment = start + keys % BLOCK
        place = tl.gather(places - (tl.cumsum(counts, 0) - counts), keys // BLOCK, 0) + lane
        place_assignments(
            assignment,
            place,
            assignment < sizes.assignments,
            tl.load(weights + assignment, assignment < sizes.assignments),
            results,
            sizes,
        )
        places += counts


@triton.jit
def combine(
    each: tl.tensor,
    out: tl.tensor,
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
            bits = tl.load(each + row * width + column, exists, 0, eviction_policy="evict_first")
            total += decode(bits.to(tl.int32), FORMAT, OUT)
    tl.store(out + token * width + column, result_bits(total, out, OUT), column < width)
