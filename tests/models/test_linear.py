"""A quantized layer in the places where a Linear works."""

import copy
import io
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qgen
from qgen.nn import module
from tests.models.twins import error, logits, rounded, tiny, twin
from tests.support import assert_same_bytes


def pair(scheme="int8_token", *arguments, **options):
    torch.manual_seed(0)
    plain = nn.Linear(64, 16)
    return qgen.quantize_model(copy.deepcopy(plain), scheme, *arguments, **options), twin(
        plain, scheme, "weight"
    )


NEW = torch.randn(16, 64, generator=torch.Generator().manual_seed(1))
WRITES = {
    "assign": lambda m: setattr(m, "weight", nn.Parameter(NEW.clone())),
    "assign data": lambda m: setattr(m.weight, "data", NEW.clone()),
    "add": lambda m: setattr(m, "weight", m.weight.__iadd__(NEW)),
    "add to data": lambda m: setattr(w := m.weight, "data", w.data.__iadd__(NEW)),
    "copy": lambda m: m.weight.data.copy_(NEW),
    "row": lambda m: m.weight.__setitem__(3, 2.0),
    "view": lambda m: m.weight.detach().T[5:9].fill_(1),
    "chunk": lambda m: m.weight.chunk(2)[1].neg_(),
    "out": lambda m: torch.mul(NEW, 2, out=m.weight.data),
    "init": lambda m: nn.init.constant_(m.weight, 0.5),
    "foreach": lambda m: torch._foreach_add_([m.weight], [NEW]),
    "inplace": lambda m: F.relu(m.weight, inplace=True),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_the_weight_is_quantized_into_the_layer(write, mode):
    layer, plain = pair()
    with mode():
        WRITES[write](layer), WRITES[write](plain)
    assert_same_bytes(layer.weight_codes, qgen.quantize(plain.weight.detach(), "int8_token").codes)
    assert_same_bytes(layer.weight.clone(), rounded(plain.weight, "int8_token"))


def test_a_write_keeps_the_layout_and_the_order_of_columns():
    order, stored = (
        torch.randperm(64),
        qgen.quantize(torch.ones(16, 64), "nvfp4", scale_layout="swizzled_128x4"),
    )
    layer = qgen.QuantizedLinear(qgen.ReorderedTensor(stored, order), dtype=torch.float32)
    layer.weight = NEW
    assert_same_bytes(layer.weight[:, order], rounded(NEW[:, order], "nvfp4"))


def test_a_write_that_cannot_take_effect_raises():
    layer, _ = pair()
    stale, y = layer.weight, layer(torch.ones(1, 64, requires_grad=True))
    layer.weight.mul_(2)
    before = layer.weight.clone()
    for write, message in (
        (lambda: stale.add_(1), "read it again"),
        (lambda: y.sum().backward(), "modified"),
        (lambda: setattr(layer, "weight", NEW[:1]), "shape"),
        (lambda: setattr(layer.weight, "data", NEW[:1]), "shape"),
        (lambda: layer.weight.set_(NEW), "set_"),
        (lambda: layer.weight.numpy().__setitem__(0, 1), "read-only"),
        (lambda: setattr(copy.deepcopy(layer).to("meta"), "weight", NEW), "meta"),
    ):
        with pytest.raises((ValueError, RuntimeError), match=message):
            write()
    assert torch.equal(layer.weight, before)


def test_reading_the_weight_changes_nothing():
    layer, plain = pair("nvfp4")
    torch.save(layer.weight, file := io.BytesIO())
    copies = layer.weight * 1, copy.deepcopy(layer.weight), torch.load(io.BytesIO(file.getvalue()))
    for each in copies:
        assert type(each) is torch.Tensor and torch.equal(each, plain.weight)
        each.zero_()
    layer.weight = layer.weight
    assert_same_bytes(rounded(layer.weight, "mxfp4"), rounded(plain.weight, "mxfp4"))
    assert layer._writes == 0


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_dtypes_and_gradients_are_a_linears(autocast, compiled):
    results = []
    torch.compiler.reset()
    for layer in pair():
        x = NEW.view(2, 8, 64).clone().requires_grad_()
        run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled and not results else layer
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            y = run(x)
        results.append((y, *torch.autograd.grad(y.float().square().sum(), (x, layer.bias))))
    for found, expected in zip(*results, strict=True):
        # bf16 has 8 bits, and the plain layer rounds its weight to them too
        assert found.dtype == expected.dtype and error(found, expected) < (0.01 if autocast else 1e-5)


def test_a_bias_learns_though_the_input_does_not():
    layer, _ = pair()
    layer(NEW).sum().backward()
    assert torch.equal(layer.bias.grad, torch.full((16,), 16.0))


@pytest.mark.parametrize("kind, target", [("llama", "v_proj"), ("gpt2", "c_attn")])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_attaches_learns_and_merges(kind, target):
    peft = pytest.importorskip("peft")
    plain = tiny(kind, head_dim=None)
    conv = ("c_attn.weight", "c_proj.weight", "c_fc.weight")
    models = [
        qgen.quantize_model(copy.deepcopy(plain), "int8_token"),
        twin(plain, "int8_token", "_proj.weight", conv),
    ]
    base, results = logits(models[1]), []
    for number, model in enumerate(models):
        models[number] = model = peft.get_peft_model(
            model, peft.LoraConfig(r=4, target_modules=[target])
        ).eval()
        torch.manual_seed(1)
        adapter = [nn.init.normal_(p, 0, 0.15) for name, p in model.named_parameters() if "lora_" in name]
        y = logits(model)
        results.append((y, *torch.autograd.grad(y.square().mean(), adapter)))
    assert all(error(*both) < 1e-4 for both in zip(*results, strict=True))
    ours, adapted = models[0], results[1][0]
    effect = error(base, adapted)  # each merge rounds again, by much less than this
    ours.merge_adapter()
    assert error(logits(ours), adapted) < effect / 10
    ours.unmerge_adapter()
    with ours.disable_adapter():
        assert error(logits(ours), base) < effect / 10
    merged = ours.merge_and_unload(safe_merge=True)
    assert error(logits(merged), adapted) < effect / 10
    assert all(isinstance(m, qgen.QuantizedLinear) for n, m in merged.named_modules() if n.endswith(target))


@pytest.mark.parametrize("training", [False, True])
@torch.no_grad()
def test_pytorchs_attention_quantizes_the_input_of_its_projection(training):
    torch.manual_seed(0)
    plain, x = nn.MultiheadAttention(64, 4, batch_first=True).train(training), NEW.view(2, 8, 64)
    ours, weight = (
        qgen.quantize_model(copy.deepcopy(plain), "int8_token", "mxfp4"),
        plain.out_proj.weight.clone(),
    )
    plain.out_proj.weight.copy_(torch.eye(64))
    expected = rounded(plain(x, x, x)[0], "mxfp4") @ rounded(weight, "int8_token").T
    torch.compiler.reset()
    for each in (ours, copy.deepcopy(ours), torch.compile(ours, backend="eager")):
        assert error(each(x, x, x)[0], expected) < 1e-5


@torch.no_grad()
def test_pytorchs_encoder_is_calibrated_and_takes_no_fast_path():
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 32, 0.0, batch_first=True), 2)
    batch = {"src": NEW.view(2, 8, 64), "src_key_padding_mask": torch.arange(8) >= torch.tensor([[8], [5]])}
    calibration = qgen.calibrate(model, [batch], "int8_tensor")
    assert len(calibration.inputs) == 6 and model.use_nested_tensor
    qgen.quantize_model(model, "int8_token", "int8_tensor", calibration=calibration, skip=["layers.0"])
    assert error(model.eval()(**batch), model.train()(**batch)) < 1e-3  # the inputs' rounding is 1e-2


