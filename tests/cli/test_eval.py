"""`qgen eval`, and the places that weights come from."""

import json
import math
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import save_file

import qgen
from tests.checkpoints.formats import fp8, nvfp4, written


def figures(command, model, scheme="int8_group128"):
    return json.loads(command("eval", scheme, "--on", model, "--json").out)


def shard(weights, folder):
    Path(folder).mkdir()
    for name, tensor in weights.items():
        save_file({name: tensor}, f"{folder}/{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in weights}}
    Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))


def test_the_figures(command, weights):
    def sqnr(*names):
        x = torch.cat([weights[name].view(-1, 256) for name in names])
        error = qgen.dequantize(qgen.quantize(x, "int8_group128")).double() - x.double()
        return pytest.approx(10 * math.log10(x.double().square().sum() / error.square().sum()))

    result = figures(command, "model")
    [score] = result["schemes"]
    assert (score["bits_per_value"], score["sqnr_db"]) == (8.25, sqnr("even", "spiky"))
    assert (score["worst_tensor"]["name"], score["worst_tensor"]["sqnr_db"]) == ("spiky", sqnr("spiky"))
    assert score["gigabytes_per_second"] > 0
    assert result["skipped_tensors"] == {"bias": "fewer than 2 dimensions", "steps": "dtype I64"}


def test_the_table_has_a_row_for_each_scheme_that_can_quantize(command, weights):
    outcome = command(
        "eval", "fp8_group128", "examples/my.yaml", "longlive_nvfp4", "--on", "model/model.safetensors"
    )
    rows = [line.split()[:2] for line in outcome.out.splitlines()]
    assert ["fp8_group128", "8.250"] in rows and ["my_fp8", "8.500"] in rows
    assert "cannot evaluate longlive_nvfp4" in outcome.err


def test_a_scheme_that_gives_nan_is_reported_in_valid_json(command):
    save_file({"zeros": torch.zeros(2, 32)}, "zeros.safetensors")
    [broken] = figures(command, "zeros.safetensors", "examples/fp5_draft.qg")["schemes"]
    [exact] = figures(command, "zeros.safetensors")["schemes"]
    assert (broken["sqnr_db"], broken["finite"], exact["sqnr_db"], exact["exact"]) == (
        None,
        False,
        None,
        True,
    )


def test_a_sharded_model_from_a_folder_and_from_the_hub(command, weights, monkeypatch):
    def download(model, name):
        assert model == "someone/sharded"
        if not Path("shards", name).exists():
            raise EntryNotFoundError(name)
        return f"shards/{name}"

    shard(weights, "shards")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    found = {
        figures(command, model)["schemes"][0]["sqnr_db"] for model in ("model", "shards", "someone/sharded")
    }
    assert len(found) == 1


def test_a_hub_that_fails(command, monkeypatch):
    def download(model, name):
        raise RuntimeError("no route to the hub")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert "did not give it: no route" in command("eval", "nf4", "--on", "someone/model", status=1).err


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ("[]", "is not an index"),
        ('{"weight_map": {"a": "../model/model.safetensors"}}', "outside its folder"),
        ('{"weight_map": {"a": "gone.safetensors"}}', "gone.safetensors: No such file"),
        ('{"weight_map": {"a": "bias.safetensors"}}', "a is in the index of shards, but in none"),
        ('{"weight_map": {"bias": "bias.safetensors"}}', "has no weights to quantize"),
    ],
)
def test_a_bad_index(command, weights, index, message):
    shard(weights, "shards")
    Path("shards/model.safetensors.index.json").write_text(index)
    assert message in command("eval", "nf4", "--on", "shards", status=1).err


@pytest.mark.parametrize(("make", "algorithm"), [(fp8, "FP8"), (nvfp4, "NVFP4")])
def test_a_quantized_model_is_measured_by_its_weights(command, make, algorithm):
    tensors, values = make("up")
    save_file({"up.weight": values}, "values.safetensors")
    written(tensors | {"a.k_scale": torch.ones(1, 1, 1)}, {"quant_algo": algorithm})
    found, wanted = (figures(command, model, "nf4") for model in ("model", "values.safetensors"))
    assert [each["name"] for each in found["schemes"][0]["tensors"]] == ["up.weight"]
    assert found["schemes"][0]["sqnr_db"] == wanted["schemes"][0]["sqnr_db"]
    assert (found["quantized_as"], wanted["quantized_as"]) == ("modelopt", None)


def test_the_parts_of_a_pipeline_may_share_names(command):
    for part in ("encoder", "decoder"):
        Path("pipeline", part).mkdir(parents=True)
        save_file({"up.weight": torch.ones(2, 32)}, f"pipeline/{part}/model.safetensors")
    assert len(figures(command, "pipeline")["schemes"][0]["tensors"]) == 2
