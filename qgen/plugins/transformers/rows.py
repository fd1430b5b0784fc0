"""Making one quantized weight out of the rows of others, with no new rounding."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qgen.dsl.ir.levels import ALL, MATRIX, ROW, Level
from qgen.runtime.core.reordered import ReorderedTensor
from qgen.runtime.core.tensor import QuantizedTensor, assemble, laid_out
from qgen.sharding import bits_of


def gather(sources: Sequence[QuantizedTensor], rows: Tensor) -> QuantizedTensor:
    """The tensor of shape [*rows.shape, K] with these rows, which are counted through all the sources.

    A field whose cells no longer hold one value each moves to a finer level.

    Raises:
        ValueError: no scheme holds the result.
    """
    first = sources[0]
    is_whole = len(sources) == 1 and rows.shape == first.shape[:-1]
    if is_whole and torch.equal(rows.flatten(), torch.arange(rows.numel())):
        return first
    if any((q.variant.key, q.shape[-1]) != (first.variant.key, first.shape[-1]) for q in sources):
        raise ValueError("its parts differ in scheme or width")
    if reordered := [q for q in sources if isinstance(q, ReorderedTensor)]:
        order = reordered[0].order
        if len(reordered) < len(sources) or not all(torch.equal(q.order, order) for q in reordered):
            raise ValueError("its parts differ in the order of their columns")
        return ReorderedTensor(gather([q.stored for q in reordered], rows), order)
    sources, variant = [laid_out(q) for q in sources], first.variant
    fields = {
        field.name: torch.cat([_by_row(q, field.name, field.level) for q in sources])[rows]
        for field in variant.separate_fields
    }
    levels = {
        level: _coarsest(level, [fields[f.name] for f in variant.separate_fields if f.level == level])
        for level in dict.fromkeys(field.level for field in variant.separate_fields)
    }
    codes = torch.cat([bits_of(q.codes).flatten(0, -2) for q in sources])[rows].view(first.codes.dtype)
    parts = [
        _cells(fields[f.name], levels[f.level]).view(first.parts[f.name].dtype)
        for f in variant.separate_fields
    ]
    if finer := tuple((old, new) for old, new in levels.items() if old != new):
        from qgen.compiler.derive import with_levels

        variant = with_levels(variant.scheme, finer).on(variant.arch)
    shape = torch.Size((*rows.shape, first.shape[-1]))
    return assemble(variant.key, variant.names, [codes, *parts], shape, "row_major")


def _spread(cells: Tensor, level: Level, shape: Sequence[int]) -> Tensor:
    """A field's cells, repeated for each row of a tensor whose rows have this shape."""
    cells = cells[:, None] if level.matrices == ALL else cells
    cells = cells if level.rows == ALL else cells.repeat_interleave(level.rows, -2)[..., : shape[-1], :]
    return cells.expand(*shape, -1)


def _by_row(q: QuantizedTensor, name: str, level: Level) -> Tensor:
    return _spread(bits_of(q.parts[name]), level, q.shape[:-1]).flatten(0, -2)


def _cells(by_row: Tensor, level: Level) -> Tensor:
    cells = by_row[..., :: level.rows or by_row.shape[-2], :]
    cells = cells.reshape(-1, cells.shape[-2])[0] if level.matrices == ALL else cells
    return cells.clone(memory_format=torch.contiguous_format)


def _coarsest(level: Level, fields: list[Tensor]) -> Level:
    finer = [MATRIX, ROW] if level.matrices == ALL else [Level(1, 1, level.columns)]
    return next(
        each
        for each in (level, *finer)
        if all(torch.equal(_spread(_cells(x, each), each, x.shape[:-1]), x) for x in fields)
    )
