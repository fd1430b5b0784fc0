"""From a quantized tensor's bytes to chunks, and back, a slab at a time."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from qgen.dsl.ir.levels import ALL
from qgen.dsl.ir.program import Field
from qgen.dsl.ir.records import CODES
from qgen.runtime.core import packing, slicing
from qgen.runtime.core.casts import constant
from qgen.runtime.core.grid import Grid
from qgen.runtime.core.layouts import ROW_MAJOR
from qgen.runtime.core.prepared.codes import values_of
from qgen.runtime.core.prepared.layout import DEPTH, LANES, ROWS, SLOTS, ChunkLayout, Held, Stream, layout_of
from qgen.runtime.core.shapes import Triple, ceil_div, matrices_of, round_up
from qgen.runtime.core.tensor import QuantizedTensor

LEAST_SLAB, MOST_SLAB = 1 << 20, 1 << 23
"""In elements, each of which takes about 16 bytes meanwhile."""
CODE_DIGITS = (8, 2, -1, 2, 4, 2, 4, 2)
"""A row's quad and its place there; a column's chunk, slice, step, half, lane and place in a pair."""
CODE_ORDER = (0, 4, 1, 2, 8, 5, 6, 3, 9, 7)
"""After the matrix and the tile, as chunks have them."""


def repack(q: QuantizedTensor, chunks: Tensor, rows: Tensor) -> None:
    """`q` is row-major, and may be on another device."""
    layout = layout_of(q.variant)
    for slab, (matrices, tiles, own_rows) in _slabs(q):
        slab, size = slab.to(chunks.device), matrices_of(slab.shape)
        codes = packing.read_from_records(slab.codes, q.variant, None, size)
        fields = {field: _field_bits(slab, field, size) for field in q.variant.fields}
        rows[matrices, own_rows] = pad(_row_scales(slab, codes, fields), (0, 0, 0, -size[1] % ROWS))
        target = chunks[matrices, :, tiles]
        _write(target, layout.streams[0], _packed_codes(codes, layout))
        for stream in filter(lambda stream: stream.size, layout.streams[1:]):
            own = (held for held in layout.held if held.holders == stream.holders)
            _write(target, stream, _bytes_of([_spread(fields[held.field], held, size) for held in own]))


def unpack(chunks: Tensor, q: QuantizedTensor) -> None:
    """Fills all of a row-major `q` but the fields that span K."""
    variant, layout = q.variant, layout_of(q.variant)
    for slab, (matrices, tiles, _) in _slabs(q):
        source, size = chunks[matrices, :, tiles], matrices_of(slab.shape)
        found = {CODES: _unpacked_codes(_read(source, layout.streams[0]), layout)[:, : size[1], : size[2]]}
        streams = {each.holders: _bits_of(_read(source, each), 8) for each in layout.streams[1:] if each.size}
        for held in (each for each in layout.held if each.field.level.columns != ALL):
            found[held.field.name] = _gathered(streams[held.holders], held, size)
            if held.field in variant.separate_fields:
                packing.write_field(
                    slab.parts[held.field.name], held.field, ROW_MAJOR, found[held.field.name]
                )
        slab.codes.view(torch.uint8).copy_(packing.pack(variant, found, size[2]).view(slab.codes.shape))


def _slabs(q: QuantizedTensor) -> Iterator[tuple[QuantizedTensor, tuple[slice, slice, slice]]]:
    """Each with its matrices, tiles and rows. Experts get small ones, as they are a layer's bulk."""
    matrices, rows, columns = matrices_of(q.shape)
    most = MOST_SLAB if matrices == 1 else min(max(q.shape.numel() // 128, LEAST_SLAB), MOST_SLAB)
    height = round_up(ceil_div(most, columns), math.lcm(ROWS, slicing.boundary(q.variant, -2)))
    together = max(1, height // rows)
    for first, top in itertools.product(range(0, matrices, together), range(0, rows, height)):
        last, bottom = min(first + together, matrices), min(top + height, rows)
        slab = slicing.narrow(slicing.narrow(q, -3, first, last) if len(q.shape) > 2 else q, -2, top, bottom)
        end = round_up(bottom, ROWS)
        yield slab, (slice(first, last), slice(top // ROWS, end // ROWS), slice(top, end))


def _field_bits(q: QuantizedTensor, field: Field, size: Triple) -> Tensor:
    if field in q.variant.separate_fields:
        return packing.read_field(q.parts[field.name], field, ROW_MAJOR, size)
    return packing.read_from_records(q.codes, q.variant, field, size)


def _row_scales(q: QuantizedTensor, codes: Tensor, fields: dict[Field, Tensor]) -> Tensor:
    """For each row, the bits of what multiplies its sums, and an exponent that bounds its groups' scales.

    Kernels use that to keep 16-bit weights in range. Their bit tricks would take NaN for a number, so a
    row with a weight that is not finite has NaN for its factor.
    """
    layout, grid = layout_of(q.variant), Grid(matrices_of(q.shape), q.device)
    step, level = layout.codes.step, layout.decoding.level
    scale, offset, shift, choice, factor = q.variant.function("reference", "terms")(grid, *fields.values())

    def by_rows(cells: Tensor, columns: int = 1) -> Tensor:
        """And for so many columns."""
        for axis, extent, count in ((1, level.rows, grid.size[1]), (2, level.columns, columns)):
            if cells.shape[axis] > 1:
                cells = cells.repeat_interleave(extent, axis).narrow(axis, 0, count)
        return cells

    scale, reach = scale.double().abs(), step * layout.codes.largest
    bound = by_rows((scale + (scale * offset.abs() + shift.double().abs()) / reach).amax(-1, keepdim=True))
    is_finite = bound.isfinite()
    finite_codes = tuple(
        math.isfinite(value) for table in values_of(layout.decoding, layout.bits) for value in table
    )
    if not all(finite_codes):
        chosen = codes + (by_rows(choice.int(), grid.size[2]) << layout.bits)
        is_finite = is_finite & constant(finite_codes, torch.bool, q.device)[chosen].all(-1, keepdim=True)
    factor = torch.where(is_finite, by_rows(factor[..., :1]) * step, math.nan)
    both = factor.view(torch.int32), torch.frexp(bound.nan_to_num(0, 0)).exponent
    return torch.cat([each.expand(*grid.size[:2], 1) for each in both], -1)


def _write(chunks: Tensor, stream: Stream, held: Tensor) -> None:
    for offset, size, first in stream.planes:
        chunks[..., offset : offset + stream.holders * size].unflatten(-1, (-1, size)).copy_(
            held[..., first : first + size]
        )


def _read(chunks: Tensor, stream: Stream) -> Tensor:
    planes = (chunks[..., offset : offset + stream.holders * size] for offset, size, _ in stream.planes)
    return torch.cat([plane.unflatten(-1, (stream.holders, -1)) for plane in planes], -1)


def _in_bytes(width: int, at: int) -> int:
    """As an int32."""
    mask = ((1 << width) - 1 << at) * 0x01010101
    return mask - (mask >> 31 << 32)


def _moved(words: Tensor, start: int, end: int, width: int) -> Tensor:
    return (words << end - start if end >= start else words >> start - end) & _in_bytes(width, end)


def _packed_codes(codes: Tensor, layout: ChunkLayout) -> Tensor:
    """As [matrices, chunks, tiles, lanes, bytes]."""
    matrices, rows, columns = codes.shape
    codes = constant(layout.codes.renumbered, torch.uint8, codes.device)[codes]
    codes = pad(codes, (0, -columns % DEPTH, 0, -rows % ROWS))
    ordered = codes.view(matrices, ceil_div(rows, ROWS), *CODE_DIGITS).permute(CODE_ORDER)
    slots = ordered.reshape(*ordered.shape[:3], LANES, 2, 4 * SLOTS).view(torch.int32)
    words = slots.new_zeros((*slots.shape[:-1], layout.bits))
    for slot, word, at, low, width in layout.runs:
        words[..., word] |= _moved(slots[..., slot], low, at, width)
    return words.flatten(-2).view(torch.uint8)


def _unpacked_codes(held: Tensor, layout: ChunkLayout) -> Tensor:
    words = held.view(torch.int32).unflatten(-1, (2, -1))
    slots = words.new_zeros((*words.shape[:-1], SLOTS))
    for slot, word, at, low, width in layout.runs:
        slots[..., slot] |= _moved(words[..., word], at, low, width)
    matrices, chunks, tiles = held.shape[:3]
    digits = (matrices, tiles, *(chunks if size < 0 else size for size in CODE_DIGITS))
    ordered = slots.view(torch.uint8).view([digits[axis] for axis in CODE_ORDER])
    codes = ordered.permute([CODE_ORDER.index(axis) for axis in range(len(digits))]).reshape(
        matrices, tiles * ROWS, -1
    )
    stored = tuple(map(layout.codes.renumbered.index, range(1 << layout.bits)))
    return constant(stored, torch.uint8, codes.device)[codes.int()]


def _spread(cells: Tensor, held: Held, size: Triple) -> Tensor:
    """The bits that each holder has of a field. Past an edge they repeat the last cell's."""
    level, (matrices, rows, columns) = held.field.level, size
    steps = (
        (1, round_up(rows, ROWS), ROWS if held.rows == 1 else 1),
        (2, round_up(columns, DEPTH), held.columns),
    )
    for axis, end, step in steps:
        places = torch.arange(0, end, step, device=cells.device) // (level.extents[axis] or end)
        cells = cells.index_select(axis, places.clamp(max=cells.shape[axis] - 1))
    quads, lanes = min(held.holders, 8), max(1, held.holders // 8)
    digits = (
        cells.expand(matrices, -1, -1)
        .unflatten(2, (-1, lanes, held.count))
        .unflatten(1, (-1, quads, held.rows))
    )
    values = digits.permute(0, 4, 1, 2, 5, 3, 6).flatten(5).flatten(3, 4)
    return _bits_of(values, held.field.format.bits)


def _gathered(bits: Tensor, held: Held, size: Triple) -> Tensor:
    """A field's cells, from the bits of its stream."""
    level, width = held.field.level, held.field.format.bits
    own = bits[..., held.position : held.position + held.bits].unflatten(-1, (held.rows, held.count, width))
    values = (own.int() << torch.arange(width, dtype=torch.int32, device=bits.device)).sum(
        -1, dtype=torch.int32
    )
    cells = (
        values.unflatten(3, (min(held.holders, 8), -1)).permute(0, 2, 3, 5, 1, 4, 6).flatten(4).flatten(1, 3)
    )
    down, across = level.rows // (ROWS if held.rows == 1 else 1), level.columns // held.columns
    _, rows, columns = level.cells(*size)
    return cells[:, :: down or 1, ::across][:, :rows, :columns]


def _bits_of(values: Tensor, width: int) -> Tensor:
    places = torch.arange(width, dtype=values.dtype, device=values.device)
    return (values[..., None] >> places & 1).to(torch.uint8).flatten(-2)


def _bytes_of(pieces: list[Tensor]) -> Tensor:
    bits = torch.cat(pieces, -1)
    bits = pad(bits, (0, -bits.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return (bits << torch.arange(8, dtype=torch.uint8, device=bits.device)).sum(-1, dtype=torch.uint8)
