"""sglang 1.0.1's quantizers. docs/migrating.md lists the scheme that each runs and where they differ.

`fp8_dtype`, `fp8_max` and `fp8_min` are looked up when first read, so importing this touches no GPU. For the
same reason `dtype` defaults to float8_e4m3fn, which stands for the device's FP8: float8_e4m3fnuz on gfx942.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qgen.compat._common import (
    Pair,
    as_column,
    check_buffer,
    check_dtype,
    check_one_scale,
    check_rank,
    check_scale,
    check_values,
    destination,
    fp8_of,
    group_size_of,
    integer,
    integer_pair,
    padded_codes,
    quantize_groups,
    quantize_matrix,
    sized,
)
from qgen.compat._matmul import (
    apply_fp8_linear,
    triton_w8a8_block_fp8_linear,
    w8a8_block_fp8_matmul_deepgemm,
    w8a8_block_fp8_matmul_triton,
    w8a8_block_int8_matmul,
)
from qgen.compat._moe import fused_experts
from qgen.compat._sglang_config import MoeRunnerConfig
from qgen.compat._sglang_groups import (
    per_token_group_quant_fp8,
    sglang_per_token_group_quant_fp8,
    sglang_per_token_group_quant_int8,
    sglang_per_token_quant_fp8,
)
from qgen.compiler.catalog import parse_spec
from qgen.fnuz import halve_codes
from qgen.runtime.core.dtypes import check_value_dtype
from qgen.runtime.core.shapes import round_up
from qgen.runtime.core.storage import check_tensor
from qgen.runtime.core.tensor import QuantizedTensor
from qgen.runtime.core.tracing import constant_when_traced
from qgen.runtime.ops.convert import dequantize, quantize, requantize

__all__ = [
    "MoeRunnerConfig",
    "apply_fp8_linear",
    "block_quant_dequant",
    "block_quant_to_tensor_quant",
    "channel_quant_to_tensor_quant",
    "fp8_dtype",
    "fp8_max",
    "fp8_min",
    "fused_experts",
    "input_to_float8",
    "is_fp8_fnuz",
    "normalize_e4m3fn_to_e4m3fnuz",
    "per_tensor_quant_mla_fp8",
    "per_token_group_quant_fp8",
    "per_token_group_quant_int8",
    "per_token_group_quant_mla_deep_gemm_masked_fp8",
    "per_token_quant_int8",
    "requantize_with_max_scale",
    "scaled_fp8_quant",
    "sglang_per_token_group_quant_fp8",
    "sglang_per_token_group_quant_int8",
    "sglang_per_token_quant_fp8",
    "static_quant_fp8",
    "triton_w8a8_block_fp8_linear",
    "w8a8_block_fp8_matmul_deepgemm",
    "w8a8_block_fp8_matmul_triton",
    "w8a8_block_int8_matmul",
]

fp8_dtype: torch.dtype
fp8_max: float
fp8_min: float

_FORMATS = {
    torch.float8_e4m3fn: "e4m3fn",
    torch.float8_e4m3fnuz: "e4m3fnuz",
    torch.float8_e5m2: "e5m2",
    torch.float8_e5m2fnuz: "e5m2fnuz",
}


@constant_when_traced
def is_fp8_fnuz() -> bool:
    """Whether the first GPU's FP8 is e4m3fnuz. Only a ROCm build has to ask the device."""
    rocm = torch.version.hip is not None and torch.cuda.is_available()
    return rocm and fp8_of(torch.device("cuda", 0)) is torch.float8_e4m3fnuz


