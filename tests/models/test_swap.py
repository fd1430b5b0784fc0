"""Which layers `quantize_model` swaps, where they are held, and what it takes from a checkpoint."""

import copy

import pytest
import torch
from torch import nn

import qgen
from qgen.nn import structure
from tests.models.twins import IDS, error, logits, rounded, tiny, twin


def subclass(forward):
    return type("Layer", (nn.Linear,), {"forward": forward})(8, 4)


def test_a_subclass_is_linear_only_if_it_does_no_more():
    assert structure.is_linear(subclass(lambda self, x: x @ self.weight.T + self.bias))
    for forward in (
        lambda self, x: x @ self.weight.T,
        lambda self, x: (x @ self.weight.T + self.bias).clamp(max=1e9),
        lambda self, x: nn.Linear.forward(self, x.float()),
        lambda self, x: nn.Linear.forward(self, nn.functional.dropout(x, 0.1, self.training)),
        lambda self, x: (nn.Linear.forward(self, x), None),
        lambda self, x, lookup=False: nn.Linear.forward(self, x),
    ):
        assert not structure.is_linear(subclass(forward))
    assert not structure.is_linear(nn.utils.parametrizations.weight_norm(nn.Linear(8, 4)))


def test_falcons_layers_are_swapped():
    model = tiny("falcon", head_dim=None, num_key_value_heads=None)
    expected = twin(model, "int8_token", ("value.weight", "dense.weight", "4h.weight", "to_h.weight"))
    assert error(logits(qgen.quantize_model(model, "int8_token")), logits(expected)) < 1e-5


def test_heads_and_routers_are_known_whatever_their_names():
    block = nn.ModuleDict(
        {"experts": nn.ModuleList(nn.Linear(8, 8) for _ in range(3)), "pick": nn.Linear(8, 3)}
    )
    model = nn.ModuleDict(
        {"a": nn.Embedding(5, 8), "b": nn.Linear(8, 5), "c": nn.Linear(8, 5), "block": block}
    )
    model.b.weight, model.get_output_embeddings = model.a.weight, lambda: model.c
    assert list(structure.targets(model)) == [f"block.experts.{n}" for n in range(3)]
    assert {"b", "block.pick"} < set(structure.targets(model, include=["b", "pick"]))


def test_hooks_stay():
    model = nn.Sequential(nn.Linear(8, 4))
    handle = model[0].register_forward_hook(lambda module, x, y: y * 0)
    assert not qgen.quantize_model(model, "int8_token")(torch.ones(1, 8)).any()
    handle.remove()
    assert model(torch.ones(1, 8)).any()


@pytest.mark.parametrize("place", ["cpu", "disk"])
@torch.no_grad()
def test_an_offloaded_model(place, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = tiny("gpt_oss", num_local_experts=4, num_experts_per_tok=2)
    resident = copy.deepcopy(model)
    if place == "cpu":
        accelerate.cpu_offload(model, "cpu")
    else:
        accelerate.disk_offload(model, tmp_path, "cpu")
    for each in (model, resident):
        calibration = qgen.calibrate(each, [IDS], "int8_tensor")
        qgen.quantize_model(each, "int8_token", "int8_tensor", calibration=calibration)
    assert model.lm_head.weight.is_meta
    for _ in range(2):
        assert error(logits(model), logits(resident)) < 1e-6


def test_a_model_with_no_values_is_refused():
    with pytest.raises(ValueError, match="meta"):
        qgen.quantize_model(nn.Linear(8, 4, device="meta"), "int8_token")


def test_a_checkpoint_is_used_whole_or_refused(tmp_path):
    plain, x = nn.Sequential(nn.Linear(32, 8)), torch.randn(3, 32)
    tensors = {"0.weight": qgen.quantize(plain[0].weight.detach(), "nf4"), "0.bias": plain[0].bias.detach()}

    def load(name, tensors):
        qgen.checkpoints.save(tensors, path := tmp_path / f"{name}.safetensors")
        return qgen.quantize_model(copy.deepcopy(plain).to("meta"), qgen.checkpoints.load(path))

    assert error(load("whole", tensors)(x), x @ rounded(plain[0].weight, "nf4").T + plain[0].bias) < 1e-5
    with pytest.raises(ValueError, match=r"1\.scales"):
        load("more", tensors | {"1.scales": torch.ones(8)})
    with pytest.raises(ValueError, match=r"0\.weight"):
        load("codes", tensors | {"0.weight": torch.ones(8, 32).to(torch.float8_e4m3fn)})
