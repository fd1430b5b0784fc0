"""LongLive 2.0's FP4 cache dequantizer, for any head size and on any device."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qgen import kv
from qgen.compat._common import destination, integer
from qgen.runtime.core.dtypes import VALUE_FORMATS
from qgen.runtime.core.shapes import round_up
from qgen.runtime.core.storage import check_tensor
from qgen.runtime.core.tensor import QuantizedTensor

__all__ = ["dequantize_kv_cache_fp4", "scale_rule_to_fp4_limits"]

_LIMITS = {
    "static_4": (4.0, 448.0),
    "static_6": (6.0, 448.0),
    **dict.fromkeys(("mse", "mae", "l1_norm", "abs_max"), (6.0, 256.0)),
}


class ChunkError(ValueError, RuntimeError):
    """A bad shape or device, which qgen's callers catch as the first and LongLive's as the second."""


def scale_rule_to_fp4_limits(scale_rule: Any) -> tuple[float, float]:
    """The largest e2m1 code and e4m3 scale under one of fouroversix's rules, given as an object or a name."""
    if hasattr(scale_rule, "max_allowed_e2m1_value") and hasattr(scale_rule, "max_allowed_e4m3_value"):
        return float(scale_rule.max_allowed_e2m1_value()), float(scale_rule.max_allowed_e4m3_value())
    name = str(scale_rule).lower().rpartition(".")[2].strip(" \t\n'\"")
    if name not in _LIMITS:
        raise ValueError(f"scale_rule must be one of {', '.join(_LIMITS)}, not {scale_rule!r}")
    return _LIMITS[name]


def dequantize_kv_cache_fp4(
    values: Sequence[Tensor],
    scale_factors: Sequence[Tensor],
    amax: Sequence[Tensor],
    *,
    num_heads: int,
    block_token_size: int,
    dtype: torch.dtype,
    e2m1_max: float | None = None,
    e4m3_max: float | None = None,
    scale_rule: Any = None,
) -> Tensor:
    """The chunks' values, as [1, chunks * block_token_size, num_heads, head size].

    Args:
        values: each chunk's codes, uint8 [rows, head size / 2]. A row is a token's head.
        scale_factors: each chunk's e4m3 scales, in the 128x4 layout.
        amax: each chunk's largest magnitude, as its first element.
        scale_rule: gives both limits if either is None.
    """
    if dtype not in VALUE_FORMATS:
        raise ValueError(f"dtype must be bfloat16, float16 or float32, not {dtype}")
    if e2m1_max is None or e4m3_max is None:
        if scale_rule is None:
            raise ValueError("scale_rule is needed unless e2m1_max and e4m3_max are both given")
        e2m1_max, e4m3_max = scale_rule_to_fp4_limits(scale_rule)
    if not (0 < e2m1_max < math.inf and 0 < e4m3_max < math.inf):
        raise ChunkError(f"e2m1_max and e4m3_max must be positive and finite, not {e2m1_max} and {e4m3_max}")
    heads, tokens = integer(num_heads, "num_heads"), integer(block_token_size, "block_token_size")
    if heads < 1 or tokens < 1:
        raise ChunkError(f"num_heads and block_token_size must be positive, not {heads} and {tokens}")
    if not len(values) == len(scale_factors) == len(amax) > 0:
        raise ChunkError("values, scale_factors and amax must be lists of one length, and not empty")
    reach = float(e2m1_max) * float(e4m3_max)
    scheme = "longlive_nvfp4" if reach == 1536 else f"longlive_nvfp4(unit={1 / reach!r})"
    parts = enumerate(zip(values, scale_factors, amax, strict=True))
    chunks = [_chunk(scheme, place, *each, values[0], heads * tokens) for place, each in parts]
    return kv.dequantize_chunks(chunks, dtype).view(1, len(chunks) * tokens, heads, chunks[0].shape[1])


def _chunk(
    scheme: str, place: int, codes: Tensor, scale: Tensor, amax: Tensor, first: Tensor, rows: int
) -> QuantizedTensor:
    for name, tensor in (("values", codes), ("scale_factors", scale), ("amax", amax)):
        if not isinstance(tensor, Tensor):
            check_tensor(tensor, f"{name}[{place}]")
        if tensor.device != first.device:
            raise ChunkError(f"{name}[{place}] is on {tensor.device}, but values[0] is on {first.device}")
    if codes.dtype is not torch.uint8 or codes.ndim != 2 or codes.shape != first.shape or len(codes) < rows:
        found = f"{codes.dtype} {list(codes.shape)}"
        raise ChunkError(
            f"values must be uint8 matrices of one shape, of {rows} rows or more; [{place}] is {found}"
        )
    width = 2 * codes.shape[1]
    across = round_up(-(-width // 16), 4)
    needed = round_up(rows, 128) * across
    if scale.numel() * scale.element_size() < needed or not scale.is_contiguous():
        raise ChunkError(f"scale_factors[{place}] must be contiguous, and hold {needed} bytes or more")
    if amax.dtype is not torch.float32 or amax.numel() == 0:
        raise ChunkError(f"amax[{place}] must hold an fp32 value, not {amax.dtype} {list(amax.shape)}")
    scale = scale.view(-1).view(torch.float8_e4m3fn).as_strided((needed // across, across), (across, 1))
    parts = codes if len(codes) == rows else codes[:rows], amax.as_strided((1,), (1,)), scale
    return destination(scheme, torch.Size((rows, width)), "swizzled_128x4", *parts)
