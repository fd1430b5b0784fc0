"""Commands run in this process, in an empty folder that has the examples."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from qgen.cli import main

ROOT = Path(__file__).parents[2]


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("QGEN_DEBUG", raising=False)
    return tmp_path


@pytest.fixture
def command(capsys):
    def run(*words, status=0):
        outcome = Outcome(main(words), *capsys.readouterr())
        assert outcome.status == status, outcome
        return outcome

    return run


@pytest.fixture
def weights(folder):
    """The tensors of `model/model.safetensors`."""
    generator = torch.Generator().manual_seed(0)
    tensors = {
        "even": torch.randn(8, 256, generator=generator).bfloat16(),
        "spiky": torch.randn(2, 4, 256, generator=generator).pow(3).bfloat16(),
        "bias": torch.ones(8),
        "steps": torch.zeros(2, 2, dtype=torch.int64),
    }
    (folder / "model").mkdir()
    save_file(tensors, folder / "model" / "model.safetensors")
    return tensors
