"""Values that a caller passes for a scheme's inputs, or in place of its fields."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch

from qgen.dsl.ir.formats import Cast, f32
from qgen.dsl.ir.levels import ALL
from qgen.dsl.ir.program import Field, Input
from qgen.runtime.core import casts, packing, randomness, shapes
from qgen.runtime.core.batch import Batch
from qgen.runtime.core.dtypes import field_dtype
from qgen.runtime.core.operand import Array
from qgen.runtime.core.scheme import Variant
from qgen.runtime.core.shapes import Shape
from qgen.runtime.core.storage import check_tensor

Given = torch.Tensor | float | None
Convert = Callable[[Any], torch.Tensor | float]

VALID_ROWS = "valid_rows"
"""It travels with the given values, and last, as it is the last operand."""


class UnknownName(TypeError):
    pass


def present(given: Mapping[str, Given], valid_rows: torch.Tensor | None = None) -> dict[str, Given]:
    found: dict[str, Given] = {name: value for name, value in given.items() if value is not None}
    if valid_rows is not None:
        found[VALID_ROWS] = valid_rows
    return found


def check_names(variant: Variant, given: Mapping[str, object]) -> None:
    for name in given:
        if name in variant.arguments:
            continue
        if any(field.name == name for field in variant.fields):
            raise ValueError(f"{name} cannot be given to {variant.scheme}, whose encode does not read it")
        takes = ", ".join(variant.arguments) or "none"
        raise UnknownName(f"{variant.scheme} has no input or field {name}; it takes {takes}")
    for each in variant.required:
        if each.name not in given:
            kind = "the codebook" if each == variant.codebook else "a" if is_seed(each) else "the input"
            raise TypeError(f"{variant.scheme} needs {kind} {each.name}")


def is_seed(argument: Input | Field | None) -> bool:
    return isinstance(argument, Input) and argument.is_seed


def _passing_seed(seed: Any, device: torch.device) -> tuple[Array | None, Convert]:
    if isinstance(seed, numbers.Integral) and not isinstance(seed, bool):
        return None, lambda number: randomness.seed_key(int(number))
    if (
        not isinstance(seed, torch.Tensor)
        or seed.dtype not in (torch.int32, torch.int64)
        or seed.numel() != 1
    ):
        found = f"{seed.dtype} {list(seed.shape)}" if isinstance(seed, torch.Tensor) else type(seed).__name__
        raise TypeError(f"seed must be an integer, or an int32 or int64 tensor of one; not {found}")
    check_tensor(seed, "seed")
    if seed.device == device:
        return Array((0, 0, 0), 8), torch.Tensor.long
    if seed.device.type != "cpu":
        raise ValueError(f"seed is on {seed.device}, but the tensor to quantize is on {device}")
    return None, lambda tensor: randomness.seed_key(int(tensor))


def _passing_codebook(book: Field, value: Any, shape: Shape, device: torch.device) -> tuple[Array, Convert]:
    """Kernels read it in the field's own format."""
    check_tensor(value, book.name)
    cells, dtype = shapes.cells_shape(shape, book.level), field_dtype(book.format)
    if shapes.squeezed(value.shape) not in (cells[-1:], shapes.squeezed(cells)) or value.device != device:
        raise ValueError(
            f"{book.name} has {cells[-1]} entries per {book.level}, so it must have shape {list(cells)} or "
            f"{list(cells[-1:])} on {device}; not {list(value.shape)} on {value.device}"
        )

    def stored(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype != dtype:
            bits = casts.encode(tensor.detach().float(), Cast.to(book.format))
            tensor = packing.narrowed(bits, book.format).view(dtype)
        return tensor.contiguous()

    own = shapes.contiguous_strides(book.level.cells(*shapes.matrices_of(shape)))
    return Array((0, 0, 1) if value.numel() == cells[-1] else (own[0], own[1], 1), dtype.itemsize), stored


def passing(
    argument: Input | Field, value: Any, shape: Shape, device: torch.device
) -> tuple[Array | None, Convert]:
    """How a kernel sees values like this one, and how to get them so. Nothing here waits for the device."""
    name = argument.name
    if is_seed(argument):
        return _passing_seed(value, device)
    if isinstance(argument, Field) and argument.level.entries > 1:
        return _passing_codebook(argument, value, shape, device)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return None, f32
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a number or a tensor, not {type(value).__name__}")
    check_tensor(value, name)
    if value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"{name} must hold real numbers, not {value.dtype}")
    widen = _widener(argument, value.dtype)
    if value.device != device:
        if value.device.type == "cpu" and value.numel() == 1:
            return None, lambda tensor: widen(tensor).item()
        raise ValueError(f"{name} is on {value.device}, but the tensor to quantize is on {device}")

    cells = shapes.cells_shape(shape, argument.level)
    view = cells if shapes.squeezed(value.shape) == shapes.squeezed(cells) else tuple(value.shape)
    if argument.level.rows == ALL and shapes.squeezed(value.shape) == cells[-1:]:  # all matrices share it
        view = (*[1] * (len(cells) - 1), cells[-1])
    if value.numel() == 1:
        view = (1,)
    elif len(view) != len(cells) or any(n not in (1, m) for n, m in zip(view, cells, strict=True)):
        raise ValueError(
            f"{name} is per {argument.level}, so for shape {list(shape)} it must have shape {list(cells)} "
            f"or broadcast to it along dimensions of size 1; not {list(value.shape)}"
        )

    def strides(sizes: Shape, steps: Shape) -> tuple[int | None, int, int]:
        return (0, steps[0], 1) if argument.level.matrices == ALL else shapes.matrix_strides(sizes, steps)

    matrix, row, column = (
        strides(cells, value.view(view).expand(cells).stride()) if value.numel() != 1 else (0, 0, 0)
    )
    if value.dtype == torch.float32 and matrix is not None:
        return Array((matrix, row, column), 4, value.data_ptr() % 16), lambda tensor: tensor
    if value.numel() == 1:
        return Array((0, 0, 0), 4), lambda tensor: widen(tensor).clone()
    matrix, row, column = strides(cells, shapes.contiguous_strides(cells))
    dense = Array((matrix or 0, row, column), 4)
    return (
        dense,
        lambda tensor: widen(tensor).view(view).expand(cells).clone(memory_format=torch.contiguous_format),
    )


def suits_any_batch(argument: Input | Field, value: Any, batch: Batch) -> bool:
    if not isinstance(value, torch.Tensor) or value.numel() == 1:
        return True
    if argument.level.rows == ALL and value.dtype == torch.float32 and value.ndim == 1:
        return value.shape == shapes.cells_shape(batch.shape(1), argument.level)[-1:]
    few, many = (shapes.cells_shape(batch.shape(tokens), argument.level) for tokens in (1, 1 << 30))
    return few == many


def _widener(argument: Input | Field, dtype: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
    """A tensor in the field's own dtype, or of raw bytes, holds stored bits. Any other holds numbers."""
    if isinstance(argument, Field):
        own = field_dtype(argument.format)
        if dtype == own or (dtype == torch.uint8 and own.itemsize == 1 and own.is_floating_point):
            return lambda tensor: casts.decode(packing.widened(tensor, argument.format), argument.format)
    return lambda tensor: tensor.detach().float()
