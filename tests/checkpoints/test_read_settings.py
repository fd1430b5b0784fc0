"""Every setting and tensor that changes the result is used, or refused by name."""

import itertools
import json
from pathlib import Path

import pytest
import torch

import qgen
from qgen.checkpoints import CheckpointError, load
from tests.checkpoints.formats import E2M1, FP8, compressed, fp8, nvfp4, packed, written

DYNAMIC = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}


def test_overlapping_targets_resolve_as_in_compressed_tensors():
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    names, targets = ("down_proj", "up_proj", "out"), ("re:.*_proj", "re:.*down", "up_proj", "Linear")
    tensors = {name: each for module in names for name, each in fp8(module)[0].items()}
    for order in [*itertools.permutations(targets), (*targets, "re:.*_proj", "Linear")]:
        groups = (
            {"targets": [target], "input_activations": DYNAMIC | {"strategy": "group", "group_size": 2 << n}}
            for n, target in enumerate(order)
        )
        settings = compressed(*groups)
        model = torch.nn.ModuleDict({name: torch.nn.Linear(64, 8) for name in names})
        apply_quantization_config(model, QuantizationConfig.model_validate(settings), show_progress=False)
        found = load(written(tensors, settings))
        for name, layer in model.items():
            size = layer.quantization_scheme.input_activations.group_size
            assert found.activations(f"{name}.weight").scheme.name == f"fp8(level=group({size}))", order


@pytest.mark.parametrize(
    ("group", "more", "extras", "words"),
    [
        ({"output_activations": DYNAMIC}, {}, {}, "output_activations"),
        ({"weights": None, "input_activations": DYNAMIC}, {}, {}, "input_activations beside plain"),
        ({"input_activations": DYNAMIC | {"symmetric": False}}, {}, {}, "not symmetric"),
        ({"input_activations": DYNAMIC | {"scale_dtype": "torch.uint8"}}, {}, {}, "scale_dtype"),
        ({"weights": {"type": "float", "symmetric": False}}, {}, {}, "not symmetric"),
        ({"weights": {"type": "float", "actorder": "group"}}, {}, {}, "up.weight_g_idx is missing"),
        ({}, {"transform_config": {"config_groups": {}}}, {}, "transforms"),
        ({}, {"moe_sparsity_config": {"method": "prune"}}, {}, "moe_sparsity_config"),
        ({}, {}, {"up.weight_zero_point": torch.ones(1).to(FP8)}, "weight_zero_point is not zero"),
        ({}, {}, {"up.weight": torch.ones(8, 32)}, "up.weight is stored as F32"),
    ],
)
def test_what_is_not_applied_is_refused(group, more, extras, words):
    path = written(fp8("up")[0] | extras, compressed({"targets": ["Linear"]} | group, **more))
    with pytest.raises(CheckpointError, match=words):
        found = load(path)
        found["up.weight"], found.activations("up.weight")


def test_kv_scales_for_each_head():
    attention = {
        "targets": ["LlamaAttention"],
        "weights": None,
        "input_activations": {"strategy": "attn_head"},
    }
    settings, (tensors, values) = compressed(attention, {"targets": ["Linear"]}), fp8("a.q_proj")
    scale = torch.tensor([0.5, 0.25]).view(2, 1, 1)
    tensors |= {"a.k_scale": scale, "a.v_scale": 4 * scale, "a.q_scale": torch.ones(4, 1, 1)}
    found = load(written(tensors, settings))
    assert torch.equal(qgen.dequantize(found["a.q_proj.weight"]), values)
    assert [each.tolist() for each in found.kv_scales("sm90")["a"]] == [[0.5, 0.25], [2, 1]]
    assert found.kv_scales("gfx942")["a"].k_scale.tolist() == [1, 0.5]
    with pytest.raises(CheckpointError, match=r"a\.k_scale is NaN"):
        load(written(tensors | {"a.k_scale": torch.tensor([1, torch.nan])}, settings))


@pytest.mark.parametrize("scale", ["scale_weight", "scale", "SCB", "alpha", "weight_quantizer._amax"])
@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.int8, torch.uint8])
@pytest.mark.parametrize("settings", [None, {"quant_method": "fp8"}])
def test_codes_with_an_unknown_scale_are_refused(scale, dtype, settings):
    with pytest.raises(CheckpointError, match=r"layer\.up\.weight"):
        load(written(fp8("layer.up", scale, dtype)[0], settings))


@pytest.mark.parametrize(
    ("codes", "scale"),
    [("a.up.weight", "scales.a.up"), ("a.experts.w1", "a.experts.w1_scales"), ("w", "w_scale_factor")],
)
def test_an_unknown_scale_is_named_wherever_it_lies(codes, scale):
    with pytest.raises(CheckpointError, match=f"its scale may be {scale}"):
        load(written({codes: torch.ones(2, 2).to(FP8), scale: torch.ones(1)}, None))


