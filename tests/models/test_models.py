"""Quantized models: running, saving, moving, compiling and judging them."""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qgen
from qgen.bench import decoding
from tests.support import DEVICE, HAS_GPU, assert_same_bytes, error

TOKENS = torch.tensor([[5, 9, 200, 31]])


def small(seed=0):
    torch.manual_seed(seed)
    shared = nn.Linear(32, 32)
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), shared, shared).to(DEVICE)


def rounded(model, scheme):
    model = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and name != "lm_head":
            layer.weight.data = qgen.dequantize(qgen.quantize(layer.weight, scheme), layer.weight.dtype)
    return model


def test_a_model_computes_with_its_rounded_weights_and_passes_gradients():
    x = torch.randn(2, 3, 64, device=DEVICE, requires_grad=True)
    expected, model = rounded(small(), "nf4")(x), qgen.quantize_model(small(), "nf4")
    assert model[2] is model[3] and error(model(x).detach(), expected.detach().double()) < 1e-5
    ours, theirs = (torch.autograd.grad(y.sum(), x)[0] for y in (model(x), expected))
    assert error(ours, theirs.double()) < 1e-5


def test_state_moves_casts_copies_and_compiles():
    x = torch.randn(5, 64, device=DEVICE)

    def made(seed):
        model = small(seed)
        return qgen.quantize_model(
            model, "nvfp4", "fp8_tensor", calibration=qgen.calibrate(model, [x], "fp8_tensor")
        )

    model, other = made(0), made(1).to("meta").to_empty(device=DEVICE)
    assert model[0].input_scale.cpu() == x.cpu().abs().max() / 448
    other.load_state_dict(model.state_dict())
    torch.compiler.reset()
    for same in (other, copy.deepcopy(model), torch.compile(model, fullgraph=True, backend="aot_eager")):
        assert_same_bytes(same(x), model(x))
    assert other.half()(x.half()).dtype == other[0].weight.dtype == torch.float16
    for name, buffer in model.named_buffers():
        assert_same_bytes(other.get_buffer(name), buffer)


def test_generate(llama):
    plain, tokens = qgen.load_model(llama, dtype=torch.float32, device=DEVICE), TOKENS.to(DEVICE)
    assert plain.lm_head.weight is plain.model.embed_tokens.weight
    expected = rounded(plain, "int4_group128").generate(tokens, max_new_tokens=4, do_sample=False)
    model = qgen.quantize_model(plain, weights="int4_group128")
    assert type(model.lm_head) is nn.Linear and isinstance(
        model.model.layers[1].mlp.gate_proj, qgen.QuantizedLinear
    )
    assert torch.equal(model.generate(tokens, max_new_tokens=4, do_sample=False), expected)
    torch.compiler.reset()
    with torch.no_grad():
        compiled, eager = (
            run(tokens).logits for run in (torch.compile(model, fullgraph=True, backend="eager"), model)
        )
    if HAS_GPU:  # a layer's bits are equal, but traced attention takes another fp32 kernel there
        torch.testing.assert_close(compiled, eager, rtol=1e-4, atol=1e-4)
    else:
        assert_same_bytes(compiled, eager)


def test_a_plain_checkpoint_runs_as_in_transformers(llama):
    from transformers import AutoModelForCausalLM

    assert_same_bytes(
        qgen.load_model(llama)(TOKENS).logits, AutoModelForCausalLM.from_pretrained(llama)(TOKENS).logits
    )


def test_transposed_layers_and_layers_whose_weights_are_read():
    from transformers.pytorch_utils import Conv1D

    for model, x in (
        (Conv1D(24, 32), torch.randn(3, 32)),
        (nn.TransformerEncoderLayer(32, 2, 64).eval(), torch.randn(3, 2, 32)),
    ):
        expected = model(x).detach().double()
        assert 0 < error(qgen.quantize_model(model, "int8_token")(x).detach(), expected) < 0.01


def test_a_failure_changes_nothing(folder):
    model = small()
    qgen.checkpoints.save(
        {"0.weight": qgen.quantize(model[0].weight, "nf4"), "0.bias": torch.ones(32)}, "part.safetensors"
    )
    with pytest.raises(ValueError, match=r"lacks 2\.weight"):
        qgen.quantize_model(model, qgen.checkpoints.load("part.safetensors"))
    with pytest.raises(ValueError, match="never reached 2"):
        qgen.quantize_model(model, "nf4", "fp8_tensor", calibration=qgen.Calibration({"0": {}}, {}))
    assert type(model[0]) is nn.Linear and torch.equal(model[0].bias, small()[0].bias)


@pytest.mark.parametrize("compiled", [False, True])
def test_fake_quantize(compiled):
    x, gradient = (torch.randn(4, 64, dtype=torch.bfloat16, device=DEVICE) for _ in range(2))

    def run(x):
        return qgen.fake_quantize(x, "fp8_tensor", scale=0.004)

    torch.compiler.reset()
    y = (torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run)(x.requires_grad_())
    codes = (
        (x.detach().float() / torch.tensor([0.004], device=DEVICE)).clamp(-448, 448).to(torch.float8_e4m3fn)
    )
    assert_same_bytes(y, (codes.float() * 0.004).bfloat16())
    assert_same_bytes(torch.autograd.grad(y, x, gradient)[0], gradient)


def test_eval_judges_a_text_and_plots(command, llama, text):
    words = "eval", "nf4", "int8_token", "--on", str(llama), "--text", text, "--device", "cpu"
    found = json.loads(command(*words, "--json", "--plot", "quality.png").out)
    plain, tokens = qgen.load_model(llama, dtype=torch.float32), torch.tensor([list(Path(text).read_bytes())])
    exact, ours = (model(tokens, labels=tokens) for model in (plain, rounded(plain, "nf4")))
    pair = (each.logits[0, :-1].log_softmax(-1) for each in (ours, exact))
    assert found["unquantized_perplexity"] == pytest.approx(exact.loss.exp().item(), rel=1e-5)
    assert found["schemes"][0]["perplexity"] == pytest.approx(ours.loss.exp().item(), rel=1e-5)
    expected = F.kl_div(*pair, log_target=True, reduction="batchmean").item()
    assert found["schemes"][0]["kl_divergence"] == pytest.approx(expected, rel=1e-3)
    assert Path("quality.png").read_bytes().startswith(b"\x89PNG")
    [row] = [
        line.split()
        for line in command(*words, "--activations", "mxfp4").out.splitlines()
        if "int8_token" in line
    ]
    assert float(row[-1]) > 10 * found["schemes"][1]["kl_divergence"]
    assert "needs --text" in command(*words[:5], "--activations", "mxfp4", status=1).err


@pytest.mark.parametrize("case", decoding.cases()[::2], ids=lambda case: case.weights)
def test_the_benchmarks_model_agrees_with_its_own_check(case):
    case = decoding.Case(
        case.weights, case.activations, 2, case.tolerance, decoding.Shape(32, 128, 448, 4, 2, 50, 8)
    )
    models, x = (
        decoding.models(case, DEVICE, with_peers=False),
        torch.randn(2, 128, dtype=torch.bfloat16, device=DEVICE),
    )
    with torch.no_grad():
        assert 0 < error(models["qgen"](x), models["bf16"](x).double()) < case.tolerance
