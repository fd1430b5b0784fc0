"""Calibrating whole models: in memory, as they are converted, and as a mix of schemes."""

import copy
import itertools
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

import qgen
from qgen import converting
from qgen.checkpoints import load
from qgen.models import blockwise, mixing
from qgen.nn.structure import targets
from tests.checkpoints.models import MODELS, SMALL
from tests.cli.conftest import ROOT
from tests.support import assert_same_parts, error

TOKENS = torch.randint(96, (4, 1, 64), generator=torch.Generator().manual_seed(0))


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


@pytest.mark.parametrize("changed", [None, "text", "scheme", "model"])
def test_an_interrupted_run_resumes_only_itself(changed, llama, command, prose, monkeypatch):
    source, real, names = "source", converting._FromFiles._rounded, []
    shutil.copytree(llama, source)

    def rounded(self, name, *rest):
        if names.append(name) or len(names) == 9:
            raise OSError("interrupted")
        return real(self, name, *rest)

    monkeypatch.setattr(converting._FromFiles, "_rounded", rounded)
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


def test_ranks_share_the_text(llama, command, prose, monkeypatch):
    options = ["--scheme", "nf4", *prose]
    command("convert", str(llama), "alone", *options)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, "--nproc-per-node=2", "-m", "qgen", "convert", llama, "shared", *options], check=True
    )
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