def test_masks_tables_and_unscaled_fp8_are_plain():
    tensors = {"a.bias": torch.ones(1, 1, 4, 4, dtype=torch.uint8), "a.masked_bias": torch.tensor(-1e9)}
    tensors |= {
        "a.up.weight": torch.ones(2, 2).to(FP8),
        "a.up.bias": torch.ones(2),
        "a.norm.scale": torch.ones(2),
    }
    tensors |= {"a.routes": torch.ones(2, 2).int(), "a.empty": torch.ones(0, 2)}
    found = load(written(tensors, None))
    assert found.method is None and all(torch.equal(found[n].float(), x.float()) for n, x in tensors.items())


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (nvfp4, {"quant_algo": "W4A16_NVFP4"}),
        (nvfp4, {"quant_algo": "NVFP4", "config_groups": {"group_0": {"input_activations": None}}}),
        (fp8, {"quant_algo": "FP8_PB_WO"}),
        (fp8, {"quant_method": "fp8", "activation_scheme": "none"}),
        (fp8, compressed({"targets": ["Linear"]})),
    ],
)
def test_a_leftover_input_scale_quantizes_no_input(make, settings):
    tensors, values = make("up")
    found = load(written(tensors | {"up.input_scale": torch.tensor(0.5)}, settings))
    assert torch.equal(qgen.dequantize(found["up.weight"]), values) and found.activations("up.weight") is None


def test_a_layer_that_lacks_its_input_scale_is_named():
    tensors = nvfp4("up")[0] | nvfp4("down")[0] | {"up.input_scale": torch.tensor(0.5)}
    with pytest.raises(CheckpointError, match=r"down\.input_scale is missing"):
        load(written(tensors, {"quant_algo": "NVFP4"})).activations("down.weight")


def test_static_fp8_with_an_activation_scale():
    tensors = fp8("up", "weight_scale_inv")[0] | {"up.activation_scale": torch.tensor(3.0)}
    found = load(written(tensors, {"quant_method": "fp8", "activation_scheme": "static"}))
    assert found.activations("up.weight") == (qgen.scheme("fp8_tensor"), {"scale": 3})


def test_modelopt_mixed_precision():
    layers = {"q": fp8("q"), "mlp.experts.0.up": nvfp4("mlp.experts.0.up"), "down": nvfp4("down")}
    codes, exponents = torch.randn(8, 32).to(FP8), torch.randint(120, 130, (8, 1), dtype=torch.uint8)
    layers["o"] = {"o.weight": codes, "o.weight_scale": exponents}, codes.float() * 2 ** (exponents - 127.0)
    tensors = {name: each for own, _ in layers.values() for name, each in own.items()}
    tensors |= {f"{module}.input_scale": torch.tensor(0.5) for module in layers}
    algorithms = {"q": "FP8", "mlp.experts": "NVFP4", "down": "W4A16_NVFP4", "o": "MXFP8"}
    listed = {module: {"quant_algo": each} for module, each in algorithms.items()}
    settings = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}}
    found = load(written(tensors, settings, "hf_quant_config.json"))
    for (module, (_, values)), inputs in zip(
        layers.items(), ("fp8_tensor", "nvfp4", None, "mxfp8"), strict=True
    ):
        assert torch.equal(qgen.dequantize(found[f"{module}.weight"]), values)
        assert ((own := found.activations(f"{module}.weight")) and own.scheme.name) == inputs
    del listed["q"]
    Path("model/hf_quant_config.json").write_text(json.dumps(settings))
    with pytest.raises(CheckpointError, match=r"q\.weight is stored quantized, but"):
        load("model")


def test_gpt_oss_experts():
    codes, scales = torch.randint(16, (2, 6, 3, 32)), torch.randint(120, 130, (2, 6, 3))
    blocks = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
    tensors = {
        "e.down_proj_blocks": blocks,
        "e.down_proj_scales": scales.byte(),
        "e.down_proj_bias": torch.ones(2),
    }
    found = load(written(tensors, {"quant_method": "mxfp4"}))
    assert {name: found.transposed(name) for name in found} == {
        "e.down_proj": True,
        "e.down_proj_bias": False,
    }
    values = (E2M1[codes] * 2.0 ** (scales[..., None] - 127)).flatten(2)
    assert torch.equal(qgen.dequantize(found["e.down_proj"]), values)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("writer", [None, "gptqmodel:2.2.0", "gptqmodel:7.7.0"])
def test_gptq_v1_zero_points_of_every_value(bits, writer):
    top = (1 << bits) - 1
    codes, zeros = torch.randint(top + 1, (32, 128)), torch.randint(top + 1, (4, 32))
    zeros[0, ::3], zeros[1, :12], zeros[2, 5:] = 0, 0, top
    stored = packed(zeros - 1 & top, bits)
    if writer and bits != 3:
        stored = packed(zeros, bits) - packed(torch.ones_like(zeros), bits)
    elif writer == "gptqmodel:2.2.0":  # it takes the words of packed ones in the reverse order
        stored = packed(zeros, bits) - packed(torch.ones_like(zeros), bits).flip(1)
    tensors = {
        "up.qweight": packed(codes, bits).T,
        "up.qzeros": stored,
        "up.scales": torch.ones(4, 32).half(),
    }
    settings = {"quant_method": "gptq", "bits": bits, "group_size": 32, "sym": False}
    found = load(written(tensors, settings | {"meta": writer and {"quantizer": ["optimum:1.24.0", writer]}}))
    assert torch.equal(
        qgen.dequantize(found["up.weight"]), (codes - zeros.T.repeat_interleave(32, 1)).float()
    )
