"""Plain tensors, and codes as a bit stream along each row."""

import triton
import triton.language as tl

from qgen.runtime.triton.device.tile import address, places, skip_gaps


@triton.jit
def value_addresses(tile, VALUES: tl.constexpr, PLAN: tl.constexpr):
    row, column, real = places(tile, PLAN.element, PLAN)
    found = address(tile, VALUES.operand, tile[2], row, column, PLAN.aligned)
    if VALUES.offsets is not None:
        found += tl.multiple_of(tl.load(tile[0][VALUES.offsets] + tile[2]), VALUES.offset_multiple)
    return found, real & (row < tile[5]) & (column < tile[6])


@triton.jit
def byte_addresses(tile, DENSE: tl.constexpr, PLAN: tl.constexpr, BYTE: tl.constexpr):
    """Of one byte of each run: the fewest codes that fill whole bytes."""
    row, real_row = skip_gaps(tl.arange(0, PLAN.element.shape[0])[:, None, None], PLAN.down)
    chunk, real_chunk = skip_gaps(tl.arange(0, PLAN.element.shape[1])[None, :, None], PLAN.across)
    RUNS: tl.constexpr = PLAN.chunk // DENSE.count
    run = (tile[4] // PLAN.chunk + chunk) * RUNS + tl.arange(0, RUNS)[None, None, :]
    byte = run * DENSE.size + BYTE
    if PLAN.aligned:  # spelled so that Triton sees whole vectors
        end = tile[6] // PLAN.vector * (PLAN.vector * DENSE.bits // 8)
    else:
        end = (tile[6].to(tl.int64) * DENSE.bits + 7) // 8
    row += tile[3]
    exists = real_row & real_chunk & (row < tile[5]) & (byte < end)
    return address(tile, DENSE.operand, tile[2], row, byte, PLAN.aligned), exists


@triton.jit
def load_dense(tile, DENSE: tl.constexpr, PLAN: tl.constexpr):
    runs = tl.zeros((1, 1, 1), tl.int64 if DENSE.size > 4 else tl.int32)
    for byte in tl.static_range(tl.constexpr(DENSE.size)):
        found, exists = byte_addresses(tile, DENSE, PLAN, byte)
        runs |= tl.load(found, exists, 0).to(tl.uint8, bitcast=True).to(runs.dtype) << (8 * byte)
    if DENSE.count == 1:
        return runs
    else:
        codes = (runs[:, :, :, None] >> (tl.arange(0, DENSE.count) * DENSE.bits)).to(tl.int32)
        return tl.reshape(codes & ((1 << DENSE.bits) - 1), (runs.shape[0], runs.shape[1], PLAN.chunk))


@triton.jit
def store_dense(tile, DENSE: tl.constexpr, codes, PLAN: tl.constexpr):
    if DENSE.count == 1:
        runs = codes
    else:
        if not PLAN.aligned:
            codes = tl.where(places(tile, PLAN.element, PLAN)[1] < tile[6], codes, 0)
        codes = tl.reshape(codes, (codes.shape[0], codes.shape[1], PLAN.chunk // DENSE.count, DENSE.count))
        codes = codes.to(tl.int64 if DENSE.size > 4 else tl.int32)
        runs = tl.sum(codes << (tl.arange(0, DENSE.count) * DENSE.bits), 3)
    for byte in tl.static_range(tl.constexpr(DENSE.size)):
        found, exists = byte_addresses(tile, DENSE, PLAN, byte)
        tl.store(found, (runs >> (8 * byte)).to(tl.int8), exists)
