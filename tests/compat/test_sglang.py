import subprocess
import sys
from pathlib import Path

import pytest
import torch

import qgen
from qgen.compat import sglang
from tests.compat.formulas import (
    FP8,
    ONE,
    amax,
    assert_results,
    fp8,
    groups,
    int8,
    million,
    pow2_ceil,
    scales,
    spread,
    tensor,
    ungrouped,
    wide,
)
from tests.support import DEVICE, HAS_GPU, assert_same_bytes, randn

FNUZ = torch.float8_e4m3fnuz
C448 = ONE / 448
group_fp8 = sglang.per_token_group_quant_fp8
LAYOUTS = pytest.mark.parametrize(
    ("column_major", "aligned", "pitch"), [(False, True, None), (True, False, 257), (True, True, 260)]
)


def weights(*shape, dtype=FP8):
    return (randn(*shape, dtype=torch.float32, seed=2) * 30).clamp(-224, 224).to(dtype)


def test_platform_constants():
    assert not sglang.is_fp8_fnuz()
    assert (sglang.fp8_dtype, sglang.fp8_max, sglang.fp8_min) == (FP8, 448.0, -448.0)
    assert not hasattr(sglang, "fp8_mid")


def test_platform_constants_on_gfx942(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("qgen.compat._common.arch_of", lambda device: "gfx942")
    assert sglang.is_fp8_fnuz()
    assert (sglang.fp8_dtype, sglang.fp8_max, sglang.fp8_min) == (FNUZ, 224.0, -224.0)


def test_import_and_plain_calls_need_neither_a_gpu_nor_the_compiler():
    script = """
import sys, torch
from qgen.compat.sglang import *
from qgen.compat import vllm
per_token_group_quant_fp8(torch.ones(2, 128), 128), vllm.scaled_fp8_quant(torch.ones(2, 128))
print(fp8_max, torch.cuda.is_initialized(), "lark" in sys.modules)
"""
    root = Path(qgen.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=root)
    assert done.stdout.split() == ["448.0", "False", "False"], done.stderr


def by_groups(x, size, ue8m0=False):
    values, top = groups(x, size)
    top = top.clamp(min=1e-10)
    scale = pow2_ceil(top * C448) if ue8m0 else top * C448
    return ungrouped(fp8(values / scale if ue8m0 else values * (448 * ONE / top)), scale)


@LAYOUTS
def test_group_fp8(column_major, aligned, pitch):
    x = million()
    x[1] = 0
    found = sglang.per_token_group_quant_fp8(x, 128, 1e-10, column_major, aligned)
    assert_results(found, by_groups(x, 128))
    assert found[1].stride() == ((1, pitch) if pitch else (32, 1))
    again = sglang.per_token_group_quant_fp8(
        x[:, :128], 128, 1e-10, column_major, aligned, output_q=found[0][:, :128]
    )
    assert again[1].stride() == (1, pitch or 1)


def test_powers_of_two_as_floats_and_packed():
    x = randn(5, 6 * 96)
    x[1] = 0
    codes, scale = by_groups(x, 96, ue8m0=True)
    assert_results(sglang.per_token_group_quant_fp8(x, 96, scale_ue8m0=True), (codes, scale))
    words = torch.nn.functional.pad(scale.view(torch.int32) >> 23, (0, 2)).to(torch.uint8).view(torch.int32)
    found = sglang.per_token_group_quant_fp8(x, 96, 1e-10, True, True, True)
    assert_results(found, (codes, words))
    assert found[1].stride() == (1, 8)
    by_rows = torch.full_like(words, -1, device=DEVICE)
    sglang.per_token_group_quant_fp8(x, 96, scale_ue8m0=True, output_s=by_rows)
    assert_same_bytes(by_rows, words)


@pytest.mark.parametrize("count", [torch.int32, torch.int64], ids=str)
def test_gated_and_masked_groups_fill_only_their_rows(count):
    x = randn(2, 5, 512).clamp(-8, 8)
    gate, up = x.cpu().chunk(2, -1)
    codes, scale = by_groups(torch.nn.functional.silu(gate) * up, 128)
    assert_results(sglang.per_token_group_quant_fp8(x, 128, fuse_silu_and_mul=True), (codes, scale))
    q, s = fp8(x.new_ones(2, 5, 256)), torch.ones(2, 2, 8, device=DEVICE).mT[:, :5]
    found = sglang.per_token_group_quant_fp8(
        x, 128, fuse_silu_and_mul=True, masked_m=tensor([5, 2], count), output_q=q, output_s=s
    )
    assert found[0] is q and found[1] is s
    codes[1, 2:], scale[1, 2:] = 1, 1
    assert_results(found, (codes, scale))


def test_fp8_per_token():
    x = million()
    scale = amax(wide(x)) * C448
    expected = fp8(wide(x) * (1 / scale)), scale
    assert_results(sglang.sglang_per_token_quant_fp8(x), expected)
    assert_results(sglang.scaled_fp8_quant(x, use_per_token_if_dynamic=True), expected)
    q, s = torch.empty_like(x, dtype=FP8), scales(257, 1)
    sglang.per_token_group_quant_fp8(x, 4096, output_q=q, output_s=s)
    assert_results((q, s), expected)


def test_a_zero_row_has_zero_codes():
    codes, scale = sglang.sglang_per_token_quant_fp8(randn(2, 8).zero_())
    assert not scale.any()
    assert not codes.view(torch.uint8).any()


def per_tensor(values):
    scale = values.abs().max().view(1) / 448
    return fp8(values * (1 / scale)), scale


def test_fp8_per_tensor():
    x = million()
    assert_results(sglang.scaled_fp8_quant(x), per_tensor(wide(x)))


def test_static_fp8():
    x, scale = million(torch.float32), scales()
    codes = fp8(wide(x) * (1 / wide(scale)))
    for found in sglang.static_quant_fp8(x, scale), sglang.scaled_fp8_quant(x, scale):
        assert found[1] is scale
        assert_same_bytes(found[0], codes)
    repeated = sglang.static_quant_fp8(x.view(257, 2, -1), scale, repeat_scale=True)
    assert_results(repeated, (codes.view(257, 2, -1), scale.expand(514, 1)))
    assert repeated[1].is_contiguous()


@pytest.mark.parametrize(("static", "per_token"), [(True, False), (False, False), (False, True)])
def test_padding(static, per_token):
    x, given = randn(5, 64), scales(1) if static else None
    codes, scale = sglang.scaled_fp8_quant(x, given, 17, per_token)
    assert (codes.shape, scale.shape) == ((17, 64), (17, 1) if per_token else (1,))
    assert_results((codes[:5], scale[:5]), sglang.scaled_fp8_quant(x, given, None, per_token))


@pytest.mark.parametrize("previous", [0.0, 1000.0])
def test_mla_per_tensor(previous):
    x, x_s_out = million().view(257, 8, 512).transpose(0, 1), tensor([previous])
    scale = (wide(x).abs().max().view(1) / 448).clamp(min=previous)
    found = sglang.per_tensor_quant_mla_fp8(x, x_s_out)
    assert_results(found, (fp8(wide(x) * (1 / scale)), scale))
    assert found[0].is_contiguous()
    assert found[1] is x_s_out


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2], ids=str)
def test_mla_masked(dtype):
    x = million().view(257, 8, 512).transpose(0, 1)
    x[1] = 0
    values, top = groups(x, 128)
    scale = top.clamp(min=1e-12) / 448
    codes, found, *rest = sglang.per_token_group_quant_mla_deep_gemm_masked_fp8(x, dtype=dtype)
    assert_results(rest, (torch.full((8,), 257, dtype=torch.int32), 257, 512))
    assert (codes.shape, codes.is_contiguous()) == ((8, 512, 512), True)
    assert (found.shape, found.stride()) == ((8, 512, 4), (2048, 1, 512))
    expected = ungrouped((values / scale).clamp(-448, 448).to(dtype), scale)
    assert_results((codes[:, :257], found[:, :257]), expected)


