"""Schemes as compressed-tensors has them. Whether one fits is found from its structure, and by trying it."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qgen.checkpoints.formats import words
from qgen.dsl.ir.formats import FloatFormat, Format, IntFormat
from qgen.dsl.ir.levels import ALL, ROW, TENSOR, Level
from qgen.nn.holder import Activations
from qgen.runtime.core import casts, packing
from qgen.runtime.core.dtypes import VALUE_FORMATS, is_signed_integer
from qgen.runtime.core.scheme import Scheme, Variant
from qgen.runtime.core.tensor import QuantizedTensor
from qgen.runtime.kernels.gemm.method import E2M1, E4M3, E8M0
from qgen.runtime.ops.convert import dequantize, quantize

VERSION = "0.21.0"
"""That of compressed-tensors whose files these are."""


@dataclass(frozen=True)
class Form:
    kind: str
    """It is "fp8", "int", "nvfp4" or "mx"."""
    bits: int
    level: Level
    symmetric: bool = True
    divides: bool = False
    """The scheme's global scale does, as the file's always will."""
    inputs: "Form | None" = None
    """That of the layers' inputs, where this is their weights'."""

    @property
    def format(self) -> str:
        if self.kind == "int":
            return "int-quantized" if self.bits == 8 and self.inputs else "pack-quantized"
        if self.kind == "mx":
            return "mxfp4-pack-quantized" if self.bits == 4 else "mxfp8-quantized"
        return "float-quantized" if self.kind == "fp8" else "nvfp4-pack-quantized"

    def level_for(self, columns: int) -> Level | None:
        """Its groups must be whole, so those of a ragged row are cut smaller, with their scales repeated."""
        size = self.level.columns
        if self.level.rows != 1 or size == ALL or columns % size == 0:
            return self.level
        smaller = math.gcd(size, columns)
        return Level(1, 1, smaller) if self.kind in ("fp8", "int") and smaller >= 8 else None

    def arguments(self, level: Level) -> dict[str, Any]:
        found: dict[str, Any] = {
            "num_bits": self.bits,
            "type": "int" if self.kind == "int" else "float",
            "symmetric": self.symmetric,
        }
        if level in (TENSOR, ROW):
            found["strategy"] = "tensor" if level == TENSOR else "channel"
        elif level.rows == 1:
            found |= {
                "strategy": "tensor_group" if self.kind == "nvfp4" else "group",
                "group_size": level.columns,
            }
        else:
            found |= {"strategy": "block", "block_structure": [level.rows, level.columns]}
        stored = {"nvfp4": "torch.float8_e4m3fn", "mx": "torch.uint8"}.get(self.kind)
        return found | {"dynamic": False} | ({"scale_dtype": stored} if stored else {})


@functools.cache
def form_of(scheme: Scheme) -> Form | None:
    variant = scheme.variants[0]
    fields = {field.name: field for field in variant.fields}
    if variant.record or len(variant.formats) > 1 or "scale" not in fields:
        return None
    [format], scale, rest = variant.formats, fields["scale"], fields.keys() - {"scale"}
    level, plain = scale.level, scale.format in VALUE_FORMATS.values()
    usual = plain and (level in (TENSOR, ROW) or ALL not in level.extents)
    forms = []
    if format == E4M3 and usual and not rest:
        forms = [Form("fp8", 8, level)]
    elif isinstance(format, IntFormat) and usual and rest <= {"zero_point"}:
        zero = fields.get("zero_point")
        fits = zero is None or (
            zero.level == level and isinstance(zero.format, IntFormat) and level.rows <= 1
        )
        forms = [Form("int", format.bits, level, zero is None)] * fits
    elif format in (E2M1, E4M3) and (scale.format, level, rest) == (E8M0, Level(1, 1, 32), set()):
        forms = [Form("mx", format.bits, level)]
    elif (format, scale.format, level, rest) == (E2M1, E4M3, Level(1, 1, 16), {"global_scale"}):
        forms = [
            Form("nvfp4", 4, level, divides=divides)
            for divides in (False, True)
            if fields["global_scale"].level == TENSOR
        ]
    return next((form for form in forms if _decodes_alike(variant, form)), None)


def _decodes_alike(variant: Variant, form: Form) -> bool:
    """Whether the scheme decodes as compressed-tensors will, but for a rounding to 16 bits."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(1, 1, 2048, generator=generator, device="cpu", dtype=torch.float32) * 3 + 1
    q = quantize(x, variant.scheme)

    def numbers(name: str) -> Tensor:
        field = next(field for field in variant.fields if field.name == name)
        found = casts.decode(packing.widened(q.parts[name], field.format), field.format).flatten()
        return found.repeat_interleave(field.level.columns or 2048)[:2048]

    [format] = variant.formats
    codes = casts.decode(packing.read_from_records(q.codes, variant, None, (1, 1, 2048)), format).flatten()
    offset = 0 if not isinstance(format, IntFormat) or format.signed else 1 << format.bits - 1
    expected = (codes - (offset if form.symmetric else numbers("zero_point"))) * numbers("scale")
    if form.kind == "nvfp4":
        expected *= numbers("global_scale") ** (-1 if form.divides else 1)
    found = dequantize(q).flatten()
    rounded = any(torch.equal(found.to(dtype).float(), found) for dtype in (torch.bfloat16, torch.float16))
    return bool(found.any()) and torch.allclose(found, expected, rtol=2**-8 if rounded else 1e-6, atol=0)


