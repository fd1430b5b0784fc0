"""Operands for matmuls, and the bounds on their errors."""

import pytest
import torch

import qgen
from qgen.runtime.core.archs import arch_of
from qgen.runtime.core.operand import Sizes
from tests.support import DEVICE, HAS_GPU, error, normal, values

SPEC = qgen.parse_spec("""
format eight = table(-1, -0.6, -0.3, -0.1, 0.1, 0.3, 0.6, 1)
scheme own_table { dtype = eight; granularity = group(24); scale_rule = absmax }
scheme four_by_rows {
    dtype = uint4; granularity = row; store scale: f32 = amax / 7
    encode = x / scale + 8; decode = (code - 8) * scale
}
scheme group_asym extends int8_group(64) { scale_rule = affine }
""")
FP8_SUMS = 4e-4 if HAS_GPU else 2e-6
"""Tensor cores keep about 13 bits of a sum of FP8 products."""


def operand(name, *shape, seed=0, layout="row_major"):
    """Each row and each run of 32 has a size of its own, so that a misplaced scale shows."""
    sizes = (normal(*shape[:-1], -(-shape[-1] // 32), seed=seed + 9).float() / 2).exp()
    x = (normal(*shape, seed=seed) + 0.25) * sizes.repeat_interleave(32, -1)[..., : shape[-1]]
    if isinstance(name, torch.dtype):
        return x.to(name)
    return qgen.quantize(x, SPEC[name] if name in SPEC else name, scale_layout=layout, backend="torch")  # noqa: SIM401


BF16_WEIGHTS, F16_WEIGHTS = 2.0**-9, 2.0**-12


on_hopper = pytest.mark.skipif(HAS_GPU and arch_of(DEVICE) != "sm90", reason="needs an sm90 GPU, or none")


def tensor(counts, dtype=torch.int32):
    return torch.tensor(counts, dtype=dtype, device=DEVICE)


def assert_product(found, expected, terms, tolerance):
    """The whole is within `tolerance`, and each element within twice that of its terms' magnitudes."""
    assert error(found, expected) <= tolerance
    wrong = (found.double() - expected).abs() > 2 * tolerance * terms
    assert not wrong.any(), f"{int(wrong.sum())} elements are off, the first at {wrong.nonzero()[0].tolist()}"


def assert_matmul(found, a, b, tolerance, bias=0):
    x, w = values(a), values(b)
    assert_product(found, x @ w.mT + bias, x.abs() @ w.abs().mT + abs(bias), tolerance)


def assert_grouped(found, a, b, counts, tolerance, factors=1):
    """Against a loop over the groups. The rows after them are zeros."""
    x, w, start = values(a), values(b), 0
    expected, terms = x.new_zeros(2, len(x), w.shape[1])
    for group, count in enumerate(counts):
        rows = slice(start, start := start + max(count, 0))
        expected[rows], terms[rows] = x[rows] @ w[group].T, x[rows].abs() @ w[group].abs().T
    assert_product(found, expected * factors, terms * factors, tolerance)


def check(a, b, backend, tolerance, **options):
    if backend == "cpu":  # many rows are summed in fp32, where the GPU sums INT8 exactly
        tolerance = max(tolerance, 5e-7)
    assert_matmul(qgen.matmul(a, b, out_dtype=torch.float32, backend=backend, **options), a, b, tolerance)


def run_config(impl, config, problem, a, b, out, bias=None, routes=None):
    impl.bind(problem, config)(Sizes(problem.a_size))(a, b, out, bias, None, routes)
