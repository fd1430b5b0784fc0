"""Calibrating whole models: in memory, as they are converted, and as a mix of schemes."""

import contextlib
import copy
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import qgen
from qgen import converting, streaming
from qgen.checkpoints import load
from qgen.eval.quality import Judge, Trial
from qgen.models import blockwise, chain, mixing, sensitivity
from qgen.nn.structure import targets
from tests.checkpoints.models import MODELS, SMALL
from tests.cli.conftest import ROOT
from tests.support import assert_same_parts, error

TOKENS = torch.randint(96, (4, 1, 64), generator=torch.Generator().manual_seed(0))
TWO_BLOCKS = {"num_hidden_layers": 2}


@pytest.fixture(scope="module")
def llama(llama, tmp_path_factory):
    """Narrower, as the columns are rounded in turn."""
    path = shutil.copytree(llama, tmp_path_factory.mktemp("narrow") / "llama")
    config = hf.AutoConfig.from_pretrained(path, hidden_size=64, intermediate_size=64, head_dim=16)
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(path)
    return path


@pytest.fixture
def prose(folder):
    (path := folder / "prose.txt").write_text((ROOT / "examples" / "opticks.txt").read_text()[:1000])
    return ["--calibrate", str(path), "--context", "250", "--device", "cpu"]


def lively(model):
    torch.manual_seed(0)
    for each in model.eval().requires_grad_(False).parameters():
        if each.ndim > 1:
            each.normal_(0, 0.08)
    return model


class Watching(blockwise._InMemory):
    """Rounds nothing, and keeps the Hessians."""

    def round(self, hessians):
        self.found |= {name: own.sum for name, own in hessians.items()}
        return {name: blockwise.weight_named(self.model, name) for name in hessians}


def hessians_of(model, batches):
    blockwise.calibrate_blocks(
        model, batches, targets(model), rounder := Watching(model, None), lambda *_: None
    )
    return rounder.found


def test_each_block_sees_what_it_does_in_a_whole_forward():
    kinds = {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    }
    model = lively(hf.Gemma3ForCausalLM(hf.Gemma3TextConfig(**SMALL | kinds, head_dim=32, sliding_window=8)))
    found, expected = hessians_of(model, TOKENS), {}

    def add(name, x):
        expected[name] = expected.get(name, 0) + x[0].T @ x[0]

    for name in targets(model):
        model.get_submodule(name).register_forward_pre_hook(
            lambda _, x, name=name: add(f"{name}.weight", x[0])
        )
    for batch in TOKENS:
        model(batch)
    torch.testing.assert_close(found, expected)


def test_padding_does_not_count():
    model, short, long = lively(MODELS["llama"]()), TOKENS[0, :, :8], TOKENS[1]
    mask = torch.stack([torch.arange(64) < 8, torch.ones(64)]).long()
    batch = {"input_ids": torch.cat([TOKENS[0], long]), "attention_mask": mask}
    torch.testing.assert_close(hessians_of(model, [batch]), hessians_of(model, [short, long]))


def test_quantize_model_takes_any_module():
    model = lively(torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 64)))
    x = torch.randn(1024, 8) @ torch.randn(8, 64)
    nearest, rounded = (qgen.quantize_model(copy.deepcopy(model), "nf4", batches=b) for b in (None, [x]))
    assert error(rounded(x), model(x)) < 0.6 * error(nearest(x), model(x))


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        ("llama", "auto"),
        ("gpt2", "qgen"),
        ("pythia", "qgen"),
        ("mixtral", "auto"),
        ("gpt_oss", "qgen"),
        ("llama4", "auto"),
    ],
)
def test_convert_rounds_as_quantize_model_does(kind, format, command, prose, monkeypatch):
    monkeypatch.setattr("qgen.pretrained.windows", lambda *_: list(TOKENS))
    model = lively(MODELS[kind]())
    model.save_pretrained("source")
    command("convert", "source", "out", "--scheme", "int4_group128(size=32)", "--format", format, *prose)
    nearest, rounded = (
        qgen.quantize_model(copy.deepcopy(model), "int4_group128(size=32)", batches=b) for b in (None, TOKENS)
    )
    exact, *others = (m(TOKENS[:, 0]).logits for m in (model, nearest, rounded, qgen.load_model("out")))
    of_nearest, in_memory, converted = (error(each, exact) for each in others)
    assert in_memory < 0.8 * of_nearest and converted == pytest.approx(in_memory, rel=0.15)
    assert sorted(each.name for each in Path().glob(".*")) == []


