"""A cache's static fields, from the range of its values or from a checkpoint's KV scales."""

import torch
from torch import Tensor

from qgen.dsl.ir.formats import FloatFormat
from qgen.dsl.ir.levels import HEAD
from qgen.runtime.core.scheme import Scheme
from qgen.runtime.ops.convert import quantize
from qgen.runtime.ops.paging import static_fields

E4M3_MAX = torch.finfo(torch.float8_e4m3fn).max


def is_by_head(scheme: Scheme) -> bool:
    return any(field.level == HEAD for field in scheme.on(None).fields)


def needs_calibration(scheme: Scheme) -> bool:
    """Whether nothing in a token adapts to its size: neither a scale of its own, nor FP8's exponents."""
    variant = scheme.on(None)
    tables = variant.decoding.tables if variant.decoding else ()
    is_wide = any(isinstance(each, FloatFormat) and each.exponent >= 4 for each in tables)
    return not is_wide and 0 < len(static_fields(variant)) == len(variant.fields)


def reaching(scheme: Scheme, limit: Tensor) -> dict[str, Tensor]:
    """For each head's largest magnitude. The scheme knows its fields for a token with such extremes."""
    if not (names := static_fields(scheme.on(None))):
        return {}
    parts = quantize(torch.stack([-limit, limit], -1)[None], scheme).parts
    return {name: parts[name] for name in names}


def from_scales(scheme: Scheme, scales: list[float], heads: int, device: torch.device) -> dict[str, Tensor]:
    """For e4m3's scales: one, or one for each head."""
    if len(scales) not in (1, heads):
        raise ValueError(f"the checkpoint has {len(scales)} KV scales for {heads} heads")
    each = torch.tensor(scales, dtype=torch.float32, device=device).expand(heads)
    own = each if is_by_head(scheme) else each.amax(0, keepdim=True)
    # An e4m3 scheme gets the checkpoint's very bits, which the way through the range may round.
    return {
        name: torch.where(found.isclose(own, rtol=1e-6, atol=0), own, found)
        if found.dtype == own.dtype
        else found
        for name, found in reaching(scheme, each * E4M3_MAX).items()
    }
