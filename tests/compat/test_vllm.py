import sys
import types

import pytest
import torch

from qgen.compat import vllm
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
from tests.support import DEVICE, assert_same_bytes, randn


def buffer(*shape, dtype=FP8):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def test_fp8_dynamic_per_tensor():
    x = million()
    scale = wide(x).abs().max().view(1) / 448
    assert_results(vllm.scaled_fp8_quant(x), (fp8(wide(x) * (1 / scale)), scale))


@pytest.mark.parametrize("bound", [None, 3.0])
def test_fp8_dynamic_per_token(bound):
    x = million()
    x[1] = 0
    scale = (amax(wide(x)).clamp(max=bound or torch.inf) / 448).maximum(ONE / (448 * 512))
    found = vllm.scaled_fp8_quant(x, scale_ub=bound and tensor([bound]), use_per_token_if_dynamic=True)
    assert_results(found, (fp8(wide(x) / scale), scale))


STATIC = [
    ((), None, (256, 4096)),
    ((1,), (-1, -1), (256, 4096)),
    ((4096,), (-1, 1), (256, 1)),
    ((256,), (1, -1), (1, 4096)),
    ((32,), (-1, 128), (256, 128)),
    ((2,), (128, -1), (128, 4096)),
    ((1, 4096), None, (256, 1)),
    ((256, 1), None, (1, 4096)),
    ((256, 32), None, (1, 128)),
    ((256, 4096), None, (1, 1)),
    ((2, 32), None, (128, 128)),
    ((2, 32), (128, 128), (128, 128)),
]


