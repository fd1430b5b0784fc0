"""What `load_model` and `from_pretrained` use, refuse and pass over."""

import copy
import io
import json
import subprocess
import sys

import pytest
import torch
import transformers as hf

import qgen
import qgen.plugins.transformers
from qgen.pretrained import read_text
from tests.plugins.tiny import IDS, build, decoded, error, logits, quantized, stored, write

ROUNDING = 1e-4
"""The same fp32 products, summed in another order."""
LAYER = "model.layers.0"


def saved(tmp_path, name="LlamaForCausalLM", **changes):
    (model := build(name, **changes)).save_pretrained(tmp_path / "source")
    return model, *stored(tmp_path / "source")


def own_format(folder, tensors, config):
    folder.mkdir()
    qgen.checkpoints.save(tensors, folder / "model.safetensors")
    config = config | {"quantization_config": {"quant_method": "qgen", "version": 1}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def converted(tmp_path, name="LlamaForCausalLM", scheme="int8_token", **options):
    kind = type(saved(tmp_path, name)[0])
    qgen.checkpoints.convert(tmp_path / "source", tmp_path / "converted", scheme, format="qgen", **options)
    return kind, tmp_path / "converted"


@pytest.mark.parametrize(
    "name",
    [f"{LAYER}.mlp.up_proj.pre_quant_scale", f"{LAYER}.mlp.up_proj.bias", "model.layers.1.mlp.x.weight"],
)
def test_a_tensor_with_no_place_is_named(tmp_path, name):
    _, tensors, config = saved(tmp_path)
    with pytest.raises(ValueError, match=name):
        qgen.load_model(write(tmp_path / "more", tensors | {name: torch.ones(128)}, config))


def test_harmless_extras_load(tmp_path):
    model, tensors, config = saved(tmp_path)
    tensors |= {f"{LAYER}.self_attn.{name}": torch.ones(1) for name in ("k_scale", "rotary_emb.inv_freq")}
    tensors |= {f"{LAYER}.mlp.up_proj.bias": torch.zeros(128), "mtp.fc.weight": torch.ones(4, 4)}
    assert torch.equal(logits(qgen.load_model(write(tmp_path / "more", tensors, config))), logits(model))


@pytest.mark.parametrize(
    "name",
    ["model.norm.weight", f"{LAYER}.self_attn.q_proj.weight", f"{LAYER}.mlp.experts.1.up_proj.weight"],
)
def test_a_missing_or_misshapen_tensor_is_named(tmp_path, name):
    _, tensors, config = saved(tmp_path, "Qwen3MoeForCausalLM")
    tensors = {n: qgen.quantize(x, "int8_token") if "_proj" in n else x for n, x in tensors.items()}
    with pytest.raises(ValueError, match=f"lacks {name}"):
        qgen.load_model(
            own_format(tmp_path / "less", {n: x for n, x in tensors.items() if n != name}, config)
        )
    short = torch.ones(3) if "norm" in name else qgen.quantize(torch.ones(8, 64), "int8_token")
    with pytest.raises(ValueError, match=name.split(".1.")[0]):
        qgen.load_model(own_format(tmp_path / "short", tensors | {name: short}, config))


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel", "Qwen3MoeForCausalLM"])
def test_transformers_without_qgen_refuses_its_format(tmp_path, name, monkeypatch):
    """It passes over an unknown method, and would leave the layers random."""
    kind, folder = converted(tmp_path, name, skip=["self_attn"] * ("Moe" in name))
    qgen.load_model(folder).save_pretrained(tmp_path / "again")
    monkeypatch.delitem(hf.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "qgen")
    for each in (folder, tmp_path / "again"):
        with pytest.raises(RuntimeError, match="above report"):
            kind.from_pretrained(each)


def test_codes_are_never_taken_for_values(tmp_path):
    model, tensors, config = saved(tmp_path)
    name = f"{LAYER}.mlp.up_proj.weight"
    folder = write(tmp_path / "codes", tensors | {name: tensors[name].to(torch.int8)}, config)
    with pytest.raises(ValueError, match=name):
        qgen.load_model(folder)
    with pytest.raises(ValueError, match=name):
        type(model).from_pretrained(folder, quantization_config=qgen.QgenConfig("nvfp4"))


@pytest.mark.parametrize(
    ("name", "act", "after"),
    [
        ("Starcoder2ForCausalLM", f"{LAYER}.mlp.act", f"{LAYER}.mlp.c_proj"),
        ("BloomForCausalLM", "transformer.h.0.mlp.gelu_impl", "transformer.h.0.mlp.dense_4h_to_h"),
    ],
)
def test_awq_activation_scales_are_used_and_saved(tmp_path, name, act, after):
    model, tensors, config = saved(tmp_path, name)
    scales = 2.0 ** torch.randint(-2, 3, tensors[f"{after}.weight"].shape[1:])
    q = qgen.quantize(tensors[f"{after}.weight"] * scales, "int8_token")
    model.get_submodule(after).weight.data = qgen.dequantize(q, torch.float32) / scales
    tensors |= {f"{act}.scales": scales, f"{after}.weight": q}
    qgen.load_model(own_format(tmp_path / "awq", tensors, config)).save_pretrained(tmp_path / "saved")
    assert error(logits(type(model).from_pretrained(tmp_path / "saved")), logits(model)) < ROUNDING


@pytest.mark.filterwarnings("error:.*runs unquantized")
@pytest.mark.parametrize("scheme", ["fp8_tensor", "fp8_block128", "int4_group128_asym", "gguf_q4_0", "mxfp4"])
def test_joined_experts_keep_their_values(tmp_path, scheme):
    kind, folder = converted(tmp_path, "Qwen3MoeForCausalLM", scheme)
    model, plain = qgen.load_model(folder), decoded(kind, folder, tmp_path / "decoded")
    for name, q in model.model.layers[0].mlp.experts.quantized_weights.items():
        assert torch.equal(
            qgen.dequantize(q, torch.float32), plain.get_parameter(f"{LAYER}.mlp.experts.{name}")
        )
    assert error(logits(model), logits(plain)) < ROUNDING


def test_experts_that_cannot_be_joined_are_decoded(tmp_path):
    model, tensors, config = saved(tmp_path, "Qwen3MoeForCausalLM")
    for name, scheme in (("0.up_proj", "nvfp4"), ("1.up_proj", "int8_token")):
        name = f"{LAYER}.mlp.experts.{name}.weight"
        tensors[name] = qgen.quantize(tensors[name], scheme)
    folder = own_format(tmp_path / "mixed", tensors, config)
    wanted = logits(decoded(type(model), folder, tmp_path / "decoded"))
    for load in (qgen.load_model, type(model).from_pretrained):
        with pytest.warns(UserWarning, match="gate_up_proj is decoded"):
            assert error(logits(load(folder)), wanted) < ROUNDING


@pytest.mark.filterwarnings("ignore:.*runs unquantized")
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "GptOssForCausalLM", "Qwen2ForCausalLM"])
def test_version_1_has_every_matrix_as_the_file_held_it(tmp_path, name):
    """Tied embeddings too, which no quantized layer holds."""
    model, tensors, config = saved(tmp_path, name)
    tensors = {n: qgen.quantize(x, "fp8_token") if x.ndim > 1 else x for n, x in tensors.items()}
    folder = own_format(tmp_path / "old", tensors, config)
    wanted = logits(decoded(type(model), folder, tmp_path / "decoded"))
    for load in (qgen.load_model, type(model).from_pretrained):
        assert error(logits(load(folder)), wanted) < ROUNDING


