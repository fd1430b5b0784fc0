"""The plug-in in an installed vLLM, against transformers on the dequantized weights."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

import qgen
from qgen.cli import main
from tests.plugins.engine import SETTINGS
from tests.processes import output, python
from tests.support import HAS_GPU

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

FP5 = str(Path(__file__).parents[2] / "examples" / "fp5.qg")
SIZES = {
    "vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "head_dim": 64,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256,
    "initializer_range": 0.05,
}  # fmt: skip
MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16, "shared_intermediate_size": 512}
CONFIGS = {
    "qwen3": transformers.Qwen3Config(**SIZES),
    "llama": transformers.LlamaConfig(**SIZES, attention_bias=True),
    # Every expert is chosen, since rounding may swap near ties, and that would hide any other error.
    "moe": transformers.Qwen3MoeConfig(
        **SIZES, num_experts=4, num_experts_per_tok=4, moe_intermediate_size=256
    ),
    "mamba": transformers.GraniteMoeHybridConfig(
        **SIZES, **MAMBA, layer_types=["mamba", "attention"], num_local_experts=0, num_experts_per_tok=0
    ),
}
COMPILED = {"enforce_eager": not HAS_GPU}
"""vLLM's default mode, where there is a GPU."""


def scheme_of(word):
    return qgen.load_spec(word)["fp5"] if word == FP5 else word


def plain(folder, kind, seed=0):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[kind], dtype=torch.bfloat16)
    for name, each in model.named_parameters():  # so that tensors differ in their scales
        if "proj" in name:
            each.data = each * (0.5 + torch.rand(())) if each.ndim > 1 else torch.randn_like(each) / 10
    model.save_pretrained(path := str(folder / f"{kind}-{seed}"))
    return path


def converted(source, word, **options):
    dest = f"{source}-{Path(word).stem}"
    qgen.checkpoints.convert(source, dest, scheme_of(word), format="qgen", **options)
    return dest


def start(module, **job):
    kept = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command, pipe = [sys.executable, "-m", f"tests.plugins.{module}", json.dumps(job)], subprocess.PIPE
    return subprocess.Popen(command, env=kept | SETTINGS, stdout=pipe, stderr=pipe, text=True)


def engines(*jobs):
    """Side by side."""
    return [json.loads(output(each).splitlines()[-1]) for each in [start("engine", **job) for job in jobs]]


def reference(source, quantized=None):
    """In fp32, from the checkpoint's dequantized tensors."""
    if quantized:
        found, copy = qgen.checkpoints.load(quantized), f"{quantized}-plain"
        values = {
            n: x if torch.is_tensor(x) else qgen.dequantize(x) for n, x in found.items() if "_scale" not in n
        }
        safetensors.torch.save_file(values, f"{shutil.copytree(source, copy)}/model.safetensors")
        source = copy
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


@torch.no_grad()
def error(scores, model, cache=dict):
    """The mean, over log-probabilities."""
    errors = []
    for tokens, found in scores:
        logits = model(torch.tensor([tokens]), **cache()).logits[0, :-1].log_softmax(1)
        errors.append(logits[range(len(found)), tokens[1:]] - torch.tensor(found))
    return torch.cat(errors).abs().mean().item()


@pytest.mark.parametrize(
    ("kind", "word"),
    [("qwen3", "int4_group128"), ("llama", FP5), ("moe", "nvfp4"), ("moe", FP5)],
    ids=lambda x: x[-13:],
)
def test_a_converted_model_and_new_weights(tmp_path, kind, word):
    """The new ones come plain, then quantized. With a GPU the engine sleeps before each."""
    sources = [plain(tmp_path, kind, seed) for seed in range(3)]
    stored = [converted(each, word, skip=["layers.1.self_attn.k_proj"]) for each in sources]
    job = {"model": stored[0], "reloads": [sources[1], stored[2]], "sleeps": HAS_GPU}
    own, ours = engines({"model": sources[0], **COMPILED} | unquantized(kind), job | COMPILED)
    bound = 2 * error(own["scores"][0], reference(sources[0]))
    errors = [error(*each) for each in zip(ours["scores"], map(reference, sources, stored), strict=True)]
    print(f"{kind}, {word}: {errors} against {bound / 2} in bf16")
    assert max(errors) <= bound < error(ours["scores"][0], reference(sources[0]))


