"""Inputs that break quantizers, shaped for a scheme's levels."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from qgen.dsl.ir.formats import Cast, Format
from qgen.dsl.ir.levels import ALL, Level
from qgen.dsl.ir.program import Field, Input
from qgen.dsl.ir.records import CODES
from qgen.runtime.core import casts, packing
from qgen.runtime.core.layouts import ROW_MAJOR
from qgen.runtime.core.scheme import Variant
from qgen.runtime.core.shapes import Triple, round_up
from qgen.runtime.core.tensor import QuantizedTensor, empty

LARGEST = 2.0**126
"""Up to here, finite input must give finite output."""

MOST_VALUES = 1 << 22


def normal(shape: Sequence[int], seed: int = 0) -> Tensor:
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(seed))


def stand_in(argument: Input | Field, device: torch.device | None = None) -> Any:
    """For a required input, a seed or a codebook, whose entries are in no order."""
    if isinstance(argument, Input):
        return 1 if argument.is_seed else 1.0
    return torch.linspace(-1, 1, argument.level.entries, device=device).roll(1)


def ragged_shape(levels: Sequence[Level]) -> Triple:
    """A few cells along each axis, the last of them short, where that is not too much."""
    rows = max(level.rows for level in levels)
    columns = max(level.columns for level in levels)
    across = 1 if rows > 8 else 2
    rows, columns = rows + 3 if rows > 1 else 5, max(across * columns, 128) + 13
    return 2, max(1, min(rows, MOST_VALUES // (2 * columns))), columns


def per_block(values: Tensor, block: Level, shape: Triple) -> Tensor:
    """`values`, repeated as needed, one for each block and spread over its elements."""
    cells = block.cells(*shape)
    spread = values[torch.arange(math.prod(cells)) % len(values)].view(cells)
    for axis, extent in enumerate(block.extents):
        if extent != ALL:
            spread = spread.index_select(axis, torch.arange(shape[axis]) // extent)
    return spread.expand(shape)


def kernel_cases(levels: Sequence[Level]) -> dict[torch.dtype, Triple]:
    """A shape for each dtype: ragged, aligned and narrow.

    Each width and each dtype takes kernels of its own, so they are paired rather than crossed.
    """
    matrices, rows, columns = ragged = ragged_shape(levels)
    return {
        torch.float32: ragged,
        torch.bfloat16: (1, rows, round_up(columns, 128)),
        torch.float16: (matrices, max(rows, 37), 5),
    }


def edge_inputs(block: Level, shape: Triple, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Each is a tensor of its own, since under a scale for the tensor one would drown the others."""
    info, one_matrix = torch.finfo(dtype), (1, *shape[1:])

    def scaled(*factors: float, shape: Triple = one_matrix) -> Tensor:
        unit = normal(shape).clamp(-4, 4) / 4
        return (unit * per_block(torch.tensor(factors), block, shape)).to(dtype)

    ordinary, least = (1, 0.02, 300, 0, 7, 1e-4, 1), info.tiny * info.eps
    yield "random data", scaled(*ordinary, shape=shape)
    yield "tiny blocks", scaled(info.tiny * 8, least * 8, 0, least, info.tiny)
    yield "huge blocks", scaled(info.max / 4, 1, info.max**0.55, info.max, info.max**0.15)
    for name, value in (("NaN", math.nan), ("infinities", math.inf)):
        spoiled = scaled(*ordinary)
        spoiled[0, 0, 1], spoiled[-1, -1, -1] = value, -value
        yield name, spoiled
    if dtype == torch.float32:  # these try the scheme's arithmetic, which no dtype changes
        yield "zeros", scaled(0)
        yield "constant blocks", per_block(torch.tensor([3, -3, 0.1, -0.0, 1e6]), block, one_matrix).clone()


def ties(variant: Variant, columns: int) -> Tensor:
    """Every code's value, and every midpoint with its fp32 neighbours.

    A row holds one run, which starts with the format's largest value so that the usual scale rules give 1.
    """
    points: list[float] = []
    for format in variant.formats:
        values = sorted(
            {value for value in map(format.value, range(1 << format.bits)) if math.isfinite(value)}
        )
        points += [*values, *((low + high) / 2 for low, high in pairwise(values))]
    exact = torch.tensor(points)
    every = torch.cat([exact, exact.nextafter(exact - math.inf), exact.nextafter(exact + math.inf)])
    run = max(2, min(variant.levels[0].columns or columns, columns))
    top = max(format.max for format in variant.formats)
    runs = torch.nn.functional.pad(every, (0, -len(every) % (run - 1))).view(-1, run - 1)
    runs = torch.nn.functional.pad(runs.clamp(-top, top), (1, 0), value=top)
    return torch.nn.functional.pad(runs, (0, columns - run))


def ones(format: Format) -> Tensor:
    return casts.encode(torch.ones(1, 1, 1), Cast.to(format))


def every_code(variant: Variant, arch: str | None, columns: int) -> QuantizedTensor:
    """Every code under fields of 1, and then under fields of any bits."""
    size = 2, min(max(2, 8192 // columns), 64), columns
    generator = torch.Generator().manual_seed(0)
    bits = {CODES: torch.arange(math.prod(size), dtype=torch.int32).view(size) % (1 << variant.bits)}
    for field in variant.fields:
        cells, patterns = field.level.cells(*size), 1 << field.format.bits
        if patterns <= 256:
            # An odd step meets every pattern given cells enough, and spreads over them otherwise.
            drawn = torch.arange(math.prod(cells)).view(cells) * 37 % patterns
        else:
            drawn = torch.randint(patterns, cells, generator=generator)
        bits[field.name] = drawn.int()
        if field != variant.codebook:
            bits[field.name][0] = ones(field.format).item()
    return filled(empty(variant.scheme, size, device="cpu", arch=arch), bits)


def filled(q: QuantizedTensor, bits: dict[str, Tensor]) -> QuantizedTensor:
    """`q`, which is row-major, with these bits for its codes and its fields."""
    q.codes.view(torch.uint8).copy_(packing.pack(q.variant, bits, q.shape[-1]).view_as(q.codes))
    for field in q.variant.separate_fields:
        packing.write_field(q.parts[field.name], field, ROW_MAJOR, bits[field.name])
    return q
