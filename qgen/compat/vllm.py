"""vLLM 0.35.0's quantizers, fused ops and cache writers. docs/migrating.md says where they differ."""

import sys

import torch
from torch import Tensor

from qgen.compat._common import (
    Pair,
    as_column,
    as_matrix,
    check_beside,
    check_buffer,
    check_dtype,
    check_one_scale,
    check_scale,
    check_single,
    check_values,
    destination,
    fp8_of,
    group_size_of,
    integer,
    integer_pair,
    layout_of,
    padded_codes,
    quantize_groups,
    quantize_matrix,
    sized,
)
from qgen.compat._matmul import cutlass_scaled_mm, cutlass_scaled_mm_azp
from qgen.compat._vllm_cache import concat_and_cache_mla, maybe_remap_kv_scale_name, reshape_and_cache_flash
from qgen.compat._vllm_fused import (
    fused_add_rms_norm_static_fp8_quant,
    rms_norm_dynamic_per_token_quant,
    rms_norm_per_block_quant,
    rms_norm_static_fp8_quant,
    silu_and_mul_nvfp4_quant,
    silu_and_mul_per_block_quant,
    silu_and_mul_quant,
)
from qgen.runtime.core.shapes import round_up
from qgen.runtime.core.tracing import constant_when_traced
from qgen.runtime.ops.convert import quantize

__all__ = [
    "concat_and_cache_mla",
    "cutlass_scaled_mm",
    "cutlass_scaled_mm_azp",
    "fused_add_rms_norm_static_fp8_quant",
    "maybe_remap_kv_scale_name",
    "per_token_group_quant_fp8",
    "per_token_group_quant_fp8_packed_for_deepgemm",
    "per_token_group_quant_int8",
    "reshape_and_cache_flash",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm_per_block_quant",
    "rms_norm_static_fp8_quant",
    "scaled_fp4_quant",
    "scaled_fp8_quant",
    "scaled_int8_quant",
    "silu_and_mul_nvfp4_quant",
    "silu_and_mul_per_block_quant",
    "silu_and_mul_quant",
]

_STATIC_ROWS = "sglang_fp8"  # with a given scale this is vllm_fp8(level=row), and it needs no compiler


def scaled_fp8_quant(
    input: Tensor,
    scale: Tensor | None = None,
    num_token_padding: int | None = None,
    scale_ub: Tensor | None = None,
    use_per_token_if_dynamic: bool = False,
    output: Tensor | None = None,
    group_shape: tuple[int, int] | None = None,
) -> Pair:
    """FP8 codes and scales of a matrix: static if `scale` is given, else dynamic per tensor or per token.

    Args:
        scale: one value; or 1-D, with `group_shape`; or 2-D, with a value for each tile.
        num_token_padding: the least number of rows in the result. The extra rows are zero.
        scale_ub: an upper bound on each row's amax. Only the per-token form reads it.
        group_shape: the rows and columns that share a static scale, with -1 for all of them.
    """
    check_values(input, "input", 2)
    if output is None:
        output = padded_codes(input, num_token_padding)
    elif num_token_padding is None:
        check_buffer(output, "output", input, fp8_of(input.device), input.shape)
    else:
        raise ValueError("num_token_padding cannot be combined with output")

    if scale is not None:
        check_scale(scale, "scale", input)
        if scale.numel() == 1:
            return quantize_matrix(input, "vllm_fp8", output, scale=scale)[0], scale
        return _static_tiles(input, scale, group_shape, output), scale
    if not use_per_token_if_dynamic:
        return quantize_matrix(input, "vllm_fp8", output)
    if scale_ub is None:
        return quantize_matrix(input, "vllm_fp8_token", output, (1, 0))
    return quantize_matrix(input, "vllm_fp8_token", output, (1, 0), scale_ub=scale_ub)


def scaled_int8_quant(
    input: Tensor, scale: Tensor | None = None, azp: Tensor | None = None, symmetric: bool = True
) -> tuple[Tensor, Tensor, Tensor | None]:
    """INT8 codes, scales and zero points: static for the tensor if `scale` is given, else per token."""
    check_values(input, "input")
    if scale is None:
        if azp is not None:
            raise ValueError("azp is a static zero point, so it needs scale")
        if symmetric:
            codes, scale = quantize(input, "vllm_int8_token")._parts
            return codes, as_column(scale), None
        codes, scale, azp = quantize(input, "vllm_int8_asym")._parts
        return codes, as_column(scale), as_column(azp)

    check_one_scale(scale, "scale", input)
    if bool(symmetric) != (azp is None):
        raise ValueError("with a static scale, azp must be given exactly when symmetric is False")
    if azp is None:
        return quantize(input, "int8_tensor", scale=scale).codes, scale, None
    check_beside(azp, "azp", input)
    check_dtype(azp.dtype, torch.int32, "azp")
    check_single(azp, "azp")
    return quantize(input, "vllm_int8_asym", scale=scale, zero_point=azp).codes, scale, azp