def test_a_quantized_head_parts_from_its_embedding(tmp_path):
    model = qgen.quantize_model(build("Qwen2ForCausalLM"), "nvfp4", include=["lm_head"])
    model.save_pretrained(tmp_path)
    for again in (qgen.load_model(tmp_path), type(model).from_pretrained(tmp_path)):
        assert "lm_head.weight" in quantized(again) and torch.equal(logits(again), logits(model))


def test_static_scales_survive_saving(tmp_path):
    model = build("MixtralForCausalLM")
    calibration = qgen.calibrate(model, [IDS], "fp8_tensor")
    qgen.quantize_model(model, "fp8_tensor", "fp8_tensor", calibration=calibration).save_pretrained(tmp_path)
    again = qgen.load_model(tmp_path)
    assert again.state_dict().keys() == model.state_dict().keys()
    assert torch.equal(logits(again), logits(model))


def test_a_users_spec_is_saved_as_data(tmp_path):
    model, *_ = saved(tmp_path)
    (tmp_path / "mine.qg").write_text(qgen.scheme("int8_token").text.replace("int8_token", "mine"))
    config = qgen.QgenConfig(qgen.load_spec(tmp_path / "mine.qg")["mine"], skip="*.down_proj")
    loaded = type(model).from_pretrained(tmp_path / "source", quantization_config=config)
    assert len(quantized(loaded)) == 6
    loaded.save_pretrained(tmp_path / "saved")
    (tmp_path / "mine.qg").unlink()
    assert str(tmp_path) not in (tmp_path / "saved" / "config.json").read_text()
    assert torch.equal(logits(qgen.load_model(tmp_path / "saved")), logits(loaded))


