"""The spec language's operations on fp32 tensors, where torch's own do not mean exactly the same."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from qgen.dsl.ir.program import Statistic
from qgen.dsl.ir.rotation import Rotation
from qgen.runtime.core.archs import has_float64


def bits_of(v: Tensor) -> Tensor:
    return v.view(torch.int32)


def from_bits(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def maximum(a: Tensor, b: Tensor) -> Tensor:
    """Equal operands differ at most in a zero's sign, which torch picks by their order."""
    return torch.where(a == b, from_bits(bits_of(a) & bits_of(b)), torch.maximum(a, b))


def minimum(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(a == b, from_bits(bits_of(a) | bits_of(b)), torch.minimum(a, b))


def sqrt(v: Tensor) -> Tensor:
    """Some math libraries miss the last bit in fp32; rounding the fp64 root cannot."""
    return in_double(torch.sqrt, v)


def in_double(function: Callable[[Tensor], Tensor], v: Tensor) -> Tensor:
    """In fp32, torch's last bit can depend on an element's place in its tensor."""
    return function((v if has_float64(v.device) else v.cpu()).double()).float().to(v.device)


def round_away(v: Tensor) -> Tensor:
    whole = v.trunc()
    return torch.where((v - whole).abs() >= 0.5, whole + v.sign(), whole)


def exponent(v: Tensor) -> Tensor:
    a = v.abs()
    subnormal = a < 2.0**-126
    field = bits_of(torch.where(subnormal, a * 2.0**24, a)) >> 23
    found = torch.where(subnormal, field - 151, field - 127).float()
    return torch.where(a.isfinite(), found.masked_fill(a == 0, -torch.inf), a)


def pow2(v: Tensor) -> Tensor:
    n = v.floor().clamp(-150, 128).nan_to_num().int()
    subnormal = (torch.ones_like(n) << (n + 150).clamp(max=24)) >> 1
    return torch.where(v.isnan(), v, from_bits(torch.where(n < -126, subnormal, (n + 127) << 23)))


def pow2_floor(v: Tensor) -> Tensor:
    return pow2(exponent(v))


def pow2_ceil(v: Tensor) -> Tensor:
    below = pow2_floor(v)
    return torch.where(below < v.abs(), below * 2, below)


def rotate(v: Tensor, rotation: Rotation, undo: bool = False) -> Tensor:
    """Along the last dimension. Undoing it puts the signs last."""
    runs, signs = v.unflatten(-1, (-1, rotation.size)), _signs(rotation, v.device)
    runs = (runs if undo else runs * signs) * rotation.factor  # first, so that no sum overflows early
    for bit in range(rotation.size.bit_length() - 1):
        a, b = runs.unflatten(-1, (-1, 2, 1 << bit)).unbind(-2)
        runs = torch.stack([a + b, a - b], -2).flatten(-3)
    return (runs * signs if undo else runs).flatten(-2)


@functools.cache
def _signs(rotation: Rotation, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(rotation.signs, dtype=torch.float32, device=device)


IDENTITY = {"amax": 0.0, "max": -torch.inf, "min": torch.inf, "sum": -0.0, "peak": 0.0}


def fold(statistic: Statistic, v: Tensor) -> Tensor:
    """Reduce the last dimension: neighbouring pairs, then pairs of those."""
    if statistic == "amax":
        return v.abs().amax(-1)
    if statistic in ("max", "min") and v.device.type == "cpu":
        found = v.amax(-1) if statistic == "max" else v.amin(-1)
        if found.all():  # only a zero has a sign that depends on the order
            return found
    while v.shape[-1] > 1:
        if v.shape[-1] % 2:
            v = torch.nn.functional.pad(v, (0, 1), value=IDENTITY[statistic])
        a, b = v[..., 0::2], v[..., 1::2]
        if statistic == "peak":
            v = torch.where((b.abs() > a.abs()) | b.isnan(), b, a)
        else:
            v = a + b if statistic == "sum" else (maximum if statistic == "max" else minimum)(a, b)
    return v[..., 0]