def unquantized(kind):
    """vLLM's own experts need a GPU. Without one qgen's run, on the plain weights."""
    needs_ours = kind == "moe" and not HAS_GPU
    return {"hf_overrides": {"quantization_config": {"quant_method": "qgen"}}} if needs_ours else {}


def test_quantizing_as_it_loads_equals_converting(tmp_path):
    source, settings = plain(tmp_path, "moe"), {"qgen_weights": "fp8_token", "qgen_activations": "fp8_token"}
    online = {"quantization": "qgen", "additional_config": settings | {"qgen_skip": "o_proj"}}
    stored = converted(source, "fp8_token", activations="fp8_token", skip=["o_proj"])
    first, second = engines({"model": source, **online}, {"model": stored})
    assert first["scores"] == second["scores"]
    # FP8 inputs add about 2^-4 to each product, and the reference has none.
    assert error(first["scores"][0], reference(source, stored)) < 0.1


def test_a_mix_for_a_size(tmp_path, monkeypatch):
    source, stored = plain(tmp_path, "qwen3"), str(tmp_path / "mix")
    monkeypatch.setattr("qgen.pretrained.windows", lambda *_: list(torch.randint(512, (4, 1, 128))))
    schemes = [word for each in ("nf4", FP5, "gguf_q8_0") for word in ("--scheme", each)]
    assert main(["convert", source, stored, "--bits", "5.5", *schemes, "--calibrate", __file__]) == 0
    assert len({x.scheme for x in qgen.checkpoints.load(stored).values() if not torch.is_tensor(x)}) > 1
    own, ours = engines({"model": source, **COMPILED}, {"model": stored, **COMPILED})
    bound = 2 * error(own["scores"][0], reference(source))
    assert error(ours["scores"][0], reference(source, stored)) <= bound
    assert bound < error(ours["scores"][0], reference(source))


def test_a_cache(tmp_path):
    """With prefix caching and chunked prefill, and a checkpoint's scales through sleep and reload."""
    source = plain(tmp_path, "qwen3")
    stored = converted(source, "int8_token")
    for name in ("k_scale", "v_scale"):
        scales = {f"model.layers.{i}.self_attn.{name}": torch.tensor(0.015 + 0.003 * i) for i in range(2)}
        safetensors.torch.save_file(scales, f"{stored}/{name}.safetensors")
    Path(stored, "model.safetensors.index.json").unlink(missing_ok=True)

    def job(model, word, **more):
        return {"model": model, "kv_cache_dtype": "qgen", "additional_config": {"qgen_kv": word}} | more

    own, small, static = engines(
        {"model": source},
        job(source, "nvfp4", **COMPILED),
        job(stored, "int8_tensor", reloads=[stored], sleeps=HAS_GPU),
    )
    assert small["blocks"] == own["blocks"] * 256 // 80  # a head of 64 has 72 bytes, padded to 80
    model = reference(source)
    model.config.qgen_kv_scales = {str(i): [[1.0], [1.0]] for i in range(2)}

    def cache():
        return {"past_key_values": qgen.QuantizedCache("nvfp4", config=model.config)}

    # bf16's rounding moves some values to a neighbouring code, so part of the format's error remains.
    assert error(small["scores"][0], model, cache) < 0.7 * error(small["scores"][0], model)
    assert static["scores"][0] == static["scores"][1]
    assert error(static["scores"][0], reference(source, stored)) < 0.05


@pytest.mark.gpu
def test_a_3_bit_cache_beside_mamba_layers(tmp_path):
    (spec := tmp_path / "kv.qg").write_text("scheme three extends int4_row { dtype = int3 }")
    source = plain(tmp_path, "mamba")
    job = {"model": source, "enable_prefix_caching": False}
    own, small = engines(job, job | {"kv_cache_dtype": "qgen", "additional_config": {"qgen_kv": str(spec)}})
    model, other = reference(source), reference(plain(tmp_path, "mamba", 1))
    errors = [error(each["scores"][0], model) for each in (own, small)]
    print(f"mamba: {errors}")
    # Three bits cost some accuracy. Pages that overlapped a state would be as wrong as another model.
    assert errors[0] < errors[1] < error(small["scores"][0], other) / 4