def __getattr__(name: str) -> Any:
    if name not in ("fp8_dtype", "fp8_max", "fp8_min"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    dtype, bound = (torch.float8_e4m3fnuz, 224.0) if is_fp8_fnuz() else (torch.float8_e4m3fn, 448.0)
    return {"fp8_dtype": dtype, "fp8_max": bound, "fp8_min": -bound}[name]


def static_quant_fp8(x: Tensor, x_s: Tensor, repeat_scale: bool = False) -> Pair:
    """FP8 codes under the one scale `x_s`, and that scale: itself, or repeated for each row."""
    check_values(x, "x")
    check_one_scale(x_s, "x_s", x)
    if not repeat_scale:
        return quantize(x, "vllm_fp8", scale=x_s).codes, x_s
    codes, scale = quantize(x, "sglang_fp8", scale=x_s)._parts
    return codes, as_column(scale)


def scaled_fp8_quant(
    input: Tensor,
    scale: Tensor | None = None,
    num_token_padding: int | None = None,
    use_per_token_if_dynamic: bool = False,
) -> Pair:
    """FP8 codes and scales of a matrix: static if `scale` is given, else dynamic per tensor or per token.

    The result has at least `num_token_padding` rows. The extra ones are zero.
    """
    check_values(input, "input", 2)
    codes = padded_codes(input, num_token_padding)
    if scale is not None:
        check_one_scale(scale, "scale", input)
        return quantize_matrix(input, "vllm_fp8", codes, scale=scale)[0], scale
    if use_per_token_if_dynamic:
        return quantize_matrix(input, "sglang_fp8", codes, (1, 0))
    return quantize_matrix(input, "vllm_fp8", codes)


def per_tensor_quant_mla_fp8(x: Tensor, x_s_out: Tensor, eps: float = 1e-12) -> Pair:
    """Contiguous FP8 codes of [heads, seq, d], and their one scale.

    The scale is merged into `x_s_out` by maximum, so the caller normally zeroes that first.
    """
    check_values(x, "x", 3)
    check_buffer(x_s_out, "x_s_out", x, torch.float32, (1,))
    codes, scale = quantize(x, "sglang_fp8_mla", eps=eps, previous_scale=x_s_out)._parts
    return codes, x_s_out.copy_(scale)


def per_token_group_quant_mla_deep_gemm_masked_fp8(
    x: Tensor, group_size: int = 128, eps: float = 1e-12, dtype: torch.dtype = torch.float8_e4m3fn
) -> tuple[Tensor, Tensor, Tensor, int, int]:
    """Quantize [batch, m, k] for DeepGEMM's masked matmul: (codes, scales, masked_m, m, aligned_m).

    Codes and column-major scales have `aligned_m` rows, a multiple of 256. Those from m on are zero.
    """
    size = group_size_of(x, group_size, 3)
    native = fp8_of(x.device)
    if dtype is torch.float8_e4m3fn or dtype is native:
        scheme, dtype = sized("sglang_fp8_group_column_major", size), native
    elif dtype is torch.float8_e5m2 or dtype is torch.float8_e5m2fnuz:
        scheme = _masked_scheme(size, _FORMATS[dtype])
    else:
        raise TypeError(f"dtype must be {native} or an e5m2 dtype, not {dtype}")
    batch, rows, width = x.shape
    aligned = round_up(rows, 256)
    codes = x.new_zeros((batch, aligned, width), dtype=dtype)
    scale = x.new_zeros((batch, width // size, aligned), dtype=torch.float32).transpose(1, 2)
    out = destination(scheme, codes.shape, "column_major", codes, scale)
    quantize(x, scheme, out=out, eps=eps)
    return codes, scale, x.new_full((batch,), rows, dtype=torch.int32), rows, aligned


def per_token_quant_int8(
    x: Tensor, scale_dtype: torch.dtype = torch.float32, cal_sum: bool = False
) -> tuple[Tensor, ...]:
    """INT8 codes, with ties away from zero, a scale for each row and, with `cal_sum`, each row's sum."""
    check_values(x, "x")
    check_value_dtype(scale_dtype, "scale_dtype")
    codes, scale = quantize(x, "sglang_int8_token")._parts
    if scale_dtype is not torch.float32:
        scale = scale.to(scale_dtype)
    return (codes, scale, x.detach().sum(-1, dtype=torch.float32).to(x.dtype)) if cal_sum else (codes, scale)


def per_token_group_quant_int8(
    x: Tensor, group_size: int, eps: float = 1e-10, dtype: torch.dtype = torch.int8
) -> Pair:
    """INT8 codes, truncated towards zero, and an fp32 scale for each group of a row."""
    size = group_size_of(x, group_size)
    check_dtype(dtype, torch.int8)
    return quantize_groups(x, sized("sglang_int8_group", size), eps)


def input_to_float8(
    x: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, *, out: Tensor | None = None
) -> Pair:
    """FP8 codes, contiguous or in `out`, and their one scale as a 0-dim tensor."""
    check_tensor(x, "x")
    scheme, target = _in_format("sglang_input_to_float8", dtype, x), None
    if out is not None:
        native = fp8_of(x.device)
        check_buffer(out, "out", x, native if native is torch.float8_e4m3fnuz else dtype, x.shape)
        target = destination(scheme, x.shape, "row_major", out, x.new_empty(1, dtype=torch.float32))
    codes, scale = quantize(x, scheme, out=target)._parts
    return codes, scale.view(())


def block_quant_to_tensor_quant(x_q_block: Tensor, x_s: Tensor, block_size: Sequence[int]) -> Pair:
    """Requantize FP8 blocks under one scale, which has shape [1] on NVIDIA GPUs and is 0-dim elsewhere."""
    return _to_tensor_quant(_blocks(x_q_block, x_s, block_size))


def channel_quant_to_tensor_quant(x_q_channel: Tensor, x_s: Tensor) -> Pair:
    """As `block_quant_to_tensor_quant`, from a scale for each row or each column.

    Missing dimensions of `x_s` are the last ones, so a vector goes with the rows.
    """
    _check_codes(x_q_channel, "x_q_channel")
    check_rank(x_q_channel, "x_q_channel")
    check_scale(x_s, "x_s", x_q_channel)
    shape, given = x_q_channel.shape, list(x_s.shape)
    x_s = x_s.reshape(given + [1] * (len(shape) - len(given)))
    if x_s.shape[-1] == 1:
        name, cells = "fp8_token", (*shape[:-1], 1)
    else:
        name, cells = "fp8_column", (*shape[:-2], 1, shape[-1])[-len(shape) :]
    pairs = zip(reversed(x_s.shape), reversed(cells), strict=False)
    if x_s.ndim > len(cells) or any(n != 1 and n != cell for n, cell in pairs):
        raise ValueError(
            f"x_s must have a value for each row or each column of {list(shape)}, not shape {given}"
        )
    scale = x_s.float().expand(cells).contiguous()
    scheme = _holding(name, "", x_q_channel)
    return _to_tensor_quant(QuantizedTensor(scheme, shape, codes=x_q_channel, scale=scale))


def block_quant_dequant(
    x_q_block: Tensor, x_s: Tensor, block_size: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """The values of FP8 blocks, rounded once to `dtype`."""
    check_value_dtype(dtype, "dtype")
    return dequantize(_blocks(x_q_block, x_s, block_size), dtype)


def normalize_e4m3fn_to_e4m3fnuz(
    weight: Tensor, weight_scale: Tensor, input_scale: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Turn `weight` into e4m3fnuz in place, and return that view of it with doubled copies of the scales."""
    check_tensor(weight, "weight")
    check_dtype(weight.dtype, torch.float8_e4m3fn, "weight")
    check_tensor(weight_scale, "weight_scale")
    if input_scale is not None:
        check_tensor(input_scale, "input_scale")
    converted = halve_codes(weight, weight.detach().view(torch.float8_e4m3fnuz))
    return converted, weight_scale * 2.0, None if input_scale is None else input_scale * 2.0


def requantize_with_max_scale(weight: Tensor, weight_scale: Tensor, logical_widths: Sequence[int]) -> Pair:
    """Requantize each shard of rows in place, through fp16, to the largest scale: (that scale, weight).

    It waits for the device, as the scales say whether there is anything to do.
    """
    check_tensor(weight, "weight")
    check_rank(weight, "weight", 2)
    if weight.dtype is not torch.float8_e4m3fnuz:
        check_dtype(weight.dtype, torch.float8_e4m3fn, "weight")
    check_scale(weight_scale, "weight_scale", weight)
    if not isinstance(logical_widths, (list, tuple)):
        raise TypeError(f"logical_widths must be a list of integers, not {type(logical_widths).__name__}")
    widths = [integer(width, "logical_widths") for width in logical_widths]
    if not widths or min(widths) < 0 or sum(widths) != len(weight):
        raise ValueError(f"logical_widths must add up to weight's {len(weight)} rows, not {widths}")
    if weight_scale.numel() not in (1, len(widths)):
        raise ValueError(f"weight_scale must have 1 or {len(widths)} elements, not {weight_scale.numel()}")

    largest, scales = weight_scale.max(), weight_scale.detach().reshape(-1, 1)
    listed = scales.flatten().tolist()
    # The unloaded slots of a fused checkpoint hold the lowest float.
    if min(listed) != max(listed) and listed[-1] > -448:
        # sglang multiplies fp16 values by a 0-dim scale, which torch first rounds to fp16 on a GPU.
        scales = (scales.half() if weight.is_cuda else scales).float()
        for shard, scale in zip(weight.detach().split(widths), scales, strict=True):
            old = QuantizedTensor("fp8_tensor", shard.shape, codes=shard, scale=scale)
            new = QuantizedTensor("vllm_fp8", shard.shape, codes=shard, scale=torch.empty_like(scale))
            requantize(old, "vllm_fp8", dtype=torch.float16, out=new, scale=largest)
    return largest, weight


def _in_format(name: str, dtype: torch.dtype, x: Tensor) -> str:
    """The scheme that fills the range of `dtype`. sglang ignores `dtype` on gfx942."""
    if dtype is torch.float8_e4m3fn:
        return name
    if not isinstance(dtype, torch.dtype) or dtype not in _FORMATS:
        raise TypeError(f"dtype must be an FP8 dtype, not {dtype}")
    return name if fp8_of(x.device) is torch.float8_e4m3fnuz else f"{name}(format={_FORMATS[dtype]})"


@constant_when_traced
def _masked_scheme(size: int, format: str) -> str:
    return _bounded_like_e4m3(size, format)


@functools.cache
def _bounded_like_e4m3(size: int, format: str) -> str:
    """sglang's masked quantizer keeps the bound of the device's own FP8, whatever it casts to."""
    spec = f"""
        scheme sglang_fp8_masked extends sglang_fp8_group_column_major(size={size}, format={format}) {{
            fp8_max = 448
            on gfx942 {{ fp8_max = 224 }}
        }}
    """
    return parse_spec(spec)["sglang_fp8_masked"].key


def _check_codes(codes: Tensor, argument: str) -> None:
    check_tensor(codes, argument)
    if codes.dtype not in _FORMATS:
        raise TypeError(f"{argument} must have an FP8 dtype, not {codes.dtype}")


def _holding(name: str, arguments: str, codes: Tensor) -> str:
    """The scheme that reads `codes`. Both e4m3 dtypes are branches of the default one."""
    if codes.dtype is torch.float8_e5m2 or codes.dtype is torch.float8_e5m2fnuz:
        arguments += f"{', ' if arguments else ''}format={_FORMATS[codes.dtype]}"
    return f"{name}({arguments})" if arguments else name


def _blocks(codes: Tensor, x_s: Tensor, block_size: Sequence[int]) -> QuantizedTensor:
    _check_codes(codes, "x_q_block")
    if codes.ndim < 2:
        raise ValueError(f"x_q_block must be at least 2-D, not of shape {list(codes.shape)}")
    check_scale(x_s, "x_s", codes)
    rows, columns = integer_pair(block_size, "block_size")
    if rows < 1 or columns < 1:
        raise ValueError(f"block_size must be positive, not {[rows, columns]}")
    cells = (*codes.shape[:-2], -(-codes.shape[-2] // rows), -(-codes.shape[-1] // columns))
    if x_s.shape != cells:
        raise ValueError(f"x_s must have shape {list(cells)}, a value for each block; not {list(x_s.shape)}")
    scheme = _holding("fp8_block", "" if rows == columns == 128 else f"rows={rows}, columns={columns}", codes)
    return QuantizedTensor(scheme, codes.shape, codes=codes, scale=x_s.float())


def _to_tensor_quant(q: QuantizedTensor) -> Pair:
    if q.codes.is_cuda and torch.version.hip is None:
        codes, scale = requantize(q, "vllm_fp8")._parts
        return codes, scale
    codes, scale = requantize(q, _in_format("sglang_input_to_float8", q.codes.dtype, q.codes))._parts
    return codes, scale.view(())