def test_int8_per_token():
    x = million().view(257, 2, -1)
    x[1] = 0
    top = amax(wide(x)).clamp(min=1e-10)
    scaled = (wide(x) * (torch.tensor(127.0) / top)).double()
    assert_results(sglang.per_token_quant_int8(x), (int8(scaled + 0.5 * scaled.sign()), top / 127))


def test_int8_per_token_with_sums_and_narrow_scales():
    x = randn(2, 3, 64).clamp(-8, 8).round()
    codes, scale = sglang.per_token_quant_int8(x)
    expected = codes, scale.half(), x.double().sum(-1).to(x.dtype)
    assert_results(sglang.per_token_quant_int8(x, torch.float16, cal_sum=True), expected)


def test_group_int8():
    x = million()
    values, top = groups(x, 128)
    scale = top.clamp(min=1e-10) / 127
    assert_results(sglang.per_token_group_quant_int8(x, 128), ungrouped(int8(values / scale), scale))


def test_cuda_group_int8():
    x = million()
    values, top = groups(x, 128)
    top = top.clamp(min=1e-10)
    expected = ungrouped(int8(values * (127 * ONE / top)), top * (ONE / 127))
    assert_results(sglang.sglang_per_token_group_quant_int8(x, 128), expected)


def to_float8(values, dtype=FP8):
    bound = torch.finfo(dtype).max
    multiplier = 1 / values.abs().max().clamp(min=1e-12) * bound
    return (values * multiplier).clamp(-bound, bound).to(dtype), 1 / multiplier


