"""qgen's own files."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import qgen
from qgen.checkpoints import CheckpointError, load, save
from tests.cli.conftest import ROOT
from tests.support import assert_same_parts

SPEC = "scheme mine {\n dtype = uint2\n granularity = row\n store scale: f32\n decode = (code - 1) * scale\n}"


def version_1(spec=SPEC, **changes):
    own = {"scheme": 0, "shape": [1, 4], "scale_layout": "row_major", "arch": None, "reordered": False}
    header = {"version": 1, "schemes": [{"name": "mine", "spec": spec}], "tensors": {"w": own}} | changes
    tensors = {"w.codes": torch.tensor([[0b11100100]], dtype=torch.uint8), "w.scale": torch.tensor([[0.5]])}
    save_file(tensors, "old.safetensors", {"qgen": json.dumps(header)})
    return "old.safetensors"


def test_version_1_opens():
    assert qgen.dequantize(load(version_1())["w"]).tolist() == [[-0.5, 0, 0.5, 1]]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"version": 3}, "a later qgen wrote it"),
        ({"schemes": []}, "w: the file has no scheme 0"),
        (
            {"tensors": {"w": {"scheme": 0, "shape": [2, 4], "scale_layout": "row_major"}}},
            "w.codes has shape",
        ),
        ({"spec": SPEC.replace("code - 1", "__import__(code)")}, "w: .*__import__"),
    ],
)
def test_bad_metadata(changes, words):
    with pytest.raises(CheckpointError, match=words):
        load(version_1(**changes))


def test_a_description_stays_text():
    words = '"""\nopen("ran", "w")\n""" \\'
    scheme = load(version_1(SPEC.replace("{", "{\n" + json.dumps(words))))["w"].scheme
    assert scheme.description == words and not Path("ran").exists()


def test_every_kind_of_tensor_comes_back():
    x = torch.randn(2, 130, 96)
    tensors = {
        "swizzled": qgen.quantize(x, "nvfp4", scale_layout="swizzled_128x4"),
        "exponents": qgen.quantize(x[0], "fp8_group128_ue8m0", scale_layout="packed_ue8m0"),
        "fnuz": qgen.quantize(x, "fp8_group(size=48)", arch="gfx942"),
        "records": qgen.quantize(x[0, 0], "gguf_q5_0"),
        "empty": qgen.quantize(x[:0], "int8_tensor_asym"),
    }
    save(tensors | {"plain": x.mT, "tied": x}, "all.safetensors")
    found = load("all.safetensors")
    assert torch.equal(found["plain"].mT, found["tied"]) and len(found) == 7
    for name, q in tensors.items():
        assert (found[name].variant, found[name].shape, found[name].scale_layout) == (
            q.variant,
            q.shape,
            q.scale_layout,
        )
        assert_same_parts(found[name], q)
    with pytest.raises(FileExistsError):
        save(tensors, "all.safetensors")
    with pytest.raises(ValueError, match=r"two tensors would be stored as fnuz\.scale"):
        save(tensors | {"fnuz.scale": x}, "other.safetensors")


def test_a_file_and_a_pickle_open_where_the_spec_was_never_seen(folder, monkeypatch):
    q = qgen.quantize(torch.randn(4, 64), *qgen.load_spec("examples/fp5.qg").values())
    save({"q": q, "values": qgen.dequantize(q)}, "mine.safetensors")
    torch.save(qgen.QuantizedLinear(q), "layer.pt")
    code = """
import qgen, torch
found, layer = qgen.checkpoints.load("mine.safetensors"), torch.load("layer.pt", weights_only=False)
assert torch.equal(qgen.dequantize(found["q"]), found["values"])
assert torch.equal(layer(torch.eye(64)).T, found["values"])
"""
    monkeypatch.setenv("QGEN_CACHE_DIR", str(folder / "fresh"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    subprocess.run([sys.executable, "-c", code], check=True)