def in_dtype(scheme: Scheme, dtype: torch.dtype) -> Scheme:
    """transformers holds scales in the model's dtype, so codes must be made for scales that are."""
    wanted, own = VALUE_FORMATS[dtype], next(f.format for f in scheme.variants[0].fields if f.name == "scale")
    if own == wanted or own.bits < 16 or dtype == torch.float32:
        return scheme
    from qgen.compiler.derive import with_scale_format

    assert isinstance(wanted, FloatFormat)
    return with_scale_format(scheme, wanted)


def flatten(name: str, q: QuantizedTensor, form: Form, level: Level, dtype: torch.dtype) -> dict[str, Tensor]:
    if form.kind in ("nvfp4", "mx"):
        found = {f"{name}_packed" if form.bits == 4 else name: q.codes}
        if form.kind == "mx":
            return found | {f"{name}_scale": q.scale.view(torch.uint8)}
        divisor = q.global_scale.float() if form.divides else 1 / q.global_scale.float()
        return found | {f"{name}_scale": q.scale, f"{name}_global_scale": divisor}

    def cut(field: Tensor) -> Tensor:
        if level == form.level:
            return field
        return field.repeat_interleave(form.level.columns // level.columns, -1)[
            ..., : q.shape[-1] // level.columns
        ]

    found = {f"{name}_scale": cut(q.scale).to(dtype)}
    if form.kind == "fp8":
        return found | {name: q.codes}
    [own] = q.variant.formats
    packed, half = form.format == "pack-quantized", 1 << form.bits - 1
    stream = words.from_bytes(q.codes.view(torch.uint8))
    if packed == is_signed_integer(own):  # its top bits flip between offset and two's complement
        tops = torch.full((q.shape[-1],), half, dtype=torch.uint8, device=q.device)
        stream = stream ^ words.pack(tops, form.bits)
    if packed:
        found |= {f"{name}_packed": stream, f"{name}_shape": torch.tensor(q.shape)}
    else:
        found[name] = words.as_bytes(stream, q.shape[-1], 8).view(torch.int8)
    if not form.symmetric:
        zeros = _signed_zero_points(cut(q.zero_point), own, form.bits)
        down = packed and level != TENSOR
        found[f"{name}_zero_point"] = (
            words.pack((zeros.view(torch.uint8) + half).T, form.bits).T if down else zeros
        )
    return found


def _signed_zero_points(zeros: Tensor, format: Format, bits: int) -> Tensor:
    signed = zeros.int() - (0 if is_signed_integer(format) else 1 << bits - 1)
    if not zeros.is_meta and not (-(1 << bits - 1) <= signed.min() and signed.max() < 1 << bits - 1):
        raise ValueError(
            f"a zero point does not fit {bits} bits, as compressed-tensors needs: use --format qgen"
        )
    return signed.to(torch.int8)


def input_arguments(form: Form, static: bool) -> dict[str, Any] | None:
    """None where compressed-tensors has no such activations."""
    if (
        form.level.rows > 1
        or (form.kind == "nvfp4" and not static)
        or (form.kind == "int" and form.bits != 8)
    ):
        return None
    found = form.arguments(form.level) | {"dynamic": "local" if form.kind == "nvfp4" else not static}
    return found | ({"strategy": "token"} if form.level == ROW else {})


def flatten_input(name: str, inputs: Activations, form: Form, dtype: torch.dtype) -> dict[str, Tensor]:
    module, found = name.removesuffix(".weight"), {}
    for field, value in inputs.given.items():
        if field == "zero_point":
            value = _signed_zero_points(value, inputs.scheme.variants[0].formats[0], form.bits)
        elif field == "scale":
            value = value.float().clamp(min=VALUE_FORMATS[dtype].value(1)).to(dtype)
        elif not form.divides:
            value = 1 / value.float()
        found[f"{module}.input_{field}"] = value
    return found


def config(
    form: Form, targets: dict[Level, list[str]], static: bool, ignored: list[str], has_kv: bool
) -> dict[str, Any]:
    groups = {}
    for number, level in enumerate(targets):
        groups[f"group_{number}"] = {
            "targets": targets[level],
            "format": form.format,
            "weights": form.arguments(level),
            "input_activations": form.inputs and input_arguments(form.inputs, static),
            "output_activations": None,
        }
    return {
        "quant_method": "compressed-tensors",
        "version": VERSION,
        "format": form.format,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ignored,
        "kv_cache_scheme": Form("fp8", 8, TENSOR).arguments(TENSOR) if has_kv else None,
    }