def test_an_expert_that_meets_no_token():
    config = hf.MixtralConfig(**SMALL, num_local_experts=8, num_experts_per_tok=1)
    model = lively(hf.MixtralForCausalLM(config))
    exact = model(TOKENS[1]).logits
    with pytest.warns(UserWarning, match="matrices met no token"):
        qgen.quantize_model(model, "int8_token", batches=[TOKENS[0, :, :3]])
    assert error(model(TOKENS[1]).logits, exact) < 0.1


def interrupted_at(count, monkeypatch):
    """Gives the names of the weights that rounding has begun on."""
    real, names = converting._FromFiles._rounded, []

    def rounded(self, name, *rest):
        if names.append(name) or len(names) == count:
            raise OSError("interrupted")
        return real(self, name, *rest)

    monkeypatch.setattr(converting._FromFiles, "_rounded", rounded)
    return names


@pytest.mark.parametrize("changed", [None, "text", "scheme", "model"])
def test_an_interrupted_run_resumes_only_itself(changed, llama, command, prose, monkeypatch):
    source, names = shutil.copytree(llama, "source"), interrupted_at(9, monkeypatch)
    command("convert", source, "out", "--scheme", "nf4", *prose, status=1)
    assert not Path("out").exists()
    if changed == "text":
        Path(prose[1]).write_text("Another text, which is short.")
    if changed == "model":
        Path(source, "model.safetensors").touch()
    scheme = "gguf_q4_0" if changed == "scheme" else "nf4"
    command("convert", source, "out", "--scheme", scheme, *prose)
    assert len(names) - 9 == (14 if changed else 7)
    if not changed:
        command("convert", source, "whole", "--scheme", scheme, *prose)
        for name in names:
            assert_same_parts(load("out")[name], load("whole")[name])


@pytest.mark.parametrize("count", [14 + 9, 28 + 9], ids=["measuring", "rounding"])
def test_an_interrupted_mix_resumes(count, llama, command, prose, monkeypatch):
    options = ["--bits", "5", "--scheme", "nf4", "--scheme", "gguf_q8_0", *prose]
    said = command("convert", str(llama), "whole", *options).out
    names = interrupted_at(count, monkeypatch)
    command("convert", str(llama), "out", *options, status=1)
    assert command("convert", str(llama), "out", *options).out == said.replace("whole", "out")
    assert len(names) == 3 * 14 + 2
    for name in names:
        assert_same_parts(load("out")[name], load("whole")[name])


def test_an_interrupted_eval_resumes(llama, command, prose, folder, monkeypatch):
    monkeypatch.setenv("QGEN_CACHE_DIR", str(folder / "cache"))
    words = "eval", "nf4", "mxfp4", "--on", str(llama), "--text", prose[1], *prose, "--json"

    def figures():
        return [(s["kl_divergence"], s["nearest"]) for s in json.loads(command(*words).out)["schemes"]]

    whole, names = figures(), interrupted_at(14 + 9, monkeypatch)
    command(*words, status=1)
    assert figures() == whole and len(names) == 2 * 14 + 2
    assert not list((folder / "cache" / "calibrations").iterdir())


