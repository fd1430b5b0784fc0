"""Against vLLM's own kernels: the cache writers bit for bit, and the fused ops nearly so."""

import pytest
import torch

import qgen
from qgen.compat import vllm
from tests.compat.real import FP8, HALVES, ROWS, WIDTH, scales, values, zeros
from tests.fused.oracle import assert_close_codes
from tests.support import DEVICE, assert_same_bytes, normal

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("dtype", HALVES, ids=str),
    pytest.mark.usefixtures("ops"),
]


def slots():
    found = torch.randperm(40 * 16, generator=torch.Generator().manual_seed(0))[: ROWS - 3].to(DEVICE)
    return torch.where(found % 9 == 0, -1, found)


def inputs(dtype):
    return (
        normal(ROWS, WIDTH, dtype=dtype) * 2,
        normal(ROWS, WIDTH, dtype=dtype, seed=1),
        normal(WIDTH, dtype=dtype),
    )


def test_static_ops(dtype):
    (x, residual, weight), scale = inputs(dtype), scales(1)
    for name, arguments, width in (
        ("rms_norm_static_fp8_quant", lambda _: (x, weight, scale, 1e-6), WIDTH),
        ("fused_add_rms_norm_static_fp8_quant", lambda own: (x, own, weight, scale, 1e-6), WIDTH),
        ("silu_and_mul_quant", lambda _: (x, scale), WIDTH // 2),
    ):
        results = [(zeros(ROWS, width, dtype=FP8), residual.clone()) for _ in range(2)]
        for library, (codes, own) in zip((vllm, torch.ops._C), results, strict=True):
            getattr(library, name)(codes, *arguments(own))
        assert_close_codes(results[0][0], results[1][0])
        assert_same_bytes(results[0][1], results[1][1], name)


@pytest.mark.parametrize("quant_dtype", [FP8, torch.int8], ids=str)
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("size", [WIDTH, 128])
def test_dynamic_norms(dtype, quant_dtype, adds, size):
    x, residual, weight = inputs(dtype)
    ours, theirs = (residual.clone() if adds else None for _ in range(2))
    codes, scale = zeros(ROWS, WIDTH, dtype=quant_dtype), zeros(ROWS, WIDTH // size)
    if size == WIDTH:
        found = vllm.rms_norm_dynamic_per_token_quant(x, weight, 1e-6, quant_dtype, None, ours)
        torch.ops._C.rms_norm_dynamic_per_token_quant(codes, x, weight, scale, 1e-6, None, theirs)
    else:
        found = vllm.rms_norm_per_block_quant(x, weight, 1e-6, quant_dtype, [1, size], None, ours)
        torch.ops._C.rms_norm_per_block_quant(codes, x, weight, scale, 1e-6, None, theirs, size, False)
    assert_close_codes(found[0], codes)
    assert (found[1] != scale).float().mean() < 0.01
    if adds:
        assert_same_bytes(ours, theirs)
    elif quant_dtype == FP8 and size == WIDTH:
        assert_close_codes(qgen.rms_norm_quantize(x, weight, "fp8_token").codes, codes)


@pytest.mark.parametrize("quant_dtype", [FP8, torch.int8], ids=str)
def test_silu_per_block(dtype, quant_dtype):
    x, codes, scale = inputs(dtype)[0], zeros(ROWS, WIDTH // 2, dtype=quant_dtype), zeros(ROWS, WIDTH // 256)
    found = vllm.silu_and_mul_per_block_quant(x, 128, quant_dtype)
    torch.ops._C.silu_and_mul_per_block_quant(codes, x, scale, 128, None, False)
    assert_close_codes(found[0], codes)
    torch.testing.assert_close(found[1], scale, rtol=2e-6, atol=0)


@pytest.mark.parametrize("kind", ["auto", "fp8", "fp8_e5m2"])
@pytest.mark.parametrize(("heads", "head_major"), [(1, False), (8, False), (8, True)])
def test_reshape_and_cache_flash(dtype, kind, heads, head_major):
    packed = values(dtype).clone()
    packed[0, :4] = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0])
    key, value = packed.view(ROWS, 4, 8, 128).unbind(1)[:2]
    caches = zeros(
        2, 2, 40, *((8, 16) if head_major else (16, 8)), 128, dtype=dtype if kind == "auto" else torch.uint8
    )
    caches = caches.transpose(3, 4) if head_major else caches
    for library, pair in zip((vllm, torch.ops._C_cache_ops), caches, strict=True):
        library.reshape_and_cache_flash(key, value, *pair, slots(), kind, scales(heads), scales(heads) * 3)
    assert_same_bytes(caches[0], caches[1])


@pytest.mark.parametrize(("kind", "width"), [("auto", 576), ("fp8", 576), ("fp8_ds_mla", 656)])
def test_concat_and_cache_mla(dtype, kind, width):
    kv_c, k_pe = values(dtype)[:, :512].clone(), values(dtype)[:, 512:576]
    kv_c[1, :128], kv_c[2, :128] = 0, 448
    caches = zeros(2, 40, 16, width, dtype=dtype if kind == "auto" else torch.uint8)
    for library, cache in zip((vllm, torch.ops._C_cache_ops), caches, strict=True):
        library.concat_and_cache_mla(kv_c, k_pe, cache, slots(), kind, scales(1))
    if kind == "fp8_ds_mla" and dtype == torch.float16:
        # vLLM takes amax from the bits of fp16 as integers, so only its rotary parts can be compared.
        live = slots() >= 0
        amax = (kv_c.view(torch.int16).int() & 0xFFFF).view(-1, 4, 128).amax(2)[: len(live)][live]
        theirs = caches[1].flatten(0, 1)[slots()[live], 512:528].view(torch.float32)
        assert torch.equal(theirs, (amax / 448).clamp(min=1e-4).log2().ceil().exp2())
        caches = caches[..., 528:]
    assert_same_bytes(caches[0], caches[1])
