"""vLLM's fused ops and cache writers, against their formulas in plain torch."""

import pytest
import torch
import torch.nn.functional as F

from qgen.compat import vllm
from tests.fused.oracle import assert_close_codes
from tests.kv.support import entry, integers
from tests.support import DEVICE, assert_same_bytes, normal, randn

FP8 = torch.float8_e4m3fn
every_dtype = pytest.mark.parametrize("dtype", [FP8, torch.int8], ids=str)


def cast(values, dtype=FP8):
    if dtype == torch.int8:
        return values.round().clamp(-128, 127).to(dtype)
    return values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def normalized(z):
    return z.double() * torch.rsqrt(z.double().square().mean(-1, keepdim=True) + 1e-5)


def number(value):
    return torch.tensor([value], device=DEVICE)


def floor_and_top(dtype):
    return (1 / (448 * 512), 448) if dtype == FP8 else (2.0**-23, 127)


def test_the_static_ops():
    x, residual, weight, scale = (
        normal(2, 9, 640)[..., :512],
        normal(2, 9, 512, seed=1),
        normal(512),
        number(0.03),
    )
    result, total = torch.empty(2, 9, 512, dtype=FP8, device=DEVICE), x + residual
    vllm.rms_norm_static_fp8_quant(result, x, weight, scale, 1e-5)
    assert_close_codes(result, cast((normalized(x) * weight).bfloat16().float() * (1 / scale)))
    vllm.fused_add_rms_norm_static_fp8_quant(result, x, residual, weight, scale, 1e-5)
    assert_close_codes(result, cast((normalized(total) * weight).bfloat16().float() * (1 / scale)))
    assert_same_bytes(residual, total)
    vllm.silu_and_mul_quant(result, torch.cat([x, total], -1), scale)
    assert_close_codes(result, cast((F.silu(x.double()).bfloat16() * total).float() * (1 / scale)))


@every_dtype
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize(("size", "options", "strides"), [
    (512, None, (1, 1)), (128, {}, (4, 1)), (64, {"is_scale_transposed": True}, (1, 9)),
    (128, {"is_scale_transposed": True, "tma_alignment": 4}, (1, 12)),
])  # fmt: skip
def test_the_dynamic_norms(dtype, adds, size, options, strides):
    x, weight, residual = normal(9, 512), normal(512), normal(9, 512, seed=1) if adds else None
    x[0], bound = -residual[0] if adds else 0, number(2.5) if dtype == FP8 else None
    total = x.float() + residual if adds else x
    if options is None:
        codes, scale = vllm.rms_norm_dynamic_per_token_quant(x, weight, 1e-5, dtype, bound, residual)
    else:
        codes, scale = vllm.rms_norm_per_block_quant(
            x, weight, 1e-5, dtype, [1, size], bound, residual, **options
        )
    y, (floor, top) = (
        (normalized(total).bfloat16() * weight).float().unflatten(1, (-1, size)),
        floor_and_top(dtype),
    )
    expected = (y.abs().amax(2).clamp(max=2.5 if dtype == FP8 else torch.inf) / top).clamp(min=floor)
    torch.testing.assert_close(scale, expected, rtol=1e-6, atol=0)
    divides, steps = options is None and dtype == FP8, scale[..., None]
    assert_close_codes(codes, cast(y / steps if divides else y * (1 / steps), dtype).flatten(1))
    assert scale.stride() == strides
    if adds:
        assert_same_bytes(residual, total.bfloat16())


@every_dtype
def test_silu_per_block_is_not_rounded_and_bounds_the_scale(dtype):
    x, (floor, top) = normal(9, 512) * 2, floor_and_top(dtype)
    x[0] = 0
    codes, scale = vllm.silu_and_mul_per_block_quant(x, 64, dtype, number(6 / top), True)
    y = (F.silu(x[:, :256].double()) * x[:, 256:]).float().unflatten(1, (-1, 64))
    torch.testing.assert_close(scale, (y.abs().amax(2) / top).clamp(floor, 6 / top), rtol=1e-6, atol=0)
    assert_close_codes(codes, cast(y / scale[..., None], dtype).flatten(1))
    assert scale.stride() == (1, 9)


