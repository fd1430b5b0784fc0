"""Shards, links and headers."""

import json
import struct
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import qgen
from qgen.checkpoints import CheckpointError, load, stored
from tests.checkpoints.formats import compressed, fp8, gguf_header, written

F32, Q8_0 = 0, 8


def sharded(*names):
    Path("model").mkdir()
    for n, name in enumerate(names):
        save_file({f"layer{n}.weight": torch.ones(2, 32)}, f"model/{name}.safetensors")
    return "model"


def indexed(*names):
    places = {f"layer{n}.weight": f"{name}.safetensors" for n, name in enumerate(names)}
    Path(sharded(*names), "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return "model"


@pytest.mark.parametrize("form", ["model-{:05}-of-00003", "model-{:05}-of-000003", "part_{}_of_3"])
@pytest.mark.parametrize(("first", "missing"), [(1, 1), (1, 2), (1, 3), (0, 1)])
def test_a_missing_shard_with_no_index(form, first, missing):
    assert len(load(sharded(*(form.format(n) for n in range(first, first + 3))))) == 3
    Path("model", gone := f"{form.format(missing)}.safetensors").unlink()
    with pytest.raises(CheckpointError, match=f"{gone} is missing"):
        load("model")


@pytest.mark.parametrize(("make", "name"), [(sharded, "model-00001-of-00002"), (indexed, "layers")])
def test_one_shard_is_no_model(make, name, command):
    path = f"{make(name, 'other')}/{name}.safetensors"
    for words in (("eval", "nf4", "--on", path), ("convert", path, "out", "--scheme", "nf4")):
        assert "only one shard" in command(*words, status=1).err
    assert not Path("out").exists()


def test_a_sole_shard_is_a_model():
    assert len(load(f"{sharded('model-00001-of-00001')}/model-00001-of-00001.safetensors")) == 1


def test_an_index_may_add_to_the_usual_file():
    assert len(load(indexed("model", "vision"))) == 2


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "model.safetensors.index.json"])
def test_a_broken_link_is_named(name):
    Path(sharded("weights"), name).symlink_to("gone")
    with pytest.raises(CheckpointError, match=f"{name} is a link to gone"):
        load("model")


def test_the_listing_has_subfolders_and_broken_links():
    for name in ("model/pooling/config.json", "model/.git/HEAD", "elsewhere/vocab.txt"):
        Path(name).parent.mkdir(parents=True)
        Path(name).touch()
    for name, target in {
        "up": "..",
        "pooling/round": ".",
        "tokenizer": "../elsewhere",
        "lost": "gone",
    }.items():
        Path("model", name).symlink_to(target)
    source = load(written({"x": torch.ones(1)}, None)).source
    assert source.listing() == ["lost", "model.safetensors", "pooling/config.json", "tokenizer/vocab.txt"]
    with pytest.raises(CheckpointError, match="lost is a link"):
        source.find("lost")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(encoding):
    Path(sharded("model"), "config.json").write_text('{"name": "é"}', encoding)
    assert load("model").config == {"name": "é"}


def test_a_file_that_changed_is_not_misread():
    found = load(written({"x": torch.ones(4)}, None))
    written({"a longer name": torch.zeros(4), "x": torch.ones(4)}, None)
    with pytest.raises(CheckpointError, match="has changed"):
        found["x"]


def test_work_grows_as_the_weights_do(monkeypatch):
    """Counts the headers that are parsed, and the lines of the readers that run."""
    parsed, folder = [], str(Path(stored.__file__).parent)
    for name in ("safe_open", "_header"):
        real = getattr(stored, name)
        monkeypatch.setattr(stored, name, lambda *a, real=real, **k: parsed.append(1) or real(*a, **k))

    def work(count):
        modules, lines, before = [f"layers.{n}.up" for n in range(count)], [], sys.gettrace()
        tensors = {name: each for module in modules for name, each in fp8(module)[0].items()}
        path = written(tensors, compressed({"targets": modules}))

        def trace(frame, event, argument):
            return (lines.append(1) or trace) if frame.f_code.co_filename.startswith(folder) else None

        parsed.clear()
        sys.settrace(trace)
        try:
            assert len(dict(load(path))) == count
        finally:
            sys.settrace(before)
        return len(parsed), len(lines)

    (few_parsed, few_lines), (many_parsed, many_lines) = work(20), work(80)
    assert 0 < few_parsed == many_parsed and 0 < many_lines <= 4 * few_lines


def gguf_file(tensors, data, alignment=32, gap=0):
    header = gguf_header(tensors, alignment)
    with open("model.gguf", "wb") as stream:
        stream.write(header)
        stream.seek(-len(header) % alignment + gap, 1)
        stream.write(data)
    return Path("model.gguf")


def test_a_gguf_file_over_4_gib_that_states_its_alignment():
    """The large tensor is a hole in the file, which takes no room."""
    tensors = [("large", (1 << 15, 1 << 15), F32, 0), ("last", (2,), F32, 1 << 32)]
    path = gguf_file(tensors, struct.pack("<2f", 1.5, -2), alignment=64, gap=1 << 32)
    found = load(path)
    assert found.meta("large").shape == (1 << 15, 1 << 15) and found["last"].tolist() == [1.5, -2]
    path.unlink()


def test_a_newer_gguf_type_fails_only_when_read():
    found = load(
        gguf_file([("new", (2, 64), 200, 0), ("old", (1,), F32, 64)], bytes(64) + struct.pack("<f", 3))
    )
    assert found["old"].item() == 3 and found.meta("new").shape == (2, 64)
    with pytest.raises(CheckpointError, match="new: its type, number 200, has no spec"):
        found["new"]


def test_any_wrong_bit_in_a_gguf_header():
    """The format has no checksum, so a name, a value or a type of the same size may change unseen."""
    tensors = [("a", (2, 32), Q8_0, 0), ("b", (2, 16), F32, 96)]
    path = gguf_file(tensors, bytes(range(1, 69)) + bytes(28) + bytes(range(1, 129)))

    def contents():
        found = (x.codes if isinstance(x, qgen.QuantizedTensor) else x for x in load(path).values())
        return sorted((list(x.shape), x.view(torch.uint8).tolist()) for x in found)

    whole, right, refused = path.read_bytes(), contents(), 0
    for bit in range(bits := 8 * len(gguf_header(tensors))):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        try:
            assert contents() == right, bit
        except CheckpointError as error:
            assert "model.gguf" in str(error) or "has no spec" in str(error)
            refused += 1
    assert refused > bits / 2
