"""`qgen convert`, with transformers and compressed-tensors as the judges."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import qgen
from qgen import slabs
from qgen.checkpoints import convert, load
from qgen.checkpoints.formats.write_compressed import form_of
from tests.cli.conftest import ROOT
from tests.support import assert_same_bytes, assert_same_parts, error

TOKENS = torch.tensor([[5, 9, 200, 31]])


def in_transformers(path):
    """The first call decompresses it."""
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
    assert not any(report.values()), report
    return model, model(TOKENS).logits.double()


def files(path):
    return {each.name: each.read_bytes() for each in Path(path).iterdir()}


@pytest.mark.parametrize(
    ("scheme", "activations", "tolerance"),
    [
        ("fp8_tensor", "fp8_tensor", 0.03),
        ("fp8_token", None, 0.03),
        ("fp8_block128", "fp8_group(size=64)", 0.03),
        ("int8_token", "int8_token_asym", 0.01),
        ("int8_token_asym", "int8_token", 0.01),
        ("int8_group128", None, 0.01),
        ("int4_group128", None, 0.13),
        ("int4_group128_asym", None, 0.11),
        ("affine_int(row, uint3)", None, 0.25),
        ("nvfp4_4over6", None, 0.1),
        ("ct_nvfp4", None, 0.1),
        ("mxfp4", None, 0.13),
        ("mxfp8", None, 0.04),
    ],
)
def test_transformers_loads_it_with_the_same_weights(llama, scheme, activations, tolerance):
    done = convert(
        llama, "out", scheme, activations=activations, skip=["layers.1.mlp.up_proj"], shard_bytes=200_000
    )
    assert (done.format, len(done.quantized)) == ("compressed-tensors", 13) and len(done.files) > 1
    (model, logits), ours, original = in_transformers("out"), load("out"), load(llama)
    for name, weight in ours.items():
        values = weight if isinstance(weight, torch.Tensor) else qgen.dequantize(weight, torch.bfloat16)
        assert torch.equal(model.get_parameter(name), values), name
        assert error(values, original[name].double()) <= tolerance * (name in done.quantized)
    assert error(qgen.load_model("out")(TOKENS).logits, logits) < (0.08 if activations else 0.02)


@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "W8A8", "W4A16_ASYM", "W3A16", "NVFP4A16"])
def test_what_compressed_tensors_writes_is_read_as_it_reads_it(preset):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = torch.nn.Sequential(torch.nn.Linear(256, 20, dtype=torch.bfloat16))
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}))
    for name, each in model[0].named_parameters():
        if name.startswith("weight_"):
            sizes = {"weight_zero_point": 3 * (preset == "W4A16_ASYM"), "weight_global_scale": 90}
            each.data = (
                torch.rand(each.shape).add(0.5) * sizes.get(name, 1 if "FP4" in preset else 0.01)
            ).to(each.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    Path("out").mkdir()
    save_file({name: each.contiguous() for name, each in model.state_dict().items()}, "out/model.safetensors")
    compressor.update_config("out")
    compressor.decompress_model(model)
    assert torch.equal(qgen.dequantize(load("out")["0.weight"]), model[0].weight.float())


def test_a_scheme_fits_by_what_it_computes():
    spec = qgen.parse_spec("scheme nearly extends fp8_token { decode = code * scale * 1.001 }")
    assert form_of(qgen.scheme("fp8_token")) and not form_of(spec["nearly"])
    assert not any(
        form_of(qgen.scheme(name)) for name in ("mxint8", "nf4", "gguf_q8_0", "fp8_e5m2_tensor", "fp8_column")
    )


def test_layers_that_engines_join_share_a_global_scale(llama):
    convert(llama, "out", "nvfp4")
    scales = {
        name: each.item() for name, each in load_file("out/model.safetensors").items() if "global" in name
    }
    assert (
        len(scales) == 14
        and len({scales[f"model.layers.0.self_attn.{n}_proj.weight_global_scale"] for n in "qkv"}) == 1
    )


def test_any_other_scheme_from_a_quantized_source(command, llama):
    command("convert", str(llama), "fp8", "--scheme", "fp8_token")
    said = command(
        "convert",
        "fp8",
        "own",
        "--scheme",
        "examples/fp5.qg",
        "--activations",
        "int8_token",
        "--skip",
        "o_proj",
    )
    assert "12 weights" in said.out and "qgen's own" in said.out
    before, after, name = load("fp8"), load("own"), "model.layers.0.self_attn.{}_proj.weight".format
    assert_same_parts(after[name("q")], qgen.requantize(before[name("q")], after[name("q")].scheme))
    assert_same_bytes(after[name("o")], qgen.dequantize(before[name("o")], torch.bfloat16))
    assert qgen.load_model("own").model.layers[0].mlp.up_proj.activations == qgen.scheme("int8_token")
    assert files("own")["tokenizer.json"] == files(llama)["tokenizer.json"]


@pytest.mark.parametrize(
    ("scheme", "field"), [("fp8_tensor", "scale"), ("nvfp4", "global_scale"), ("nf4", "scale")]
)
def test_calibrated_scales_are_saved(command, llama, text, scheme, field):
    inputs = "int8_tensor_asym" if scheme == "nf4" else scheme
    command(
        "convert",
        str(llama),
        "out",
        "--scheme",
        scheme,
        "--activations",
        inputs,
        "--calibrate",
        text,
        "--kv",
        "--nearest",
    )
    model, found = qgen.load_model(llama, dtype=torch.float32), load("out")
    output = model(torch.tensor([list(Path(text).read_bytes())]), output_hidden_states=True)
    x, cached = (
        model.model.layers[1].input_layernorm(output.hidden_states[1]),
        output.past_key_values.layers[1],
    )
    scale = found.activations("model.layers.1.self_attn.q_proj.weight").given[field]
    assert scale.item() == pytest.approx(qgen.quantize(x, inputs).parts[field].item(), rel=0.004)
    expected = [each.abs().max().item() / 448 for each in (cached.keys, cached.values)]
    assert list(found.kv_scales("sm90")["model.layers.1.self_attn"]) == pytest.approx(expected, rel=0.004)
    assert qgen.load_model("out")(TOKENS).logits.isfinite().all()
    if scheme != "nf4":
        assert (
            in_transformers("out")[0].model.layers[1].self_attn.k_scale
            == found["model.layers.1.self_attn.k_scale"]
        )


def test_an_fp16_model_with_a_zero_row(folder):
    save_file({"up.weight": torch.eye(4, 32).half() * torch.arange(4)[:, None]}, "model.safetensors")
    convert("model.safetensors", "out", "fp8_token")
    q = load("out")["up.weight"]
    assert q.scale.dtype == torch.float16 and qgen.dequantize(q).sum(1).tolist() == pytest.approx(
        range(4), rel=1e-3
    )


@pytest.mark.parametrize(
    "scheme",
    ["nvfp4_4over6", "int8_tensor_asym", "fp8_block(rows=3)", "fp8_column", "sglang_input_to_float8"],
)
def test_slabs_give_the_bytes_of_the_whole(scheme, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB", 200)
    x, scheme = torch.randn(20, 48).bfloat16() + 3, qgen.scheme(scheme)
    assert_same_parts(slabs.quantized(x, scheme), q := qgen.quantize(x, scheme))
    assert_same_parts(slabs.quantized(q, scheme), qgen.requantize(q, scheme))


@pytest.fixture
def source(folder):
    save_file({f"layers.{n}.weight": torch.randn(8, 64) for n in range(5)}, "source.safetensors")
    return "source.safetensors"


@pytest.mark.parametrize("dest", ["out", "out.safetensors"])
def test_nothing_is_overwritten_unasked_or_left_half_written(source, folder, dest):
    def interrupt(name, share):
        if name == "layers.3.weight":
            assert load(dest)["layers.0.weight"].variant.bits == 8
            raise KeyboardInterrupt

    convert(source, dest, "int8_token")
    before = set(folder.iterdir())
    with pytest.raises(FileExistsError):
        convert(source, dest, "nf4")
    with pytest.raises(KeyboardInterrupt):
        convert(source, dest, "nf4", overwrite=True, shard_bytes=1, advance=interrupt)
    assert set(folder.iterdir()) == before and load(dest)["layers.4.weight"].variant.bits == 8
    convert(source, dest, "nf4", overwrite=True)
    assert set(folder.iterdir()) == before and load(dest)["layers.4.weight"].variant.bits == 4


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([".", "--overwrite"], "holds the source"),
        (["examples", "--overwrite"], "no checkpoint in it"),
        (["out", "--skip", "layers.9"], "matches nothing"),
        (["out", "--skip", "layers"], "no weights to quantize"),
        (["out", "--scheme", "longlive_nvfp4", "--bits", "4", "--calibrate", "text.txt"], "decode-only"),
        (["out", "--scheme", "mxfp4"], "several --scheme need --bits"),
        (["out", "--bits", "4"], "--bits needs --calibrate"),
        (["out", "--format", "compressed-tensors"], "nothing like nf4"),
        (["out", "--kv"], "needs --calibrate"),
    ],
)
def test_refusals(command, source, words, message):
    assert message in command("convert", "--scheme", "nf4", source, *words, status=1).err
    assert not Path("out").exists() and Path("examples/my.yaml").exists()


def test_a_weight_with_nan_is_named(folder):
    save_file({"up.weight": torch.full((2, 64), torch.nan)}, "model.safetensors")
    with pytest.raises(ValueError, match=r"up\.weight holds NaN"):
        convert("model.safetensors", "out", "nf4")


def test_ranks_write_the_same_bytes_as_one_process(command, source, monkeypatch):
    options = ["--scheme", "nf4", "--shard-size", "0.6KB", "--device", "cpu"]
    command("convert", source, "alone", *options)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    subprocess.run([*torchrun, "-m", "qgen", "convert", source, "shared", *options], check=True, timeout=200)
    assert files("shared") == files("alone")
    assert len(set(json.loads(files("alone")["model.safetensors.index.json"])["weight_map"].values())) == 3
