"""A tensor and its transpose from one read have the bytes of two casts."""

import pytest
import torch

import qgen
from qgen.runtime.ops import launchers
from tests.kernels.data import seeded
from tests.support import assert_same_parts, meta, randn


@pytest.mark.parametrize(
    ("first", "second", "shape", "layout"),
    [
        ("fp8_group128", "fp8_group128", (256, 384), "column_major"),
        ("fp8_block128", "fp8_block128", (144, 208), "row_major"),
        ("mxfp8", "mxfp4_hadamard", (2, 96, 160), "swizzled_128x4"),
        ("nvfp4_stochastic", "nvfp4_rht_stochastic", (144, 160), "row_major"),
        ("fp8_token", "int4_group128", (17, 131), "row_major"),
        ("fp8_group128", "fp8_group128", (0, 128), "row_major"),
    ],
)
def test_both_casts(first, second, shape, layout, backend):
    x = randn(*shape)
    found = qgen.quantize_with_transpose(
        x, first, second, scale_layout=layout, backend=backend, **seeded(first)
    )
    for q, values, name in zip(found, (x, x.mT), (first, second), strict=True):
        assert_same_parts(
            q, qgen.quantize(values, name, scale_layout=layout, backend="torch", **seeded(name))
        )


@pytest.mark.parametrize("kernels", ["cuda", "triton"], indirect=True)
def test_it_is_one_kernel(kernels):
    with launchers.dry_run() as noted:
        qgen.quantize_with_transpose(meta(256, 256), "fp8_group128", backend=kernels, arch="sm90")
    assert [len(each.impl.code.sources(each.problem)) for each in noted] == [1]


def test_under_torch_compile():
    x = randn(128, 256)
    compiled = torch.compile(qgen.quantize_with_transpose, fullgraph=True, backend="aot_eager")
    for found, expected in zip(compiled(x, "mxfp8"), qgen.quantize_with_transpose(x, "mxfp8"), strict=True):
        assert_same_parts(found, expected)