def per_token_group_quant_fp8(
    x: Tensor,
    group_size: int,
    eps: float = 1e-10,
    dtype: torch.dtype | None = None,
    column_major_scales: bool = False,
    tma_aligned_scales: bool = False,
    out_q: Tensor | None = None,
    use_ue8m0: bool | None = None,
) -> Pair:
    """FP8 codes, and an fp32 scale for each group of a row.

    `use_ue8m0` rounds the scales up to powers of two. None asks vLLM if it is imported, and else means False.
    """
    size = group_size_of(x, group_size)
    if dtype is not None:
        check_dtype(dtype, fp8_of(x.device))
    if use_ue8m0 is None:
        use_ue8m0 = _deep_gemm_uses_ue8m0()
    if x.is_contiguous():
        scheme = sized("vllm_fp8_group_ue8m0" if use_ue8m0 else "vllm_fp8_group", size)
    elif use_ue8m0:  # vLLM has another kernel for strided input, which rounds in other places
        scheme = f"vllm_fp8_group_strided(size={size}, ue8m0=true)"
    else:
        scheme = sized("vllm_fp8_group_strided", size)
    layout = layout_of(column_major_scales, tma_aligned_scales)
    if out_q is None:
        return quantize_groups(x, scheme, eps, layout)

    check_buffer(out_q, "out_q", x, fp8_of(x.device), x.shape)
    groups = x.shape[-1] // size
    if layout == "row_major" or x.ndim == 1:
        scale = x.new_empty((*x.shape[:-1], groups), dtype=torch.float32)
    else:
        scale = _by_columns(x, groups, torch.float32, 4 if tma_aligned_scales else 1)
    out = destination(scheme, x.shape, layout, out_q, scale)
    quantize(x, scheme, out=out, eps=eps)
    return out_q, scale


