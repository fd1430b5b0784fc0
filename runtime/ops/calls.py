"""Checking an op's arguments, and describing the call as a conversion."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch

from qgen.runtime.core import shapes, storage
from qgen.runtime.core.archs import arch_of, check_arch
from qgen.runtime.core.batch import Batch
from qgen.runtime.core.dtypes import check_value_dtype
from qgen.runtime.core.layouts import Buffer
from qgen.runtime.core.operand import (
    Matrix,
    Operand,
    Plain,
    Quantized,
    Sizes,
    indices,
    is_column_major,
    operand_of,
    plain,
    quantized,
)
from qgen.runtime.core.scheme import Scheme, Variant, resolve
from qgen.runtime.core.tensor import QuantizedTensor
from qgen.runtime.jit import backends, dispatch
from qgen.runtime.jit.dispatch import Launcher, Run
from qgen.runtime.kernels import convert
from qgen.runtime.kernels.convert import codebooks
from qgen.runtime.kernels.convert.problem import ConvertProblem, ValidRows
from qgen.runtime.kernels.convert.reference import impl as reference
from qgen.runtime.ops import given as given_values
from qgen.runtime.ops import launchers

Allocate = Callable[[], list[torch.Tensor]]


@dataclass(frozen=True)
class Call:
    problem: ConvertProblem
    shape: torch.Size
    scale_layout: str
    converters: list[given_values.Convert]
    allocates: bool
    resizable: bool
    """Whether its kernels and converters suit any number of tokens."""

    def bind(
        self, backend: str | None, calling: Callable[[torch.Size, Allocate, Run], launchers.Call]
    ) -> tuple[launchers.Resize, bool]:
        """`calling` makes the op's call from the output's shape, what allocates its parts, and the launch."""
        problem, batch, output = self.problem, Batch(self.shape), self.problem.output
        launcher, allocate = bind(problem, backend), storage.allocator(problem.device)
        if isinstance(problem.routing, ValidRows):  # no kernel writes masked rows
            allocate = functools.partial(storage.zeros, device=problem.device)
        own = functools.partial(_buffers, output, scale_layout=self.scale_layout)
        levels = output.variant.levels if isinstance(output, Quantized) else ()
        growing = batch.buffers(own, levels) if self.resizable and self.allocates else []
        pitched = [i for i, array in enumerate(output.arrays) if array.pitch_items and growing]

        def resize(tokens: int | None, pitches: Sequence[int]) -> launchers.Call:
            if tokens is None:
                buffers = own(tuple(self.shape))
                return calling(self.shape, functools.partial(allocate, buffers), launcher(Sizes(batch.own)))
            buffers = [each(tokens) for each in growing]
            if pitched:
                pitches = [*pitches, *[buffers[i].strides[-1] for i in pitched]]
            run = launcher(tuple.__new__(Sizes, (batch.size(tokens), pitches)))
            return calling(torch.Size(batch.shape(tokens)), MethodType(allocate, buffers), run)

        return resize, self.resizable


def _buffers(output: Operand, shape: shapes.Shape, scale_layout: str) -> list[Buffer]:
    if isinstance(output, Quantized):
        return storage.buffers(output.variant, shape, scale_layout)
    return [Buffer(shape, shapes.contiguous_strides(shape), output.dtype)]


def bind(problem: ConvertProblem, backend: str | None) -> Launcher:
    backends.check(backend, problem.device)
    launcher = dispatch.bind(convert.IMPLS, problem, backend) if 0 not in problem.size else None
    return codebooks.storing(problem, launcher or (lambda sizes: reference.run_empty(problem)))


def quantizing(
    source: Matrix,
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
    passed = {
        name: given_values.passing(variant.arguments[name], v, shape, device) for name, v in given.items()
    }
    batch, buffers = Batch(shape), storage.buffers(variant, shape, scale_layout)
    parts = storage.allocate(buffers, torch.device("meta")) if out is None else out._parts
    problem = ConvertProblem(
        size=shapes.matrices_of(shape),
        dtype=dtype,
        input=operand_of(source),
        output=quantized(variant, scale_layout, parts),
        given={name: array for name, (array, _) in passed.items()},
        device=device,
        arch=arch or arch_of(device),
        routing=None if valid_rows is None else _valid_rows(valid_rows, shape, device),
    )
    converters = [each for _, each in passed.values()] + [lambda counts: counts] * (valid_rows is not None)
    resizable = (
        is_resizable(batch, problem.input)
        and valid_rows is None
        and all(given_values.suits_any_batch(variant.arguments[name], v, batch) for name, v in given.items())
        and (_keeps_order(variant, batch, scale_layout, buffers) if out is None else out.shape == shape)
    )
    return Call(problem, source.shape, scale_layout, converters, out is None, resizable)


def is_resizable(batch: Batch, *operands: object) -> bool:
    return batch.resizable and not any(isinstance(each, Plain) and each.scattered for each in operands)


def _keeps_order(variant: Variant, batch: Batch, scale_layout: str, own: Sequence[Buffer]) -> bool:
    """Column-major scales with a single row of cells pass for row-major ones."""
    larger = storage.buffers(variant, batch.shape(1 << 20), scale_layout)
    pairs = zip(own, larger, strict=True)
    return all(is_column_major(a.strides) or a.strides[-1] == b.strides[-1] for a, b in pairs)


def dequantizing(
    q: QuantizedTensor, dtype: torch.dtype, arch: str | None = None, out: torch.Tensor | None = None
) -> Call:
    check_value_dtype(dtype, "dtype" if out is None else "out")
    shape = tuple(q.shape)
    if out is not None:
        check_shape(out, "out", shape, q.device)
        if out.dtype != dtype:
            raise TypeError(f"out has dtype {out.dtype}, but dtype is {dtype}")
        check_writable(out, "out")
    output = plain(torch.empty(shape, dtype=dtype, device="meta") if out is None else out)
    size, arch = shapes.matrices_of(shape), check_arch(arch) or arch_of(q.device)
    problem = ConvertProblem(size, dtype, operand_of(q), output, {}, device=q.device, arch=arch)
    return Call(problem, q.shape, "row_major", [], out is None, is_resizable(Batch(shape), output))


def _valid_rows(counts: torch.Tensor, shape: shapes.Shape, device: torch.device) -> ValidRows:
    storage.check_tensor(counts, "valid_rows")
    if len(shape) < 2 or shapes.squeezed(counts.shape) != shapes.squeezed(shape[:-2]):
        raise ValueError(
            f"valid_rows must have a count for each matrix of {list(shape)}, not shape {list(counts.shape)}"
        )
    if len(shapes.squeezed(counts.shape)) > 1 and not counts.is_contiguous():
        raise ValueError("valid_rows must be contiguous when it has several dimensions")
    return ValidRows(indices(counts.view(-1), "valid_rows", device, 1))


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


def check_shape(tensor: torch.Tensor, argument: str, shape: shapes.Shape, device: torch.device) -> None:
    if tensor.shape != shape or tensor.device != device:
        found = f"{list(tensor.shape)} on {tensor.device}"
        raise ValueError(f"{argument} must have shape {list(shape)} on {device}, not {found}")


def check_writable(tensor: torch.Tensor, argument: str) -> None:
    if shapes.overlaps_itself(tensor.shape, tensor.stride()):
        raise ValueError(f"{argument} has elements that share memory (strides {tensor.stride()})")