def test_a_static_scale_covers_the_same_range_in_fnuz(monkeypatch):
    calibration = qgen.calibrate(pair()[1], [NEW], "fp8_tensor")
    layer, _ = pair("fp8_token", "fp8_tensor", calibration=calibration)
    expected, seen = layer(NEW), []

    def on_gfx942(x, scheme, **given):
        seen.append(qgen.quantize(x, scheme, arch="gfx942", **given))
        return seen[-1]

    monkeypatch.setattr(module, "arch_of", lambda device: "gfx942")
    monkeypatch.setattr(module, "quantize", on_gfx942)
    assert error(layer(NEW), expected) < 1e-5 and seen[0].codes.dtype == torch.float8_e4m3fnuz


def layer_of(scheme, seed=0, **options):
    torch.manual_seed(seed)
    return qgen.QuantizedLinear(qgen.quantize(torch.randn(128, 128), scheme, **options), torch.randn(128))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    "first, second",
    [
        ({"scheme": "fp8_token"}, {"scheme": "fp8_token", "arch": "gfx942"}),
        ({"scheme": "fp8_token"}, {"scheme": "int8_token"}),
        ({"scheme": "nvfp4"}, {"scheme": "nvfp4", "scale_layout": "swizzled_128x4"}),
        ({"scheme": "mxfp4"}, {"scheme": "mxfp4", "scale_layout": "column_major"}),
    ],
)
def test_the_state_of_another_scheme_is_refused(first, second, assign):
    for source, target in ((first, second), (second, first)):
        layer, state = layer_of(**target), dict(layer_of(**source, seed=1).state_dict())
        before = copy.deepcopy(layer.state_dict())
        with pytest.raises(RuntimeError, match="same schemes"):
            layer.load_state_dict(state, strict=False, assign=assign)
        for name, x in layer.state_dict().items():
            assert_same_bytes(x, before[name])


def test_pickles_and_states_of_the_first_format_open():
    saved = torch.load(Path(__file__).with_name("first_format.pt"), weights_only=False)
    model, x = saved["model"], saved["x"]
    torch.save(model, file := io.BytesIO())
    again = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    empty = copy.deepcopy(model).to("meta")
    empty.load_state_dict(saved["state"], assign=True)
    for each in (model, again, empty):
        assert error(each.cpu()(x), saved["y"]) < 1e-6
