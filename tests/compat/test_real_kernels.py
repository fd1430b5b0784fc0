"""The drop-ins against the peers' own kernels: vLLM's bit for bit, and sglang's within one code step."""

import pytest
import torch

from qgen.compat import sglang, vllm
from tests.compat.real import FP8, HALVES, ROWS, WIDTH, scales, values, zeros
from tests.support import assert_same_bytes

pytestmark = pytest.mark.gpu

every_dtype = pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
LAYOUTS = {"row_major": (False, False), "column_major": (True, False), "tma_aligned": (True, True)}
every_layout = pytest.mark.parametrize("layout", LAYOUTS)


def by_columns(rows, columns, pitch, dtype=torch.float32):
    return zeros(columns, pitch, dtype=dtype).t()[:rows]


def assert_same(ours, theirs):
    # Scales first: where they differ, that is the cause.
    for index in reversed(range(len(theirs))):
        assert_same_bytes(ours[index], theirs[index], f"result {index}")
        assert ours[index].stride() == theirs[index].stride()


@every_dtype
@pytest.mark.parametrize(
    ("shape", "group_shape"),
    [
        ((), None),
        ((1,), None),
        ((WIDTH,), (-1, 1)),
        ((512,), (1, -1)),
        ((32,), (-1, 128)),
        ((1, WIDTH), None),
        ((512, 1), None),
        ((512, 32), None),
        ((4, 32), None),
        ((4, 32), (128, 128)),
    ],
    ids=str,
)
def test_vllm_static_fp8(ops, dtype, shape, group_shape):
    x, scale = values(dtype)[:512], scales(*shape)
    codes = torch.empty_like(x, dtype=FP8)
    ops.static_scaled_fp8_quant(codes, x, scale, group_shape)
    assert_same(vllm.scaled_fp8_quant(x, scale, group_shape=group_shape), (codes, scale))


@every_dtype
@pytest.mark.parametrize("width", [WIDTH, 2880], ids=["contiguous", "strided"])
def test_vllm_dynamic_fp8_per_tensor(ops, dtype, width):
    x = values(dtype)[:, :width]
    codes, scale = zeros(*x.shape, dtype=FP8), zeros(1)
    ops.dynamic_scaled_fp8_quant(codes, x, scale)
    assert_same(vllm.scaled_fp8_quant(x), (codes, scale))


@every_dtype
@pytest.mark.parametrize("bound", [None, 3.0])
@pytest.mark.parametrize("width", [WIDTH, 2880], ids=["contiguous", "strided"])
def test_vllm_dynamic_fp8_per_token(ops, dtype, bound, width):
    x = values(dtype)[:, :width]
    scale_ub = None if bound is None else zeros(1) + bound
    codes, scale = zeros(*x.shape, dtype=FP8), zeros(ROWS, 1)
    ops.dynamic_per_token_scaled_fp8_quant(codes, x, scale, scale_ub)
    assert_same(vllm.scaled_fp8_quant(x, scale_ub=scale_ub, use_per_token_if_dynamic=True), (codes, scale))


@every_dtype
@pytest.mark.parametrize("zero_point", [None, -37])
def test_vllm_static_int8(ops, dtype, zero_point):
    x, scale = values(dtype), scales(1)
    azp = None if zero_point is None else zeros(1, dtype=torch.int32) + zero_point
    codes = torch.empty_like(x, dtype=torch.int8)
    ops.static_scaled_int8_quant(codes, x, scale, azp)
    assert_same(vllm.scaled_int8_quant(x, scale, azp, symmetric=azp is None), (codes, scale))


@every_dtype
@pytest.mark.parametrize("symmetric", [True, False])
def test_vllm_dynamic_int8(ops, dtype, symmetric):
    x = values(dtype)
    codes, scale = torch.empty_like(x, dtype=torch.int8), zeros(ROWS, 1)
    azp = None if symmetric else zeros(ROWS, 1, dtype=torch.int32)
    ops.dynamic_scaled_int8_quant(codes, x, scale, azp)
    expected = (codes, scale) if symmetric else (codes, scale, azp)
    assert_same(vllm.scaled_int8_quant(x, symmetric=symmetric), expected)


