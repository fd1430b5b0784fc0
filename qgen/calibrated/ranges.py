"""Searching each block's range, by showing the scheme's own quantizer a narrower or a wider block."""

from typing import Any

import torch
from torch import Tensor

from qgen.calibrated.fields import bits_of
from qgen.dsl.ir.levels import ELEMENT
from qgen.dsl.ir.program import Field
from qgen.runtime.core import arithmetic, casts, shapes
from qgen.runtime.core.grid import Grid
from qgen.runtime.core.tensor import QuantizedTensor
from qgen.runtime.ops.convert import dequantize, quantize
from qgen.runtime.ops.rotation import rotation_of

NARROWER = (0.96, 0.92, 0.88, 0.84, 0.8, 0.75, 0.7, 0.65, 0.6, 0.5)
WIDER = (1.05, 1.1, 1.17, 1.25, 1.35, 1.5, 1.75)
"""Uneven codes may fit a block better if its peak is not the largest of them."""
FEW_BITS = 5
"""With more, little is gained by clipping, and only the first few are tried."""


def fitted(
    weight: Tensor, values: Tensor, importance: Tensor, q: QuantizedTensor, options: dict[str, Any]
) -> QuantizedTensor:
    """`values` is the weight as the scheme sees it, and `q` what it makes of that by itself."""
    variant, grid = q.variant, Grid(shapes.matrices_of(q.shape), q.device)
    block, rotation = variant.levels[0], rotation_of(q)
    own = [field for field in variant.fields if field.level == block and field != variant.codebook]
    if any(field.name in options for field in own):
        return q
    coarse = [
        f for f in variant.fields if f not in own and f != variant.codebook and f.name in variant.arguments
    ]
    options = _given(q, coarse) | options
    can_widen = all(field.name in variant.arguments for field in own)
    ends = [grid.reduce(end, values, ELEMENT, block) for end in ("min", "max")]
    low, high = ends[0].clamp(max=0), ends[1].clamp(min=0)
    if variant.decoding and not (variant.decoding.offset or variant.decoding.shifts):
        low, high = low.minimum(-high), high.maximum(-low)

    def tried(factor: Tensor) -> QuantizedTensor:
        def spread(v: Tensor) -> Tensor:
            return grid.spread(v, block, ELEMENT)

        is_uniform = factor.ndim == 0
        shown = (
            values if is_uniform and factor > 1 else values.clamp(spread(low * factor), spread(high * factor))
        )
        if not is_uniform or factor > 1:
            shown = shown * (factor if is_uniform else spread(factor.clamp(min=1)))
        shown = arithmetic.rotate(shown, rotation, undo=True) if rotation else shown
        found = quantize(shown.to(weight.dtype).view(weight.shape), q.scheme, **options)
        return quantize(weight, q.scheme, **options, **_given(found, own)) if can_widen else found

    def cost(candidate: QuantizedTensor) -> Tensor:
        restored = dequantize(candidate, backend=options.get("backend")).view(values.shape)
        errors = (
            (arithmetic.rotate(restored, rotation) if rotation else restored)
            .sub_(values)
            .square_()
            .mul_(importance)
        )
        if block.rows == 1 == block.matrices and block.columns and not values.shape[2] % block.columns:
            return errors.unflatten(2, (-1, block.columns)).sum(3)  # faster than in the documented order
        return grid.reduce("sum", errors, ELEMENT, block)

    least = first = cost(q)
    best, count = torch.ones_like(least), None if variant.bits <= FEW_BITS else 3
    for factor in torch.tensor([*NARROWER[:count], *WIDER[:count] * can_widen], device="cpu"):
        wins = (found := cost(tried(factor))) < least
        least, best = found.where(wins, least), best.masked_fill(wins, factor)
    final = tried(best)
    # Blocks that share a field which cannot be given may not add up to what each did alone.
    return final if cost(final).sum() <= first.sum() else q


def _given(q: QuantizedTensor, fields: list[Field]) -> dict[str, Any]:
    return {
        f.name: casts.decode(bits_of(q, f), f.format).reshape(shapes.cells_shape(tuple(q.shape), f.level))
        for f in fields
    }