def test_a_pattern_that_matches_nothing_is_refused(tmp_path):
    model, *_ = saved(tmp_path)
    with pytest.raises(ValueError, match="dwn_proj"):
        config = qgen.QgenConfig("nvfp4", skip=["dwn_proj"])
        type(model).from_pretrained(tmp_path / "source", quantization_config=config)


def test_a_loaded_model_copies_casts_and_generates(tmp_path):
    _, folder = converted(tmp_path, "MixtralForCausalLM")
    hf.GenerationConfig(max_new_tokens=3, min_new_tokens=3).save_pretrained(folder)
    model, file = qgen.load_model(folder), io.BytesIO()
    assert model.generate(IDS).shape[1] == IDS.shape[1] + 3
    torch.save(model, file)
    for same in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(logits(same), logits(model))
    assert logits(model.half()).dtype == torch.float16
    assert logits(qgen.load_model(folder, dtype=torch.bfloat16)).dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel", "MixtralForCausalLM"])
def test_the_model_without_its_head_loads(tmp_path, name):
    _, folder = converted(tmp_path, name)
    (model := qgen.load_model(folder)).save_pretrained(tmp_path / "saved")
    for each in (folder, tmp_path / "saved"):
        bare = hf.AutoModel.from_pretrained(each)
        assert torch.equal(bare(IDS).last_hidden_state, model.base_model(IDS).last_hidden_state)


@pytest.mark.parametrize("on_the_fly", [False, True])
@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_a_device_map(tmp_path, on_the_fly, place):
    kind, folder = converted(tmp_path, "Qwen2MoeForCausalLM")
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    options = {"device_map": places | {"model.layers": place}, "offload_folder": tmp_path / "offload"}
    options |= {"quantization_config": qgen.QgenConfig("int8_token")} if on_the_fly else {}
    model = kind.from_pretrained(tmp_path / "source" if on_the_fly else folder, **options)
    assert torch.equal(logits(model), wanted := logits(qgen.load_model(folder)))
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(qgen.load_model(tmp_path / "saved")), wanted)


@pytest.mark.parametrize("name", ["GPTNeoXForCausalLM", "MixtralForCausalLM", "GPT2LMHeadModel"])
def test_quantize_model_takes_a_checkpoint_with_other_names(tmp_path, name):
    kind, folder = converted(tmp_path, name)
    wanted = qgen.load_model(folder)
    with torch.device("meta"):
        model = kind(wanted.config).eval()
    assert torch.equal(logits(qgen.quantize_model(model, qgen.checkpoints.load(folder))), logits(wanted))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_read_as_it_was_saved(tmp_path, encoding):
    (tmp_path / "text").write_bytes("café\r\n".encode(encoding))
    assert read_text(tmp_path / "text") == "café\n"


def test_qgen_alone_imports_no_transformers():
    subprocess.run(
        [sys.executable, "-c", "from qgen import *; import sys; assert 'transformers' not in sys.modules"],
        check=True,
    )
