"""Rotations, codebooks, indices and fields for each column, as operands of the products."""

import pytest
import torch

import qgen
from qgen.runtime.kernels.convert.problem import ConvertProblem
from qgen.runtime.ops import launchers
from tests.kernels.features import given_for, scheme_of
from tests.matmul.support import BF16_WEIGHTS, FP8_SUMS, assert_grouped, check
from tests.support import DEVICE, error, meta, normal, values

ROTATED = 2 * BF16_WEIGHTS
"""The operand that is rotated is rounded to bf16 again."""


def operand(name, *shape, seed=0):
    x = normal(*shape, seed=seed)
    if name is None:
        return x
    return qgen.quantize(x, scheme_of(name), backend="torch", **given_for(name, shape))


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(
    ("a", "b", "tolerance"),
    [
        (None, "mxfp4_hadamard", ROTATED),
        ("rotated_token", None, ROTATED),
        ("fp8_token", "nvfp4_rht", ROTATED),
        ("mxfp4_hadamard", "nvfp4_rht", ROTATED),
        ("rotated_token", "rotated_token", FP8_SUMS),
        *((None, name, BF16_WEIGHTS) for name in ("smoothed", "mx_plus", "trits", "booked(row, uint3)")),
        ("booked(tensor)", "logarithmic", BF16_WEIGHTS),
    ],
)
def test_pairs(a, b, tolerance, backend):
    check(operand(a, 5, 256), operand(b, 70, 256, seed=1), backend, tolerance)


@pytest.mark.parametrize("name", ["mxfp4_hadamard", "smoothed", "mx_plus", "booked(tensor)"])
def test_prepared_weights(name):
    x, w = normal(5, 256), operand(name, 128, 256, seed=1)
    held = qgen.prepare(w, arch="sm90")
    assert error(qgen.matmul(x, held, arch="sm90"), x.double() @ values(w).T) < 2 * ROTATED
    assert torch.equal(qgen.dequantize(held), qgen.dequantize(w))


@pytest.mark.parametrize(("a", "b"), [("fp8_group128", "snapped(e4m3)"), (None, "snapped(int4)")])
def test_a_scale_that_is_rounded_to_a_table(a, b):
    """Of the CUDA kernels, only the prepared one fills that table."""
    x, w, options = operand(a, 5, 256), operand(b, 64, 256, seed=1), {"backend": "cuda", "arch": "sm90"}
    with pytest.raises(ValueError, match="cannot run"):
        qgen.matmul(x, w, **options)
    check(x, w, "triton", BF16_WEIGHTS)
    found = qgen.matmul(y := normal(5, 256), qgen.prepare(w, **options), **options)
    assert error(found, y.double() @ values(w).T) < 2 * BF16_WEIGHTS


def test_rotated_experts():
    x, w, counts = normal(9, 128), operand("mxfp4_hadamard", 2, 32, 128), [4, 5]
    found = qgen.grouped_matmul(x, w, torch.tensor(counts, device=DEVICE), out_dtype=torch.float32)
    assert_grouped(found, x, w, counts, ROTATED)


@pytest.mark.parametrize(("a", "rotated"), [(None, [(1, 8, 256)]), ("mxfp4_hadamard", [])])
def test_the_large_operand_is_never_rotated(a, rotated):
    x = qgen.empty(a, (8, 256), device="meta") if a else meta(8, 256)
    with launchers.dry_run() as noted:
        qgen.matmul(x, qgen.empty("mxfp4_hadamard", (512, 256), device="meta"), arch="sm90")
    assert [each.problem.size for each in noted if isinstance(each.problem, ConvertProblem)] == rotated
