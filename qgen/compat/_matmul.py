"""sglang 1.0.1's and vLLM 0.35.0's matmuls and linear layers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qgen.compat._common import (
    as_matrix,
    check_beside,
    check_buffer,
    check_rank,
    check_scale,
    check_values,
    fp8_of,
    integer_pair,
    sized,
)
from qgen.compat._sglang_groups import group_scheme, per_token_group_quant_fp8
from qgen.runtime.core.dtypes import check_value_dtype
from qgen.runtime.core.storage import check_tensor
from qgen.runtime.core.tensor import QuantizedTensor
from qgen.runtime.ops.convert import quantize
from qgen.runtime.ops.matmul import matmul


def w8a8_block_fp8_matmul_triton(
    A: Tensor,
    B: Tensor,
    As: Tensor,
    Bs: Tensor,
    block_size: Sequence[int],
    output_dtype: torch.dtype = torch.float16,
) -> Tensor:
    """`A @ B.T` for FP8 codes, with a scale for each group of A's rows and each block of B."""
    return _by_blocks("fp8", A, B, As, Bs, block_size, output_dtype)


def w8a8_block_fp8_matmul_deepgemm(
    A: Tensor,
    B: Tensor,
    As: Tensor,
    Bs: Tensor,
    block_size: Sequence[int],
    output_dtype: torch.dtype,
    output: Tensor | None = None,
) -> Tensor:
    """As `w8a8_block_fp8_matmul_triton`. Scales may also be int32, with four exponents of a row in each."""
    rows, columns = integer_pair(block_size, "block_size")
    first = _maybe_packed(sized("fp8_group", columns), columns, A, As, "A", "As")
    second = _maybe_packed(blocks_of("fp8", rows, columns), columns, B, Bs, "B", "Bs")
    if output is not None:
        check_buffer(output, "output", A, output_dtype, (*A.shape[:-1], len(B)))
    return matmul(first, second, None, output_dtype, out=output)


def w8a8_block_int8_matmul(
    A: Tensor,
    B: Tensor,
    As: Tensor,
    Bs: Tensor,
    block_size: Sequence[int],
    output_dtype: torch.dtype = torch.float16,
) -> Tensor:
    """As `w8a8_block_fp8_matmul_triton`, for INT8 codes."""
    return _by_blocks("int8", A, B, As, Bs, block_size, output_dtype)


def triton_w8a8_block_fp8_linear(
    input: Tensor,
    weight: Tensor,
    block_size: Sequence[int],
    weight_scale: Tensor,
    input_scale: Tensor | None = None,
    bias: Tensor | None = None,
    act_scale_ue8m0: bool = False,
    weight_bf16: Tensor | None = None,
) -> Tensor:
    """A linear layer with block-scaled FP8 weights of [N, K]. The bias joins after the rounding.

    With `input_scale`, the input is FP8 codes with a scale for each group, and the result is bf16.
    """
    if weight_bf16 is not None:
        raise ValueError("weight_bf16 is not supported: pass None, and the FP8 weights are multiplied")
    rows, columns = integer_pair(block_size, "block_size")
    weights = wrap(blocks_of("fp8", rows, columns), weight, weight_scale, "weight", "weight_scale")
    check_tensor(input, "input")
    check_rank(input, "input")
    codes, dtype = as_matrix(input), torch.bfloat16
    if input_scale is None:
        check_values(input, "input")
        dtype = input.dtype
        codes, input_scale = per_token_group_quant_fp8(codes, columns, scale_ue8m0=act_scale_ue8m0)
    first = wrap(sized("fp8_group", columns), codes, input_scale, "input", "input_scale")
    product = matmul(first, weights, None, dtype).view(*input.shape[:-1], len(weight))
    return product if bias is None else (product + bias).to(dtype)


def apply_fp8_linear(
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    input_scale: Tensor | None = None,
    input_scale_ub: Tensor | None = None,
    bias: Tensor | None = None,
    cutlass_fp8_supported: bool = True,
    use_per_token_if_dynamic: bool = False,
    pad_output: bool | None = None,
    compressed_tensor_quant: bool = False,
    pre_quant_output_dtype: torch.dtype | None = None,
) -> Tensor:
    """A linear layer with FP8 weights of [K, N], scaled as a whole or for each output channel.

    Without `input_scale` the input is quantized per token, unless `compressed_tensor_quant` is set and
    `use_per_token_if_dynamic` is not. `input_scale_ub`, `cutlass_fp8_supported` and `pad_output`
    change nothing. FP8 input needs its scale, whole or for each row, and gives `pre_quant_output_dtype`
    or bf16.
    """
    check_tensor(input, "input")
    check_rank(input, "input")
    check_tensor(weight, "weight")
    check_rank(weight, "weight", 2)
    weights = _by_rows("fp8", weight.T, weight_scale, "weight", "weight_scale")
    if input.dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
        if input_scale is None:
            raise ValueError("input_scale is missing: FP8 input needs its scale")
        dtype = pre_quant_output_dtype or torch.bfloat16
        check_value_dtype(dtype, "pre_quant_output_dtype")
        first = _by_rows("fp8", as_matrix(input), input_scale, "input", "input_scale")
        return matmul(first, weights, bias, dtype).view(*input.shape[:-1], weight.shape[1])
    check_values(input, "input")
    whole = input_scale is not None or (compressed_tensor_quant and not use_per_token_if_dynamic)
    first = quantize(input, "vllm_fp8" if whole else "sglang_fp8", scale=input_scale)
    return matmul(first, weights, bias, input.dtype)


