"""Models whose structure their tensors' names do not tell, converted and then loaded by transformers."""

import json
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import qgen
from qgen.checkpoints import convert, load
from qgen.checkpoints.formats import native
from qgen.checkpoints.stored import metadata_of
from tests.checkpoints.models import MODELS
from tests.support import assert_same_bytes, assert_same_parts

IDS = torch.arange(5, 60, 7)[None]


def saved(kind, dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = MODELS[kind]().to(dtype).eval().requires_grad_(False)
    for each in model.parameters():
        if each.ndim > 1:
            each.normal_(0, 0.08)
    model.save_pretrained("source", **options)
    return model


def logits(model):
    if isinstance(model, hf.WhisperPreTrainedModel):
        return model(torch.ones(1, 8, 16), decoder_input_ids=IDS).logits.double()
    return model(IDS, use_cache=False).logits.double()


def distance(found, wanted):
    return ((found - wanted).norm() / wanted.norm()).item()


def reloaded(model, path="out"):
    found, report = type(model).from_pretrained(path, output_loading_info=True)
    assert not any(report.values()), report
    return found


def config_of(path):
    return json.loads(Path(path, "config.json").read_text())


def edit_config(**changes):
    Path("source/config.json").write_text(json.dumps(config_of("source") | changes))


@pytest.mark.parametrize(
    ("kind", "skip", "ignored"),
    [
        ("whisper", [], ["proj_out"]),
        ("pythia", [], ["embed_out", "lm_head"]),
        ("gemma3", ["vision_tower"], ["model.vision_tower.head.mlp.fc1", "vision_tower.head.mlp.fc1"]),
        ("mixtral", [], ["model.layers.0.block_sparse_moe.gate"]),
        ("llama4", [], ["model.layers.0.feed_forward.router"]),
        ("llama4", ["experts"], ["model.layers.0.feed_forward.experts.1.up_proj"]),
        ("gpt_oss", ["experts"], ["model.layers.0.mlp.router"]),
    ],
)
def test_plain_layers_are_ignored_by_their_names_in_the_model_and_the_file(kind, skip, ignored):
    model = saved(kind)
    assert convert("source", "out", "int8_token", skip=skip).format == "compressed-tensors"
    assert set(ignored) <= set(config_of("out")["quantization_config"]["ignore"])
    assert 0 < distance(logits(reloaded(model)), logits(model)) < 0.03


def test_a_base_model_loads_into_a_class_with_a_tied_head():
    model = saved("whisper")
    model.model.save_pretrained("base")
    convert("base", "out", "int8_token")
    assert 0 < distance(logits(reloaded(model)), logits(model)) < 0.03


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("scheme", ["fp8_tensor", "fp8_token", "int4_group128", "mxfp4"])
def test_experts_load_with_the_values_in_the_file(scheme, stacked):
    model = saved("qwen3_moe", torch.bfloat16, save_original_format=not stacked)
    assert len(convert("source", "out", scheme).quantized) == 4 + 6
    found, experts = load("out"), reloaded(model).model.layers[0].mlp.experts

    def stack(layer):
        names = (f"model.layers.0.mlp.experts.{n}.{layer}_proj.weight" for n in range(2))
        return torch.stack([qgen.dequantize(found[name], torch.bfloat16) for name in names])

    assert torch.equal(experts.gate_up_proj, torch.cat([stack("gate"), stack("up")], 1))
    assert torch.equal(experts.down_proj, stack("down"))
    assert distance(experts.gate_up_proj, model.model.layers[0].mlp.experts.gate_up_proj) < 0.15


@pytest.mark.parametrize("format", ["auto", "compressed-tensors"])
@pytest.mark.parametrize(
    ("kind", "scheme", "options"),
    [
        ("mixtral", "nvfp4", {}),
        ("mixtral", "mxfp8", {}),
        ("mixtral", "fp8_block128", {}),
        ("mixtral", "int4_group128_asym", {}),
        ("mixtral", "int8_token", {"activations": "int8_token"}),
        ("mixtral", "int4_group128", {"skip": "experts"}),
        ("mixtral", "fp8_token", {"skip": "experts.1"}),
        ("gpt_oss", "fp8_token", {}),
    ],
)
def test_experts_that_transformers_would_misread_are_refused(kind, scheme, options, format):
    saved(kind)
    with pytest.raises(ValueError, match=r"experts.*--format qgen"):
        convert("source", "out", scheme, format=format, **options)
    assert not Path("out").exists()


@pytest.mark.parametrize(("kind", "count"), [("gpt2", 4), ("gpt_oss", 2), ("llama4", 2), ("mixtral", 0)])
def test_weights_held_transposed_are_quantized_along_k_and_marked(kind, count):
    saved(kind)
    convert("source", "out", "int8_token", format="qgen")
    plain, found = load_file("source/model.safetensors"), load("out")
    marked = [name for name in found if found.transposed(name)]
    assert len(marked) == count and set(found) == set(plain)
    header = json.loads(metadata_of(Path("out/model.safetensors"))[native.KEY])
    assert header["version"] == config_of("out")["quantization_config"]["version"] == (2 if count else 1)
    for name in marked:
        assert_same_parts(found[name], qgen.quantize(plain[name].mT.contiguous(), "int8_token"))
    if marked:
        convert("out", "again", "nf4", skip=marked[:1])
        again = load("again")
        assert_same_bytes(again[marked[0]], qgen.dequantize(found[marked[0]]).mT.contiguous())
        assert_same_parts(again[marked[1]], qgen.requantize(found[marked[1]], "nf4"))
        assert again.transposed(marked[1]) and not again.transposed(marked[0])


def test_without_transformers_only_a_llama_layout_becomes_compressed_tensors(monkeypatch):
    model = saved("llama")
    Path("source").rename("llama")
    saved("whisper")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        convert("llama", "out", "int8_token")
        with pytest.raises(ValueError, match="needs transformers"):
            convert("source", "other", "int8_token")
        assert convert("source", "other", "int8_token", format="qgen").quantized
    assert 0 < distance(logits(reloaded(model)), logits(model)) < 0.03


def test_an_unknown_model_names_each_layer_that_is_quantized():
    model = saved("whisper")
    edit_config(model_type="someones_own")
    convert("source", "out", "int8_token")
    assert 0 < distance(logits(reloaded(model)), logits(model)) < 0.03


def test_experts_of_an_unknown_model_are_not_left_plain():
    save_file({"up.weight": torch.randn(8, 32), "mlp.experts.w": torch.randn(2, 8, 32)}, "bare.safetensors")
    with pytest.raises(ValueError, match=r"mlp\.experts\.w"):
        convert("bare.safetensors", "out", "fp8_token")
    assert "mlp.experts.w" in convert("bare.safetensors", "out", "fp8_token", format="qgen").quantized


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "mxfp8"])
def test_what_decodes_only_to_bf16_runs_from_another_dtype(scheme):
    model = saved("llama", torch.float16)
    convert("source", "out", scheme)
    found, wanted = load("out"), logits(model)
    assert distance(logits(reloaded(model)), wanted) < 0.35  # 4 bits, in a random model
    assert found.dtype == torch.float16
    convert("out", "again", "fp8_token")
    assert config_of("again")["dtype"] == "float16"


def test_static_scales_reach_renamed_layers_and_experts():
    model = saved("mixtral")
    scales = qgen.calibrate(model, [IDS], "fp8_tensor")
    convert("source", "out", "fp8_tensor", activations="fp8_tensor", calibration=scales)
    given = load("out").activations("model.layers.0.block_sparse_moe.experts.1.w2.weight").given
    assert given["scale"].item() == scales.inputs["model.layers.0.mlp.experts.down_proj"]["scale"].item()
