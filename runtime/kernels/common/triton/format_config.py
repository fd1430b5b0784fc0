"""Formats and casts as constexpr configs."""

import math
from collections.abc import Iterable

import triton.language as tl

from qgen.dsl.ir.formats import BF16, F16, Cast, FloatFormat, Format, IntFormat, TableFormat, f32_bits
from qgen.runtime.kernels.common.triton.constexpr import Config

NATIVE = {
    BF16: tl.bfloat16,
    F16: tl.float16,
    FloatFormat("", 4, 3, 7, "nan"): tl.float8e4nv,
    FloatFormat("", 5, 2, 15, "ieee"): tl.float8e5,
}


def signed_bits(value: float) -> int:
    bits = f32_bits(value)
    return bits - (bits >> 31 << 32)


def cast_config(cast: Cast) -> Config:
    low, high = max(cast.low, cast.format.min), min(cast.high, cast.format.max)
    return Config(
        format=format_config(cast.format),
        high=high,
        low_bits=f32_bits(low),
        high_bits=f32_bits(high),
        mirrored=low == -high and high >= 2.0**-126,
        whole_range=(low, high) == (cast.format.min, cast.format.max),
        keeps_infinity=cast.high == math.inf,
    )


def format_config(format: Format) -> Config:
    if isinstance(format, IntFormat):
        return Config(kind="int", bits=format.bits, signed=format.signed)
    return _table(format) if isinstance(format, TableFormat) else _float(format)


def _float(format: FloatFormat) -> Config:
    dropped, least_normal = 23 - format.mantissa, 2.0**format.min_exponent
    rebias = [min(127 - format.bias, 127), max(-format.bias, 0)] if format.zero else []
    return Config(
        kind="float",
        **{name: getattr(format, name) for name in ("bits", "exponent", "mantissa", "bias", "specials")},
        signed=format.signed,
        zero=format.zero,
        native=NATIVE.get(format),
        **_fp8_casts(format),
        has_nan=format.nan_code is not None,
        nan_code=format.nan_code,
        max_code=format.max_code,
        magnitudes=(1 << (format.exponent + format.mantissa)) - 1,
        dropped=dropped,
        by_addition=format.mantissa > 0 and (1 << format.exponent) - format.bias + dropped < 127,
        least_normal=least_normal,
        magic_offset=(dropped << 23) - ((format.min_exponent + 127) << format.mantissa),
        grid_bits=(format.min_exponent + dropped + 127) << 23,
        normal_from_bits=f32_bits(least_normal * (1 if format.zero else 1.5)),
        rebias=tuple(2.0**power for power in rebias if power),
    )


def _fp8_casts(format: FloatFormat) -> dict[str, str]:
    if format not in NATIVE or format.bits != 8:
        return {}
    cast = f"cvt.rn.satfinite.e{format.exponent}m{format.mantissa}x2.f32"
    return {
        "cast_one": f"{{ .reg .b16 a; {cast} a, 0f00000000, $1; cvt.u32.u16 $0, a; }}",
        "cast_four": f"{{ .reg .b16 a, b; {cast} a, $2, $1; {cast} b, $4, $3; mov.b32 $0, {{a, b}}; }}",
    }


def _table(format: TableFormat) -> Config:
    size = 1 << format.bits
    thresholds = [*format.thresholds, *[math.inf] * 2 * size]
    ranked = (*format.ranked, *[0] * size)[:size]
    ordered = format.ranked == tuple(range(len(format.ranked)))
    return Config(
        kind="table",
        bits=format.bits,
        values=_entries(format.value(code) for code in range(size)),
        steps=tuple(_entries(thresholds[(size >> step + 1) - 1 :][:size]) for step in range(format.bits)),
        ranked=None if ordered else Config(entries=ranked),
        nibbles=None if ordered or size > 16 else sum(code << 4 * rank for rank, code in enumerate(ranked)),
    )


def _entries(values: Iterable[float]) -> Config:
    return Config(entries=tuple(map(signed_bits, values)))
