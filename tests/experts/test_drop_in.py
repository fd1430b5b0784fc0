"""sglang's fused_experts, with weights that are decoded here by its documented formulas."""

import pytest
import torch
import torch.nn.functional as F

import qgen
from qgen.bench import experts, peers
from qgen.compat import sglang
from tests.experts.oracle import each_choice, routing, weights
from tests.support import DEVICE, assert_same_bytes, error, normal

W8A8 = [
    ("fp8_expert", {"use_fp8_w8a8": True}, 0.06),
    ("fp8_token", {"use_fp8_w8a8": True, "per_channel_quant": True}, 0.06),
    ("fp8_block128", {"use_fp8_w8a8": True, "block_shape": [128, 128]}, 0.06),
    ("int8_token", {"use_int8_w8a8": True, "per_channel_quant": True}, 0.03),
    ("int8_block128", {"use_int8_w8a8": True, "block_shape": [128, 128]}, 0.05),
]


def fused_experts(x, w1, w2, topk_weights, topk_ids, **given):
    """With flat arguments, like the peer's `fused_experts_impl`."""
    names = "activation", "apply_router_weight_on_input", "no_combine"
    config = sglang.MoeRunnerConfig(inplace=False, **{n: given.pop(n) for n in names if n in given})
    return sglang.fused_experts(x, w1, w2, (topk_weights, topk_ids, None), config, **given)


def quantized_layer(stored, tokens=9):
    pair = [qgen.quantize(w, stored) for w in weights(4, 256, 128)]
    x, routes = normal(tokens, 256), routing(tokens, 4, 2)
    scales = [q.scale.flatten() if stored == "fp8_expert" else q.scale for q in pair]
    exact = each_choice(x, *map(qgen.dequantize, pair), *routes).sum(1)
    return (
        (x, *(q.codes for q in pair), *routes),
        dict(zip(("w1_scale", "w2_scale"), scales, strict=True)),
        exact,
    )


@pytest.mark.parametrize(("stored", "flags", "tolerance"), W8A8)
def test_w8a8(stored, flags, tolerance):
    arguments, scales, exact = quantized_layer(stored)
    assert 0.004 < error(fused_experts(*arguments, **flags, **scales), exact) < tolerance


@pytest.mark.gpu
@pytest.mark.parametrize(("stored", "flags", "_"), W8A8[:3])
def test_the_error_is_no_worse_than_sglangs(stored, flags, _):
    if (theirs := peers.sglang_experts()) is None:
        pytest.skip("needs sglang")
    (x, w1, w2, factors, ids), scales, exact = quantized_layer(stored, 300)
    ours, peer = (
        error(f(x, w1, w2, factors, ids.int(), **flags, **scales), exact) for f in (fused_experts, theirs)
    )
    assert ours <= 1.1 * peer


def test_the_benchmarks_layer_agrees_with_its_own_check():
    case = experts.Case(4, 256, 128, 2, *experts.LAYERS[0][4:], 20)
    pair, inputs = case.weights(DEVICE), case.inputs(DEVICE)
    found = experts.runners(case, *pair, with_peers=False)["qgen"](inputs)
    assert 0.01 < error(found, experts.exact(inputs, *pair)) < experts.TOLERANCE


def test_padding_static_scales_and_fullgraph():
    (x, w1, w2, *routes), scales, exact = quantized_layer("fp8_expert")
    scales |= {"a1_scale": torch.tensor(0.01, device=DEVICE), "a2_scale": torch.tensor([0.3], device=DEVICE)}

    def run(w1, w2):
        return fused_experts(x, w1, w2, *routes, use_fp8_w8a8=True, **scales)

    assert error(run(w1, w2), exact) < 0.06
    torch.compiler.reset()
    padded = [F.pad(w.view(torch.uint8), (0, 128)).view(w.dtype) for w in (w1, w2)]
    assert_same_bytes(torch.compile(run, fullgraph=True, backend="aot_eager")(*padded), run(w1, w2))


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_weight_only_groups(bits, has_zeros):
    given, decoded = {}, []
    for name, (n, k) in (("w1", (128, 96)), ("w2", (96, 64))):
        codes, zeros = (
            torch.randint(1 << bits, (3, n, w), dtype=torch.uint8, device=DEVICE) for w in (k, k // 32)
        )
        scale = (torch.rand(zeros.shape, device=DEVICE) / 4 / 2**bits).half()
        offsets = zeros.repeat_interleave(32, 2) if has_zeros else 1 << bits - 1
        decoded.append((codes.double() - offsets) * scale.repeat_interleave(32, 2))
        if bits == 4:
            codes, zeros = codes[..., ::2] | codes[..., 1::2] << 4, zeros[:, ::2] | zeros[:, 1::2] << 4
        given |= {name: codes, f"{name}_scale": scale, f"{name}_zp": zeros if has_zeros else None}
    x, (factors, ids) = normal(5, 96).half(), routing(5, 3, 2)
    given |= {f"use_int{bits}_w{bits}a16": True, "activation": "gelu", "block_shape": [0, 32]}
    found = fused_experts(x, topk_weights=factors, topk_ids=ids, **given)
    assert error(found, each_choice(x, *decoded, factors, ids, activation=F.gelu).sum(1)) < 1e-3


def test_int8_channels_and_plain_weights():
    arguments, scales, exact = quantized_layer("int8_token")
    flat = {name: scale.squeeze(2) for name, scale in scales.items()}
    assert error(fused_experts(*arguments, use_int8_w8a16=True, **flat), exact) < 6e-3
    x, w1, w2, *routes = arguments
    w1, w2 = (w1 * scales["w1_scale"]).bfloat16(), (w2 * scales["w2_scale"]).bfloat16()
    found = fused_experts(x, w1, w2, *routes, apply_router_weight_on_input=True, no_combine=True)
    assert error(found, each_choice(x, w1, w2, *routes, on_input=True)) < 6e-3


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({}, r"need one of the use_\* flags"),
        ({"use_int8_w8a8": True}, "per_channel_quant or a block_shape"),
        ({"use_fp8_w8a8": True, "use_int4_w4a16": True}, "exclude each other"),
        ({"use_fp8_w8a8": True}, "w1 and w1_scale"),
        ({"use_fp8_w8a8": True, "per_channel_quant": True, "w2_scale": None}, "w2_scale is missing"),
        ({"use_fp8_w8a8": True, "per_channel_quant": True, "a1_scale": torch.ones(1)}, "must be per tensor"),
        ({"activation": "relu"}, "activation must be one of"),
    ],
)
def test_mixes_that_make_no_sense(flags, words):
    arguments, scales, _ = quantized_layer("fp8_token")
    with pytest.raises(ValueError, match=words):
        fused_experts(*arguments, **scales | flags)
