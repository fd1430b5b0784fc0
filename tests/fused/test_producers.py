"""Norms and gates, fused with any scheme and layout, against the separate ops in float64."""

import pytest
import torch
import torch.nn.functional as F

import qgen
from tests.fused import oracle
from tests.kernels.data import ENCODING, seeded
from tests.support import DEVICE, HAS_GPU, assert_same_bytes, assert_same_parts, normal, randn

SPEC = qgen.parse_spec("""
scheme own { dtype = int5; granularity = group(48); scale_rule = absmax }
scheme spread { dtype = int8; granularity = row; scale_rule = sqrt(mean(x * x)) / 20 + 1e-9 }

producer clamped_swiglu {
    input limit: f32 = 7
    let g = min(gate, limit)
    value = input_dtype(g * sigmoid(1.702 * g) * (clamp(up, -limit, limit) + 1))
}
producer smoothed {
    input smooth: f32 per column
    input boost: f32 per row = 1
    input noise: f32 per element = 0
    value = (x + noise) * smooth * boost
}
producer softmax { let e = exp(x - max(x)); value = input_dtype(e / sum(e)) }
producer ratios {
    let spread = (x / count + count / (abs(x) + 1)) * (count / count)
    value = input_dtype(spread + x * x + x * 2 - max(x * x))
}
producer bent { value = input_dtype(tanh(x) + log(1 + abs(x))) }
""")
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def scheme(name):
    return SPEC[name] if name in SPEC else name  # noqa: SIM401


CASES = [
    ("fp8_token", (3, 7168), "row_major"),
    ("fp8_group128", (2, 5, 384), "tma_aligned"),
    ("fp8_group128_ue8m0", (5, 640), "packed_ue8m0"),
    ("int8_token_asym", (9, 45), "row_major"),
    ("fp8_tensor", (2, 19, 256), "row_major"),
    ("fp8_column", (40, 80), "row_major"),
    ("fp8_block(rows=16, columns=16)", (20, 176), "row_major"),
    ("fp8_head", (3, 4, 64), "row_major"),
    ("nvfp4", (5, 160), "swizzled_128x4"),
    ("gguf_q4_0", (5, 288), "row_major"),
    ("own", (5, 400), "row_major"),
    ("spread", (3, 2048), "row_major"),
    ("int8_token", (96,), "row_major"),
]


@pytest.mark.parametrize(
    ("name", "shape", "layout"), [*CASES, ("fp8_group128", (1, 33024), "row_major")], ids=str
)
def test_rms_norm_with_a_residual(name, shape, layout, backend):
    x, residual, weight = randn(*shape), randn(*shape, seed=1), normal(shape[-1])
    total = x + residual
    q = qgen.rms_norm_quantize(
        x, weight, scheme(name), residual=residual, scale_layout=layout, backend=backend
    )
    assert_same_bytes(residual, total)
    oracle.assert_close(q, oracle.rms_norm(total, weight))