@pytest.mark.gpu
def test_an_edited_spec_meets_no_stale_graph(tmp_path, monkeypatch):
    """Both engines have the same flags, so vLLM finds the first one's graphs for the second."""
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    source, spec = plain(tmp_path, "qwen3"), tmp_path / "mine.qg"
    job = {"model": source, "quantization": "qgen", "additional_config": {"qgen_weights": str(spec)}}
    spec.write_text("scheme mine extends int4_group128 {}")
    [first] = engines(job | COMPILED)
    spec.write_text("scheme mine extends nvfp4 {}")
    warm = start("engine", **job | COMPILED)
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cold"))
    [cold] = engines(job | COMPILED)
    assert json.loads(output(warm).splitlines()[-1])["scores"] == cold["scores"] != first["scores"]


def test_a_spawned_engine_knows_the_backend():
    first = """
        import pickle, qgen_vllm
        print(pickle.dumps(qgen_vllm.registered_backend()).hex())
    """
    pickled = bytes.fromhex(output(python(first)).split()[-1])
    assert output(python(f"import pickle; print(pickle.loads({pickled}).name)")).split()[-1] == "QGEN"


def test_each_rank_holds_its_slice(tmp_path):
    dense, sparse = (converted(plain(tmp_path, kind), "nvfp4") for kind in ("qwen3", "moe"))
    online = {"quantization": "qgen", "additional_config": {"qgen_weights": "nvfp4"}}
    lacking = shutil.copytree(dense, f"{dense}-lacking")
    whole = {n: x for n, x in qgen.checkpoints.load(dense).items() if "1.self_attn.v_proj" not in n}
    qgen.checkpoints.save(whole, f"{tmp_path}/less.safetensors")
    shutil.move(f"{tmp_path}/less.safetensors", next(Path(lacking).glob("*.safetensors")))
    jobs = [
        {"model": dense},
        {"model": str(tmp_path / "qwen3-0"), **online},
        {"model": sparse},
        {"model": sparse, "enable_expert_parallel": True},
        {"model": converted(str(tmp_path / "qwen3-0"), "int4_group128")},
        {"model": lacking},
        {"model": dense, "enable_lora": True},
        {"model": str(tmp_path / "moe-0"), "load_format": "dummy", **online},
    ]
    for each in [start("ranks", folder=str(tmp_path), rank=rank, ranks=4, jobs=jobs) for rank in range(4)]:
        output(each)

    def values(folder, name):
        return qgen.dequantize(qgen.checkpoints.load(folder)[f"model.layers.1.{name}_proj.weight"])

    for rank in range(4):
        stored, quantized, by_tensor, by_expert, *errors, random = torch.load(tmp_path / f"{rank}.pt")
        q, k, v, o = (values(dense, f"self_attn.{name}") for name in "qkvo")
        qkv = torch.cat([q.chunk(4)[rank], k.chunk(2)[rank // 2], v.chunk(2)[rank // 2]])
        assert torch.equal(stored["model.layers.1.self_attn.qkv_proj:from_0"], qkv)
        assert torch.equal(stored["model.layers.1.self_attn.o_proj:from_0"], o.chunk(4, 1)[rank])
        torch.testing.assert_close(quantized, stored, rtol=0, atol=0)
        gate, up, down = (
            torch.stack([values(sparse, f"mlp.experts.{i}.{name}") for i in range(4)])
            for name in ("gate", "up", "down")
        )
        w13, w2 = (f"model.layers.1.mlp.experts.routed_experts:{name}" for name in ("w13", "w2"))
        assert torch.equal(by_tensor[w13], torch.cat([gate.chunk(4, 1)[rank], up.chunk(4, 1)[rank]], 1))
        assert torch.equal(by_tensor[w2], down.chunk(4, 2)[rank])
        assert torch.equal(by_expert[w13], torch.cat([gate, up], 1)[rank : rank + 1])
        assert errors[0].startswith(
            "model.layers.0.self_attn.o_proj: 64 of its 256 columns would cut a block"
        )
        assert errors[0].endswith("size of 2 works here")
        assert errors[1].startswith("model.layers.1.self_attn.qkv_proj: the weights that were loaded lack 64")
        assert "LoRA" in errors[2]
        assert {n: x.shape for n, x in random.items()} == {n: x.shape for n, x in by_tensor.items()}
