"""Plain tensors, and codes as a bit stream along each row. Both move a run at a time."""

import triton
import triton.language as tl

from qgen.runtime.kernels.common.triton.routing import if_read, if_written
from qgen.runtime.kernels.common.triton.tile import address, as_elements, as_runs, places


@triton.jit
def value_addresses(tile: tl.tuple, VALUES: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """As [runs, vectors of a run, items of a vector]. An item may be a pair of 16-bit values."""
    row, column, real = places(tile, CONFIG.runs, CONFIG)
    column += tl.arange(0, VALUES.vectors)[None, :, None] * (CONFIG.runs.run // VALUES.vectors)
    item = tl.arange(0, VALUES.items)[None, None, :]
    if not CONFIG.aligned:
        column += item
    found = address(tile, VALUES.array, tile.matrix, row, column, CONFIG.aligned, CONFIG)
    if VALUES.offsets is not None:
        MULTIPLE: tl.constexpr = VALUES.offset_multiple
        found += tl.multiple_of(tl.load(tile.arrays[VALUES.offsets] + tile.matrix), MULTIPLE)
    if VALUES.paired:
        found = found.to(tl.pointer_type(tl.int32))
    return found + item if CONFIG.aligned else found, real & (row < tile.rows) & (column < tile.columns), row


@triton.jit
def prefetch_values(tile: tl.tuple, VALUES: tl.constexpr, CONFIG: tl.constexpr) -> None:
    """Into the L2 cache, which every writer goes through: this is safe before `gdc_wait`."""
    row, column, real = places(tile, CONFIG.runs, CONFIG)
    found = address(tile, VALUES.array, tile.matrix, row, column, CONFIG.aligned, CONFIG)
    exists = (real & (row < tile.rows) & (column < tile.columns)).to(tl.int32)
    FETCH: tl.constexpr = "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.u32 $0, 0; }"
    tl.inline_asm_elementwise(FETCH, "=r,l,r", [found.to(tl.int64), exists], tl.int32, is_pure=False, pack=1)


@triton.jit
def load_values(tile: tl.tuple, VALUES: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Their bits. Elements that do not exist read as zero."""
    found, exists, row = value_addresses(tile, VALUES, CONFIG)
    bits = tl.load(found, if_read(exists, tile, row, CONFIG), 0).to(tl.int32)
    if VALUES.paired:
        bits = tl.join(bits, bits >> 16)
    return as_elements(bits & 0xFFFF if VALUES.bits == 16 else bits, CONFIG)


@triton.jit
def store_values(tile: tl.tuple, VALUES: tl.constexpr, bits: tl.tensor, CONFIG: tl.constexpr) -> None:
    found, exists, row = value_addresses(tile, VALUES, CONFIG)
    tl.store(found, tl.reshape(bits, found.shape), if_written(exists, tile, row, CONFIG))


@triton.jit
def word_addresses(tile: tl.tuple, DENSE: tl.constexpr, CONFIG: tl.constexpr, WORD: tl.constexpr) -> tl.tuple:
    """Of one word of each set, as [runs, sets, 1]. A set is the fewest codes that fill whole words."""
    row, column, real = places(tile, CONFIG.runs, CONFIG)
    byte = column // CONFIG.runs.run * (CONFIG.runs.run * DENSE.bits // 8)
    word = tl.arange(0, CONFIG.runs.run // DENSE.count)[None, :, None] * DENSE.size + WORD
    if CONFIG.aligned:
        found = (
            address(tile, DENSE.array, tile.matrix, row, byte, True, CONFIG).to(tl.pointer_type(DENSE.word))
            + word
        )
        exists = column < tile.columns
    else:
        found = address(tile, DENSE.array, tile.matrix, row, byte + word, False, CONFIG)
        exists = byte + word < (tl.cast(tile.columns, tl.int64) * DENSE.bits + 7) // 8
    return found, exists & real & (row < tile.rows), row


@triton.jit
def shifted(bits: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Left, or right where `shift` is negative. The shifts are constants once compiled."""
    wide = bits.to(tl.uint32, bitcast=True)
    moved = tl.where(shift >= 0, wide << (shift & 31), wide >> (-shift & 31)).to(tl.int32, bitcast=True)
    return tl.where(tl.abs(shift) < 32, moved, 0)


@triton.jit
def load_dense(tile: tl.tuple, DENSE: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    start = tl.arange(0, DENSE.count)[None, None, :] * DENSE.bits
    codes = tl.zeros((1, 1, 1), tl.int32)
    for i in tl.static_range(tl.constexpr(DENSE.size)):
        found, exists, _ = word_addresses(tile, DENSE, CONFIG, i)
        word = tl.load(found, exists, 0).to(tl.int32)
        if DENSE.word_bits < 32:
            word &= (1 << DENSE.word_bits) - 1
        codes |= shifted(word, i * DENSE.word_bits - start)
    return as_elements(codes & ((1 << DENSE.bits) - 1), CONFIG)


@triton.jit
def store_dense(tile: tl.tuple, DENSE: tl.constexpr, codes: tl.tensor, CONFIG: tl.constexpr) -> None:
    if not CONFIG.aligned and DENSE.count > 1:
        codes = tl.where(places(tile, CONFIG.element, CONFIG)[1] < tile.columns, codes, 0)
    codes = as_runs(codes, DENSE.count, CONFIG)
    start = tl.arange(0, DENSE.count)[None, None, :] * DENSE.bits
    for i in tl.static_range(tl.constexpr(DENSE.size)):
        found, exists, row = word_addresses(tile, DENSE, CONFIG, i)
        word = tl.sum(shifted(codes, start - i * DENSE.word_bits), 2, keep_dims=True)
        tl.store(found, word.to(DENSE.word), if_written(exists, tile, row, CONFIG))