@pytest.mark.parametrize(("name", "shape", "layout"), CASES[1::2], ids=str)
def test_silu_mul(name, shape, layout, backend):
    x = normal(*shape[:-1], 2 * shape[-1]) * 2
    oracle.assert_close(
        qgen.gated_quantize(x, scheme(name), scale_layout=layout, backend=backend), oracle.gated(x)
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_producer(dtype, backend):
    rows = 512 if HAS_GPU else 4
    x, weight, bias = (
        normal(rows, 2048, dtype=dtype) * 2 + 0.5,
        normal(2048, dtype=dtype),
        normal(2048, dtype=dtype, seed=1),
    )
    found = qgen.rms_norm_quantize(x, weight, "fp8_token", eps=0.5, backend=backend)
    oracle.assert_close(found, oracle.rms_norm(x, weight, 0.5))
    found = qgen.layer_norm_quantize(x, weight, bias, "int8_group128", backend=backend)
    oracle.assert_close(found, oracle.layer_norm(x, weight, bias))
    for activation in oracle.ACTIVATIONS:
        found = qgen.gated_quantize(x, "fp8_group128", activation=activation, backend=backend)
        oracle.assert_close(found, oracle.gated(x, activation))


@pytest.mark.parametrize("name", ENCODING)
def test_every_built_in_scheme(name):
    """Without a GPU only the reference runs, as the cases above cover each skeleton."""
    x, weight = normal(260 if HAS_GPU else 8, 512), normal(512)
    found = qgen.rms_norm_quantize(x, weight, name, **seeded(name))
    oracle.assert_close(found, oracle.rms_norm(x, weight), **seeded(name))


def test_layer_norm_keeps_a_small_spread_on_a_large_mean(backend):
    x, residual = normal(3, 256, dtype=torch.float32), torch.full((3, 256), 100.0, device=DEVICE)
    expected = F.layer_norm((x + residual).double(), (256,)).float()
    q = qgen.layer_norm_quantize(x, None, None, "int8_token", residual=residual, backend=backend)
    assert_same_bytes(residual, x + 100)
    assert (qgen.dequantize(q) - expected).abs().max() <= 0.51 * q.scale.max()


def test_views_and_a_weight_of_another_dtype(backend):
    x, weight = randn(3, 4, 2, 131).transpose(0, 1)[..., 1:129], normal(256, dtype=torch.float32)[::2]
    residual = randn(4, 3, 128, 2, seed=1).transpose(2, 3)
    total = x + residual
    q = qgen.rms_norm_quantize(x, weight, "fp8_token", residual=residual, backend=backend)
    assert_same_bytes(residual, total)
    oracle.assert_close(q, oracle.rms_norm(total, weight).bfloat16())


def test_fusing_rounds_as_the_separate_ops_do(backend):
    x = torch.tensor([[1.0, 1.796875]], dtype=torch.bfloat16, device=DEVICE)
    assert qgen.gated_quantize(x, "fp8_tensor", scale=1.0, backend=backend).codes.item() == 1.25
    unrounded = qgen.fused_quantize(x, "vllm_silu_mul_unrounded", "fp8_tensor", scale=1.0, backend=backend)
    assert unrounded.codes.item() == 1.375


def test_fp16_overflows_as_in_pytorch(backend):
    x = torch.tensor([[6e4] * 16 + [1.0] * 16], dtype=torch.float16, device=DEVICE)
    residual = x.clone()
    qgen.rms_norm_quantize(x, None, "fp8_token", residual=residual, backend=backend)
    assert_same_bytes(residual, x + x)
    assert qgen.gated_quantize(torch.cat([x, x], 1), "fp8_token", backend=backend).scale.item() == torch.inf


def test_zero_rows_and_extreme_gates_stay_finite(backend):
    q = qgen.rms_norm_quantize(torch.zeros(2, 128, device=DEVICE), None, "fp8_token", backend=backend)
    assert not qgen.dequantize(q).any()
    x = torch.tensor([[-1e30, -200, -88, 0, 88, 200, 1e30, -0.0] * 2 + [1.0] * 16], device=DEVICE)
    for activation in oracle.ACTIVATIONS:
        q = qgen.gated_quantize(x, "fp8_tensor", activation=activation, scale=1.0, backend=backend)
        assert q.codes.float().tolist() == [[0, 0, 0, 0, 88, 192, 448, 0] * 2]


@pytest.mark.parametrize("width", [80, 1024])
def test_a_row_does_not_depend_on_its_batch(width, backend):
    x, weight = randn(11, 2 * width, dtype=torch.float32), normal(2 * width)
    for op in (
        lambda x: qgen.rms_norm_quantize(x, weight, "fp8_token", backend=backend),
        lambda x: qgen.gated_quantize(x, "fp8_token", backend=backend),
    ):
        whole, alone = op(x), op(x[6:7])
        assert_same_parts(op(x), whole)
        for name, part in alone.parts.items():
            assert_same_bytes(part, whole.parts[name][6:7])


def test_a_users_gate(backend):
    x = normal(4, 512) * 3
    gate, up = x.double().chunk(2, -1)
    gate = gate.clamp(max=2)
    expected = (gate * torch.sigmoid(1.702 * gate) * (up.clamp(-2, 2) + 1)).bfloat16()
    found = qgen.gated_quantize(
        x, "int8_token", activation=SPEC.producers["clamped_swiglu"], limit=2.0, backend=backend
    )
    oracle.assert_close(found, expected)


def test_inputs_of_each_level_are_exact(backend):
    x, noise, smooth, boost = (
        randn(2, 3, 96),
        randn(2, 3, 96, seed=1),
        normal(96),
        normal(2, 3, 1, dtype=torch.float32),
    )
    inputs = {"smooth": smooth, "boost": boost, "noise": noise}
    found = qgen.fused_quantize(x, SPEC.producers["smoothed"], "gguf_q4_0", backend=backend, **inputs)
    assert_same_parts(
        found, qgen.quantize((x.float() + noise) * smooth * boost, "gguf_q4_0", backend="torch")
    )


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("softmax", lambda x: x.softmax(-1)),
        ("ratios", lambda x: x / 300 + 300 / (x.abs() + 1) + x * x + x * 2 - (x * x).amax(-1, True)),
        ("bent", lambda x: x.tanh() + (1 + x.abs()).log()),
    ],
)
def test_the_approximate_functions(name, function, backend):
    x = normal(8, 300)
    found = qgen.fused_quantize(x, SPEC.producers[name], "fp8_token", backend=backend)
    oracle.assert_close(found, function(x.double()).bfloat16())


