"""From e4m3fn to gfx942's e4m3fnuz, without loss: the same bits are worth half, so the scale doubles."""

import functools

import torch

from qgen.dsl.ir.formats import Cast, FloatFormat
from qgen.runtime.core import casts, packing, shapes
from qgen.runtime.core.dtypes import codes_dtype
from qgen.runtime.core.layouts import field_layouts
from qgen.runtime.core.prepared.tensor import unprepared
from qgen.runtime.core.scheme import Variant
from qgen.runtime.core.tensor import QuantizedTensor, empty
from qgen.runtime.ops.convert import dequantize, requantize

_HALVES = "fp8_tensor(format=e4m3fnuz)"  # up to 240, unlike the gfx942 branches


def to_fnuz(q: QuantizedTensor) -> QuantizedTensor:
    """A copy of an e4m3fn tensor on its scheme's gfx942 branch, with the same values and scale layout.

    -0 becomes +0, as e4m3fnuz has only one zero. A scale of 2^127 or more cannot be doubled, and becomes NaN.
    A tensor that is on that branch already is returned as it is.
    """
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"q must be a QuantizedTensor, not {type(q).__name__}")
    if (q := unprepared(q)).codes.dtype == torch.float8_e4m3fnuz:
        return q
    if obstacle := _obstacle(q.variant):
        raise ValueError(f"q cannot be converted to e4m3fnuz: scheme {q.scheme} {obstacle}")
    return _convert(q)


def halve_codes(codes: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """Fill the e4m3fnuz tensor `out`, which may be a view of the e4m3fn `codes`, with half their values.

    That keeps every byte but three: -0 (80) becomes 00, and NaN (7F, FF) becomes 80.
    """
    one = torch.ones(1, dtype=torch.float32, device=codes.device)
    source = QuantizedTensor("fp8_tensor", codes.shape, codes=codes, scale=one)
    target = QuantizedTensor(_HALVES, codes.shape, codes=out, scale=torch.empty_like(one))
    requantize(source, _HALVES, out=target, scale=2.0)
    return out


def _convert(q: QuantizedTensor) -> QuantizedTensor:
    out = empty(q.scheme, q.shape, scale_layout=q.scale_layout, device=q.device, arch="gfx942")
    halve_codes(q.codes, out.codes)
    size, layouts = shapes.matrices_of(q.shape), field_layouts(out.variant, q.scale_layout)
    for field, layout, old, new in zip(
        out.variant.fields, layouts, q._parts[1:], out._parts[1:], strict=True
    ):
        bits = packing.read_field(old, field, layout, size)
        if field.name == "scale":
            doubled = casts.decode(bits, field.format) * 2
            bits = casts.encode(doubled.where(doubled.isfinite(), torch.nan), Cast.to(field.format))
        packing.write_field(new, field, layout, bits)
    return out


@functools.cache
def _obstacle(variant: Variant) -> str | None:
    branch = variant.scheme.on("gfx942")
    if codes_dtype(variant) != torch.float8_e4m3fn:
        return "does not have plain e4m3fn codes"
    if codes_dtype(branch) != torch.float8_e4m3fnuz:
        return "has no gfx942 branch with e4m3fnuz codes"
    if branch.fields != variant.fields:
        return "stores other fields on gfx942"
    scale = next((field.format for field in variant.fields if field.name == "scale"), None)
    if not isinstance(scale, FloatFormat) or scale.exponent < 8:
        return "has no scale with fp32's range, which could be doubled exactly"
    if not _doubling_undoes_halving(variant):
        return "does not decode by the product of code and scale"
    return None


def _doubling_undoes_halving(variant: Variant) -> bool:
    """`decode` is any expression, so this tries it on every finite code."""
    probe = empty(variant.scheme, (1, 254), device="cpu", arch=variant.arch)
    probe.codes.view(torch.uint8).copy_(torch.tensor([byte for byte in range(256) if byte & 0x7F != 0x7F]))
    for part in probe._parts[1:]:
        part.copy_(torch.tensor(2.0, device="cpu"))
    return torch.equal(dequantize(probe), dequantize(_convert(probe)))
