"""sglang 0.4.6's and vLLM 0.35.0's matmuls and linear layers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qgen.compat._common import (
    check_beside,
    check_rank,
    check_scale,
    check_values,
    fp8_of,
    integer_pair,
    sized,
)
from qgen.runtime.core.storage import check_tensor
from qgen.runtime.core.tensor import QuantizedTensor
from qgen.runtime.ops.convert import quantize
from qgen.runtime.ops.matmul import matmul


def w8a8_block_fp8_matmul(
    A: Tensor,
    B: Tensor,
    As: Tensor,
    Bs: Tensor,
    block_size: Sequence[int],
    output_dtype: torch.dtype = torch.float16,
) -> Tensor:
    """`A @ B.T` for FP8 codes, with a scale for each group of A's rows and each block of B."""
    return _by_blocks("fp8", A, B, As, Bs, block_size, output_dtype)


def w8a8_block_int8_matmul(
    A: Tensor,
    B: Tensor,
    As: Tensor,
    Bs: Tensor,
    block_size: Sequence[int],
    output_dtype: torch.dtype = torch.float16,
) -> Tensor:
    """As `w8a8_block_fp8_matmul`, for INT8 codes."""
    return _by_blocks("int8", A, B, As, Bs, block_size, output_dtype)


def apply_w8a8_block_fp8_linear(
    input: Tensor,
    weight: Tensor,
    block_size: Sequence[int],
    weight_scale: Tensor,
    input_scale: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """A linear layer with block-scaled FP8 weights of [N, K]. The bias joins after the rounding."""
    check_values(input, "input")
    if input_scale is not None:
        raise ValueError("input_scale must be None: block-scaled layers quantize their input dynamically")
    rows, columns = integer_pair(block_size, "block_size")
    weights = wrap(blocks_of("fp8", rows, columns), weight, weight_scale, "weight", "weight_scale")
    product = matmul(quantize(input, sized("sglang_fp8_group", columns)), weights, None, input.dtype)
    return product if bias is None else (product + bias).to(input.dtype)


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
) -> Tensor:
    """A linear layer with FP8 weights of [K, N], scaled as a whole or for each output channel.

    Without `input_scale` the input is quantized per token, unless `compressed_tensor_quant` is set and
    `use_per_token_if_dynamic` is not. `input_scale_ub`, `cutlass_fp8_supported` and `pad_output`
    change nothing.
    """
    check_values(input, "input")
    check_tensor(weight, "weight")
    check_rank(weight, "weight", 2)
    weights = _by_rows("fp8", weight.T, weight_scale, "weight", "weight_scale")
    whole = input_scale is not None or (compressed_tensor_quant and not use_per_token_if_dynamic)
    return matmul(
        quantize(input, "sglang_fp8_tensor" if whole else "sglang_fp8", scale=input_scale),
        weights,
        bias,
        input.dtype,
    )


def cutlass_scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """`a @ b` for FP8 or INT8 codes, where b is [K, N]. Scales are by tensor, row or block of 128."""
    family, (depth, width) = _family(a, b), b.shape
    check_scale(scale_a, "scale_a", a)
    check_scale(scale_b, "scale_b", a)
    rows, bias = a.flatten(0, -2) if a.ndim > 1 else a[None], bias if bias is None else bias.flatten()
    in_rows = scale_a.numel() in (1, len(rows)) and scale_b.numel() in (1, width)
    if (
        scale_b.shape == (-(-depth // 128), -(-width // 128))
        and scale_b.numel() > 1
        and (depth > 128 or not in_rows)
    ):
        first = wrap(f"{family}_group128", rows, scale_a, "a", "scale_a")
        second = wrap(f"{family}_block128", b.T, scale_b.T, "b", "scale_b")
    else:
        first, second = (
            _by_rows(family, rows, scale_a, "a", "scale_a"),
            _by_rows(family, b.T, scale_b, "b", "scale_b"),
        )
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
    rows = a.flatten(0, -2) if a.ndim > 1 else a[None]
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


def _by_rows(family: str, codes: Tensor, scale: Tensor, name: str, scale_name: str) -> QuantizedTensor:
    check_tensor(scale, scale_name)
    if scale.numel() == 1:
        return wrap(f"{family}_tensor", codes, scale.reshape(1), name, scale_name)
    return wrap(f"{family}_token", codes, scale.reshape(-1, 1), name, scale_name)


def wrap(scheme: str, codes: Tensor, scale: Tensor, name: str, scale_name: str) -> QuantizedTensor:
    check_tensor(codes, name)
    try:
        return QuantizedTensor(scheme, codes.shape, codes=codes, scale=scale)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} and {scale_name}: {error}") from None