@pytest.mark.parametrize("shape", [(0, 128), (3, 0), (2, 0, 64)])
def test_empty_batches(shape, backend):
    x = torch.empty(shape, device=DEVICE)
    assert qgen.rms_norm_quantize(x, None, "fp8_token", residual=x.clone(), backend=backend).shape == shape
    assert qgen.gated_quantize(x, "nvfp4", backend=backend).shape == (*shape[:-1], shape[-1] // 2)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: qgen.gated_quantize(x[:, :7], "fp8_token"), ValueError, "even last dimension"),
        (lambda x: qgen.gated_quantize(x, "fp8_token", activation="relu"), ValueError, "activation must be"),
        (
            lambda x: qgen.gated_quantize(x, "fp8_token", activation=SPEC.producers["bent"]),
            ValueError,
            "gated",
        ),
        (lambda x: qgen.gated_quantize(x, "fp8_token", weight=x), TypeError, "no input or field weight"),
        (
            lambda x: qgen.rms_norm_quantize(x, x[0, :5], "fp8_token"),
            ValueError,
            r"weight must have shape \[8\]",
        ),
        (lambda x: qgen.rms_norm_quantize(x, x[0].int(), "fp8_token"), TypeError, "weight must be bfloat16"),
        (lambda x: qgen.rms_norm_quantize(x, 2.0, "fp8_token"), TypeError, "weight must be a tensor"),
        (lambda x: qgen.rms_norm_quantize(x, None, "fp8_token", eps="1"), TypeError, "eps must be a number"),
        (
            lambda x: qgen.rms_norm_quantize(x, None, "fp8_token", residual=x[:1]),
            ValueError,
            "residual must have",
        ),
        (lambda x: qgen.rms_norm_quantize(x, None, "fp8_token", residual=x.float()), TypeError, "dtype of x"),
        (
            lambda x: qgen.rms_norm_quantize(x, None, "fp8_token", residual=x[:1].expand(2, 8)),
            ValueError,
            "share",
        ),
        (lambda x: qgen.rms_norm_quantize([1.0], None, "fp8_token"), TypeError, "x must be a tensor"),
        (lambda x: qgen.rms_norm_quantize(x, None, "fp8_token", out=x), TypeError, "out must be a Quantized"),
        (lambda x: qgen.fused_quantize(x, "nope", "fp8_token"), ValueError, "no built-in producer 'nope'"),
        (
            lambda x: qgen.fused_quantize(x, "add_rms_norm", "fp8_token"),
            TypeError,
            "needs the input residual",
        ),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call(randn(2, 8))
