"""Codes and fields that share records."""

import triton
import triton.language as tl

from qgen.runtime.kernels.common.triton.routing import if_written
from qgen.runtime.kernels.common.triton.tile import (
    address,
    at_places,
    cells,
    from_places,
    place_of,
    places,
    slot_of,
)


@triton.jit
def position(index: tl.tensor, PIECE: tl.constexpr) -> tl.tensor:
    """The bit of its record at which a piece of value `index` starts."""
    found = tl.zeros_like(index)
    for s in tl.static_range(len(PIECE.segments)):
        here = tl.zeros_like(index) + PIECE.segments[s].base
        for t in tl.static_range(len(PIECE.segments[s].terms)):
            digit = (index >> PIECE.segments[s].terms[t][0]) & ((1 << PIECE.segments[s].terms[t][1]) - 1)
            here += digit * PIECE.segments[s].terms[t][2]
        found = here if s == 0 else tl.where(index >= PIECE.segments[s].start, here, found)
    return found


@triton.jit
def record_byte(
    tile: tl.tuple,
    RECORDS: tl.constexpr,
    row: tl.tensor,
    column: tl.tensor,
    byte: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """The address of a byte of the record that holds `column`, and whether that record exists."""
    record = column // RECORDS.span
    offset = (record.to(tl.int64) if CONFIG.wide else record) * RECORDS.size + byte
    exists = (row < tile.rows) & (record * RECORDS.span < tile.columns)
    return address(tile, RECORDS.array, tile.matrix, row, offset, CONFIG.aligned, CONFIG), exists


@triton.jit
def word_after(
    tile: tl.tuple,
    RECORDS: tl.constexpr,
    byte: tl.tensor,
    COUNT: tl.constexpr,
    WORD: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """The address that is `COUNT` words on. Words are bytes unless the records are aligned."""
    step = 1 if CONFIG.aligned else tl.cast(tile.strides[RECORDS.array].column, tl.int64)
    return byte.to(tl.pointer_type(WORD)) + COUNT * step


@triton.jit
def load_piece(tile: tl.tuple, RECORDS: tl.constexpr, PIECE: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Neighbouring values that lie within 64 bits are loaded together."""
    LOAD: tl.constexpr = PIECE.load
    row, column, _ = places(tile, LOAD.level, CONFIG)
    start = position((column % RECORDS.span).to(tl.int32) // PIECE.level.columns, PIECE) - LOAD.lead
    shift = start & (7 if LOAD.shifts else 0)
    first, exists = record_byte(tile, RECORDS, row, column, start >> 3, CONFIG)
    bits = tl.zeros((1, 1, 1), tl.uint64 if LOAD.words * LOAD.word_bits > 32 else tl.uint32)
    for i in tl.static_range(tl.constexpr(LOAD.words)):
        if i * LOAD.word_bits >= LOAD.extent:
            exists &= i * LOAD.word_bits < shift + LOAD.extent
        found = word_after(tile, RECORDS, first, i, LOAD.word, CONFIG)
        bits |= tl.load(found, exists, 0).to(bits.dtype) << (i * LOAD.word_bits)
    bits >>= shift.to(bits.dtype)
    if PIECE.source == 0:
        within = position(tl.arange(0, LOAD.level.run)[None, :, None], PIECE) - PIECE.segments[0].base
        bits >>= (within + LOAD.lead).to(bits.dtype)
    bits = from_places(bits, LOAD.level, CONFIG)
    return part_of(bits.to(tl.int32), 0, PIECE.width) << PIECE.low


@triton.jit
def power_of_three(exponent: tl.tensor) -> tl.tensor:
    return tl.where(exponent == 4, 81, 0x1B090301 >> 8 * (exponent & 3) & 0xFF)


@triton.jit
def load_trits(tile: tl.tuple, RECORDS: tl.constexpr, PIECE: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    row, column, _ = places(tile, CONFIG.element, CONFIG)
    digit = position((column % RECORDS.span).to(tl.int32), PIECE)
    found, exists = record_byte(tile, RECORDS, row, column, digit // 5, CONFIG)
    return (tl.load(found, exists, 0).to(tl.int32) * power_of_three(digit % 5) & 0xFF) * 3 >> 8


@triton.jit
def load_placed(
    tile: tl.tuple, RECORDS: tl.constexpr, PLACED: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    if PLACED.pieces[0].base == 3:
        bits = load_trits(tile, RECORDS, PLACED.pieces[0], CONFIG)
    else:
        bits = load_piece(tile, RECORDS, PLACED.pieces[0], CONFIG)
    for i in tl.static_range(1, len(PLACED.pieces)):
        bits |= load_piece(tile, RECORDS, PLACED.pieces[i], CONFIG)
    return bits


@triton.jit
def part_of(bits: tl.tensor, LOW: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    if WIDTH == 32:
        return bits
    else:
        return (bits >> LOW) & ((1 << WIDTH) - 1)


@triton.jit
def existing_parts(tile: tl.tuple, PIECE: tl.constexpr, bits: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    parts = part_of(bits, PIECE.low, PIECE.width)
    return tl.where(cells(tile, PIECE.level, CONFIG)[3], parts, 0)


@triton.jit
def store_run(
    tile: tl.tuple, RECORDS: tl.constexpr, PIECE: tl.constexpr, bits: tl.tensor, CONFIG: tl.constexpr
) -> None:
    """A piece whose values, a few at a time, fill words of their own."""
    RUN: tl.constexpr = PIECE.run
    words = existing_parts(tile, PIECE, bits, CONFIG)
    if PIECE.source != 0:
        row, column, _ = places(tile, PIECE.held, CONFIG)
        words, real = at_places(words, PIECE.held, CONFIG), cells(tile, PIECE.held, CONFIG)[4]
    else:
        index = (places(tile, PIECE.level, CONFIG)[1] % RECORDS.span).to(tl.int32)
        first = index & ~((RUN.count - 1) * RUN.step | (RUN.width - 1))
        words = words.to(tl.int64 if RUN.size * RUN.word_bits > 32 else tl.int32)
        words <<= position(index, PIECE) - position(first, PIECE) + RUN.lead
        SETS: tl.constexpr = RUN.step // RUN.width
        words = tl.reshape(words, (CONFIG.slots // RUN.count // RUN.step, RUN.count, SETS, RUN.width))
        words = tl.reshape(tl.sum(tl.sum(words, 3), 1), (CONFIG.slots // RUN.count // RUN.width,))
        each = tl.arange(0, words.numel)
        slot = each // SETS * (RUN.count * RUN.step) + each % SETS * RUN.width
        row, column, real = place_of(tile, slot, 1, CONFIG)
    start = position((column % RECORDS.span).to(tl.int32) // PIECE.level.columns, PIECE) - RUN.lead
    found, exists = record_byte(tile, RECORDS, row, column, start >> 3, CONFIG)
    for i in tl.static_range(tl.constexpr(RUN.size)):
        word = (words >> (i * RUN.word_bits)).to(RUN.word)
        tl.store(
            word_after(tile, RECORDS, found, i, RUN.word, CONFIG),
            word,
            if_written(exists & real, tile, row, CONFIG),
        )


@triton.jit
def share_of_byte(
    tile: tl.tuple,
    RECORDS: tl.constexpr,
    PIECE: tl.constexpr,
    bits: tl.tensor,
    byte: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """What a piece puts in one byte of each record."""
    parts = existing_parts(tile, PIECE, bits, CONFIG)
    index = tl.arange(0, PIECE.slots)[None, None, :]
    column = tl.arange(0, RECORDS.slots)[None, :, None] * RECORDS.span + index * PIECE.level.columns
    held = slot_of(column // CONFIG.chunk, CONFIG.across) * parts.shape[2] + column % parts.shape[2]
    WIDTH: tl.constexpr = parts.shape[1] * parts.shape[2]
    held = tl.broadcast_to(tl.minimum(held, WIDTH - 1), (parts.shape[0], RECORDS.slots, PIECE.slots))
    flat = tl.reshape(held, (parts.shape[0], RECORDS.slots * PIECE.slots))
    parts = tl.reshape(tl.gather(tl.reshape(parts, (parts.shape[0], WIDTH)), flat, 1), held.shape)
    if PIECE.base == 3:
        digit = position(index, PIECE)
        own = tl.where((index < PIECE.count) & (digit // 5 == byte), parts * power_of_three(4 - digit % 5), 0)
        return (tl.sum(own, 2, keep_dims=True) * 256 + 242) // 243
    else:
        shift = position(index, PIECE) - 8 * byte
        moved = (
            parts.to(tl.uint32, bitcast=True).to(tl.int64) << 8 >> tl.minimum(tl.maximum(8 - shift, 0), 63)
        )
        return tl.sum(tl.where(index < PIECE.count, moved.to(tl.int32) & 0xFF, 0), 2, keep_dims=True)


@triton.jit
def store_records(tile: tl.tuple, RECORDS: tl.constexpr, results: tl.tuple, CONFIG: tl.constexpr) -> None:
    """`results` are the codes and then every field. Bytes that no run fills are put together one by one."""
    for i in tl.static_range(len(RECORDS.runs)):
        store_run(tile, RECORDS, RECORDS.runs[i], results[RECORDS.runs[i].source], CONFIG)
    row = places(tile, CONFIG.element, CONFIG)[0]
    record = tl.arange(0, RECORDS.slots)[None, :, None]
    for r in tl.static_range(len(RECORDS.other_bytes)):
        for byte in range(RECORDS.other_bytes[r][0], RECORDS.other_bytes[r][1]):
            total = tl.zeros((1, 1, 1), tl.int32)
            for i in tl.static_range(len(RECORDS.others)):
                total += share_of_byte(
                    tile, RECORDS, RECORDS.others[i], results[RECORDS.others[i].source], byte, CONFIG
                )
            found, exists = record_byte(
                tile, RECORDS, row, tile.first_column + record * RECORDS.span, byte, CONFIG
            )
            tl.store(
                found, total.to(tl.int8), if_written(exists & (record < RECORDS.count), tile, row, CONFIG)
            )
    for r in tl.static_range(len(RECORDS.blank_bytes)):
        for start in range(RECORDS.blank_bytes[r][0], RECORDS.blank_bytes[r][1], 32):
            blank = start + tl.arange(0, 32)[None, None, :]
            place, inside = record_byte(
                tile, RECORDS, row, tile.first_column + record * RECORDS.span, blank, CONFIG
            )
            inside &= (record < RECORDS.count) & (blank < RECORDS.blank_bytes[r][1])
            tl.store(place, 0, if_written(inside, tile, row, CONFIG))
