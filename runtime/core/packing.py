"""Bits held in int32, to and from a quantized tensor's buffers."""

import functools
import math

import torch
from torch import Tensor

from qgen.dsl.ir.formats import Format
from qgen.dsl.ir.program import Field
from qgen.dsl.ir.records import CODES, TRITS_IN_A_BYTE, Piece, Record
from qgen.runtime.core import shapes
from qgen.runtime.core.casts import constant, low_bits
from qgen.runtime.core.dtypes import SIGNED, field_dtype, is_signed_integer
from qgen.runtime.core.layouts import Layout, multiple
from qgen.runtime.core.scheme import Variant
from qgen.runtime.core.shapes import Triple


def widened(stored: Tensor, format: Format) -> Tensor:
    return low_bits(stored.detach().view(SIGNED[stored.element_size()]).int(), format.bits)


def narrowed(bits: Tensor, format: Format) -> Tensor:
    """As signed integers of the field's width."""
    if is_signed_integer(format):
        bits = (bits << (32 - format.bits)) >> (32 - format.bits)
    return bits.to(SIGNED[field_dtype(format).itemsize])


def read_field(tensor: Tensor, field: Field, layout: Layout, size: Triple) -> Tensor:
    cells = field.level.cells(*size)
    if layout.strides(field, tensor)[0] is None:
        tensor = tensor.contiguous()
    view, padded = _in_cell_order(tensor, field, layout, cells)
    return widened(view.reshape(padded)[:, : cells[1], : cells[2]], field.format)


def write_field(tensor: Tensor, field: Field, layout: Layout, bits: Tensor) -> None:
    matrices, rows, columns = bits.shape
    view, padded = _in_cell_order(tensor, field, layout, (matrices, rows, columns))
    bits = torch.nn.functional.pad(bits, (0, padded[2] - columns, 0, padded[1] - rows))
    view.copy_(narrowed(bits, field.format).reshape(view.shape))


def _in_cell_order(tensor: Tensor, field: Field, layout: Layout, cells: Triple) -> tuple[Tensor, Triple]:
    """A view with a dimension for each of the layout's digits, and the cell counts with their padding."""
    matrix, row, column = layout.strides(field, tensor)
    down, across = multiple(layout.row_digits), multiple(layout.column_digits)
    padded = cells[0], shapes.round_up(cells[1], down), shapes.round_up(cells[2], across)
    axes = [(cells[0], matrix or 0), (padded[1] // down, row), *reversed(layout.row_digits)]
    axes += [(padded[2] // across, column), *reversed(layout.column_digits)]
    dtype = SIGNED[field_dtype(field.format).itemsize]
    start = tensor.as_strided((min(1, tensor.numel()),), (1,)).view(dtype)
    return start.as_strided([size for size, _ in axes], [stride for _, stride in axes]), padded


def _record(variant: Variant) -> Record:
    """Dense codes are the record of the fewest that fill whole bytes."""
    span = 8 // math.gcd(variant.bits, 8)
    dense = Piece(CODES, 0, variant.bits, tuple(range(0, span * variant.bits, variant.bits)))
    return variant.record or Record(span, span * variant.bits // 8, (dense,))


@functools.cache
def _places(piece: Piece, device: torch.device) -> tuple[Tensor, Tensor, int]:
    """Each value's first byte and its shift there, or its power of 3; and the most bytes that one touches."""
    positions = constant(piece.positions, torch.int64, device)
    if piece.base == 3:
        return positions // TRITS_IN_A_BYTE, 3 ** (positions % TRITS_IN_A_BYTE), 1
    return positions // 8, positions % 8, max(at % 8 + piece.width + 7 for at in piece.positions) // 8


def _grouped(v: Tensor, groups: int, each: int) -> Tensor:
    return torch.nn.functional.pad(v, (0, groups * each - v.shape[-1])).unflatten(-1, (groups, each))


def pack(variant: Variant, sources: dict[str, Tensor], columns: int) -> Tensor:
    """The rows of bytes that hold the codes, and any fields that share their records."""
    if variant.record is None and variant.bits == 8:
        return sources[CODES].to(torch.uint8)
    record = _record(variant)
    count = -(-columns // record.span)
    if variant.record is None and record.size == 1:
        codes = _grouped(sources[CODES].to(torch.uint8), count, record.span).unbind(-1)
        return functools.reduce(torch.bitwise_or, (each << i * variant.bits for i, each in enumerate(codes)))
    packed = sources[CODES].new_zeros((*sources[CODES].shape[:2], count, record.size + 4), dtype=torch.uint8)
    for piece in record.pieces:
        first, shift, touched = _places(piece, packed.device)
        values = _grouped(sources[piece.source], count, len(piece.positions)).long()
        if piece.base == 3:
            packed.index_add_(-1, first, (values.clamp(max=2) * (81 // shift)).to(torch.uint8))
            own = packed[..., piece.bytes.start : piece.bytes.stop]
            own.copy_((own.int() * 256 + 242) // 243)
            continue
        placed = ((values >> piece.low) & ((1 << piece.width) - 1)) << shift
        for byte in range(touched):
            packed.index_add_(-1, first + byte, (placed >> (8 * byte)).to(torch.uint8))
    return packed[..., : record.size].flatten(-2)[..., : variant.row_bytes(columns)]


def read_from_records(codes: Tensor, variant: Variant, field: Field | None, size: Triple) -> Tensor:
    """The bits of `field`, or with None those of the codes."""
    rows = codes.view(torch.uint8).reshape(*size[:2], variant.row_bytes(size[2]))
    if variant.record is None and variant.bits == 8:
        return rows.int()
    record = _record(variant)
    if variant.record is None and record.size == 1:
        each = [low_bits(rows >> shift, variant.bits) for shift in range(0, 8, variant.bits)]
        return torch.stack(each, -1).flatten(-2)[..., : size[2]].int()
    records = _grouped(rows, -(-size[2] // record.span), record.size)
    parts = []
    for piece in record.pieces_of(field.name if field else CODES):
        first, shift, touched = _places(piece, rows.device)
        if piece.base == 3:
            parts.append((records[..., first] * shift & 255) * 3 >> 8)
            continue
        spanned = (
            records[..., (first + i).clamp(max=record.size - 1)].long() << 8 * i for i in range(touched)
        )
        parts.append(
            ((functools.reduce(torch.bitwise_or, spanned) >> shift) & ((1 << piece.width) - 1)) << piece.low
        )
    count = field.level.cells(*size)[2] if field else size[2]
    return functools.reduce(torch.bitwise_or, parts).int().flatten(-2)[..., :count]
