"""A checkpoint's KV-cache scales: their values, by strict rules, and their names."""

import functools
import math
import numbers
import re
import warnings
from collections.abc import Collection
from typing import NamedTuple

import torch

from qgen.runtime.core.archs import arch_of, check_arch

Scale = torch.Tensor | float | None

FNUZ_ARCHS = ("gfx942",)
"""Their e4m3 has half the values of the checkpoint's, so its scales are twice as large."""

_RENAMINGS = (
    (r"\.kv_scale$", r".attn.k_scale"),
    (r"\.self_attn\.([kv])_proj\.\1_scale$", r".self_attn.{attention}.\1_scale"),
    (r"\.self_attn\.(?:qk)?qkv_proj\.([kv])_scale$", r".self_attn.attn.\1_scale"),
    (r"\.mixer\.([kv])_proj\.\1_scale$", r".mixer.attn.\1_scale"),
    (r"\.self_attn\.(?:(q)|([kv])_cache)\.scale$", r".self_attn.attn.\1\2_scale"),
    (r"\.([qkv]_(?:scale|zero_point))$", r".attn.\1"),
)


class Scales(NamedTuple):
    k_scale: float
    v_scale: float


def resolve_scales(
    k_scale: Scale, v_scale: Scale, arch: str | None = None, *, cache_dtype: torch.dtype | str = "fp8_e4m3"
) -> Scales:
    """The scales that a cache should use, from those that a checkpoint holds.

    None or a negative value means absent. With both absent the scales are 1, and a single one serves both.

    Args:
        arch: by default that of the current GPU. Present scales are doubled where FP8 is fnuz.
        cache_dtype: an e4m3 cache whose scales are both 1 gives a warning, once in a process.

    Raises:
        ValueError: for a scale with more than one element; then for a NaN, an infinity or a zero.
    """
    k, v = checked_scales(arch, k_scale=k_scale, v_scale=v_scale)
    scales = Scales(k or v or 1.0, v or k or 1.0)
    if scales == (1.0, 1.0) and re.search(r"e4m3|^fp8$", str(cache_dtype)):
        _warn_of_unit_scales()
    return scales


def resolve_query_scale(q_scale: Scale, scales: Scales, arch: str | None = None) -> float:
    """The query's scale by the same rules, or the key's where it is absent."""
    [q] = checked_scales(arch, q_scale=q_scale)
    return q or scales.k_scale


def remap_scale_name(name: str, parameters: Collection[str]) -> str | None:
    """The name among a model's `parameters` for a checkpoint's attention scale or zero point.

    Any other name comes back unchanged. One that the model has no place for gives a warning and None.
    """
    if name in parameters:
        return name
    for pattern, replacement in _RENAMINGS:
        if re.search(pattern, name):
            if name.endswith(".kv_scale"):
                warnings.warn(
                    "kv_scale is deprecated: save k_scale and v_scale apart", FutureWarning, stacklevel=2
                )
            mla = "{attention}" in replacement and any("mla_attn" in each for each in parameters)
            renamed = re.sub(
                pattern, replacement.format(attention="mla_attn.mla_attn" if mla else "attn"), name
            )
            if renamed in parameters:
                return renamed
            warnings.warn(f"{name} is not loaded, as the model has no {renamed}", stacklevel=2)
            return None
    return name


def checked_scales(arch: str | None, **scales: Scale) -> list[float | None]:
    """Each one's value by the strict rules, or None where it is absent."""
    if check_arch(arch) is None and torch.cuda.is_available():
        arch = arch_of(torch.device("cuda"))
    for name, scale in scales.items():
        if isinstance(scale, torch.Tensor):
            if scale.numel() != 1:
                raise ValueError(f"{name} has {scale.numel()} elements, but static scales must be per tensor")
        elif scale is not None and (isinstance(scale, bool) or not isinstance(scale, numbers.Real)):
            raise TypeError(f"{name} must be a number, a tensor or None, not {type(scale).__name__}")
    values = {name: -1.0 if scale is None else _number(scale) for name, scale in scales.items()}
    for name, value in values.items():
        if not math.isfinite(value):
            raise ValueError(
                f"{name} is {'NaN' if math.isnan(value) else 'infinite'}, but a scale must be finite"
            )
    for name, value in values.items():
        if value == 0:
            raise ValueError(f"{name} is zero, but a scale must be positive, or -1 if it is absent")
    return [value * (2 if arch in FNUZ_ARCHS else 1) if value > 0 else None for value in values.values()]


def _number(scale: torch.Tensor | float) -> float:
    return float(scale.detach().cpu() if isinstance(scale, torch.Tensor) else scale)


@functools.cache
def _warn_of_unit_scales() -> None:
    message = "an e4m3 KV cache is left at scale 1.0, which may cost accuracy: calibrate k_scale and v_scale"
    warnings.warn(message, stacklevel=3)
