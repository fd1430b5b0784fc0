"""Scale layouts, against the formulas that their consumers use."""

import itertools

import pytest
import torch

import qgen
from tests.support import assert_same_bytes, assert_same_parts, randn, raw

LAYOUTS = ["row_major", "column_major", "tma_aligned", "packed_ue8m0", "swizzled_128x4"]


@pytest.mark.parametrize(
    ("layout", "strides"),
    [("row_major", (15, 3, 1)), ("column_major", (15, 1, 5)), ("tma_aligned", (24, 1, 8))],
)
def test_strided_layouts(layout, strides):
    x = randn(2, 5, 384)
    scale = qgen.quantize(x, "fp8_group128", scale_layout=layout).scale
    assert scale.stride() == strides
    assert torch.equal(scale.cpu(), x.cpu().float().unflatten(-1, (3, 128)).abs().amax(-1) / 448)


def test_packed_exponents():
    x = randn(5, 6 * 128)
    exponents = raw(qgen.quantize(x, "fp8_group128_ue8m0").scale).view(5, 6).tolist()
    packed = qgen.quantize(x, "fp8_group128_ue8m0", scale_layout="packed_ue8m0").scale
    assert (packed.dtype, packed.stride()) == (torch.int32, (1, 8))
    words = [
        [int.from_bytes(bytes(row[j : j + 4]), "little", signed=True) for j in (0, 4)] for row in exponents
    ]
    assert packed.tolist() == words


def test_swizzled_tiles():
    x = randn(131, 160)
    plain = raw(qgen.quantize(x, "nvfp4").scale).view(131, 10).tolist()
    expected = [0] * (256 * 12)
    for r, c in itertools.product(range(131), range(10)):
        expected[(r // 128 * 3 + c // 4) * 512 + r % 32 * 16 + r // 32 % 4 * 4 + c % 4] = plain[r][c]
    assert raw(qgen.quantize(x, "nvfp4", scale_layout="swizzled_128x4").scale).tolist() == expected


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(LAYOUTS, 2)))
def test_any_layout_converts_to_any_other(old, new):
    x = randn(2, 7, 160)
    converted = qgen.quantize(x, "mxfp8", scale_layout=old).with_layout(new)
    expected = qgen.quantize(x, "mxfp8", scale_layout=new)
    assert_same_parts(converted, expected)
    assert converted.scale.stride() == expected.scale.stride()
    assert_same_bytes(qgen.dequantize(converted), qgen.dequantize(qgen.quantize(x, "mxfp8")))


def test_fields_in_records_read_as_tensors():
    x = randn(3, 64)
    assert_same_bytes(qgen.quantize(x, "gguf_q4_1").min, x.unflatten(1, (2, 32)).amin(-1).half())
