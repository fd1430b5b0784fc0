"""sglang's and vLLM's matmuls, against their formulas in float64."""

import pytest
import torch

import qgen
from qgen.compat import sglang, vllm
from tests.matmul.support import operand
from tests.support import DEVICE, assert_same_bytes, error, normal, values

ONE_ROUNDING = 2.0**-11


@pytest.mark.parametrize("family", ["fp8", "int8"])
@pytest.mark.parametrize("block", [(128, 128), (32, 64)])
def test_block_matmuls(family, block):
    a = operand(f"{family}(level=group({block[1]}))", 2, 3, 300)
    b = operand(f"{family}(level=block({block[0]}, {block[1]}))", 150, 300, seed=1)
    multiply = sglang.w8a8_block_fp8_matmul_triton if family == "fp8" else sglang.w8a8_block_int8_matmul
    found = multiply(a.codes, b.codes, a.scale, b.scale, list(block))
    assert found.dtype == torch.float16 and error(found, values(a) @ values(b).T) < ONE_ROUNDING


def test_the_block_linear_layer_adds_its_bias_after_rounding():
    x, b, bias = normal(2, 3, 256), operand("fp8_block128", 130, 256), normal(130)
    codes, scale = sglang.per_token_group_quant_fp8(x, 128)
    expected = sglang.w8a8_block_fp8_matmul_triton(codes, b.codes, scale, b.scale, [128, 128], x.dtype) + bias
    assert_same_bytes(
        sglang.triton_w8a8_block_fp8_linear(x, b.codes, [128, 128], b.scale, None, bias), expected
    )


@pytest.mark.parametrize("weights", ["fp8_tensor", "fp8_token"])
@pytest.mark.parametrize(
    ("options", "per_token"),
    [({}, True), ({"compressed_tensor_quant": True}, False), ({"input_scale": 0.02}, False),
     ({"compressed_tensor_quant": True, "use_per_token_if_dynamic": True}, True)],
)  # fmt: skip
def test_the_fp8_linear_layer(weights, options, per_token):
    x, b, bias = operand(torch.float16, 2, 3, 64), operand(weights, 24, 64, seed=1), normal(24).half()
    options = {
        key: torch.tensor([v], device=DEVICE) if key == "input_scale" else v for key, v in options.items()
    }
    codes, scale = sglang.scaled_fp8_quant(x.view(6, 64), options.get("input_scale"), None, per_token)
    expected = (codes.double() * scale) @ values(b).T + bias
    found = sglang.apply_fp8_linear(x, b.codes.T, b.scale, bias=bias, **options)
    assert error(found, expected.view(2, 3, 24)) < ONE_ROUNDING


@pytest.mark.parametrize("k", [128, 300])
@pytest.mark.parametrize(
    ("first", "second"),
    [("fp8_token", "fp8_tensor"), ("int8_tensor", "int8_token"), ("fp8_group128", "fp8_block128")],
)
def test_cutlass_scaled_mm(first, second, k):
    a, b, bias = operand(first, 6, k), operand(second, 140, k, seed=1), normal(140).half()
    found = vllm.cutlass_scaled_mm(
        a.codes.view(2, 3, k), b.codes.T, a.scale, b.scale.t(), torch.float16, bias
    )
    assert error(found, (values(a) @ values(b).T + bias).view(2, 3, 140)) < ONE_ROUNDING


@pytest.mark.parametrize("name", ["int8_token_asym", "int8_tensor_asym"])
def test_cutlass_scaled_mm_azp(name):
    a, b = operand(name, 5, 64), operand("int8_token", 16, 64, seed=1)
    sums = b.codes.sum(1).int()[None]
    adjustment = (sums, a.zero_point) if "token" in name else (sums * a.zero_point, None)
    found = vllm.cutlass_scaled_mm_azp(a.codes, b.codes.T, a.scale, b.scale, torch.float16, *adjustment)
    assert error(found, values(a) @ values(b).T) < ONE_ROUNDING


def test_errors_name_the_peers_arguments():
    a, b = operand("fp8_group128", 2, 256), operand("fp8_block128", 256, 256)
    with pytest.raises(ValueError, match="B and Bs: scale must have shape"):
        sglang.w8a8_block_fp8_matmul_triton(a.codes, b.codes, a.scale, b.scale[:1], [128, 128])
    with pytest.raises(TypeError, match="must both be"):
        vllm.cutlass_scaled_mm(a.codes, b.codes.view(torch.int8), a.scale, b.scale, torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [16, 1024])
@pytest.mark.parametrize(
    "pair",
    [
        "fp8_group128 x fp8_block128",
        "fp8_token x fp8_token",
        "int8_token x int8_token",
        "bf16 x int4_group128",
    ],
)
def test_the_error_of_a_long_sum_is_no_worse_than_the_peers(pair, rows):
    from qgen.bench import matmul_peers, matmuls

    first, second = pair.split(" x ")
    x, b = normal(rows, 32768), qgen.quantize(normal(256, 32768, seed=1), second)
    a = x if first == "bf16" else qgen.quantize(x, first)
    peers, error_of = matmul_peers.installed(pair, a), matmuls.error_of(a, b)
    if not peers:
        pytest.skip("needs vLLM, sglang or DeepGEMM")
    assert error_of(qgen.matmul(a, b)) <= 1.1 * min(
        error_of(run(prepare(b))) for prepare, run in peers.values()
    )
