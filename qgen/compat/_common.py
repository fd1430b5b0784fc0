"""Argument checks and calls that the drop-ins share. All of it runs on every call, so it stays small."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor

from qgen.runtime.core.archs import arch_of
from qgen.runtime.core.dtypes import VALUE_FORMATS, check_value_dtype
from qgen.runtime.core.shapes import Shape
from qgen.runtime.core.storage import check_tensor
from qgen.runtime.core.tensor import QuantizedTensor, assemble, branch_of
from qgen.runtime.core.tracing import constant_when_traced
from qgen.runtime.ops.convert import quantize
from qgen.runtime.ops.given import Given

Pair = tuple[Tensor, Tensor]


@constant_when_traced
def fp8_of(device: torch.device) -> torch.dtype:
    """The dtype of the FP8 schemes' codes on `device`."""
    return torch.float8_e4m3fnuz if arch_of(device) == "gfx942" else torch.float8_e4m3fn


def check_values(x: Tensor, argument: str, rank: int | None = None) -> None:
    if not isinstance(x, Tensor) or x.dtype not in VALUE_FORMATS:
        check_tensor(x, argument)
        check_value_dtype(x.dtype, argument)
    check_rank(x, argument, rank)


def check_rank(x: Tensor, argument: str, rank: int | None = None) -> None:
    if x.ndim != rank if rank else x.ndim == 0:
        raise ValueError(f"{argument} must be {rank or 'at least 1'}-D, not of shape {list(x.shape)}")


def check_beside(value: Tensor, argument: str, x: Tensor) -> None:
    check_tensor(value, argument)
    if value.device != x.device:
        raise ValueError(f"{argument} must be on {x.device}, not {value.device}")


def check_scale(scale: Tensor, argument: str, x: Tensor) -> None:
    check_beside(scale, argument, x)
    if not scale.is_floating_point():
        raise TypeError(f"{argument} must have a floating-point dtype, not {scale.dtype}")


def check_single(value: Tensor, argument: str) -> None:
    if value.numel() != 1:
        raise ValueError(f"{argument} must have one element, not shape {list(value.shape)}")


def check_one_scale(scale: Tensor, argument: str, x: Tensor) -> None:
    check_scale(scale, argument, x)
    check_single(scale, argument)


def check_dtype(dtype: object, expected: torch.dtype, argument: str = "dtype") -> None:
    if dtype is not expected:
        raise TypeError(f"{argument} must be {expected}, not {dtype}")


def check_buffer(buffer: Tensor, argument: str, x: Tensor, dtype: torch.dtype, shape: Shape) -> None:
    """A caller's tensor for a result."""
    check_beside(buffer, argument, x)
    check_dtype(buffer.dtype, dtype, argument)
    if buffer.shape != shape:
        raise ValueError(f"{argument} must have shape {list(shape)}, not {list(buffer.shape)}")


def integer(value: Any, argument: str) -> int:
    """Under torch.compile this also fixes a symbolic value, so that a scheme's name can hold it."""
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{argument} must be an integer, not {type(value).__name__}") from None


def integer_pair(value: Any, argument: str) -> tuple[int, int]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"{argument} must be a pair of integers, not {value!r}")
    return integer(value[0], argument), integer(value[1], argument)


def group_size_of(x: Tensor, group_size: int, rank: int | None = None) -> int:
    """The group size of a group quantizer, once it is checked against the input."""
    check_values(x, "x", rank)
    size = integer(group_size, "group_size")
    if size < 1 or x.shape[-1] % size:
        raise ValueError(f"group_size must be a positive divisor of x's width, {x.shape[-1]}; not {size}")
    return size


def sized(name: str, size: int) -> str:
    """A plain name needs no compiler, and 128 is every group scheme's default."""
    return name if size == 128 else f"{name}(size={size})"


def layout_of(column_major: bool, tma_aligned: bool) -> str:
    if not column_major:
        return "row_major"
    return "tma_aligned" if tma_aligned else "column_major"


def quantize_groups(x: Tensor, scheme: str, eps: float, layout: str = "row_major") -> Pair:
    """For schemes whose `eps` is 1e-10 unless given. A call that gives nothing is cheaper."""
    if eps == 1e-10:
        codes, scale = quantize(x, scheme, scale_layout=layout)._parts
    else:
        codes, scale = quantize(x, scheme, scale_layout=layout, eps=eps)._parts
    return codes, scale


def destination(scheme: str, shape: torch.Size, layout: str, *parts: Tensor) -> QuantizedTensor:
    """An `out` of buffers that were just made or checked. The constructor's checks cost several launches."""
    key, names = _branch(scheme, parts[0].device)
    return assemble(key, names, list(parts), shape, layout)


@constant_when_traced
def _branch(scheme: str, device: torch.device) -> tuple[str, tuple[str, ...]]:
    return _cached_branch(scheme, device, None)  # torch.compile would trace through a cache


_cached_branch = functools.cache(branch_of)


def padded_codes(x: Tensor, num_token_padding: int | None) -> Tensor | None:
    """An FP8 buffer with more rows than `x`, which are zero, if the padding asks for one."""
    if num_token_padding is None:
        return None
    rows = integer(num_token_padding, "num_token_padding")
    return x.new_zeros((rows, x.shape[1]), dtype=fp8_of(x.device)) if rows > x.shape[0] else None


def quantize_matrix(
    x: Tensor, scheme: str, codes: Tensor | None, cell: tuple[int, int] | None = None, **given: Given
) -> Pair:
    """Quantize into `codes` if there is one.

    `cell` is the rows and columns that share a scale, with 0 for all of them. None is a per-tensor scheme.
    """
    out = None
    if codes is not None:
        cells = [1]
        if cell is not None:
            cells = [-(-n // size) if size else 1 for n, size in zip(codes.shape, cell, strict=True)]
        scale = (x.new_empty if len(codes) == len(x) else x.new_zeros)(cells, dtype=torch.float32)
        out = destination(scheme, codes.shape, "row_major", codes, scale)
    made, scale = quantize(x, scheme, out=out, **given)._parts  # type: ignore[arg-type]
    return made, scale


def as_matrix(x: Tensor) -> Tensor:
    if x.ndim == 2:
        return x
    return x.flatten(0, -2) if x.ndim > 2 else x.unsqueeze(0)


def as_column(values: Tensor) -> Tensor:
    """A value for each row of a tensor of any rank, as [rows, 1]."""
    return values if values.ndim == 2 else values.view(-1, 1)
