"""What `convert` and `save` replace, copy and clear away."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from qgen.checkpoints import companions, convert, load, save
from qgen.checkpoints.ownership import MANIFEST
from tests.cli.conftest import ROOT


def put(name, text="text"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def tree(path="."):
    return {p.relative_to(path).as_posix(): p.read_bytes() for p in Path(path).rglob("*") if p.is_file()}


def drafts():
    return list(Path().glob(".*.partial-*"))


@pytest.fixture(autouse=True)
def source(folder):
    put("source/config.json", '{"hidden_size": 64}')
    put("source/tokenizer.json")
    save_file({f"layers.{n}.weight": torch.randn(8, 64) for n in range(3)}, "source/model.safetensors")


@pytest.mark.parametrize(
    "dest",
    ["notes.txt", "source/config.json", "source", "theirs", "theirs/model.safetensors", "models", "out"],
)
def test_what_qgen_did_not_write_is_never_replaced(dest):
    put("notes.txt")
    put("theirs/config.json", '{"quantization_config": {"quant_method": "compressed-tensors"}}')
    save_file({"w": torch.ones(2)}, "theirs/model.safetensors")
    convert("source", "models/one.safetensors", "nf4")
    convert("source", "out", "nf4")
    put("out/runs/results.csv")
    before = tree()
    with pytest.raises((FileExistsError, ValueError), match="overwritten"):
        convert("source", dest, "fp8_token", overwrite=True)
    assert tree() == before


def test_an_edited_file_is_named():
    convert("source", "out", "nf4")
    put("out/tokenizer.json", "mine")
    with pytest.raises(FileExistsError, match=r"tokenizer\.json"):
        convert("source", "out", "nf4", overwrite=True)


def test_a_file_added_during_the_run_is_kept():
    convert("source", "out", "nf4")
    with pytest.raises(FileExistsError, match=r"late\.txt"):
        convert("source", "out", "nf4", overwrite=True, advance=lambda *_: put("out/late.txt"))
    assert Path("out/late.txt").exists() and not drafts()


@pytest.mark.parametrize("scheme", ["nf4", "fp8_token"])
@pytest.mark.parametrize("listed", [True, False])
def test_an_earlier_result_is_replaced_whole(scheme, listed):
    convert("source", "out", scheme, shard_bytes=1)
    if not listed:
        Path("out", MANIFEST).unlink()
    convert("source", "out", "int8_token", overwrite=True)
    assert set(tree("out")) == {MANIFEST, "config.json", "model.safetensors", "tokenizer.json"}


def test_save_replaces_only_its_own_files():
    save({"w": torch.ones(2)}, "mine.safetensors")
    save({"w": torch.zeros(2)}, "mine.safetensors", overwrite=True)
    assert load("mine.safetensors")["w"].tolist() == [0, 0]
    for name in ("source/model.safetensors", "source/config.json"):
        with pytest.raises(FileExistsError, match="did not write"):
            save({"w": torch.ones(2)}, name, overwrite=True)


def test_companions_are_copied_and_other_weights_are_not(monkeypatch):
    monkeypatch.setattr(companions, "MOST_BYTES", 100)
    kept = [
        "1_Pooling/config.json",
        "2_Dense/config.json",
        "2_Dense/pytorch_model.bin",
        "templates/tools.jinja",
    ]
    kept += ["source.spm", "voices.pt"]
    left = [
        "pytorch_model.bin",
        "onnx/model.onnx",
        "onnx/config.json",
        "original/consolidated.00.pth",
        ".git/HEAD",
    ]
    for name in (*kept, *left):
        put(f"source/{name}")
    put("source/modules.json", json.dumps([{"path": ""}, {"path": "2_Dense"}]))
    put("source/corpus.txt", "x" * 101)
    convert("source", "source/earlier", "nf4")
    assert "corpus.txt" in convert("source", "out", "fp8_token").notes[0]
    assert set(tree("out")) == {
        MANIFEST,
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "modules.json",
        *kept,
    }


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "templates/tools.jinja"])
def test_a_dangling_companion_is_named(name):
    put(link := Path("source", name))
    link.unlink()
    link.symlink_to("gone")
    with pytest.raises(ValueError, match=link.name):
        convert("source", "out", "nf4")
    assert not Path("out").exists()


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_live_draft_stays_and_a_killed_one_is_cleared(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    code = """
import qgen
def pause(name, share):
    name == "layers.2.weight" and input("waiting\\n")
qgen.checkpoints.convert("source", "killed", "nf4", shard_bytes=1, advance=pause)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"waiting\n"
        convert("source", "first", "nf4")
        [draft] = drafts()
        assert len(list(draft.rglob("*.safetensors"))) == 2
        run.send_signal(signal.SIGKILL)
        run.wait()
    convert("source", "second", "nf4")
    assert not drafts()


def test_a_run_killed_between_its_two_moves_loses_nothing():
    for name in ("started", "new/config.json"):
        put(f".out.partial-abcd1234/{name}")
    convert("source", "elsewhere/out", "nf4")
    before = tree("elsewhere/out")
    Path("elsewhere/out").rename(".out.partial-abcd1234/old")
    with pytest.raises(FileExistsError):
        convert("source", "out", "fp8_token")
    assert tree("out") == before and not drafts()


def test_a_draft_with_no_lock_goes_only_when_it_is_old():
    for name in (".a.partial-abcd1234/new", ".b.partial-abcd1234/new", ".c.partial-abcd1234/notes.txt"):
        put(name)
        if not name.startswith(".a"):
            for path in (name, Path(name).parent):
                os.utime(path, (0, 0))
    convert("source", "out", "nf4")
    assert sorted(each.name[1] for each in drafts()) == ["a", "c"]
