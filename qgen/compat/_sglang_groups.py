"""sglang 1.0.1's CUDA quantizers for rows and groups, which can fill a caller's buffers."""

import torch
from torch import Tensor

from qgen.compat._common import (
    Pair,
    check_beside,
    check_buffer,
    check_dtype,
    check_values,
    destination,
    fp8_of,
    group_size_of,
    layout_of,
    sized,
)
from qgen.runtime.core.shapes import round_up
from qgen.runtime.ops.convert import quantize
from qgen.runtime.ops.fused import fused_quantize


def sglang_per_token_quant_fp8(
    x: Tensor,
    dtype: torch.dtype = torch.float8_e4m3fn,
    *,
    output_q: Tensor | None = None,
    output_s: Tensor | None = None,
) -> Pair:
    """FP8 codes of a matrix, and an fp32 scale for each row."""
    check_values(x, "x", 2)
    if dtype is not torch.float8_e4m3fn:
        check_dtype(dtype, fp8_of(x.device))
    if output_q is None and output_s is None:
        codes, scale = quantize(x, "sglang_fp8")._parts
        return codes, scale
    codes, scale = _codes(output_q, x), _scales(output_s, x, 1, "row_major")
    quantize(x, "sglang_fp8", out=destination("sglang_fp8", x.shape, "row_major", codes, scale))
    return codes, scale


def sglang_per_token_group_quant_fp8(
    x: Tensor,
    group_size: int,
    eps: float = 1e-10,
    column_major_scales: bool = False,
    scale_tma_aligned: bool = False,
    scale_ue8m0: bool = False,
    fuse_silu_and_mul: bool = False,
    masked_m: Tensor | None = None,
    *,
    output_q: Tensor | None = None,
    output_s: Tensor | None = None,
) -> Pair:
    """FP8 codes and a scale for each group of a row.

    Args:
        scale_ue8m0: round scales up to powers of two: fp32 by rows, or four exponents to an int32 by columns.
        fuse_silu_and_mul: quantize `silu(gate) * up`, where these are the halves of a row.
        masked_m: how many rows count in each matrix of [experts, rows, width].
        output_s: its own strides and dtype decide the layout, whatever the flags say.
    """
    size = group_size_of(x, group_size)
    _check_eps(eps)
    plain = not (column_major_scales or scale_ue8m0 or fuse_silu_and_mul) and masked_m is None
    if plain and x.ndim == 2 and size == x.shape[1]:  # sglang changes kernel here, and so its rounding
        return sglang_per_token_quant_fp8(x, output_q=output_q, output_s=output_s)
    if fuse_silu_and_mul and x.shape[-1] % (2 * size):
        raise ValueError(f"with fuse_silu_and_mul, group_size must divide half of x's width, {x.shape[-1]}")
    if masked_m is not None:
        _check_counts(masked_m, x)
    layout = _layout(x, column_major_scales, scale_tma_aligned, scale_ue8m0, output_s)
    scheme, out = group_scheme(size, scale_ue8m0, layout == "packed_ue8m0"), None
    if output_q is not None or output_s is not None:
        like = x[..., : x.shape[-1] // 2] if fuse_silu_and_mul else x
        parts = _codes(output_q, like), _scales(output_s, like, like.shape[-1] // size, layout)
        out = destination(scheme, like.shape, layout, *parts)
    if fuse_silu_and_mul:
        made = fused_quantize(x, "silu_mul", scheme, scale_layout=layout, out=out, valid_rows=masked_m)
    else:
        made = quantize(x, scheme, scale_layout=layout, out=out, valid_rows=masked_m)
    codes, scale = made._parts
    return codes, scale


# One function under two names, as sglang has it on CUDA.
per_token_group_quant_fp8 = sglang_per_token_group_quant_fp8


def sglang_per_token_group_quant_int8(
    x: Tensor, group_size: int, eps: float = 1e-10, dtype: torch.dtype = torch.int8
) -> Pair:
    """As `per_token_group_quant_int8`, with the roundings of sglang's CUDA kernel."""
    size = group_size_of(x, group_size)
    _check_eps(eps)
    check_dtype(dtype, torch.int8)
    codes, scale = quantize(x, sized("sglang_int8_group_jit", size))._parts
    return codes, scale


def group_scheme(size: int, ue8m0: bool, packed: bool) -> str:
    if not ue8m0:
        return sized("sglang_fp8_group_jit", size)
    return f"sglang_fp8_group_jit(size={size}, ue8m0=true{', precision=e8m0' if packed else ''})"


def _check_eps(eps: float) -> None:
    if eps != 1e-10:
        raise ValueError(f"eps must be 1e-10, which sglang's kernel has built in; not {eps}")


def _check_counts(masked_m: Tensor, x: Tensor) -> None:
    check_beside(masked_m, "masked_m", x)
    if masked_m.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"masked_m must be int32 or int64, not {masked_m.dtype}")
    if x.ndim != 3 or masked_m.shape != x.shape[:1]:
        raise ValueError(
            f"masked_m must be [experts] for x of [experts, rows, width]; "
            f"not {list(masked_m.shape)} for {list(x.shape)}"
        )


def _layout(x: Tensor, column_major: bool, aligned: bool, ue8m0: bool, output_s: Tensor | None) -> str:
    if output_s is not None:
        check_beside(output_s, "output_s", x)
        return "packed_ue8m0" if ue8m0 and output_s.dtype is torch.int32 else "row_major"
    if column_major and x.ndim < 2:
        raise ValueError(f"column_major_scales needs x to be at least 2-D, not of shape {list(x.shape)}")
    if not (ue8m0 and column_major):
        return layout_of(column_major, aligned)
    if not aligned:
        raise ValueError("scale_ue8m0 with column_major_scales needs scale_tma_aligned")
    return "packed_ue8m0"


def _codes(output_q: Tensor | None, like: Tensor) -> Tensor:
    if output_q is None:
        return like.new_zeros(like.shape, dtype=fp8_of(like.device))
    check_buffer(output_q, "output_q", like, fp8_of(like.device), like.shape)
    return output_q


def _scales(output_s: Tensor | None, like: Tensor, groups: int, layout: str) -> Tensor:
    dtype, columns = (torch.int32, -(-groups // 4)) if layout == "packed_ue8m0" else (torch.float32, groups)
    shape = (*like.shape[:-1], columns)
    if output_s is not None:
        check_buffer(output_s, "output_s", like, dtype, shape)
        return output_s
    if layout == "row_major":
        return like.new_zeros(shape, dtype=dtype)
    rows = shape[-2]
    pitch = rows if layout == "column_major" else round_up(rows, 4)
    return like.new_zeros((*shape[:-2], columns, pitch), dtype=dtype).mT[..., :rows, :]
