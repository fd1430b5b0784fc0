"""Checking an op's arguments, and describing the call as a job."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from qgen.runtime import given as given_values
from qgen.runtime import shapes, storage
from qgen.runtime.devices import arch_of, check_arch
from qgen.runtime.dtypes import check_value_dtype, field_dtype
from qgen.runtime.job import Job, Operand, Plain, Quantized, ValidRows
from qgen.runtime.layouts import Buffer, field_layouts
from qgen.runtime.scheme import Scheme, Variant, resolve
from qgen.runtime.tensor import QuantizedTensor

Source = torch.Tensor | QuantizedTensor


@dataclass(frozen=True)
class Call:
    job: Job
    buffers: list[Buffer]
    """What to allocate for the sink, unless the caller brought it."""
    converters: list[given_values.Convert]

    def allocator(self) -> Callable[[], list[torch.Tensor]]:
        """No kernel writes masked rows, so those start as zero bytes."""
        if isinstance(self.job.routing, ValidRows):
            return functools.partial(storage.zeros, self.buffers, self.job.device)
        return storage.allocator(self.buffers, self.job.device)


def quantizing(
    source: Source,
    scheme: Scheme | str,
    dtype: torch.dtype,
    scale_layout: str = "row_major",
    arch: str | None = None,
    out: QuantizedTensor | None = None,
    given: Mapping[str, Any] | None = None,
) -> Call:
    """`source` may be on the meta device, to see what a call would run."""
    if isinstance(source, torch.Tensor):
        storage.check_tensor(source, "x")
    check_value_dtype(dtype, "x" if isinstance(source, torch.Tensor) else "dtype")
    shape, device, given = tuple(source.shape), source.device, dict(given or {})
    valid_rows = given.pop(given_values.VALID_ROWS, None)
    variant = resolve(scheme).on(check_arch(arch) or arch_of(device))
    if out is not None:
        _check_out(out, variant, shape, device, scale_layout, arch)
        variant, scale_layout = out.variant, out.scale_layout
    if variant.quantizer is None:
        raise ValueError(f"scheme {variant.scheme} is decode-only: its spec does not say how to quantize")
    given_values.check_names(variant, given)
    planned = {
        name: given_values.plan(variant.arguments[name], v, shape, device) for name, v in given.items()
    }
    buffers = storage.buffers(variant, shape, scale_layout)
    parts = storage.allocate(buffers, torch.device("meta")) if out is None else out._parts
    job = Job(
        size=shapes.matrices_of(shape),
        dtype=dtype,
        source=plain(source) if isinstance(source, torch.Tensor) else _stored(source),
        sink=_quantized(variant, scale_layout, parts),
        given={name: operand for name, (operand, _) in planned.items()},
        device=device,
        arch=arch or arch_of(device),
        routing=None if valid_rows is None else _valid_rows(valid_rows, shape, device),
    )
    converters = [convert for _, convert in planned.values()]
    return Call(job, buffers, converters if valid_rows is None else [*converters, lambda counts: counts])


def dequantizing(
    q: QuantizedTensor, dtype: torch.dtype, arch: str | None = None, out: torch.Tensor | None = None
) -> Call:
    check_value_dtype(dtype, "dtype" if out is None else "out")
    shape = tuple(q.shape)
    buffer = Buffer(shape, shapes.contiguous_strides(shape), dtype)
    if out is not None:
        if out.shape != q.shape or out.device != q.device:
            raise ValueError(
                f"out must have shape {list(shape)} on {q.device}, not {list(out.shape)} on {out.device}"
            )
        if out.dtype != dtype:
            raise TypeError(f"out has dtype {out.dtype}, but dtype is {dtype}")
        check_writable(out, "out")
    sink = plain(storage.allocate([buffer], torch.device("meta"))[0] if out is None else out)
    arch = check_arch(arch) or arch_of(q.device)
    return Call(Job(shapes.matrices_of(shape), dtype, _stored(q), sink, {}, q.device, arch), [buffer], [])


def plain(tensor: torch.Tensor) -> Plain:
    matrix, row, column = shapes.matrix_strides(tensor.shape, tensor.stride())
    leading = zip(tensor.shape[:-2], tensor.stride(), strict=False)
    scattered = tuple(pair for pair in leading if pair[0] > 1) if matrix is None else ()
    return Plain(
        Operand((matrix or 0, row, column), tensor.element_size(), tensor.data_ptr() % 16),
        tensor.dtype,
        scattered,
    )


def indices(tensor: torch.Tensor, argument: str, device: torch.device, rank: int) -> Operand:
    """A tensor of integers that kernels read, as [matrices, columns]."""
    storage.check_tensor(tensor, argument)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{argument} must be int32 or int64, not {tensor.dtype}")
    if tensor.ndim != rank or tensor.device != device:
        raise ValueError(
            f"{argument} must be {rank}-D on {device}, not {list(tensor.shape)} on {tensor.device}"
        )
    return Operand((tensor.stride(0), 0, tensor.stride(-1)), tensor.element_size(), tensor.data_ptr() % 16)


def _valid_rows(counts: torch.Tensor, shape: shapes.Shape, device: torch.device) -> ValidRows:
    storage.check_tensor(counts, "valid_rows")
    if len(shape) < 2 or shapes.squeezed(counts.shape) != shapes.squeezed(shape[:-2]):
        raise ValueError(
            f"valid_rows must have a count for each matrix of {list(shape)}, not shape {list(counts.shape)}"
        )
    if len(shapes.squeezed(counts.shape)) > 1 and not counts.is_contiguous():
        raise ValueError("valid_rows must be contiguous when it has several dimensions")
    return ValidRows(indices(counts.view(-1), "valid_rows", device, 1))


def _stored(q: QuantizedTensor) -> Quantized:
    return _quantized(q.variant, q.scale_layout, q._parts)


def _quantized(variant: Variant, scale_layout: str, parts: Sequence[torch.Tensor]) -> Quantized:
    for name, part in zip(variant.names, parts, strict=True):
        storage.check_tensor(part, name)
    layouts = field_layouts(variant, scale_layout)
    strides = [shapes.matrix_strides(parts[0].shape, parts[0].stride())]
    strides += [
        lay.strides(f, t) for f, lay, t in zip(variant.separate_fields, layouts, parts[1:], strict=True)
    ]
    sizes = [1, *(field_dtype(field.format).itemsize for field in variant.separate_fields)]
    operands = []
    for name, part, (matrix, row, column), size in zip(variant.names, parts, strides, sizes, strict=True):
        if matrix is None:
            raise ValueError(
                f"the leading dimensions of {name} must be steppable with one stride, and {part.stride()} "
                f"are not: pass a contiguous {name}"
            )
        operands.append(Operand((matrix, row, column), size, part.data_ptr() % 16))
    return Quantized(variant, layouts, tuple(operands))


def _check_out(
    out: QuantizedTensor,
    variant: Variant,
    shape: shapes.Shape,
    device: torch.device,
    scale_layout: str,
    arch: str | None,
) -> None:
    if out.scheme != variant.scheme:
        raise ValueError(f"out holds {out.scheme}, not {variant.scheme}")
    if arch is not None and out.variant.key != variant.key:
        raise ValueError(f"out holds the formats of another architecture than {arch}")
    if scale_layout not in ("row_major", out.scale_layout):
        raise ValueError(f"out has scale_layout {out.scale_layout!r}, not {scale_layout!r}")
    if out.device != device:
        raise ValueError(f"out is on {out.device}, but the tensor to quantize is on {device}")
    held = tuple(out.shape)
    padded = (
        len(held) == len(shape) > 1
        and held[-2] > shape[-2]
        and (*held[:-2], *shape[-2:-1], held[-1]) == shape
    )
    if held != shape and not padded:
        raise ValueError(f"out must have shape {list(shape)}, or that with more rows; not {list(held)}")
    for name, part in out.parts.items():
        check_writable(part, f"out.{name}")


def check_writable(tensor: torch.Tensor, argument: str) -> None:
    if shapes.overlaps_itself(tensor.shape, tensor.stride()):
        raise ValueError(f"{argument} has elements that share memory (strides {tensor.stride()})")
