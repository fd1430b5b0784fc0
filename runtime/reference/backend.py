"""Running a job through a scheme's generated reference."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from qgen.dsl.formats import Cast
from qgen.dsl.levels import ALL, COLUMN, Level
from qgen.dsl.records import CODES
from qgen.runtime import passes, shapes
from qgen.runtime.dtypes import VALUE_FORMATS
from qgen.runtime.job import BlockTable, Job, Members, Operand, Produced, Quantized, Run, Slots, ValidRows
from qgen.runtime.reference import casts, packing, routing
from qgen.runtime.reference.grid import Grid
from qgen.runtime.shapes import Triple


def obstacle(device: torch.device) -> str | None:
    return None


def prepare(*jobs: Job) -> Run:
    return passes.in_turn(jobs, [torch.no_grad()(functools.partial(_run, job)) for job in jobs])


def _run(job: Job, operands: list[Any]) -> None:
    rest = iter(operands)
    source, sink, given = (_take(rest, each) for each in (job.source.operands, job.sink.operands, job.given))
    match job.routing:
        case Members(count):
            for member, part in enumerate(sink[0].unflatten(0, (count, -1))):
                _move(job, [tensors[member] for tensors in source], [part], given)
        case Slots():
            dense = routing.dense_sink(job, sink)
            _move(job, source, dense, given)
            routing.scatter(job, dense, sink, next(rest))
        case BlockTable():
            dense, live = routing.gather(job, source, *rest)
            _move(job, dense, sink, given, live)
        case ValidRows():
            counts = next(rest).reshape(-1, 1, 1)
            live = torch.arange(job.size[1], device=job.device)[:, None] < counts
            _move(job, source, sink, given, live, live)
        case _:
            _move(job, source, sink, given)


def _move(
    job: Job,
    source: list[Any],
    sink: list[Tensor],
    given: list[Any],
    read: Tensor | None = None,
    written: Tensor | None = None,
) -> None:
    """`read` and `written` mask the rows, as [matrices, rows, 1]."""
    if isinstance(job.source, Produced):
        values = _produce(job, job.source, source, written)
    elif isinstance(job.source, Quantized):
        values = _stored_as(_decode(job, job.source, source), job.dtype)
    else:
        values = source[0].detach().reshape(job.size)
    values = (values if read is None else torch.where(read, values, 0)).expand(job.size)
    if isinstance(job.sink, Quantized):
        _write(job.sink, sink, _encode(job, job.sink, values.float(), given), job.size, written)
    else:
        same = values if values.dtype == job.sink.dtype else _stored_as(values.float(), job.sink.dtype)
        sink[0].copy_(same.reshape(sink[0].shape))


def _stored_as(values: Tensor, dtype: torch.dtype) -> Tensor:
    format = VALUE_FORMATS[dtype]
    return packing.narrowed(casts.encode(values, Cast.to(format)), format).view(dtype)


def _produce(job: Job, source: Produced, operands: list[Any], written: Tensor | None) -> Tensor:
    tensors = dict(zip(source.tensors, operands, strict=False))
    levels = {declared.name: declared.level for declared in source.producer.inputs}
    inputs = {
        name: tensor.detach().reshape((1, 1, -1) if levels[name] == COLUMN else job.size).float()
        for name, tensor in tensors.items()
    }
    inputs |= _passed(job, source.given, levels, operands[len(tensors) :])
    grid = Grid(job.size, job.device, VALUE_FORMATS[job.dtype], inputs)
    values: list[Tensor] = source.producer.function("reference")(grid)
    if source.producer.writes_back:
        residual, new = tensors["residual"], _stored_as(values[1], job.dtype).expand(job.size)
        new = new if written is None else torch.where(written, new, residual.reshape(job.size))
        values[0] = values[0].clone()  # in fp32 it may be the old residual itself
        residual.copy_(new.reshape(residual.shape))
    return values[0]


def _passed(
    job: Job, given: dict[str, Operand | None], levels: dict[str, Level], values: list[Any]
) -> dict[str, Tensor]:
    found = {}
    for (name, operand), value in zip(given.items(), values, strict=True):
        if operand is None:
            found[name] = Grid(job.size, job.device).constant(value)
        elif 0 not in (cells := levels[name].cells(*job.size)):
            found[name] = value.detach().as_strided(cells, operand.strides)
    return found


def prepare_empty(job: Job) -> Run:
    """With no elements there is nothing to do, unless a field spans them: it is then that of zeros."""
    sink = job.sink
    spanning = isinstance(sink, Quantized) and any(
        0 not in f.level.cells(*job.size) for f in sink.variant.fields
    )
    if not isinstance(sink, Quantized) or not spanning:
        return lambda operands: None

    def run(operands: list[Any]) -> None:
        rest = iter(operands[len(job.source.operands) :])
        parts, given = _take(rest, sink.operands), _take(rest, job.given)
        zeros = torch.zeros([max(1, n) for n in job.size], dtype=torch.float32, device=job.device)
        found = _encode(job, sink, zeros, given)
        for field, layout, part in zip(sink.variant.separate_fields, sink.layouts, parts[1:], strict=True):
            if 0 not in (cells := field.level.cells(*job.size)):
                packing.write_field(part, field, layout, found[field.name].expand(cells))

    return run


def _take(operands: Iterator[Any], places: Iterable[object]) -> list[Any]:
    return [next(operands) for _ in places]


def _decode(job: Job, source: Quantized, parts: list[Tensor]) -> Tensor:
    variant, codes = source.variant, parts[0]
    separate = zip(variant.separate_fields, source.layouts, parts[1:], strict=True)
    found = {field: packing.read_field(part, field, layout, job.size) for field, layout, part in separate}
    bits = [
        found[field] if field in found else packing.read_from_records(codes, variant, field, job.size)
        for field in (None, *variant.fields)
    ]
    return variant.function("reference", "dequantize")(Grid(job.size, job.device), *bits)  # type: ignore[no-any-return]


def _encode(job: Job, sink: Quantized, x: Tensor, values: list[Any]) -> dict[str, Tensor]:
    variant, size = sink.variant, (x.shape[0], x.shape[1], x.shape[2])
    given = _passed(job, job.given, {name: each.level for name, each in variant.arguments.items()}, values)
    found = variant.function("reference", "quantize")(
        Grid(size, job.device, VALUE_FORMATS[job.dtype], given), x
    )
    return dict(zip((CODES, *(field.name for field in variant.fields)), found, strict=True))


def _write(
    sink: Quantized, parts: list[Tensor], found: dict[str, Tensor], size: Triple, written: Tensor | None
) -> None:
    variant = sink.variant
    whole = {f.name: found[f.name].expand(f.level.cells(*size)) for f in variant.fields}
    rows = packing.pack(variant, whole | {CODES: found[CODES].expand(size)}, size[2])
    matrix, row, column = shapes.matrix_strides(parts[0].shape, parts[0].stride())
    codes = parts[0].view(torch.uint8).as_strided(rows.shape, (matrix or 0, row, column))
    codes.copy_(rows if written is None else rows.where(written, codes))
    for field, layout, part in zip(variant.separate_fields, sink.layouts, parts[1:], strict=True):
        bits, level = whole[field.name], field.level
        if written is not None and ALL not in (level.matrices, level.rows):
            bits = bits.where(written[:, :: level.rows], packing.read_field(part, field, layout, size))
        packing.write_field(part, field, layout, bits)
