"""A quantized tensor whose fields stay as they are while its codes are chosen again."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qgen.dsl.ir.levels import ALL, Level
from qgen.dsl.ir.program import Field
from qgen.dsl.ir.records import CODES
from qgen.runtime.core import packing
from qgen.runtime.core.grid import Grid
from qgen.runtime.core.layouts import field_layouts
from qgen.runtime.core.shapes import matrices_of
from qgen.runtime.core.tensor import QuantizedTensor


def bits_of(q: QuantizedTensor, field: Field | None) -> Tensor:
    """As [matrices, rows, columns] of the field's cells, or with None of the codes."""
    variant, size = q.variant, matrices_of(q.shape)
    if field not in variant.separate_fields:
        return packing.read_from_records(q.codes, variant, field, size)
    place = variant.separate_fields.index(field)
    return packing.read_field(q._parts[place + 1], field, field_layouts(variant, q.scale_layout)[place], size)


@dataclass(frozen=True)
class _Columns(Grid):
    """For the generated decoding of some columns of one matrix, whose fields are spread already."""

    columns: Tensor = None  # type: ignore[assignment]

    def spread(self, v: Tensor, coarse: Level, fine: Level) -> Tensor:
        return v

    def index(self, rows: int, columns: int) -> Tensor:
        row = torch.arange(self.size[1], device=self.device)
        return (row[:, None] % rows * columns + self.columns % columns)[None].float()


class Frozen:
    def __init__(self, q: QuantizedTensor) -> None:
        self.q, self.variant, self.size = q, q.variant, matrices_of(q.shape)
        self.codes = bits_of(q, None).to(torch.uint8)
        self.fields = {field: bits_of(q, field) for field in q.variant.fields}
        assert self.variant.quantizer is not None
        self._unused = list(self.variant.quantizer.unused)

    def values(self, matrix: int, columns: Tensor, fixed: Tensor | None) -> Tensor:
        """[columns, codes, rows]: what each code means there, and infinity for one that may not be taken.

        The columns that are `fixed` may take only the codes that they have.
        """
        rows, device = self.size[1], columns.device

        def spread(level: Level, bits: Tensor) -> Tensor:
            bits = bits[0 if level.matrices == ALL else matrix]
            bits = bits if level.columns == ALL else bits[:, columns // level.columns]
            return (bits.repeat_interleave(level.rows, 0)[:rows] if level.rows > 1 else bits)[None]

        fields = (spread(field.level, bits) for field, bits in self.fields.items())
        codes = torch.arange(1 << self.variant.bits, dtype=torch.int32, device=device)[:, None, None]
        grid = _Columns((len(codes), rows, len(columns)), device, columns=columns)
        found = self.variant.function("reference", "dequantize")(grid, codes, *fields).expand(grid.size)
        found = found.permute(2, 0, 1).clone(memory_format=torch.contiguous_format)
        if fixed is not None:
            found.masked_fill_(
                fixed[:, None, None] & (codes[:, 0] != self.codes[matrix].T[columns, None]), torch.inf
            )
        if self._unused:
            found[:, self._unused] = torch.inf
        return found.nan_to_num_(torch.inf, torch.inf, torch.inf)  # type: ignore[no-any-return]

    def tensor(self) -> QuantizedTensor:
        sources = {field.name: bits for field, bits in self.fields.items()} | {CODES: self.codes}
        packed = packing.pack(self.variant, sources, self.size[2])
        self.q.codes.view(torch.uint8).copy_(packed.view(self.q.codes.shape))
        return self.q
