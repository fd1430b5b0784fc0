"""The torch dtypes that hold each format."""

import torch

from qgen.dsl.ir.formats import BF16, F16, F32, FloatFormat, Format, IntFormat
from qgen.runtime.core.scheme import Variant

VALUE_FORMATS = {torch.bfloat16: BF16, torch.float16: F16, torch.float32: F32}
"""The dtypes of plain tensors."""

NATIVE: dict[Format, torch.dtype] = {
    **{format: dtype for dtype, format in VALUE_FORMATS.items()},
    FloatFormat("", 4, 3, 7, "nan"): torch.float8_e4m3fn,
    FloatFormat("", 5, 2, 15, "ieee"): torch.float8_e5m2,
    FloatFormat("", 4, 3, 8, "fnuz"): torch.float8_e4m3fnuz,
    FloatFormat("", 5, 2, 16, "fnuz"): torch.float8_e5m2fnuz,
    FloatFormat("", 8, 0, 127, "nan", signed=False, zero=False): torch.float8_e8m0fnu,
}
SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}


def is_signed_integer(format: Format) -> bool:
    return isinstance(format, IntFormat) and format.signed


def field_dtype(format: Format) -> torch.dtype:
    """torch's own dtype if it has one; else an integer that holds the bits, with the sign of a signed one."""
    size = next(size for size in (1, 2, 4) if format.bits <= 8 * size)
    return NATIVE.get(format) or (SIGNED if is_signed_integer(format) else UNSIGNED)[size]


def codes_dtype(variant: Variant) -> torch.dtype:
    whole_bytes = variant.bits == 8 and variant.record is None and len(variant.formats) == 1
    return field_dtype(variant.formats[0]) if whole_bytes else torch.uint8


def check_value_dtype(dtype: object, argument: str) -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in VALUE_FORMATS:
        raise TypeError(f"{argument} must be bfloat16, float16 or float32, not {dtype}")
