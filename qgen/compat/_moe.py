"""sglang 1.0.1's expert layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qgen.compat._common import check_beside, check_rank, check_scale, check_values, integer_pair, sized
from qgen.compat._matmul import blocks_of, wrap
from qgen.compat._sglang_config import MoeRunnerConfig
from qgen.experts.layer import moe
from qgen.runtime.core.dtypes import VALUE_FORMATS, check_value_dtype
from qgen.runtime.core.operand import Matrix
from qgen.runtime.core.tensor import QuantizedTensor

PADDING = 128
GATES = {
    "silu": "vllm_silu_mul_rounded_once",
    "silu_rounded": "silu_mul",
    "gelu": "sglang_gelu_mul",
    "gelu_tanh": "sglang_gelu_tanh_mul",
}


def fused_experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_output: tuple[Tensor, Tensor, Any],
    moe_runner_config: MoeRunnerConfig,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    use_fp8_w8a8: bool = False,
    use_int8_w8a8: bool = False,
    use_int8_w8a16: bool = False,
    use_int4_w4a16: bool = False,
    per_channel_quant: bool = False,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    w1_zp: Tensor | None = None,
    w2_zp: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    block_shape: Sequence[int] | None = None,
    a1_q: Tensor | None = None,
    fuse_swiglu_interleaved: bool = False,
    w2_block_shape: Sequence[int] | None = None,
) -> Tensor:
    """An expert layer. FP8 weights without blocks may have 128 columns of padding.

    Args:
        topk_output: the router's weights, ids and logits. The logits are not read.
        moe_runner_config: by default it has the result written over `hidden_states`.
    """
    check_values(hidden_states, "hidden_states", 2)
    for weights, name in ((w1, "w1"), (w2, "w2")):
        check_beside(weights, name, hidden_states)
        check_rank(weights, name, 3)
    if not isinstance(topk_output, (tuple, list)) or len(topk_output) != 3:
        raise TypeError("topk_output must be (topk_weights, topk_ids, router_logits)")
    config, (topk_weights, topk_ids, _) = moe_runner_config, topk_output
    check_scale(topk_weights, "topk_weights", hidden_states)
    _check_supported(config, b1=b1, b2=b2, a1_q=a1_q, fuse_swiglu_interleaved=fuse_swiglu_interleaved or None)
    if use_fp8_w8a8 + use_int8_w8a8 + use_int8_w8a16 + use_int4_w4a16 > 1:
        raise ValueError("use_fp8_w8a8, use_int8_w8a8, use_int8_w8a16 and use_int4_w4a16 exclude each other")
    block = None if block_shape is None else integer_pair(block_shape, "block_shape")
    if w2_block_shape is not None and integer_pair(w2_block_shape, "w2_block_shape") != block:
        raise ValueError("w2_block_shape is not supported unless it equals block_shape")
    first: Matrix = w1
    second: Matrix = w2
    scheme = None
    if use_int8_w8a16 or use_int4_w4a16:
        first = _weight_only(w1, w1_scale, w1_zp, block, use_int4_w4a16, "w1")
        second = _weight_only(w2, w2_scale, w2_zp, block, use_int4_w4a16, "w2")
    elif w1_zp is not None or w2_zp is not None:
        raise ValueError("w1_zp and w2_zp are for use_int8_w8a16 or use_int4_w4a16")
    elif use_fp8_w8a8 or use_int8_w8a8:
        stored, scheme = _schemes(use_fp8_w8a8, per_channel_quant, block)
        if use_fp8_w8a8 and block is None:
            w1, w2 = _unpadded(w1, hidden_states.shape[1]), _unpadded(w2, w1.shape[1] // 2)
        first = wrap(stored, w1, _scale(w1_scale, "w1_scale", w1).float(), "w1", "w1_scale")
        second = wrap(stored, w2, _scale(w2_scale, "w2_scale", w2).float(), "w2", "w2_scale")
    elif w1_scale is not None or w2_scale is not None:
        raise ValueError("w1_scale and w2_scale need one of the use_* flags, to say what the weights are")
    for scale, name in ((a1_scale, "a1_scale"), (a2_scale, "a2_scale")):
        if scale is not None and (scheme != "vllm_fp8" or _scale(scale, name, w1).numel() != 1):
            raise ValueError(
                f"{name} is static, so it must be per tensor: one value, for FP8 without channels or blocks"
            )
    topk_weights, factor = _router_weights(topk_weights, config)
    result = moe(
        hidden_states,
        first,
        second,
        topk_weights,
        topk_ids,
        input_scheme=scheme,
        w13_input_scale=a1_scale,
        w2_input_scale=a2_scale,
        activation=GATES[config.activation],
        weight_on_input=config.apply_router_weight_on_input,
        no_combine=config.no_combine,
        inplace=config.inplace,
    )
    return result if factor == 1 else result.mul_(factor)


def _check_supported(config: MoeRunnerConfig, **arguments: object) -> None:
    if not hasattr(config, "no_combine_keep_router_weight"):  # sglang's own class serves too
        raise TypeError(f"moe_runner_config must be a MoeRunnerConfig, not {type(config).__name__}")
    if config.activation not in GATES:
        raise ValueError(f"activation must be one of {', '.join(GATES)}; not {config.activation!r}")
    if not config.is_gated:
        raise ValueError("is_gated=False is not supported: w1 must hold the gate's rows and then up's")
    limits = {name: getattr(config, name) for name in ("gemm1_alpha", "gemm1_clamp_limit", "swiglu_limit")}
    for name, value in (arguments | limits).items():
        if value is not None:
            raise ValueError(f"{name} is not supported by qgen's fused_experts: leave it at its default")


def _router_weights(weights: Tensor, config: MoeRunnerConfig) -> tuple[Tensor, float]:
    """The weights that `moe` should apply, and the factor that remains for its result."""
    on_input, factor = config.apply_router_weight_on_input, config.routed_scaling_factor
    if config.no_combine:  # sglang leaves the factor, and by default the weights, to whoever sums
        return weights if on_input or config.no_combine_keep_router_weight else torch.ones_like(weights), 1
    if factor is None or factor == 1:
        return weights, 1
    # Scaling the weights spares a pass over the result, but not if they come before the activation.
    return (weights, factor) if on_input else (weights.float() * factor, 1)


def _schemes(fp8: bool, per_channel: bool, block: tuple[int, int] | None) -> tuple[str, str]:
    """Of the weights, and of the activations."""
    family = "fp8" if fp8 else "int8"
    if block is not None:
        if min(block) < 1:
            raise ValueError(f"block_shape must be positive for W8A8, not {list(block)}")
        return blocks_of(family, *block), sized(f"sglang_{family}_group_jit", block[1])
    if per_channel:
        return f"{family}_token", "sglang_fp8" if fp8 else "sglang_int8_token"
    if not fp8:
        raise ValueError("use_int8_w8a8 needs per_channel_quant or a block_shape")
    return "fp8_expert", "vllm_fp8"


def _unpadded(weights: Tensor, width: int) -> Tensor:
    return weights[..., :width] if weights.shape[2] == width + PADDING else weights


def _scale(scale: Tensor | None, name: str, beside: Tensor) -> Tensor:
    if scale is None:
        raise ValueError(f"{name} is missing: quantized weights need their scales")
    check_scale(scale, name, beside)
    return scale


def _weight_only(
    codes: Tensor,
    scale: Tensor | None,
    zero: Tensor | None,
    block: tuple[int, int] | None,
    four: bool,
    name: str,
) -> QuantizedTensor:
    scale = _scale(scale, f"{name}_scale", codes)
    if block is None or block[1] == 0:
        if four or zero is not None:
            raise ValueError("4-bit weights and zero points need a block_shape of [0, group size]")
        return wrap("int8_token", codes, scale.float(), name, f"{name}_scale")
    if block[0] or block[1] < 0:
        raise ValueError(f"block_shape must be [0, group size] for weight-only experts, not {list(block)}")
    check_value_dtype(scale.dtype, f"{name}_scale")
    if zero is not None:
        check_beside(zero, f"{name}_zp", codes)
        check_rank(zero, f"{name}_zp", 3)
        if zero.dtype != torch.uint8:
            raise TypeError(f"{name}_zp must be uint8, not {zero.dtype}")
        zero = torch.stack([zero & 0xF, zero >> 4], 2).flatten(1, 2) if four else zero
    arguments = (
        f"level=group({block[1]}), format=uint{4 if four else 8}, precision={VALUE_FORMATS[scale.dtype].name}"
    )
    scheme = f"{'offset_int' if zero is None else 'affine_int'}({arguments})"
    shape = (*codes.shape[:2], codes.shape[2] * (2 if four else 1))
    try:
        return QuantizedTensor(scheme, shape, codes=codes, scale=scale, zero_point=zero)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}, {name}_scale and {name}_zp: {error}") from None