@pytest.mark.parametrize(
    "words",
    [
        "eval nf4 --on SOURCE --text TEXT --kv int8_token",
        "convert SOURCE out --bits 5 --scheme nf4 --scheme gguf_q8_0",
        "convert SOURCE out --scheme fp8_tensor --activations fp8_tensor --kv",
    ],
)
def test_one_block_is_held_at_a_time(words, llama, command, prose, monkeypatch):
    real, held = streaming.Streamed._value, set()

    def value(self, *arguments):
        blocks = self.model.model.layers
        held.add(sum(any(not each.is_meta for each in block.parameters()) for block in blocks))
        return real(self, *arguments)

    monkeypatch.setattr(streaming.Streamed, "_value", value)
    monkeypatch.delattr("qgen.pretrained.load_model")
    command(*({"SOURCE": str(llama), "TEXT": prose[1]}.get(w, w) for w in words.split()), *prose)
    assert held == {0, 1}


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_eval_by_blocks_agrees_with_the_whole_model(kind, command, prose, monkeypatch):
    monkeypatch.setattr("qgen.pretrained.windows", lambda *_: list(TOKENS))
    monkeypatch.setattr(chain, "CALLS_AT_ONCE", 3)
    monkeypatch.setattr("qgen.eval.quality.KEPT_BYTES", 30_000)  # one window
    (model := lively(MODELS[kind]())).save_pretrained("source")
    options = "--text", prose[1], "--kv", "fp8_token", "--activations", "int8_token", "--json", *prose
    found = json.loads(command("eval", "nf4", "--on", "source", *options).out)
    judge = Judge(model, TOKENS, qgen.scheme("int8_token"))
    assert found["unquantized_perplexity"] == pytest.approx(judge.judge(Trial()).perplexity)
    assert found["schemes"][0]["nearest"] == pytest.approx(vars(judge.judge(Trial(qgen.scheme("nf4")))))
    cached = judge.judge(Trial(kv=qgen.scheme("fp8_token")))
    assert found["kv"][0]["kl_divergence"] == pytest.approx(cached.kl_divergence)


def test_static_scales_by_blocks_are_those_of_the_whole_model(llama, command, prose):
    options = "--scheme", "fp8_tensor", "--activations", "fp8_tensor", "--kv", *prose
    command("convert", str(llama), "blocks", *options)
    command("convert", str(llama), "whole", *options, "--nearest")
    found, expected = (
        {n: x for n, x in load_file(f"{each}/model.safetensors").items() if "weight" not in n}
        for each in ("blocks", "whole")
    )
    assert len(expected) == 2 * (7 + 2)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_model_that_works_between_its_blocks_is_refused():
    model = lively(hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL | TWO_BLOCKS)))
    model.model.layers[1].register_forward_pre_hook(lambda _, given: (given[0] / 2, *given[1:]))
    with pytest.raises(ValueError, match=r"changes the input of model\.layers\.1"):
        qgen.quantize_model(model, "nf4", batches=TOKENS)


def test_a_model_that_hands_more_from_block_to_block_is_refused():
    """T5's first block makes the others' position bias."""
    model = lively(
        hf.T5EncoderModel(hf.T5Config(vocab_size=96, d_model=64, d_ff=64, num_layers=2, num_heads=1))
    )
    with pytest.raises(ValueError, match="more than their hidden states"):
        qgen.quantize_model(model, "nf4", batches=TOKENS)


def test_blocks_may_give_more_than_the_model_uses():
    """BLOOM's give their attention weights."""
    model = lively(hf.BloomForCausalLM(hf.BloomConfig(vocab_size=96, hidden_size=64, n_layer=2, n_head=2)))
    blocks, calls = chain.blocks_of(model, targets(model)), chain.calls_of(model, TOKENS[:1])
    [found] = chain.outputs(model, blocks, calls, lambda _: contextlib.nullcontext())
    assert len(blocks) == 2 and torch.equal(found.logits, model(TOKENS[0]).logits)


def test_the_damage_is_the_divergence_that_one_weight_causes():
    """OPT has weights before and after its blocks too. No token of these windows sees another."""
    config = hf.OPTConfig(**SMALL | TWO_BLOCKS, ffn_dim=128, word_embed_proj_dim=32)
    model, windows = lively(hf.OPTForCausalLM(config)), [TOKENS.view(-1, 1).repeat(8, 1)]
    ends = "project_in", "layers.0.fc2", "layers.1.fc1", "project_out"
    weights = {(name := f"model.decoder.{each}.weight"): model.get_parameter(name) for each in ends}
    changed = {name: weight + 0.002 * torch.randn_like(weight) for name, weight in weights.items()}
    chosen = {name.removesuffix(".weight"): ("weight",) for name in weights}
    found = sensitivity.measure(model, windows, chosen, [changed.get], lambda _: contextlib.nullcontext())
    exact = model.double()(windows[0]).logits.log_softmax(-1)
    for name, weight in changed.items():
        logits = torch.func.functional_call(model, {name: weight.double()}, windows[0]).logits
        divergence = (exact.exp() * (exact - logits.log_softmax(-1))).sum()
        # The estimate is from 2,048 sampled tokens.
        assert found[name, 0] == pytest.approx(divergence.item(), rel=0.15)


