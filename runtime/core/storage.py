"""The buffers of a quantized tensor: allocating them, and checking those that a caller brings."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import torch

from qgen.runtime.core import shapes
from qgen.runtime.core.dtypes import SIGNED, codes_dtype
from qgen.runtime.core.layouts import ROW_MAJOR, Buffer, Layout, field_layouts
from qgen.runtime.core.scheme import Scheme, Variant
from qgen.runtime.core.shapes import Shape
from qgen.runtime.core.tracing import is_tracing


def buffers(variant: Variant, shape: Shape, scale_layout: str) -> list[Buffer]:
    """The codes' buffer, then each separate field's."""
    columns = variant.row_bytes(shapes.matrices_of(shape)[2])
    codes = (*shape[:-1], columns) if shape or columns > 1 else ()
    laid_out = zip(variant.separate_fields, field_layouts(variant, scale_layout), strict=True)
    return [
        Buffer(codes, shapes.contiguous_strides(codes), codes_dtype(variant)),
        *(layout.buffer(field, shape) for field, layout in laid_out),
    ]


def allocate(wanted: Sequence[Buffer], device: torch.device) -> list[torch.Tensor]:
    return [torch.empty_strided(b.shape, b.strides, dtype=b.dtype, device=device) for b in wanted]


def zeros(wanted: Sequence[Buffer], device: torch.device) -> list[torch.Tensor]:
    """Of zero bytes, which in some formats are not the number zero."""
    parts = allocate(wanted, device)
    for part in parts:
        part.view(SIGNED[part.itemsize]).zero_()
    return parts


def allocator(device: torch.device) -> Callable[[Sequence[Buffer]], list[torch.Tensor]]:
    """`allocate`, for every call. Inductor's way round the dispatcher is faster, where it exists."""
    direct = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    if device.type != "cuda" or direct is None:
        return functools.partial(allocate, device=device)
    index, current = device.index, torch._C._cuda_getDevice
    return lambda wanted: (
        list(itertools.starmap(direct, wanted)) if current() == index else allocate(wanted, device)
    )


def variant_of_codes(scheme: Scheme, dtype: torch.dtype | None, arch: str | None) -> Variant:
    """The codes' dtype picks the branch; where it cannot tell, the architecture does."""
    usual = scheme.on(arch)
    return next((v for v in (usual, *scheme.variants) if codes_dtype(v) == dtype), usual)


def adopt(
    variant: Variant, shape: Shape, scale_layout: str, parts: Mapping[str, torch.Tensor]
) -> list[torch.Tensor]:
    """The caller's tensors as views of the right shapes and dtypes."""
    takes = f"{variant.scheme} is made of {', '.join(variant.names)}"
    if unknown := [name for name in parts if name not in variant.names]:
        raise TypeError(f"unexpected tensor {unknown[0]}: {takes}")
    if missing := [name for name in variant.names if name not in parts]:
        raise TypeError(f"{missing[0]} is missing: {takes}")
    layouts = (ROW_MAJOR, *field_layouts(variant, scale_layout))
    adopted = []
    for name, layout, buffer in zip(
        variant.names, layouts, buffers(variant, shape, scale_layout), strict=True
    ):
        tensor = parts[name]
        check_tensor(tensor, name)
        if tensor.device != parts["codes"].device:
            raise ValueError(f"{name} is on {tensor.device}, but codes is on {parts['codes'].device}")
        adopted.append(_adopt_one(name, tensor, layout, buffer, f"{variant.scheme} of shape {list(shape)}"))
    return adopted


def dtype_mismatch(name: str, found: torch.dtype, wanted: torch.dtype, what: object) -> str | None:
    fits = found == wanted or (found == torch.uint8 and wanted.itemsize == 1)
    return None if fits else f"{name} must have dtype {wanted} for {what}, not {found}"


def _adopt_one(name: str, tensor: torch.Tensor, layout: Layout, buffer: Buffer, what: str) -> torch.Tensor:
    if mismatch := dtype_mismatch(name, tensor.dtype, buffer.dtype, what):
        raise TypeError(mismatch)
    view = layout.adopt(tensor.detach().view(buffer.dtype), buffer)
    if view is None:
        raise ValueError(
            f"{name} must have shape {list(buffer.shape)} ({layout.name}) for {what}, "
            f"not {list(tensor.shape)}"
        )
    return view


def check_tensor(value: object, argument: str) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{argument} must be a tensor, not {type(value).__name__}")
    # Dynamo may not ask a gradient for its layout.
    if not torch.compiler.is_compiling() and (value.layout != torch.strided or value.is_nested):
        raise TypeError(f"{argument} must be a dense tensor")
    if not is_tracing() and type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"{argument} is a {type(value).__name__}, whose storage a kernel cannot read: "
            "pass the plain tensor that it holds, such as a DTensor's to_local()"
        )
