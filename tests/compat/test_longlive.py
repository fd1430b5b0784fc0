"""LongLive's chunk dequantizer, against its formula."""

import enum
from types import SimpleNamespace

import pytest
import torch
from torchao.prototype.mx_formats.utils import to_blocked

from qgen.compat.longlive import dequantize_kv_cache_fp4, scale_rule_to_fp4_limits
from tests.support import DEVICE, assert_same_bytes

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def chunk(seed, rows, size):
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(256, (rows, size // 2), dtype=torch.uint8, generator=generator)
    scales = torch.randint(127, (rows, size // 16), dtype=torch.uint8, generator=generator)
    nibbles = torch.stack([codes & 15, codes >> 4], 2).flatten(1).long()
    products = E2M1[nibbles] * scales.view(torch.float8_e4m3fn).float().repeat_interleave(16, 1)
    return (
        codes.to(DEVICE),
        to_blocked(scales).to(DEVICE),
        torch.tensor([seed + 0.7, 9.0], device=DEVICE),
        products,
    )


def call(chunks, **options):
    settings = {"num_heads": 3, "block_token_size": 50, "dtype": torch.float32, "scale_rule": "mse"} | options
    return dequantize_kv_cache_fp4(*([each[i] for each in chunks] for i in range(3)), **settings)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("size", "limits", "reach"),
    [
        (128, {}, 1536),
        (80, {"scale_rule": "static_4", "e2m1_max": 1}, 1792),
        (128, {"e2m1_max": 6, "e4m3_max": 100.1}, 600.6),
    ],
)
def test_values(dtype, size, limits, reach):
    chunks = [chunk(seed, 256, size) for seed in range(3)]
    expected = torch.cat(
        [products[:150] * (amax[0].cpu() * torch.tensor(1 / reach)) for *_, amax, products in chunks]
    )
    assert_same_bytes(call(chunks, dtype=dtype, **limits), expected.to(dtype).view(1, 150, 3, size))


def test_limits():
    asked = SimpleNamespace(max_allowed_e2m1_value=lambda: 5, max_allowed_e4m3_value=lambda: 7)
    rules = [
        asked,
        enum.Enum("ScaleRule", "static_4").static_4,
        " 'STATIC_6' ",
        "mae",
        "l1_norm",
        "a.b.abs_max",
    ]
    assert list(map(scale_rule_to_fp4_limits, rules)) == [(5, 7), (4, 448), (6, 448), *[(6, 256)] * 3]
    with pytest.raises(ValueError, match="scale_rule must be"):
        scale_rule_to_fp4_limits("best")


@pytest.mark.parametrize(
    ("rows", "options", "error"),
    [
        ([256], {"dtype": torch.int8}, ValueError),
        ([256], {"scale_rule": None}, ValueError),
        ([256], {"e2m1_max": 0, "e4m3_max": 448}, ValueError),
        ([], {}, RuntimeError),
        ([128], {}, RuntimeError),
        ([256, 384], {}, RuntimeError),
    ],
)
def test_bad_arguments(rows, options, error):
    with pytest.raises(error):
        call([chunk(0, count, 128) for count in rows], **options)


def test_scales_that_are_cut_short_are_refused():
    codes, scales, amax, _ = chunk(0, 256, 128)
    with pytest.raises(RuntimeError, match="scale_factors"):
        call([(codes, scales[:-1], amax)])