def in_two_ranks(*words):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command, env = [*torchrun, "--nproc-per-node=2", "-m", "qgen", *words], os.environ | {"PYTHONPATH": ROOT}
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, env=env).stdout


def test_ranks_share_the_text_of_an_eval(llama, command, prose):
    words = "eval", "nf4", "--on", str(llama), "--text", prose[1], *prose, "--json"
    alone, shared = (json.loads(each)["schemes"][0] for each in (command(*words).out, in_two_ranks(*words)))
    # The sums differ in their order, and so a few rows in their codes.
    assert shared["kl_divergence"] == pytest.approx(alone["kl_divergence"], rel=0.1)


def test_ranks_share_the_text(llama, command, prose):
    options = ["--scheme", "nf4", *prose]
    command("convert", str(llama), "alone", *options)
    in_two_ranks("convert", llama, "shared", *options)
    name = "model.layers.0.mlp.down_proj.weight"
    # The sums differ in their order, and so a few rows in their codes.
    assert (load("shared")[name].codes == load("alone")[name].codes).float().mean() > 0.97


def test_a_mix_fits_and_keeps_merged_layers_together(llama, command, prose):
    schemes = ["--scheme", "gguf_q4_0", "--scheme", "gguf_q8_0", "--scheme", "mxfp4"]
    assert (
        "smallest takes 4.250"
        in command("convert", str(llama), "out", "--bits", "4", *schemes, *prose, status=1).err
    )
    said = command("convert", str(llama), "out", "--bits", "5.5", *schemes, *prose).out
    found = {name: q for name, q in load("out").items() if isinstance(q, qgen.QuantizedTensor)}
    bits = 8 * sum(q.nbytes for q in found.values()) / sum(q.shape.numel() for q in found.values())
    assert 5.2 < bits <= 5.5 and f"takes {bits:.3f} bits" in said and "q_proj" in said
    assert len({q.scheme for q in found.values()}) > 1
    for layer, merged in itertools.product(
        "01", (("self_attn.q", "self_attn.k", "self_attn.v"), ("mlp.gate", "mlp.up"))
    ):
        assert len({found[f"model.layers.{layer}.{each}_proj.weight"].scheme for each in merged}) == 1
    exact = qgen.load_model(llama, dtype=torch.float32)(TOKENS[0]).logits
    assert (
        error(hf.AutoModelForCausalLM.from_pretrained("out", dtype=torch.float32)(TOKENS[0]).logits, exact)
        < 0.3
    )


def test_the_choice_is_the_best_of_all():
    chance = random.Random(0)
    sizes, damages = ([[chance.randint(1, 50) for _ in range(3)] for _ in range(6)] for _ in "sd")

    def total(table, choices):
        return sum(own[choice] for own, choice in zip(table, choices, strict=True))

    for room in (sum(map(min, sizes)), 101, 151, 1000):
        fitting = [each for each in itertools.product(range(3), repeat=6) if total(sizes, each) <= room]
        found = mixing.best([[2 * size for size in own] for own in sizes], damages, 2 * room + 1)
        assert tuple(found) in fitting
        assert total(damages, found) == min(total(damages, each) for each in fitting)


def test_eval_shows_both_kinds_of_rounding(llama, command, prose):
    words = "eval", "int4_group128", "--on", str(llama), "--text", prose[1], *prose
    [found] = json.loads(command(*words, "--json", "--plot", "both.png").out)["schemes"]
    assert found["kl_divergence"] < 0.5 * found["nearest"]["kl_divergence"]
    assert "KL, nearest" in command(*words).out and Path("both.png").exists()
