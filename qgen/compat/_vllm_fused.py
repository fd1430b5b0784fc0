"""vLLM 0.35.0's fused ops."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qgen.compat._common import (
    Pair,
    as_column,
    check_beside,
    check_buffer,
    check_one_scale,
    check_values,
    destination,
    fp8_of,
    integer,
    integer_pair,
    layout_of,
    sized,
)
from qgen.runtime.core.shapes import round_up
from qgen.runtime.core.tracing import reinterpreted
from qgen.runtime.ops.fused import fused_quantize
from qgen.runtime.ops.given import Given


def rms_norm_static_fp8_quant(
    result: Tensor, input: Tensor, weight: Tensor, scale: Tensor, epsilon: float
) -> None:
    """Fill `result` with the FP8 codes of the RMSNorm of `input`."""
    _static(result, input, "vllm_rms_norm", scale, weight=weight, eps=epsilon)


def fused_add_rms_norm_static_fp8_quant(
    result: Tensor, input: Tensor, residual: Tensor, weight: Tensor, scale: Tensor, epsilon: float
) -> None:
    """As `rms_norm_static_fp8_quant` of `input + residual`, which replaces `residual`."""
    _static(result, input, "vllm_add_rms_norm", scale, residual=residual, weight=weight, eps=epsilon)


def silu_and_mul_quant(result: Tensor, input: Tensor, scale: Tensor) -> None:
    """Fill `result` with the FP8 codes of SiLU of the first half of each row, times the second."""
    _static(result, input, "silu_mul", scale)


def rms_norm_dynamic_per_token_quant(
    input: Tensor,
    weight: Tensor,
    epsilon: float,
    quant_dtype: torch.dtype,
    scale_ub: Tensor | None = None,
    residual: Tensor | None = None,
) -> Pair:
    """FP8 or INT8 codes of the RMSNorm, and a scale for each row. `residual` is added first, and replaced."""
    check_values(input, "input")
    scheme = "vllm_fp8_token" if _is_fp8(quant_dtype, input) else "vllm_norm_int8"
    codes, scale = _norm(input, weight, epsilon, scheme, "row_major", scale_ub, residual)
    return codes, as_column(scale)


def rms_norm_per_block_quant(
    input: Tensor,
    weight: Tensor,
    epsilon: float,
    quant_dtype: torch.dtype,
    group_size: Sequence[int],
    scale_ub: Tensor | None = None,
    residual: Tensor | None = None,
    is_scale_transposed: bool = False,
    tma_alignment: int = 0,
) -> Pair:
    """As `rms_norm_dynamic_per_token_quant`, with a scale for each `group_size[1]` values of a row."""
    check_values(input, "input")
    size = _group(integer_pair(group_size, "group_size")[1], input.shape[-1])
    if tma_alignment not in (0, 4):
        raise ValueError(f"tma_alignment must be 0 or 4, not {tma_alignment}")
    scheme = sized("vllm_norm_fp8_group" if _is_fp8(quant_dtype, input) else "vllm_norm_int8_group", size)
    layout = layout_of(is_scale_transposed, tma_alignment == 4)
    if input.ndim == 2:
        return _norm(input, weight, epsilon, scheme, layout, scale_ub, residual)
    if residual is not None:
        check_beside(residual, "residual", input)
        if residual.shape != input.shape or not residual.is_contiguous():
            raise ValueError(f"residual must be contiguous, with the shape of input, {list(input.shape)}")
        residual = residual.view(-1, input.shape[-1])
    codes, scale = _norm(
        input.reshape(-1, input.shape[-1]), weight, epsilon, scheme, layout, scale_ub, residual
    )
    return codes.view(input.shape), scale


def silu_and_mul_per_block_quant(
    input: Tensor,
    group_size: int,
    quant_dtype: torch.dtype,
    scale_ub: Tensor | None = None,
    is_scale_transposed: bool = False,
) -> Pair:
    """FP8 or INT8 codes of the unrounded SiLU-mul, and a scale for each group, at most `scale_ub`."""
    check_values(input, "input", 2)
    size = _group(integer(group_size, "group_size"), input.shape[1] // 2)
    scheme = sized("vllm_gated_fp8_group" if _is_fp8(quant_dtype, input) else "vllm_gated_int8_group", size)
    layout = layout_of(is_scale_transposed, False)
    q = fused_quantize(input, "vllm_silu_mul_unrounded", scheme, scale_layout=layout, scale_ub=scale_ub)
    return q.codes, q.scale


def silu_and_mul_nvfp4_quant(
    result: Tensor, result_block_scale: Tensor, input: Tensor, input_global_scale: Tensor
) -> None:
    """Fill the results as `scaled_fp4_quant` would from the SiLU-mul, with scales in the 128x4 layout."""
    check_values(input, "input", 2)
    check_one_scale(input_global_scale, "input_global_scale", input)
    rows, width = input.shape[0], input.shape[1] // 2
    if input.shape[1] % 32:
        raise ValueError(f"input's width must be a multiple of 32, not {input.shape[1]}")
    check_buffer(result, "result", input, torch.uint8, (rows, width // 2))
    check_beside(result_block_scale, "result_block_scale", input)
    cells = round_up(rows, 128), round_up(width // 16, 4)
    size = result_block_scale.numel() * result_block_scale.element_size()
    if size != cells[0] * cells[1] or not result_block_scale.is_contiguous():
        raise ValueError(f"result_block_scale must be contiguous, and hold {list(cells)} bytes")
    scale = reinterpreted(result_block_scale.view(cells[0], -1), torch.float8_e4m3fn)
    unused = input.new_empty(1, dtype=torch.float32)
    out = destination("vllm_nvfp4", torch.Size((rows, width)), "swizzled_128x4", result, unused, scale)
    fused_quantize(
        input, "vllm_silu_mul_rounded_once", "vllm_nvfp4", out=out, global_scale=input_global_scale
    )


def _static(result: Tensor, x: Tensor, producer: str, scale: Tensor, **inputs: Given) -> None:
    check_values(x, "input")
    check_one_scale(scale, "scale", x)
    shape = (*x.shape[:-1], x.shape[-1] // 2) if producer == "silu_mul" else tuple(x.shape)
    check_buffer(result, "result", x, fp8_of(x.device), shape)
    out = destination("vllm_fp8", result.shape, "row_major", result, x.new_empty(1, dtype=torch.float32))
    fused_quantize(x, producer, "vllm_fp8", out=out, scale=scale, **inputs)  # type: ignore[arg-type]


def _norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    scheme: str,
    layout: str,
    bound: Tensor | None,
    residual: Tensor | None,
) -> Pair:
    if bound is not None and "int8" in scheme:
        raise ValueError("scale_ub needs an FP8 quant_dtype")
    producer = "rms_norm" if residual is None else "vllm_add_rms_norm_dynamic"
    q = fused_quantize(
        x, producer, scheme, scale_layout=layout, residual=residual, weight=weight, eps=eps, scale_ub=bound
    )
    return q.codes, q.scale


def _is_fp8(quant_dtype: torch.dtype, x: Tensor) -> bool:
    if quant_dtype is not torch.int8 and quant_dtype is not fp8_of(x.device):
        raise TypeError(f"quant_dtype must be {fp8_of(x.device)} or torch.int8, not {quant_dtype}")
    return quant_dtype is not torch.int8


def _group(size: int, width: int) -> int:
    if size < 1 or width % size:
        raise ValueError(f"group_size must be a positive divisor of the result's width, {width}; not {size}")
    return size