@pytest.mark.parametrize(("shape", "group_shape", "tile"), STATIC, ids=str)
def test_fp8_static(shape, group_shape, tile):
    x, scale = million(torch.float32)[:256], scales(*shape)
    every = spread(scale.view(256 // tile[0], -1), *tile, x.shape)
    codes, returned = vllm.scaled_fp8_quant(x, scale, group_shape=group_shape)
    assert returned is scale
    assert_same_bytes(codes, fp8(wide(x) * (1 / every)))


FORMS = {
    "tensor": dict,
    "token": lambda: {"use_per_token_if_dynamic": True},
    "static": lambda: {"scale": scales(1)},
    "static rows": lambda: {"scale": scales(6, 1)},
    "static columns": lambda: {"scale": scales(1, 256)},
    "static groups": lambda: {"scale": scales(6, 2)},
    "static elements": lambda: {"scale": scales(6, 256)},
    "static blocks": lambda: {"scale": scales(3, 2)},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("padding", "rows"), [(17, 17), (4, 6), (0, 6)])
def test_fp8_padding(form, padding, rows):
    x, options = randn(6, 256), FORMS[form]()
    codes, scale = vllm.scaled_fp8_quant(x, num_token_padding=padding, **options)
    expected = vllm.scaled_fp8_quant(x, **options)
    assert (codes.shape, codes.stride()) == ((rows, 256), (256, 1))
    assert scale.shape == ((rows, 1) if form == "token" else expected[1].shape)
    assert_results((codes[:6], scale[:6]), expected)


@pytest.mark.parametrize("form", FORMS)
def test_fp8_output(form):
    x, output, options = randn(6, 300)[:, :256], buffer(6, 256), FORMS[form]()
    found = vllm.scaled_fp8_quant(x, output=output, **options)
    assert found[0] is output
    assert_results(found, vllm.scaled_fp8_quant(x.contiguous(), **options))


def test_fp8_of_zeros():
    codes, scale = vllm.scaled_fp8_quant(randn(2, 8).zero_())
    assert scale.item() == 0
    assert not codes.view(torch.uint8).any()


def test_nan_is_not_hidden():
    x = randn(2, 8)
    x[0, 3] = torch.nan
    codes, scale = vllm.scaled_fp8_quant(x, use_per_token_if_dynamic=True)
    assert scale.isnan().flatten().tolist() == codes[:, 3].float().isnan().tolist() == [True, False]
    assert torch.equal(vllm.scaled_fp8_quant(x, scales(1))[0].float().isnan(), x.isnan())


def test_int8_of_a_constant_row():
    codes, scale, azp = vllm.scaled_int8_quant(randn(1, 4).fill_(3), symmetric=False)
    assert ((codes - azp) * scale).flatten().tolist() == pytest.approx([3] * 4)


def test_int8_static():
    x, scale = million(torch.float32), scales(1)
    found = vllm.scaled_int8_quant(x, scale)
    assert found[1] is scale
    assert_results(found, (int8((wide(x) / wide(scale)).round()), scale, None))


def test_int8_static_with_a_zero_point():
    x, scale, azp = million(torch.float32), scales(1), tensor([-37], torch.int32)
    found = vllm.scaled_int8_quant(x, scale, azp, symmetric=False)
    assert_results(found, (int8((wide(x) * (1 / wide(scale))).round() - 37), scale, azp))


def test_int8_dynamic():
    x = million().view(257, 2, 2048)
    top = amax(wide(x))
    codes = int8((wide(x) * (torch.tensor(127.0) / top)).round())
    assert_results(vllm.scaled_int8_quant(x), (codes, top.view(-1, 1) / 127, None))


def test_int8_dynamic_with_zero_points():
    x = million().view(257, 2, 2048)
    x[0] = x[0].abs() + x[0].max()  # a range without zero, whose zero point is not an int8
    low, high = wide(x).aminmax(dim=-1, keepdim=True)
    scale = (high - low) / 255
    azp = (-128 - low / scale).round()
    expected = int8((wide(x) * (1 / scale)).round() + azp), scale.view(-1, 1), azp.int().view(-1, 1)
    assert_results(vllm.scaled_int8_quant(x, symmetric=False), expected)


@pytest.mark.parametrize("ue8m0", [False, True])
@pytest.mark.parametrize(("size", "eps"), [(128, 1e-10), (64, 0.5)])
def test_group_fp8(size, eps, ue8m0):
    x = million()
    x[1] = 0
    values, top = groups(x, size)
    scale = top.clamp(min=eps) / 448
    scale = pow2_ceil(scale.clamp(min=1e-10)) if ue8m0 else scale
    found = vllm.per_token_group_quant_fp8(x, size, eps, use_ue8m0=ue8m0)
    assert_results(found, ungrouped(fp8(values * (1 / scale)), scale))


@pytest.mark.parametrize("ue8m0", [False, True])
def test_group_fp8_of_strided_input(ue8m0):
    x = randn(257, 4224)[:, :4096]
    values, top = groups(x, 128)
    scale = top.clamp(min=1e-10) * (ONE / 448)
    scale = pow2_ceil(scale) if ue8m0 else scale
    found = vllm.per_token_group_quant_fp8(x, 128, use_ue8m0=ue8m0)
    assert_results(found, ungrouped(fp8(values / scale), scale))
    assert found[0].is_contiguous()


@pytest.mark.parametrize("own_buffer", [False, True])
@pytest.mark.parametrize(
    ("shape", "column_major", "aligned", "strides"),
    [
        ((5, 256), False, True, (2, 1)),
        ((5, 256), True, False, (1, 5)),
        ((5, 256), True, True, (1, 8)),
        ((3, 5, 256), True, True, (16, 1, 8)),
    ],
)
def test_group_fp8_layouts(shape, column_major, aligned, strides, own_buffer):
    x, out_q = randn(*shape), buffer(*shape) if own_buffer else None
    found = vllm.per_token_group_quant_fp8(x, 128, 1e-10, FP8, column_major, aligned, out_q)
    assert found[1].stride() == strides
    assert (found[0] is out_q) == own_buffer
    assert_results(found, vllm.per_token_group_quant_fp8(x, 128))


def test_group_fp8_follows_vllm_on_ue8m0(monkeypatch):
    x = randn(4, 256)
    settings = types.SimpleNamespace(is_deep_gemm_e8m0_used=lambda: True)
    monkeypatch.setitem(sys.modules, "vllm.utils.deep_gemm", settings)
    expected = vllm.per_token_group_quant_fp8(x, 128, use_ue8m0=True)
    assert_results(vllm.per_token_group_quant_fp8(x, 128), expected)


@pytest.mark.parametrize("own_buffer", [False, True])
@pytest.mark.parametrize(("shape", "size"), [((15, 640), 128), ((3, 5, 160), 32)])
def test_group_fp8_packed(shape, size, own_buffer):
    x, out_q = randn(*shape), buffer(*shape) if own_buffer else None
    values, top = groups(x, size)
    scale = pow2_ceil((top.clamp(min=1e-10) / 448).clamp(min=1e-10))
    exponents = torch.zeros(15, 8, dtype=torch.uint8)
    exponents[:, :5] = scale.view(torch.int32).view(15, 5) >> 23
    found = vllm.per_token_group_quant_fp8_packed_for_deepgemm(x, size, out_q=out_q)
    assert_results(found, (fp8(values * (1 / scale)).flatten(-2), exponents.view(torch.int32)))
    assert found[1].stride() == (1, 16)
    assert (found[0] is out_q) == own_buffer


def test_group_int8():
    x = million()
    values, top = groups(x, 128)
    scale = top.clamp(min=1e-10) / 127
    assert_results(vllm.per_token_group_quant_int8(x, 128), ungrouped(int8(values * (1 / scale)), scale))


def nvfp4(x, global_scale):
    values, top = groups(x, 16)
    scale = fp8(global_scale * (top * (ONE / 6)))
    step = scale.float() * (1 / global_scale)
    scaled = (values * torch.where(step == 0, 0, 1 / step)).flatten(-2)
    ties = enumerate([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])
    codes = sum(scaled.abs() >= tie if below % 2 else scaled.abs() > tie for below, tie in ties)
    codes = (codes + 8 * scaled.signbit()).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, scale.squeeze(-1)


def swizzled(scale):
    rows, columns = scale.shape
    tiles = -(-columns // 4)
    r, c = torch.arange(rows)[:, None], torch.arange(columns)
    out = torch.zeros(-(-rows // 128) * 128, tiles * 4, dtype=torch.uint8)
    offsets = (r // 128 * tiles + c // 4) * 512 + r % 32 * 16 + r // 32 % 4 * 4 + c % 4
    out.view(-1)[offsets] = scale.view(torch.uint8)
    return out.view(FP8)


@pytest.mark.parametrize("swizzle", [True, False])
@pytest.mark.parametrize(
    ("shape", "padded_n"), [((257, 4096), None), ((2, 65, 80), None), ((80,), 80), ((130, 80), 208)], ids=str
)
def test_fp4(shape, padded_n, swizzle):
    x = randn(*shape)
    global_scale = 2688 / x.abs().max().float()
    matrix = torch.nn.functional.pad(x.view(-1, shape[-1]), (0, (padded_n or shape[-1]) - shape[-1]))
    codes, scale = nvfp4(matrix, global_scale.cpu())
    found = vllm.scaled_fp4_quant(x, global_scale, swizzle, padded_n=padded_n)
    assert_results(found, (codes, swizzled(scale) if swizzle else scale))
    assert all(part.is_contiguous() for part in found)


def test_fp4_for_trtllm_above_32_rows():
    x, scale = randn(33, 64), tensor(2.0)
    assert_results(
        vllm.scaled_fp4_quant(x, scale, backend="flashinfer-trtllm"), vllm.scaled_fp4_quant(x, scale)
    )


@pytest.mark.parametrize(
    ("call", "shapes"),
    [
        (lambda x: vllm.scaled_fp8_quant(x), [(0, 256), (1,)]),
        (lambda x: vllm.scaled_fp8_quant(x, None, 17, None, True), [(17, 256), (17, 1)]),
        (lambda x: vllm.scaled_fp8_quant(x, scales(256), group_shape=(-1, 1)), [(0, 256), (256,)]),
        (lambda x: vllm.scaled_fp8_quant(x, scales(0, 2)), [(0, 256), (0, 2)]),
        (lambda x: vllm.scaled_int8_quant(x, symmetric=False), [(0, 256), (0, 1), (0, 1)]),
        (lambda x: vllm.per_token_group_quant_fp8(x, 128, 1e-10, None, True, True), [(0, 256), (0, 2)]),
        (lambda x: vllm.per_token_group_quant_fp8_packed_for_deepgemm(x, 128), [(0, 256), (0, 1)]),
        (lambda x: vllm.scaled_fp4_quant(x, scales(1), padded_n=320), [(0, 160), (0, 20)]),
    ],
)
def test_empty_batch(call, shapes):
    assert [part.shape for part in call(randn(0, 256))] == shapes


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: vllm.scaled_fp8_quant([1.0]), TypeError, "input must be a tensor"),
        (lambda x: vllm.scaled_fp8_quant(x.int()), TypeError, "input must be bfloat16"),
        (lambda x: vllm.scaled_fp8_quant(x[0]), ValueError, "input must be 2-D"),
        (lambda x: vllm.scaled_fp8_quant(x, 0.5), TypeError, "scale must be a tensor"),
        (lambda x: vllm.scaled_fp8_quant(x, scales(1).to("meta")), ValueError, "scale must be on"),
        (lambda x: vllm.scaled_fp8_quant(x, scales(4)), ValueError, "needs group_shape"),
        (lambda x: vllm.scaled_fp8_quant(x, scales(3, 2)), ValueError, "scale's shape .* must divide"),
        (lambda x: vllm.scaled_fp8_quant(x, scales(4, 2, 1)), ValueError, "scale must have at most two"),
        (lambda x: vllm.scaled_fp8_quant(x, scales(4), group_shape=(-1, 1)), ValueError, "scale must have"),
        (lambda x: vllm.scaled_fp8_quant(x, scales(8), group_shape=(1, 128)), ValueError, "scale must have"),
        (lambda x: vllm.scaled_fp8_quant(x, scales(4), group_shape=(0, 1)), ValueError, "group_shape"),
        (lambda x: vllm.scaled_fp8_quant(x, scales(4), group_shape=1), TypeError, "group_shape"),
        (lambda x: vllm.scaled_fp8_quant(x, num_token_padding=1.5), TypeError, "num_token_padding"),
        (lambda x: vllm.scaled_fp8_quant(x, None, 8, output=buffer(4, 256)), ValueError, "num_token_padding"),
        (lambda x: vllm.scaled_fp8_quant(x, output=x), TypeError, "output must be"),
        (lambda x: vllm.scaled_fp8_quant(x, output=buffer(3, 256)), ValueError, "output must have shape"),
        (lambda x: vllm.scaled_fp8_quant(x, None, None, scales(2), True), ValueError, "scale_ub"),
        (lambda x: vllm.scaled_int8_quant(x[0, 0]), ValueError, "input must be at least 1-D"),
        (lambda x: vllm.scaled_int8_quant(x, scales(4)), ValueError, "scale must have one element"),
        (lambda x: vllm.scaled_int8_quant(x, scales(1), symmetric=False), ValueError, "azp must be given"),
        (lambda x: vllm.scaled_int8_quant(x, scales(1), scales(1), False), TypeError, "azp must be"),
        (lambda x: vllm.scaled_int8_quant(x, azp=tensor([1], torch.int32)), ValueError, "azp"),
        (lambda x: vllm.per_token_group_quant_fp8(x, 100), ValueError, "group_size"),
        (lambda x: vllm.per_token_group_quant_fp8(x, 0), ValueError, "group_size"),
        (lambda x: vllm.per_token_group_quant_fp8(x, 128.0), TypeError, "group_size"),
        (lambda x: vllm.per_token_group_quant_fp8(x, 128, "small"), TypeError, "eps"),
        (lambda x: vllm.per_token_group_quant_fp8(x, 128, dtype=torch.int8), TypeError, "dtype"),
        (lambda x: vllm.per_token_group_quant_fp8(x, 128, out_q=buffer(4, 128)), ValueError, "out_q"),
        (lambda x: vllm.per_token_group_quant_fp8_packed_for_deepgemm(x, 128, 1, False), ValueError, "ue8m0"),
        (lambda x: vllm.per_token_group_quant_int8(x, 128, dtype=torch.uint8), TypeError, "dtype"),
        (lambda x: vllm.scaled_fp4_quant(x[:, :24], scales(1)), ValueError, "input's width"),
        (lambda x: vllm.scaled_fp4_quant(x, scales(2)), ValueError, "input_global_scale"),
        (lambda x: vllm.scaled_fp4_quant(x, scales(1), backend="trtllm"), ValueError, "backend .* 8x4"),
        (lambda x: vllm.scaled_fp4_quant(x, scales(1), padded_n=128), ValueError, "padded_n"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(randn(4, 256))
