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
    scales,
    spread,
    tensor,
    ungrouped,
    wide,
)
from tests.support import DEVICE, HAS_GPU, assert_same_bytes, randn

FNUZ = torch.float8_e4m3fnuz
C448 = ONE / 448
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


@LAYOUTS
@pytest.mark.parametrize(("size", "eps"), [(128, 1e-10), (96, 0.5)])
def test_group_fp8(size, eps, column_major, aligned, pitch):
    x = randn(257, 4224)
    values, top = groups(x, size)
    scale = top.clamp(min=eps) / 448
    found = sglang.per_token_group_quant_fp8(x, size, eps, column_major, aligned)
    assert_results(found, ungrouped(fp8(values / scale if column_major else values * (1 / scale)), scale))
    assert found[1].stride() == ((1, pitch) if pitch else (4224 // size, 1))


@LAYOUTS
def test_cuda_group_fp8(column_major, aligned, pitch):
    x = million()
    x[1] = 0
    values, top = groups(x, 128)
    scale = top.clamp(min=1e-10) * C448
    found = sglang.sglang_per_token_group_quant_fp8(x, 128, 1e-10, column_major, aligned)
    assert_results(found, ungrouped(fp8(values * (1 / scale)), scale))
    assert found[1].stride() == ((1, pitch) if pitch else (32, 1))


def test_fp8_per_token():
    x = million()
    scale = amax(wide(x)) * C448
    expected = fp8(wide(x) * (1 / scale)), scale
    assert_results(sglang.sglang_per_token_quant_fp8(x), expected)
    assert_results(sglang.scaled_fp8_quant(x, use_per_token_if_dynamic=True), expected)


def test_a_zero_row_has_zero_codes():
    codes, scale = sglang.sglang_per_token_quant_fp8(randn(2, 8).zero_())
    assert not scale.any()
    assert not codes.view(torch.uint8).any()


def per_tensor(values):
    scale = values.abs().max().view(1) * C448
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


@pytest.mark.parametrize(
    ("arguments", "options", "eps", "dtype"),
    [
        ((), {}, 1e-12, FP8),
        ((1e6,), {}, 1e6, FP8),
        ((), {"eps": 1e6, "dtype": FP8}, 1e6, FP8),
        ((1e6, torch.float8_e5m2), {}, 1e6, torch.float8_e5m2),
        ((1e6,), {"dtype": torch.float8_e5m2}, 1e6, torch.float8_e5m2),
    ],
)
def test_mla_per_tensor_in_its_older_form(arguments, options, eps, dtype):
    x, bound = randn(2, 5, 64), torch.finfo(dtype).max
    scale = wide(x).abs().max().view(1).clamp(min=eps) / bound
    codes = (wide(x) * (1 / scale)).clamp(-bound, bound).to(dtype)
    assert_results(sglang.per_tensor_quant_mla_fp8(x, *arguments, **options), (codes, scale))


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


def test_mla_masked_under_its_older_name():
    older = sglang.per_tensor_quant_mla_deep_gemm_masked_fp8
    assert older is sglang.per_token_group_quant_mla_deep_gemm_masked_fp8


def test_int8_per_token():
    x = million().view(257, 2, -1)
    x[1] = 0
    top = amax(wide(x)).clamp(min=1e-10)
    scaled = (wide(x) * (torch.tensor(127.0) / top)).double()
    assert_results(sglang.per_token_quant_int8(x), (int8(scaled + 0.5 * scaled.sign()), top / 127))


def test_group_int8():
    x = million()
    values, top = groups(x, 128)
    scale = top.clamp(min=1e-10) / 127
    assert_results(sglang.per_token_group_quant_int8(x, 128), ungrouped(int8(values / scale), scale))


def test_cuda_group_int8():
    x = million()
    values, top = groups(x, 128)
    scale = top.clamp(min=1e-10) * (ONE / 127)
    expected = ungrouped(int8(values * (1 / scale)), scale)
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


@pytest.mark.parametrize("shape", [(40, 1), (1, 72), (72,), (1,), ()], ids=str)
def test_channels(shape):
    codes, scale = weights(40, 72), scales(*shape).bfloat16()
    expected = to_tensor_quant(wide(codes) * wide(scale), FP8)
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


def test_a_fused_checkpoint_is_not_requantized():
    weight, scale = weights(4, 16), tensor([0.5, torch.finfo(torch.float32).min])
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
        (lambda x: sglang.per_tensor_quant_mla_fp8(x[None], scales(1), FP8), TypeError, "eps"),
        (lambda x: sglang.per_tensor_quant_mla_deep_gemm_masked_fp8(x), ValueError, "x must be 3-D"),
        (lambda x: sglang.per_tensor_quant_mla_deep_gemm_masked_fp8(x[None], dtype=FNUZ), TypeError, "dtype"),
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
        (lambda x: sglang.channel_quant_to_tensor_quant(fp8(x), scales(4)), ValueError, "x_s"),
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
