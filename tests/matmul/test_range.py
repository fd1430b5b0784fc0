"""fp16 activations by weights that fp16 cannot hold."""

import pytest
import torch

import qgen
from tests.support import DEVICE, randn


def assert_near(found, x, weights):
    """Each weight is rounded to 11 bits at most twice, and the result once."""
    x, weights = x.double(), weights.double()
    assert ((found - x @ weights.T).abs() <= 2.0**-9 * (x.abs() @ weights.abs().T)).all()


def large(*shape):
    weights = randn(*shape).float().sign() * torch.linspace(1, 2, shape[-1], device=DEVICE)
    weights[..., 1::3, 128:] *= 2e5
    return weights


@pytest.mark.parametrize("name", ["int4_group128", "int4_group128_asym(size=32)", "mxfp4", "nvfp4", "nf4"])
def test_large_weights(name, backend):
    x, q = (randn(11, 512).sign() * 1e-3).half(), qgen.quantize(large(24, 512), name)
    assert qgen.dequantize(q).abs().max() > 65504
    assert_near(qgen.matmul(x, q, backend=backend, arch="sm90"), x, qgen.dequantize(q))


def test_large_weights_in_groups(backend):
    x, q = (randn(7, 256).sign() * 1e-3).half(), qgen.quantize(large(2, 16, 256), "mxfp4")
    y = qgen.grouped_matmul(x, q, torch.tensor([4, 3], device=DEVICE), backend=backend, arch="sm90")
    for rows, weights in zip((slice(4), slice(4, 7)), qgen.dequantize(q), strict=True):
        assert_near(y[rows], x[rows], weights)