def per_token_group_quant_fp8_packed_for_deepgemm(
    x: Tensor,
    group_size: int,
    eps: float = 1e-10,
    use_ue8m0: bool | None = None,
    out_q: Tensor | None = None,
) -> Pair:
    """FP8 codes, and the exponents of power-of-two scales, four to an int32 in TMA-aligned columns."""
    size = group_size_of(x, group_size)
    if use_ue8m0 is not None and not use_ue8m0:
        raise ValueError("use_ue8m0 cannot be False: packed scales are powers of two")
    scheme, rows = sized("vllm_fp8_group_packed", size), as_matrix(x)
    if out_q is None and len(rows) % 4 == 0:
        codes, packed = quantize_groups(rows, scheme, eps, "packed_ue8m0")
        return codes if x.ndim == 2 else codes.view(x.shape), packed

    if out_q is None:
        out_q = x.new_empty(x.shape, dtype=fp8_of(x.device))
    check_buffer(out_q, "out_q", x, fp8_of(x.device), x.shape)
    if x.ndim > 2 and not out_q.is_contiguous():
        raise ValueError("out_q must be contiguous when it has more than two dimensions")
    packed = _by_columns(rows, (x.shape[-1] // size + 3) // 4, torch.int32, 4)
    out = destination(scheme, rows.shape, "packed_ue8m0", as_matrix(out_q), packed)
    quantize(rows, scheme, out=out, eps=eps)
    return out_q, packed


def per_token_group_quant_int8(
    x: Tensor, group_size: int, eps: float = 1e-10, dtype: torch.dtype = torch.int8
) -> Pair:
    """INT8 codes, truncated towards zero, and an fp32 scale for each group of a row."""
    size = group_size_of(x, group_size)
    check_dtype(dtype, torch.int8)
    return quantize_groups(x, sized("vllm_int8_group", size), eps)


def scaled_fp4_quant(
    input: Tensor,
    input_global_scale: Tensor,
    is_sf_swizzled_layout: bool = True,
    backend: str = "none",
    padded_n: int | None = None,
) -> Pair:
    """NVFP4 codes, two to a byte, and an e4m3 scale for each 16. Leading dimensions are flattened.

    Args:
        input_global_scale: the scale that multiplies when encoding, normally 2688 / amax.
        backend: vLLM's name for the matmul that reads the result, not one of qgen's backends.
        padded_n: the width of the result. The extra columns are zero.
    """
    check_values(input, "input")
    check_one_scale(input_global_scale, "input_global_scale", input)
    x = as_matrix(input)
    rows, width = x.shape
    if width % 16:
        raise ValueError(f"input's width must be a multiple of 16, not {width}")
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a string, not {type(backend).__name__}")
    if "trtllm" in backend and rows <= 32:
        raise ValueError(
            f"backend {backend!r} takes FlashInfer's 8x4 scale layout for 32 rows or fewer, which qgen "
            "does not write; it has the 128x4 and row-major layouts"
        )
    layout = "swizzled_128x4" if is_sf_swizzled_layout else "row_major"
    padded = width if padded_n is None else integer(padded_n, "padded_n")
    if padded == width:
        q = quantize(x, "vllm_nvfp4", scale_layout=layout, global_scale=input_global_scale)
        return q.codes, q.scale
    if padded < width or padded % 16:
        raise ValueError(f"padded_n must be a multiple of 16 and at least {width}, not {padded}")
    return _padded_fp4(x, input_global_scale, layout, padded)


def _padded_fp4(x: Tensor, global_scale: Tensor, layout: str, padded: int) -> Pair:
    """The codes go straight into the wider buffer. The scales are few, and are widened afterwards."""
    rows, width = x.shape
    tall, wide = (128, 4) if layout == "swizzled_128x4" else (1, 1)
    bands, tiles, all_tiles = -(-rows // tall), -(-width // (16 * wide)), -(-padded // (16 * wide))
    codes = x.new_empty((rows, padded // 2), dtype=torch.uint8)
    codes[:, width // 2 :].zero_()
    scale = x.new_empty((bands * tall, tiles * wide), dtype=torch.float8_e4m3fn)
    stored_global = x.new_empty(1, dtype=torch.float32)
    out = destination("vllm_nvfp4", x.shape, layout, codes[:, : width // 2], stored_global, scale)
    quantize(x, "vllm_nvfp4", out=out, global_scale=global_scale)
    tiled = scale.view(torch.uint8).view(bands, tiles, tall * wide)
    widened = torch.nn.functional.pad(tiled, (0, 0, 0, all_tiles - tiles))
    return codes, widened.view(bands * tall, all_tiles * wide).view(torch.float8_e4m3fn)


def _static_tiles(
    x: Tensor, scale: Tensor, group_shape: tuple[int, int] | None, output: Tensor | None
) -> Tensor:
    """The codes under a static scale of several values."""
    rows, columns = x.shape
    down, across = _tile_counts(x, scale, group_shape)
    scale = scale.reshape(down, across)
    if across == 1 and down == rows:
        scheme, cell = _STATIC_ROWS, (1, 0)
    elif down == rows and across != columns:
        cell = 1, integer(columns // across, "scale")
        scheme = sized("vllm_fp8_group", cell[1])
    elif down == 1:  # blocks as tall as the input would compile again for each token count
        scheme, cell = "vllm_fp8_column", (0, 1)
        if across != columns:
            scale = scale.repeat_interleave(columns // across, dim=1)
    elif down == rows:  # no scheme has blocks of one element, but a row can be that short
        codes = quantize(x.unsqueeze(-1), _STATIC_ROWS, scale=scale).codes.squeeze(-1)
        if output is None:
            return codes
        output[:rows].copy_(codes)
        return output
    else:
        cell = integer(rows // down, "scale"), integer(columns // across, "scale")
        scheme = f"vllm_fp8(level=block({cell[0]}, {cell[1]}))"
    return quantize_matrix(x, scheme, output, cell, scale=scale)[0]


def _tile_counts(x: Tensor, scale: Tensor, group_shape: tuple[int, int] | None) -> tuple[int, int]:
    if scale.ndim > 2:
        raise ValueError(f"scale must have at most two dimensions, not shape {list(scale.shape)}")
    if group_shape is None:
        if scale.ndim == 1:
            raise ValueError("a 1-D scale needs group_shape: (-1, 1) per channel, or (1, -1) per token")
        for n, count in zip(x.shape, scale.shape, strict=True):
            if count != n and count != 1 and (count == 0 or count > n or n % count):
                raise ValueError(f"scale's shape {list(scale.shape)} must divide input's, {list(x.shape)}")
        return scale.shape[0], scale.shape[1]

    counts = []
    for n, size in zip(x.shape, integer_pair(group_shape, "group_shape"), strict=True):
        if size != -1 and (size < 1 or n % size):
            raise ValueError(f"group_shape {group_shape} must divide input's shape {list(x.shape)}, or be -1")
        counts.append(1 if size == -1 else n // size)
    down, across = counts
    flat = scale.ndim == 1 and (down == 1 or across == 1) and scale.shape[0] == down * across
    if not flat and scale.shape != (down, across):
        raise ValueError(
            f"scale must have shape {counts} for group_shape {group_shape}, not {list(scale.shape)}"
        )
    return down, across


def _by_columns(x: Tensor, columns: int, dtype: torch.dtype, alignment: int) -> Tensor:
    """A column-major buffer with the rows of `x`. DeepGEMM reads the rows that pad packed scales."""
    rows = x.shape[-2]
    new = x.new_zeros if dtype == torch.int32 and rows % alignment else x.new_empty
    whole = new((*x.shape[:-2], columns, round_up(rows, alignment)), dtype=dtype)
    return whole.transpose(-1, -2)[..., :rows, :]


@constant_when_traced
def _deep_gemm_uses_ue8m0() -> bool:
    ask = getattr(sys.modules.get("vllm.utils.deep_gemm"), "is_deep_gemm_e8m0_used", None)
    return ask is not None and bool(ask())
