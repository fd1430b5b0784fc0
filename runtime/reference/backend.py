"""Running a job through a scheme's generated reference."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from qgen.dsl.formats import Cast
from qgen.dsl.records import CODES
from qgen.runtime.dtypes import VALUE_FORMATS
from qgen.runtime.job import Job, Quantized, Run
from qgen.runtime.reference import casts, packing
from qgen.runtime.reference.grid import Grid
from qgen.runtime.shapes import Triple


def obstacle(device: torch.device) -> str | None:
    return None


def prepare(job: Job) -> Run:
    format = VALUE_FORMATS[job.dtype]

    @torch.no_grad()
    def run(operands: list[Any]) -> None:
        rest = iter(operands)
        if isinstance(job.source, Quantized):
            bits = casts.encode(_decode(job, job.source, _take(rest, job.source)), Cast.to(format))
            values = packing.narrowed(bits, format).view(job.dtype).expand(job.size)
        else:
            values = next(rest).detach().reshape(job.size)
        if isinstance(job.sink, Quantized):
            parts = _take(rest, job.sink)
            _write(job.sink, parts, _encode(job, job.sink, values.float(), rest), job.size)
        else:
            out = next(rest)
            out.copy_(values.reshape(out.shape))

    return run


def prepare_empty(job: Job) -> Run:
    """With no elements there is nothing to do, unless a field spans them: it is then that of zeros."""
    sink = job.sink
    if not isinstance(sink, Quantized) or all(0 in f.level.cells(*job.size) for f in sink.variant.fields):
        return lambda operands: None

    def run(operands: list[Any]) -> None:
        rest = iter(operands[len(job.source.operands) :])
        parts = _take(rest, sink)
        zeros = torch.zeros([max(1, n) for n in job.size], dtype=torch.float32, device=job.device)
        found = _encode(job, sink, zeros, rest)
        for field, layout, part in zip(sink.variant.separate_fields, sink.layouts, parts[1:], strict=True):
            if 0 not in (cells := field.level.cells(*job.size)):
                packing.write_field(part, field, layout, found[field.name].expand(cells))

    return run


def _take(operands: Iterator[Any], end: Quantized) -> list[Tensor]:
    return [next(operands) for _ in end.operands]


def _decode(job: Job, source: Quantized, parts: list[Tensor]) -> Tensor:
    variant, codes = source.variant, parts[0]
    separate = zip(variant.separate_fields, source.layouts, parts[1:], strict=True)
    found = {field: packing.read_field(part, field, layout, job.size) for field, layout, part in separate}
    bits = [
        found[field] if field in found else packing.read_from_records(codes, variant, field, job.size)
        for field in (None, *variant.fields)
    ]
    return variant.function("reference", "dequantize")(Grid(job.size, job.device), *bits)  # type: ignore[no-any-return]


def _encode(job: Job, sink: Quantized, x: Tensor, rest: Iterator[Any]) -> dict[str, Tensor]:
    variant, size = sink.variant, (x.shape[0], x.shape[1], x.shape[2])
    given = {}
    for (name, operand), value in zip(job.given.items(), rest, strict=True):
        if operand is None:
            given[name] = Grid(size, job.device).constant(value)
        elif 0 not in (cells := variant.arguments[name].level.cells(*job.size)):
            given[name] = value.detach().as_strided(cells, operand.strides)
    found = variant.function("reference", "quantize")(
        Grid(size, job.device, VALUE_FORMATS[job.dtype], given), x
    )
    return dict(zip((CODES, *(field.name for field in variant.fields)), found, strict=True))


def _write(sink: Quantized, parts: list[Tensor], found: dict[str, Tensor], size: Triple) -> None:
    variant = sink.variant
    whole = {f.name: found[f.name].expand(f.level.cells(*size)) for f in variant.fields}
    rows = packing.pack(variant, whole | {CODES: found[CODES].expand(size)}, size[2])
    parts[0].view(torch.uint8).as_strided(rows.shape, sink.operands[0].strides).copy_(rows)
    for field, layout, part in zip(variant.separate_fields, sink.layouts, parts[1:], strict=True):
        packing.write_field(part, field, layout, whole[field.name])
