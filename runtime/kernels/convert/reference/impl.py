"""Running a problem through a scheme's generated reference."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qgen.dsl.ir.formats import Cast
from qgen.dsl.ir.levels import ALL, COLUMN, Level
from qgen.dsl.ir.records import CODES
from qgen.runtime.core import arithmetic, casts, packing, randomness, shapes
from qgen.runtime.core.dtypes import VALUE_FORMATS
from qgen.runtime.core.grid import Grid
from qgen.runtime.core.operand import Array, Quantized
from qgen.runtime.core.shapes import Triple
from qgen.runtime.jit.dispatch import Launcher, Program, Run
from qgen.runtime.kernels.convert import passes
from qgen.runtime.kernels.convert.problem import (
    BlockTable,
    ConvertProblem,
    Members,
    Produced,
    Slots,
    ValidRows,
)
from qgen.runtime.kernels.convert.reference import routing


def unsupported(problem: ConvertProblem) -> str | None:
    return None


def programs(problem: ConvertProblem) -> list[Program]:
    return []


def bind(problem: ConvertProblem) -> Launcher:
    return passes.in_turn(problem, list(map(bind_one, problem.pair)))


def bind_one(problem: ConvertProblem) -> Launcher:
    return lambda sizes: functools.partial(_run, replace(problem, size=sizes.size))


@torch.no_grad()
def _run(problem: ConvertProblem, arrays: list[Any]) -> None:
    rest = iter(arrays)
    input, output, given = (
        _take(rest, each) for each in (problem.input.arrays, problem.output.arrays, problem.given)
    )
    match problem.routing:
        case Members(count):
            for member, part in enumerate(output[0].unflatten(0, (count, -1))):
                _move(problem, [tensors[member] for tensors in input], [part], given)
        case Slots():
            dense = routing.dense_output(problem, output)
            _move(problem, input, dense, given)
            routing.scatter(problem, dense, output, next(rest))
        case BlockTable():
            dense, live = routing.gather(problem, input, *rest)
            _move(problem, dense, output, given, live)
        case ValidRows():
            counts = next(rest).reshape(-1, 1, 1)
            live = torch.arange(problem.size[1], device=problem.device)[:, None] < counts
            _move(problem, input, output, given, live, live)
        case _:
            _move(problem, input, output, given)


def _move(
    problem: ConvertProblem,
    input: list[Any],
    output: list[Tensor],
    given: list[Any],
    read: Tensor | None = None,
    written: Tensor | None = None,
) -> None:
    """`read` and `written` mask the rows, as [matrices, rows, 1]."""
    if isinstance(problem.input, Produced):
        values = _produce(problem, problem.input, input, written)
    elif isinstance(problem.input, Quantized):
        values = decode(problem.input, input, problem.size)
    else:
        values = input[0].detach().reshape(problem.size)
    undone, applied = problem.rotations
    if undone:
        values = arithmetic.rotate(values.float().expand(problem.size), undone, undo=True)
    if isinstance(problem.input, Quantized) and (isinstance(problem.output, Quantized) or not applied):
        values = _stored_as(values, problem.dtype)
    values = (values if read is None else torch.where(read, values, 0)).expand(problem.size)
    values = arithmetic.rotate(values.float(), applied) if applied else values
    if isinstance(problem.output, Quantized):
        _write(
            problem.output,
            output,
            _encode(problem, problem.output, values.float(), given),
            problem.size,
            written,
        )
    else:
        same = (
            values
            if values.dtype == problem.output.dtype
            else _stored_as(values.float(), problem.output.dtype)
        )
        output[0].copy_(same.reshape(output[0].shape))


def _stored_as(values: Tensor, dtype: torch.dtype) -> Tensor:
    format = VALUE_FORMATS[dtype]
    return packing.narrowed(casts.encode(values, Cast.to(format)), format).view(dtype)


def _produce(problem: ConvertProblem, input: Produced, arrays: list[Any], written: Tensor | None) -> Tensor:
    tensors = dict(zip(input.tensors, arrays, strict=False))
    levels = {declared.name: declared.level for declared in input.producer.inputs}
    inputs = {
        name: tensor.detach().reshape((1, 1, -1) if levels[name] == COLUMN else problem.size).float()
        for name, tensor in tensors.items()
    }
    inputs |= _passed(problem, input.given, levels, arrays[len(tensors) :])
    grid = Grid(problem.size, problem.device, VALUE_FORMATS[problem.dtype], inputs)
    values: list[Tensor] = input.producer.function("reference")(grid)
    if input.producer.writes_back:
        residual, new = tensors["residual"], _stored_as(values[1], problem.dtype).expand(problem.size)
        new = new if written is None else torch.where(written, new, residual.reshape(problem.size))
        values[0] = values[0].clone()  # in fp32 it may be the old residual itself
        residual.copy_(new.reshape(residual.shape))
    return values[0]


def _passed(
    problem: ConvertProblem, given: dict[str, Array | None], levels: dict[str, Level], values: list[Any]
) -> dict[str, Tensor]:
    found = {}
    for (name, array), value in zip(given.items(), values, strict=True):
        if isinstance(value, int) or (array and array.itemsize == 8):
            key = randomness.seed_key(value.reshape(())) if array else value
            found[name] = torch.zeros((), dtype=torch.int64, device=problem.device) + key
        elif array is None:
            found[name] = Grid(problem.size, problem.device).constant(value)
        elif 0 not in (cells := levels[name].cells(*problem.size)):
            found[name] = value.detach().as_strided(cells, array.strides).float()
    return found


def run_empty(problem: ConvertProblem) -> Run:
    """With no elements there is nothing to do, unless a field spans them: it is then that of zeros."""
    output = problem.output
    spanning = isinstance(output, Quantized) and any(
        0 not in f.level.cells(*problem.size) for f in output.variant.fields
    )
    if not isinstance(output, Quantized) or not spanning:
        return lambda arrays: None

    def run(arrays: list[Any]) -> None:
        rest = iter(arrays[len(problem.input.arrays) :])
        parts, given = _take(rest, output.arrays), _take(rest, problem.given)
        zeros = torch.zeros([max(1, n) for n in problem.size], dtype=torch.float32, device=problem.device)
        found = _encode(problem, output, zeros, given)
        for field, layout, part in zip(
            output.variant.separate_fields, output.layouts, parts[1:], strict=True
        ):
            if 0 not in (cells := field.level.cells(*problem.size)) and field != output.variant.codebook:
                packing.write_field(part, field, layout, found[field.name].expand(cells))

    return run


def _take(arrays: Iterator[Any], places: Iterable[object]) -> list[Any]:
    return [next(arrays) for _ in places]


def decode(input: Quantized, parts: list[Tensor], size: Triple) -> Tensor:
    variant, codes = input.variant, parts[0]
    separate = zip(variant.separate_fields, input.layouts, parts[1:], strict=True)
    found = {field: packing.read_field(part, field, layout, size) for field, layout, part in separate}
    bits = [
        found[field] if field in found else packing.read_from_records(codes, variant, field, size)
        for field in (None, *variant.fields)
    ]
    return variant.function("reference", "dequantize")(Grid(size, codes.device), *bits)  # type: ignore[no-any-return]


def _encode(problem: ConvertProblem, output: Quantized, x: Tensor, values: list[Any]) -> dict[str, Tensor]:
    variant, size = output.variant, (x.shape[0], x.shape[1], x.shape[2])
    given = _passed(
        problem, problem.given, {name: each.level for name, each in variant.arguments.items()}, values
    )
    found = variant.function("reference", "quantize")(
        Grid(size, problem.device, VALUE_FORMATS[problem.dtype], given), x
    )
    return dict(zip((CODES, *(field.name for field in variant.fields)), found, strict=True))


def _write(
    output: Quantized, parts: list[Tensor], found: dict[str, Tensor], size: Triple, written: Tensor | None
) -> None:
    variant = output.variant
    whole = {f.name: found[f.name].expand(f.level.cells(*size)) for f in variant.fields}
    rows = packing.pack(variant, whole | {CODES: found[CODES].expand(size)}, size[2])
    matrix, row, column = shapes.matrix_strides(parts[0].shape, parts[0].stride())
    codes = parts[0].view(torch.uint8).as_strided(rows.shape, (matrix or 0, row, column))
    codes.copy_(rows if written is None else rows.where(written, codes))
    for field, layout, part in zip(variant.separate_fields, output.layouts, parts[1:], strict=True):
        bits, level = whole[field.name], field.level
        if written is not None and ALL not in (level.matrices, level.rows):
            bits = bits.where(written[:, :: level.rows], packing.read_field(part, field, layout, size))
        if field != variant.codebook:
            packing.write_field(part, field, layout, bits)