def cutlass_scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """`a @ b` for FP8 or INT8 codes, where b is [K, N]. Scales are by tensor, row or block of 128."""
    family, (depth, width) = _family(a, b), b.shape
    check_scale(scale_a, "scale_a", a)
    check_scale(scale_b, "scale_b", a)
    rows, bias = as_matrix(a), bias if bias is None else bias.flatten()
    in_rows = scale_a.numel() in (1, len(rows)) and scale_b.numel() in (1, width)
    if (
        scale_b.shape == (-(-depth // 128), -(-width // 128))
        and scale_b.numel() > 1
        and (depth > 128 or not in_rows)
    ):
        first = wrap(f"{family}_group128", rows, scale_a, "a", "scale_a")
        second = wrap(f"{family}_block128", b.T, scale_b.T, "b", "scale_b")
    else:
        first = _by_rows(family, rows, scale_a, "a", "scale_a")
        second = _by_rows(family, b.T, scale_b, "b", "scale_b")
    return matmul(first, second, bias, out_dtype).view(*a.shape[:-1], width)


def cutlass_scaled_mm_azp(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype,
    azp_adj: Tensor,
    azp: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """As `cutlass_scaled_mm` for INT8 with zero points, by tensor or row.

    Args:
        azp_adj: the sum of each column of b; without `azp`, already multiplied by the one zero point.
        azp: the zero point of each row of a.
    """
    if _family(a, b) != "int8":
        raise TypeError(f"a and b must be torch.int8, not {a.dtype}")
    check_scale(scale_a, "scale_a", a)
    check_beside(azp_adj, "azp_adj", a)
    rows = as_matrix(a)
    if azp is None:
        azp = a.new_ones(1, dtype=torch.int32)
    check_beside(azp, "azp", a)
    for values, argument in ((scale_a, "scale_a"), (azp, "azp")):
        if values.numel() not in (1, len(rows)):
            raise ValueError(f"{argument} must have one value, or one for each of {len(rows)} rows")
    scale, zero_point = (values.reshape(-1, 1).expand(len(rows), 1) for values in (scale_a, azp))
    first = QuantizedTensor("int8_token_asym", rows.shape, codes=rows, scale=scale, zero_point=zero_point)
    second, bias = _by_rows("int8", b.T, scale_b, "b", "scale_b"), bias if bias is None else bias.flatten()
    return matmul(first, second, bias, out_dtype, code_sums=azp_adj.flatten()).view(*a.shape[:-1], b.shape[1])


def _family(a: Tensor, b: Tensor) -> str:
    check_tensor(a, "a")
    check_rank(a, "a")
    check_beside(b, "b", a)
    check_rank(b, "b", 2)
    if a.dtype != b.dtype or a.dtype not in (torch.int8, fp8_of(a.device)):
        raise TypeError(f"a and b must both be torch.int8 or {fp8_of(a.device)}, not {a.dtype} and {b.dtype}")
    return "int8" if a.dtype == torch.int8 else "fp8"


def blocks_of(family: str, rows: int, columns: int) -> str:
    return (
        f"{family}_block128" if (rows, columns) == (128, 128) else f"{family}(level=block({rows}, {columns}))"
    )


def _by_blocks(
    family: str,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    block_size: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    rows, columns = integer_pair(block_size, "block_size")
    first = wrap(sized(f"{family}_group", columns), a, a_scale, "A", "As")
    return matmul(first, wrap(blocks_of(family, rows, columns), b, b_scale, "B", "Bs"), None, dtype)


def _maybe_packed(
    scheme: str, size: int, codes: Tensor, scale: Tensor, name: str, scale_name: str
) -> QuantizedTensor:
    """Packed scales are for each row's groups, even those of weights."""
    check_tensor(scale, scale_name)
    if scale.dtype is torch.int32:
        return wrap(group_scheme(size, True, True), codes, scale, name, scale_name, "packed_ue8m0")
    return wrap(scheme, codes, scale, name, scale_name)


def _by_rows(family: str, codes: Tensor, scale: Tensor, name: str, scale_name: str) -> QuantizedTensor:
    check_tensor(scale, scale_name)
    if scale.numel() == 1:
        return wrap(f"{family}_tensor", codes, scale.reshape(1), name, scale_name)
    return wrap(f"{family}_token", codes, scale.reshape(-1, 1), name, scale_name)


def wrap(
    scheme: str, codes: Tensor, scale: Tensor, name: str, scale_name: str, layout: str = "row_major"
) -> QuantizedTensor:
    check_tensor(codes, name)
    try:
        return QuantizedTensor(scheme, codes.shape, scale_layout=layout, codes=codes, scale=scale)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} and {scale_name}: {error}") from None
