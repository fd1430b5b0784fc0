"""The options of sglang's linear and expert layers, against float64."""

import functools

import pytest
import torch
import torch.nn.functional as F

from qgen.compat import sglang
from tests.compat.formulas import fp8, pow2_ceil, scales, spread, wide
from tests.experts.oracle import each_choice, routing, weights
from tests.support import DEVICE, error, normal

BF16 = 2.0**-8
BLOCK = [128, 128]


def operands():
    """Codes and scales of groups and of blocks, and their product. Each row has 4 scales, to fill a word."""
    a, b = fp8(normal(6, 512)), fp8(normal(130, 512))
    a_scale, b_scale = pow2_ceil(scales(6, 4)), pow2_ceil(scales(2, 4))
    first, second = wide(a) * spread(a_scale, 1, 128, a.shape), wide(b) * spread(b_scale, 128, 128, b.shape)
    return a, b, a_scale, b_scale, (first.double() @ second.double().T).to(DEVICE)


def packed(scale):
    return (scale.view(torch.int32) >> 23).to(torch.uint8).view(torch.int32)


def test_block_matmuls():
    a, b, a_scale, b_scale, exact = operands()
    assert error(sglang.w8a8_block_fp8_matmul_triton(a, b, a_scale, b_scale, BLOCK), exact) < 2.0**-11
    for pair in (a_scale, b_scale), (packed(a_scale), packed(b_scale.repeat_interleave(128, 0)[:130])):
        output = torch.zeros_like(exact, dtype=torch.bfloat16)
        assert sglang.w8a8_block_fp8_matmul_deepgemm(a, b, *pair, BLOCK, output.dtype, output) is output
        assert error(output, exact) < BF16


def test_the_block_linear_layer():
    a, b, a_scale, b_scale, exact = operands()
    layer, bias = sglang.triton_w8a8_block_fp8_linear, normal(130) / 64
    found = layer(a.view(2, 3, 512), b, BLOCK, b_scale, a_scale, bias)
    assert found.dtype == torch.bfloat16 and error(found, (exact + bias).view(2, 3, 130)) < BF16
    x = a.float() * a_scale.repeat_interleave(128, 1)  # only a power of two quantizes these without loss
    assert error(layer(x, b, BLOCK, b_scale, act_scale_ue8m0=True), exact) < 1e-3
    assert 1e-3 < error(layer(x, b, BLOCK, b_scale), exact) < 0.04
    with pytest.raises(ValueError, match="weight_bf16"):
        layer(x, b, BLOCK, b_scale, weight_bf16=b.bfloat16())


@pytest.mark.parametrize(("rows", "dtype"), [(1, None), (6, torch.float16)])
def test_the_linear_layer_takes_codes(rows, dtype):
    a, b, a_scale, b_scale = fp8(normal(2, 3, 64)), fp8(normal(16, 64)), scales(rows, 1), scales(16, 1)
    exact = (a.double().view(6, 64) * a_scale) @ (b.double() * b_scale).T
    found = sglang.apply_fp8_linear(a, b.T, b_scale, a_scale, pre_quant_output_dtype=dtype)
    assert found.dtype == (dtype or torch.bfloat16) and error(found, exact.view(2, 3, 16)) < BF16
    with pytest.raises(ValueError, match="input_scale"):
        sglang.apply_fp8_linear(a, b.T, b_scale)


def experts():
    return normal(5, 64).float(), *(w.float() for w in weights(3, 64, 32)), *routing(5, 3, 2)


@pytest.mark.parametrize(
    "settings",
    [
        {"inplace": True, "routed_scaling_factor": 2.5},
        {"inplace": True, "routed_scaling_factor": 2.5, "apply_router_weight_on_input": True},
        {"no_combine": True, "routed_scaling_factor": 2.5},
        {"no_combine": True, "no_combine_keep_router_weight": True},
        {"activation": "gelu_tanh"},
        {"activation": "silu_rounded"},
    ],
    ids=str,
)
def test_expert_settings(settings):
    x, w1, w2, factors, ids = experts()
    config = sglang.MoeRunnerConfig(**{"inplace": False} | settings)
    gate = functools.partial(F.gelu, approximate="tanh") if config.activation == "gelu_tanh" else F.silu
    applied = (
        torch.ones_like(factors)
        if config.no_combine and not config.no_combine_keep_router_weight
        else factors
    )
    exact = each_choice(
        x, w1, w2, applied, ids, activation=gate, on_input=config.apply_router_weight_on_input
    )
    found = sglang.fused_experts(x, w1, w2, (factors, ids, None), config)
    assert (found is x) == config.inplace
    assert (
        error(found, exact if config.no_combine else exact.sum(1) * (config.routed_scaling_factor or 1))
        < 1e-5
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[(name, torch.ones(1)) for name in ("b1", "b2", "a1_q")],
        *[(name, 7.0) for name in ("gemm1_alpha", "gemm1_clamp_limit", "swiglu_limit")],
        ("fuse_swiglu_interleaved", True),
        ("w2_block_shape", BLOCK),
        ("is_gated", False),
        ("activation", "situ"),
        ("topk_output", torch.ones(3)),
        ("moe_runner_config", None),
    ],
)
def test_experts_refuse_by_name(name, value):
    x, w1, w2, *routes = experts()
    given = {"topk_output": (*routes, None), "moe_runner_config": (config := sglang.MoeRunnerConfig())}
    (vars(config) if hasattr(config, name) else given)[name] = value
    with pytest.raises((TypeError, ValueError), match=name):
        sglang.fused_experts(x, w1, w2, **given)