@pytest.mark.parametrize("dtype", [FP8, FNUZ, torch.float8_e5m2], ids=str)
def test_input_to_float8(dtype):
    x = million().t()
    found = sglang.input_to_float8(x, dtype)
    assert_results(found, to_float8(wide(x), dtype))
    assert found[0].is_contiguous()
    out = torch.empty(8, 5, dtype=dtype, device=DEVICE).t()
    codes, scale = sglang.input_to_float8(x[:5, :8], dtype, out=out)
    assert codes is out
    assert_results((out, scale), to_float8(wide(x[:5, :8]), dtype))


def to_tensor_quant(values, dtype):
    return per_tensor(values) if HAS_GPU else to_float8(values, dtype)


@pytest.mark.parametrize(
    ("block", "dtype"), [([128, 128], FP8), ([128, 128], FNUZ), ((64, 32), torch.float8_e5m2)], ids=str
)
def test_blocks(block, dtype):
    codes = weights(200, 300, dtype=dtype)
    scale = scales(-(-200 // block[0]), -(-300 // block[1]))
    values = wide(codes) * spread(scale, *block, codes.shape)
    assert_results(sglang.block_quant_to_tensor_quant(codes, scale, block), to_tensor_quant(values, dtype))
    assert_same_bytes(sglang.block_quant_dequant(codes, scale, block, torch.bfloat16), values.bfloat16())


@pytest.mark.parametrize("shape", [(40, 1), (1, 72), (40,), (1,), ()], ids=str)
def test_channels(shape):
    codes, scale = weights(40, 72), scales(*shape).bfloat16()
    expected = to_tensor_quant(wide(codes) * (wide(scale)[:, None] if scale.ndim == 1 else wide(scale)), FP8)
    assert_results(sglang.channel_quant_to_tensor_quant(codes, scale), expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_normalize_to_fnuz(transposed):
    bits = torch.arange(256, dtype=torch.uint8, device=DEVICE).repeat(301, 3)
    expected = bits.masked_fill(bits == 0x80, 0).masked_fill(bits & 0x7F == 0x7F, 0x80)
    weight = torch.nn.Parameter(bits.view(FP8).t() if transposed else bits.view(FP8), requires_grad=False)
    weight_scale, input_scale = tensor([0.5, 3.0]), tensor(0.25)
    converted, *doubled = sglang.normalize_e4m3fn_to_e4m3fnuz(weight, weight_scale, input_scale)
    assert (converted.dtype, converted.data_ptr(), converted.stride()) == (
        FNUZ,
        bits.data_ptr(),
        weight.stride(),
    )
    assert_same_bytes(bits, expected)
    assert_results(doubled, (tensor([1.0, 6.0]), tensor(0.5)))
    assert (weight_scale.tolist(), input_scale.item()) == ([0.5, 3.0], 0.25)


def test_normalize_without_an_input_scale():
    assert sglang.normalize_e4m3fn_to_e4m3fnuz(weights(2, 8), scales(1))[2] is None


def test_requantize_with_max_scale():
    weight, scale, widths = weights(257, 4099), scales(3), [128, 1, 128]
    shards = [shard.half() * s for shard, s in zip(weight.split(widths), scale, strict=True)]
    expected = fp8(wide(torch.cat(shards)) * (1 / wide(scale).max()))
    found = sglang.requantize_with_max_scale(weight, scale, widths)
    assert found[1] is weight
    assert_results(found, (scale.max(), expected))


def test_requantizing_in_place_on_each_backend(kernels):
    """The conversions rely on a kernel reading each code before it writes that one, and no other."""
    codes = weights(5, 1031)
    old = qgen.QuantizedTensor("fp8_tensor", codes.shape, codes=codes, scale=tensor([0.3]))
    new = qgen.QuantizedTensor("vllm_fp8", codes.shape, codes=codes, scale=tensor([0.0]))
    expected = qgen.requantize(old, "vllm_fp8", dtype=torch.float16, scale=0.7, backend="torch")
    qgen.requantize(old, "vllm_fp8", dtype=torch.float16, scale=0.7, backend=kernels, out=new)
    assert_same_bytes(codes, expected.codes)


@pytest.mark.parametrize("listed", [[0.5, torch.finfo(torch.float32).min], [1e-9], [1e-9, 1e-9]], ids=str)
def test_shards_under_one_scale_are_not_requantized(listed):
    weight, scale = weights(4, 16), tensor(listed)  # 1e-9 would not survive fp16
    assert_results(sglang.requantize_with_max_scale(weight, scale, [2, 2]), (scale[0], weights(4, 16)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: sglang.per_token_group_quant_fp8(None, 128), TypeError, "x must be a tensor"),
        (lambda x: sglang.per_token_group_quant_fp8(x, 100), ValueError, "group_size"),
        (lambda x: sglang.sglang_per_token_group_quant_fp8(x, -128), ValueError, "group_size"),
        (lambda x: sglang.sglang_per_token_quant_fp8(x[None]), ValueError, "x must be 2-D"),
        (lambda x: sglang.sglang_per_token_quant_fp8(x, torch.int8), TypeError, "dtype"),
        (lambda x: sglang.static_quant_fp8(x, scales(4)), ValueError, "x_s must have one element"),
        (lambda x: sglang.static_quant_fp8(x, scales(1).int()), TypeError, "x_s must have a floating"),
        (lambda x: sglang.scaled_fp8_quant(x.double()), TypeError, "input must be bfloat16"),
        (lambda x: sglang.scaled_fp8_quant(x, scales(4, 1)), ValueError, "scale must have one element"),
        (lambda x: sglang.per_tensor_quant_mla_fp8(x, scales(1)), ValueError, "x must be 3-D"),
        (lambda x: sglang.per_tensor_quant_mla_fp8(x[None], scales()), ValueError, "x_s_out"),
        (lambda x: sglang.per_tensor_quant_mla_fp8(x[None], scales(1).half()), TypeError, "x_s_out"),
        (lambda x: group_fp8(x, 128, 0.5), ValueError, "eps"),
        (lambda x: group_fp8(x, 128, 1e-10, True, False, True), ValueError, "scale_tma_aligned"),
        (lambda x: group_fp8(x, 256, fuse_silu_and_mul=True), ValueError, "fuse_silu_and_mul"),
        (lambda x: group_fp8(x, 128, masked_m=scales(4).int()), ValueError, "masked_m"),
        (lambda x: group_fp8(x, 128, output_q=int8(x)), TypeError, "output_q"),
        (lambda x: group_fp8(x, 128, output_s=scales(4, 1)), ValueError, "output_s"),
        (lambda x: group_fp8(x, 128, output_s=scales(4, 1).int()), TypeError, "output_s"),
        (lambda x: sglang.sglang_per_token_group_quant_int8(x, 128, 0.5), ValueError, "eps"),
        (lambda x: sglang.per_token_quant_int8(x, torch.int8), TypeError, "scale_dtype"),
        (lambda x: sglang.input_to_float8(x, out=x), TypeError, "out must be"),
        (lambda x: sglang.per_token_group_quant_mla_deep_gemm_masked_fp8(x), ValueError, "x must be 3-D"),
        (
            lambda x: sglang.per_token_group_quant_mla_deep_gemm_masked_fp8(x[None], dtype=FNUZ),
            TypeError,
            "dtype",
        ),
        (lambda x: sglang.per_token_group_quant_int8(x, 128, dtype=FP8), TypeError, "dtype"),
        (lambda x: sglang.input_to_float8(x, torch.int8), TypeError, "dtype"),
        (lambda x: sglang.block_quant_to_tensor_quant(x, scales(1, 2), [128, 128]), TypeError, "x_q_block"),
        (lambda x: sglang.block_quant_to_tensor_quant(fp8(x), scales(2, 1), [128, 128]), ValueError, "x_s"),
        (lambda x: sglang.block_quant_to_tensor_quant(fp8(x), scales(1, 2), 128), TypeError, "block_size"),
        (
            lambda x: sglang.block_quant_dequant(fp8(x), scales(1, 2), [0, 128], x.dtype),
            ValueError,
            "block_size",
        ),
        (lambda x: sglang.block_quant_dequant(fp8(x), scales(1, 2), [128, 128], FP8), TypeError, "dtype"),
        (lambda x: sglang.channel_quant_to_tensor_quant(fp8(x), scales(256)), ValueError, "x_s"),
        (lambda x: sglang.normalize_e4m3fn_to_e4m3fnuz(x, scales(1)), TypeError, "weight must be"),
        (lambda x: sglang.normalize_e4m3fn_to_e4m3fnuz(fp8(x), None), TypeError, "weight_scale"),
        (lambda x: sglang.requantize_with_max_scale(x, scales(2), [2, 2]), TypeError, "weight must be"),
        (lambda x: sglang.requantize_with_max_scale(fp8(x), scales(2), [2, 3]), ValueError, "logical_widths"),
        (lambda x: sglang.requantize_with_max_scale(fp8(x), scales(3), [2, 2]), ValueError, "weight_scale"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(randn(4, 256))
