"""Casts between fp32 tensors and the bits of any format, which are held in int32."""

import functools
import math

import torch
from torch import Tensor

from qgen.dsl.ir.formats import F32, Cast, FloatFormat, Format, IntFormat, TableFormat
from qgen.runtime.core import arithmetic
from qgen.runtime.core.dtypes import NATIVE, SIGNED


def encode(v: Tensor, cast: Cast) -> Tensor:
    format = cast.format
    if (direct := _by_torch(v, cast)) is not None:
        return low_bits(direct.view(SIGNED[direct.dtype.itemsize]).int(), format.bits)
    if isinstance(format, FloatFormat):
        return _encode_float(v, format, cast.low, cast.high)
    v = v.clamp(cast.low, cast.high).nan_to_num_(min(max(0.0, cast.low), cast.high))
    if isinstance(format, IntFormat):
        return low_bits(v.round_().int(), format.bits)
    thresholds, ranked = _ranking(format, v.device)
    return ranked[torch.bucketize(v.contiguous(), thresholds)]


def decode(bits: Tensor, format: Format) -> Tensor:
    if format.bits <= 16:
        return _values(format, repr(format), bits.device).index_select(0, bits.flatten()).view(bits.shape)
    return arithmetic.from_bits(bits) if format == F32 else bits.float()


def round_to(v: Tensor, cast: Cast) -> Tensor:
    if cast.format.bits > 8 and (direct := _by_torch(v, cast)) is not None:
        return direct.float()
    return decode(encode(v, cast), cast.format)


def dither(v: Tensor, noise: Tensor, cast: Cast) -> Tensor:
    format, size = cast.format, v.abs().clamp(max=cast.high)
    assert isinstance(format, FloatFormat)
    step = arithmetic.pow2_floor(size.clamp(min=2.0**format.min_exponent)) * 2.0**-format.mantissa
    return ((size / step + noise).round() * step).copysign(v)


def entry(book: Tensor, codes: Tensor) -> Tensor:
    """A codebook is [matrices, rows, entries], or broadcasts to that."""
    return book.take_along_dim(codes.long(), -1)


def nearest(book: Tensor, v: Tensor) -> Tensor:
    """Clamping first keeps a huge value from being equally far from all."""
    low, high = (book.masked_fill(book.isnan(), end) for end in (math.inf, -math.inf))
    held = v.masked_fill(v.isnan(), 0).clamp(low.amin(-1, keepdim=True), high.amax(-1, keepdim=True))
    codes, least = torch.zeros_like(held, dtype=torch.int32), torch.full_like(held, math.inf)
    for code, value in enumerate(book.split(1, -1)):
        distance = (held - value).abs()
        codes, least = codes.masked_fill(distance < least, code), least.fmin(distance)
    return codes


def _is_finite(v: Tensor) -> bool:
    """Worth asking only where it waits for no device."""
    return v.device.type == "cpu" and v.numel() > 0 and all(map(math.isfinite, v.aminmax()))


def _by_torch(v: Tensor, cast: Cast) -> Tensor | None:
    """In torch's own dtype, where its cast needs no help with zeros, NaN or infinities."""
    format = cast.format
    if not (
        isinstance(format, FloatFormat)
        and format.zero
        and format in NATIVE
        and cast.low < 0
        and _is_finite(v)
    ):
        return None
    return v.clamp(max(cast.low, format.min), min(cast.high, format.max)).to(NATIVE[format])


def low_bits(v: Tensor, bits: int) -> Tensor:
    return v if bits == 32 else v & ((1 << bits) - 1)


def _encode_float(v: Tensor, format: FloatFormat, low: float, high: float) -> Tensor:
    if format.zero and format.min_exponent > -127 and format.specials != "fnuz" and low < 0 and _is_finite(v):
        return _finite_code(v.clamp(max(low, format.min), min(high, format.max)), format)
    nan = v.isnan()
    held = v.masked_fill(nan, 0.0).clamp(max(low, format.min), min(high, format.max))
    if low == 0:
        held = held.abs()  # torch's clamp lets -0 through
    if high == math.inf:
        held = torch.where((v == high) | (v == low) & (low < 0), v, held)
    if format.zero and (dtype := NATIVE.get(format)):
        code = low_bits(held.to(dtype).view(SIGNED[dtype.itemsize]).int(), format.bits)
    else:
        code = _nearest_code(held, format)
    return code if format.nan_code is None else code.masked_fill(nan, format.nan_code)


def _finite_code(v: Tensor, format: FloatFormat) -> Tensor:
    """`_nearest_code` in fewer passes, for a signed format whose normal values are normal in fp32."""
    size, lowest = v.abs(), format.min_exponent + 127
    binade = (arithmetic.bits_of(size) >> 23).clamp_(min=lowest)
    steps = size.div_(arithmetic.from_bits(binade << 23)).mul_(2.0**format.mantissa).round_().int()
    sign = (arithmetic.bits_of(v) >> 31).bitwise_and_(1 << (format.bits - 1))
    return steps.add_(binade.sub_(lowest), alpha=1 << format.mantissa).bitwise_or_(sign)


def _nearest_code(v: Tensor, format: FloatFormat) -> Tensor:
    """Count the format's steps: those of the binades below, and those within the value's own."""
    size = v.abs().clamp(min=format.value(0), max=format.max)
    binade = ((arithmetic.bits_of(size) >> 23) - 127).clamp(min=format.min_exponent)
    steps = (size / arithmetic.pow2(binade.float()) * 2.0**format.mantissa).round().int()
    code = ((binade - format.min_exponent) << format.mantissa) + steps - int(not format.zero)
    code = code.masked_fill(v.isinf(), format.max_code + 1)
    if not format.signed:
        return code
    negative = v.signbit() & (code != 0) if format.specials == "fnuz" else v.signbit()
    return code | (negative.int() << (format.bits - 1))


@functools.cache
def _values(format: Format, spelling: str, device: torch.device) -> Tensor:
    """`spelling` tells apart tables that differ only in a zero's sign, and so compare equal."""
    return constant([format.value(code) for code in range(1 << format.bits)], torch.float32, device)


@functools.cache
def _ranking(format: TableFormat, device: torch.device) -> tuple[Tensor, Tensor]:
    return constant(format.thresholds, torch.float32, device), constant(format.ranked, torch.int32, device)


def constant(values: tuple[float, ...] | list[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)
