"""Calibrated rounding of one weight."""

import pytest
import torch

import qgen
from qgen.calibrated import feedback
from tests.kernels import features
from tests.kernels.data import seeded
from tests.matmul import formats
from tests.support import DEVICE, assert_same_bytes, assert_same_parts, normal

SCHEMES = [
    *map(
        qgen.scheme,
        ("int4_group128", "int4_group128_asym", "nvfp4", "nvfp4_4over6", "nvfp4_block16", "mxfp4"),
    ),
    *map(
        qgen.scheme, ("nf4", "nf4_double", "gguf_q4_0", "gguf_q3_k", "gguf_tq1_0", "hqq4", "mxfp4_hadamard")
    ),
    *map(qgen.scheme, ("turboquant3", "fp8_column", "int8_token", "ct_int4_g128_asym", "nvfp4_stochastic")),
    *map(formats.scheme_of, ("if4", "companded", "table5")),
    *map(features.scheme_of, ("mx_plus", "smoothed", "booked(row, uint3)")),
]
WEIGHT = normal(40, 256)
EYE = torch.eye(256, device=DEVICE)


def inputs(tokens, seed):
    """Correlated, and with columns of very different sizes."""
    mixing = normal(256, 256, seed=1).float() * torch.logspace(0, -2, 256, device=DEVICE)[:, None]
    return normal(tokens, 256, seed=seed).float() @ mixing * normal(256, seed=2).float().exp()


def hessian(x):
    return x.T @ x


def loss(q, x, weight=WEIGHT):
    return float(((qgen.dequantize(q) - weight) @ x.T).square().sum())


def given(scheme):
    name = "booked(row, uint3)" if "booked" in scheme.name else scheme.name
    return seeded(scheme) | features.given_for(name, WEIGHT.shape)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_the_identity_gives_the_bytes_of_quantize(scheme):
    found = qgen.quantize_calibrated(WEIGHT, scheme, 3 * EYE, fit_scales=False, **given(scheme))
    assert_same_parts(found, qgen.quantize(WEIGHT, scheme, **given(scheme)))


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_other_inputs_of_the_same_kind_gain(scheme):
    q, unseen = (
        qgen.quantize_calibrated(WEIGHT, scheme, hessian(inputs(2048, 3)), **given(scheme)),
        inputs(512, 4),
    )
    # A block that the codes cannot span has no room for the feedback.
    most = 0.8 if scheme.name.startswith(("gguf_tq", "booked")) else 0.5
    assert type(q) is qgen.QuantizedTensor
    assert loss(q, unseen) < most * loss(qgen.quantize(WEIGHT, scheme, **given(scheme)), unseen)


def test_it_is_gptq():
    """As its paper has it, with the inverse Hessian, in float64."""
    h = hessian(inputs(1024, 3))
    q = qgen.quantize_calibrated(WEIGHT, "int4_group128", h, fit_scales=False)
    order = h.diagonal().argsort(descending=True)
    w, steps = WEIGHT.double()[:, order], q.scale.double().repeat_interleave(128, 1)[:, order]
    inverse = (h.double()[order][:, order] + 0.01 * h.diagonal().mean() * EYE).inverse()
    low = min(qgen.dequantize(q).double()[:, order].div(steps).round().min(), -7)
    for j in range(256):
        rounded = (w[:, j] / steps[:, j]).round().clamp(low, 7) * steps[:, j]
        w -= ((w[:, j] - rounded) / inverse[j, j])[:, None] * inverse[j]
        inverse = inverse - inverse[:, j, None] * inverse[j] / inverse[j, j]
    same = (qgen.dequantize(q).double()[:, order] - w).abs() < 0.1 * steps
    assert same.float().mean() > 0.97  # one code that fp32 rounds otherwise changes the rest of its row


@pytest.mark.parametrize("name", ["int4_group128", "nvfp4", "gguf_q4_1"])
def test_the_search_alone_lowers_the_error(name):
    assert loss(qgen.quantize_calibrated(WEIGHT, name, EYE), EYE) < 0.95 * loss(
        qgen.quantize(WEIGHT, name), EYE
    )


def test_codes_stay_within_the_schemes_bounds():
    q = qgen.quantize_calibrated(WEIGHT, "mxint8", hessian(inputs(512, 3)), fit_scales=False)
    saturated = qgen.quantize_calibrated(WEIGHT, "mxint8", hessian(inputs(512, 3)), scale=0.25)
    assert q.codes.min() >= -127 and saturated.codes.min() == -127


def test_hessians_that_cannot_be_inverted():
    x, dead = inputs(1, 3), inputs(512, 3) * (torch.arange(256, device=DEVICE) % 2)
    nearest = qgen.quantize(WEIGHT, "nvfp4")
    for each in (x, dead):
        q = qgen.quantize_calibrated(WEIGHT, "nvfp4", hessian(each))
        assert loss(q, each) < loss(nearest, each) and loss(q, EYE) < 9 * loss(nearest, EYE)
    for h in (0 * EYE, 1.5 * EYE.roll(1, 0) + 1.5 * EYE.roll(-1, 0) + EYE):
        with pytest.warns(UserWarning, match="1 of 1 Hessians"):
            assert loss(qgen.quantize_calibrated(WEIGHT, "nvfp4", h), EYE) < 2 * loss(nearest, EYE)


def test_each_expert_has_its_own_hessian():
    weights, hessians = normal(2, 8, 256), torch.stack([hessian(inputs(512, 3)), EYE])
    found = qgen.dequantize(qgen.quantize_calibrated(weights, "nf4", hessians))
    for own, weight, h in zip(found, weights, hessians, strict=True):
        assert_same_bytes(own, qgen.dequantize(qgen.quantize_calibrated(weight, "nf4", h)))


@pytest.mark.parametrize(
    ("weight", "h", "words"),
    [
        (WEIGHT, EYE[:8], r"hessian must be floats of shape \[256, 256\]"),
        (WEIGHT[0], EYE, r"weight must be \[N, K\]"),
        (WEIGHT, EYE * torch.nan, "Hessian holds NaN"),
        (WEIGHT / 0, EYE, "weight holds NaN"),
    ],
)
def test_bad_arguments(weight, h, words):
    with pytest.raises(ValueError, match=words):
        qgen.quantize_calibrated(weight, "nf4", h)


def test_the_kernel_is_the_loop():
    kernel = pytest.importorskip("qgen.calibrated.kernel")
    columns, values = normal(20, 11).float(), normal(20, 16, 11, seed=1).float()
    shares, results = normal(20, 20, seed=2).float().triu(1) / 8, []
    values[:, 3] = torch.inf
    for run in (feedback.in_turn, kernel.in_turn):
        results.append((torch.empty_like(columns), torch.empty_like(columns, dtype=torch.uint8)))
        run(columns, columns.clone(), values, shares, *results[-1])
    torch.testing.assert_close(*results)