def test_silu_to_nvfp4():
    x, global_scale = normal(3, 160), number(300.0)
    codes, scale = (
        torch.empty(3, 40, dtype=torch.uint8, device=DEVICE),
        torch.ones(128, 2, dtype=torch.int32, device=DEVICE),
    )
    vllm.silu_and_mul_nvfp4_quant(codes, scale, x, global_scale)
    expected = vllm.scaled_fp4_quant((F.silu(x[:, :80].double()) * x[:, 80:]).bfloat16(), global_scale)
    assert_same_bytes(codes, expected[0])
    assert_same_bytes(scale.view(FP8), expected[1])


@pytest.mark.parametrize("kind", ["auto", "fp8", "fp8_e5m2"])
@pytest.mark.parametrize("per_head", [False, True])
def test_reshape_and_cache_flash(kind, per_head):
    key, value, dtype = randn(4, 2, 48), randn(4, 2, 32, seed=1), torch.float8_e5m2 if "e5m2" in kind else FP8
    scales = [torch.tensor([0.3, 0.001][: 1 + per_head], device=DEVICE) * n for n in (1, 2)]
    held = torch.bfloat16 if kind == "auto" else torch.uint8
    caches = [
        torch.zeros(2, 2, 4, x.shape[2], dtype=held, device=DEVICE).transpose(1, 2) for x in (key, value)
    ]
    vllm.reshape_and_cache_flash(key, value, *caches, integers([6, -1, 1]), kind, *scales)
    for x, cache, scale in zip((key, value), caches, scales, strict=True):
        stored = x if kind == "auto" else cast(x.float() / scale[:, None], dtype).view(held)
        expected = torch.zeros_like(cache)
        expected[1, 2], expected[0, 1] = stored[0], stored[2]
        assert_same_bytes(cache, expected)


@pytest.mark.parametrize(("kind", "width", "skip"), [
    ("auto", 576, False), ("fp8", 576, False), ("fp8", 576, True),
    ("fp8_ds_mla", 656, False), ("fp8_ds_mla", 528, False),
])  # fmt: skip
def test_concat_and_cache_mla(kind, width, skip):
    kv_c, k_pe = randn(2, 512), randn(2, 0 if width == 528 else 64, seed=1)
    cache = torch.zeros(1, 3, width, dtype=torch.bfloat16 if kind == "auto" else torch.uint8, device=DEVICE)
    vllm.concat_and_cache_mla(kv_c, k_pe, cache, integers([1, 2]), kind, number(0.3), skip)
    expected = torch.cat([kv_c, k_pe], 1)
    if kind != "auto":
        expected = (
            cast(expected.float() / number(1.0 if skip else 0.3)).view(torch.uint8)
            if kind == "fp8"
            else entry(kv_c, k_pe)[0]
        )
    assert_same_bytes(cache[0], torch.cat([torch.zeros_like(expected[:1]), expected]))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (
            lambda x: vllm.rms_norm_dynamic_per_token_quant(x, x[0], 1e-6, torch.int8, number(1.0)),
            ValueError,
            "scale_ub",
        ),
        (
            lambda x: vllm.rms_norm_dynamic_per_token_quant(x, x[0], 1e-6, torch.float16),
            TypeError,
            "quant_dtype",
        ),
        (lambda x: vllm.rms_norm_per_block_quant(x, x[0], 1e-6, FP8, [1, 48]), ValueError, "group_size"),
        (lambda x: vllm.silu_and_mul_quant(x.to(FP8), x, number(1.0)), ValueError, "result must have shape"),
        (lambda x: vllm.concat_and_cache_mla(x, x, x[None], x, "int4", x), ValueError, "kv_cache_dtype"),
        (
            lambda x: vllm.concat_and_cache_mla(x, x, x[None], x, "fp8", number(1.0)),
            TypeError,
            "kv_cache must be",
        ),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call(randn(2, 128))