@every_dtype
@every_layout
@pytest.mark.parametrize("ue8m0", [False, True], ids=["plain", "ue8m0"])
@pytest.mark.parametrize("size", [64, 128])
def test_vllm_group_fp8(ops, dtype, layout, ue8m0, size):
    x, groups, (column_major, aligned) = values(dtype), WIDTH // size, LAYOUTS[layout]
    codes = torch.empty_like(x, dtype=FP8)
    scale = by_columns(ROWS, groups, 516 if aligned else ROWS) if column_major else zeros(ROWS, groups)
    ops.per_token_group_fp8_quant(x, codes, scale, size, 1e-10, -448.0, 448.0, ue8m0, column_major, aligned)
    ours = vllm.per_token_group_quant_fp8(
        x, size, column_major_scales=column_major, tma_aligned_scales=aligned, use_ue8m0=ue8m0
    )
    assert_same(ours, (codes, scale))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("size", [32, 128])
@pytest.mark.parametrize("width", [WIDTH, 2944], ids=["whole words", "ragged words"])
def test_vllm_group_fp8_packed(ops, dtype, size, width):
    x = values(dtype, width=width)
    codes = torch.empty_like(x, dtype=FP8)
    packed = by_columns(ROWS, (width // size + 3) // 4, 516, torch.int32)
    ops.per_token_group_fp8_quant_packed(x, codes, packed, size, 1e-10, -448.0, 448.0)
    assert_same(vllm.per_token_group_quant_fp8_packed_for_deepgemm(x, size), (codes, packed))


@every_dtype
@pytest.mark.parametrize("size", [64, 128])
def test_vllm_group_int8(ops, dtype, size):
    x = values(dtype)
    codes, scale = torch.empty_like(x, dtype=torch.int8), zeros(ROWS, WIDTH // size)
    ops.per_token_group_quant_int8(x, codes, scale, size, 1e-10, -128.0, 127.0)
    assert_same(vllm.per_token_group_quant_int8(x, size), (codes, scale))


def steps(codes):
    """Codes as integers in the order of their values."""
    if codes.dtype == torch.int8:
        return codes.int()
    bits = codes.view(torch.uint8).int()
    return torch.where(bits < 128, bits, 128 - bits)


def assert_within_a_step(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert (a.shape, a.dtype, a.stride()) == (b.shape, b.dtype, b.stride())
    torch.testing.assert_close(ours[1], theirs[1], rtol=2**-21, atol=0)
    distance = (steps(ours[0]) - steps(theirs[0])).abs()
    assert distance.max().item() <= 1
    assert distance.float().mean().item() < 0.02  # another rounding mode would move about half


@every_dtype
@every_layout
@pytest.mark.parametrize("size", [128, WIDTH])
def test_sglang_group_fp8(fp8_kernel, dtype, layout, size):
    arguments = (values(dtype), size, 1e-10, *LAYOUTS[layout])
    theirs = fp8_kernel.per_token_group_quant_fp8(*arguments)
    assert_within_a_step(sglang.per_token_group_quant_fp8(*arguments), theirs)


@every_dtype
@pytest.mark.parametrize("repeat", [False, True])
def test_sglang_static_fp8(fp8_kernel, dtype, repeat):
    arguments = (values(dtype), scales(1), repeat)
    assert_within_a_step(sglang.static_quant_fp8(*arguments), fp8_kernel.static_quant_fp8(*arguments))


def heads_first(dtype):
    return values(dtype).view(ROWS, 8, 512).transpose(0, 1)


@every_dtype
@pytest.mark.parametrize("previous", [0.0, 1000.0])
def test_sglang_mla_per_tensor(fp8_kernel, dtype, previous):
    x = heads_first(dtype)
    theirs = fp8_kernel.per_tensor_quant_mla_fp8(x, zeros(1) + previous)
    assert_within_a_step(sglang.per_tensor_quant_mla_fp8(x, zeros(1) + previous), theirs)


@every_dtype
def test_sglang_mla_masked(fp8_kernel, dtype):
    x = heads_first(dtype)
    ours = sglang.per_token_group_quant_mla_deep_gemm_masked_fp8(x)
    theirs = fp8_kernel.per_token_group_quant_mla_deep_gemm_masked_fp8(x)
    assert ours[3:] == theirs[3:]
    assert_same_bytes(ours[2], theirs[2], "masked_m")
    assert [part.shape for part in ours[:2]] == [part.shape for part in theirs[:2]]
    assert_within_a_step(*([part[:, :ROWS] for part in result[:2]] for result in (ours, theirs)))


@every_dtype
def test_sglang_int8_per_token(int8_kernel, dtype):
    x = values(dtype)
    assert_within_a_step(sglang.per_token_quant_int8(x), int8_kernel.per_token_quant_int8(x))


@every_dtype
def test_sglang_group_int8(int8_kernel, dtype):
    x = values(dtype)
    theirs = int8_kernel.per_token_group_quant_int8(x, 128)
    assert_within_a_step(sglang.per_token_group_quant_int8(x, 128), theirs)
