"""Experts in 3-D parameters, against transformers' own arithmetic on the rounded weights."""

import copy
import pickle

import pytest
import torch

import qgen
from qgen.eval.quality import Judge, Trial
from qgen.nn import experts, structure
from qgen.nn.experts import QuantizedExperts
from tests.models.twins import IDS, error, logits, rounded, tiny, twin

FOUR = {"num_local_experts": 4, "num_experts_per_tok": 2}
STACKS = ("experts.gate_up_proj", "experts.up_proj", "experts.down_proj")
MODELS = {
    "mixtral": (FOUR, ()),
    "qwen2_moe": ({"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
                   "shared_expert_intermediate_size": 32}, ()),
    "gpt_oss": (FOUR, STACKS),
    "llama4_text": ({**FOUR, "intermediate_size_mlp": 32}, STACKS),
}  # fmt: skip


def pair(kind, scheme="int8_token"):
    settings, transposed = MODELS[kind]
    plain = tiny(kind, **settings)
    return plain, twin(plain, scheme, ("_proj.weight", *STACKS), transposed)


def experts_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


@pytest.mark.parametrize("kind", MODELS)
def test_logits_and_gradients(kind, monkeypatch):
    (model, expected), calls = pair(kind), []
    monkeypatch.setattr(experts, "moe", lambda *a, **k: calls.append(1) or qgen.moe(*a, **k))
    layer = experts_of(qgen.quantize_model(model, "int8_token"))
    assert isinstance(layer, QuantizedExperts) and torch.equal(
        layer.down_proj, experts_of(expected).down_proj
    )
    with torch.no_grad():
        assert error(logits(model), logits(expected)) < 1e-5
    assert bool(calls) == (kind in ("mixtral", "qwen2_moe"))
    for each in (model, expected):
        logits(each).square().sum().backward()
    for name, parameter in model.named_parameters():
        assert error(parameter.grad, expected.get_parameter(name).grad) < 1e-4, name


def custom(**kind):
    from transformers.integrations.moe import use_experts_implementation

    @use_experts_implementation(**kind)
    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn, self.norm = 4, torch.nn.Mish(), torch.nn.LayerNorm(32)
            first = ("gate_up_proj", 128) if kind.get("has_gate", True) else ("up_proj", 64)
            for name, rows, columns in ((*first, 32), ("down_proj", 32, 64)):
                shape = (columns, rows) if kind.get("is_transposed") else (rows, columns)
                setattr(self, name, torch.nn.Parameter(torch.randn(4, *shape)))
                setattr(self, f"{name}_bias", torch.nn.Parameter(torch.randn(4, rows)))

        def _apply_post_expert_norm(self, y, ids):
            return self.norm(y) * (ids[:, None] + 1)

    torch.manual_seed(0)
    return Experts(type("Config", (), {"_experts_implementation": "batched_mm"}))


@pytest.mark.parametrize(
    "kind",
    [{}, {"has_gate": False}, {"is_transposed": True, "has_bias": True}, {"has_post_expert_norm": True}],
    ids=str,
)
@pytest.mark.parametrize("skip", [[], ["down_proj"]])
def test_each_kind_of_experts(kind, skip):
    plain, names = custom(**kind), ("up_proj",) if skip else ("up_proj", "down_proj")
    expected = twin(plain, "mxfp4", names, names if kind.get("is_transposed") else ())
    layer, x = qgen.quantize_model(plain, "mxfp4", skip=skip), torch.randn(9, 32, requires_grad=True)
    ids, weights = torch.randint(0, 5, (9, 2)), torch.rand(9, 2)  # 4 is an expert on another rank
    expected._is_expert_parallel = True
    ours, theirs = layer(x, top_k_weights=weights, top_k_index=ids), expected(x, ids, weights)
    assert error(ours, theirs) < 1e-5
    assert error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (ours, theirs))) < 1e-4


@pytest.mark.parametrize("learns", [False, True])
def test_calibrated_inputs(learns):
    model, expected = pair("mixtral")
    seen, plain = [], experts_of(expected)
    experts_of(model).register_forward_pre_hook(lambda _, arguments: seen.append(arguments))
    calibration = qgen.calibrate(model, [IDS], "int8_tensor")
    (x, ids, weights), source = (each.detach() for each in seen[0]), experts_of(model)

    def inner(module, x):
        gate, up = torch.einsum("tk,tenk->ten", x, module.gate_up_proj[ids]).chunk(2, -1)
        return torch.nn.functional.silu(gate) * up

    first, second = (calibration.inputs[f"model.layers.0.mlp.{name}"]["scale"] for name in STACKS[::2])
    assert second.item() == pytest.approx(inner(source, x).abs().max().item() / 127, rel=1e-5)
    layer = experts_of(qgen.quantize_model(model, "int8_token", "int8_tensor", calibration=calibration))
    y = inner(plain, (x / first).round() * first)
    y = torch.einsum(
        "tek,tenk,te->tn", (y / second).round().clamp(-128, 127) * second, plain.down_proj[ids], weights
    )
    assert error(layer(x.requires_grad_(learns), ids, weights), y) < 2e-3  # a code may round the other way


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@torch.no_grad()
def test_state_copies_writes_and_compiles(kind):
    layer, x = experts_of(qgen.quantize_model(pair(kind)[0], "int8_token")), torch.randn(5, 64)
    arguments = x, torch.randint(0, 4, (5, 2)), torch.rand(5, 2)
    other = copy.deepcopy(layer).to("meta").to_empty(device="cpu")
    other.load_state_dict(layer.state_dict())
    torch.compiler.reset()
    for same in (
        other,
        pickle.loads(pickle.dumps(layer)),
        torch.compile(layer, fullgraph=True, backend="aot_eager"),
    ):
        assert error(same(*arguments), layer(*arguments)) < 1e-6
    assert other.bfloat16()(x.bfloat16(), *arguments[1:]).dtype == torch.bfloat16
    new = torch.randn_like(layer.down_proj)
    layer.down_proj.data = new
    expected = (
        rounded(new.mT, "int8_token").mT if structure.is_transposed(layer) else rounded(new, "int8_token")
    )
    assert torch.equal(layer.down_proj, expected)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "llama4_text"])
@torch.no_grad()
def test_quality_covers_experts(kind):
    model, expected = pair(kind, "mxfp4")
    before = logits(model)
    quality = Judge(model, [IDS]).judge(Trial(qgen.scheme("mxfp4")))
    loss = torch.nn.functional.cross_entropy(logits(expected)[0, :-1], IDS[0, 1:])
    assert quality.perplexity == pytest.approx(loss.exp().item(), rel=1e-4)
    assert torch.equal(logits(model), before)
