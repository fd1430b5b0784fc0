"""The drop-ins under torch.compile and in CUDA graphs."""

import pytest
import torch

from qgen.compat import sglang, vllm
from tests.compat.formulas import FP8, assert_results, fp8, scales
from tests.support import randn


def first_rows(result, x):
    """Padding rows are uninitialised."""
    return [part[..., : len(x), :] for part in result[:2]]


def like(x):
    return torch.empty_like(x, dtype=FP8)


# Each takes [rows, 256] and a scale of shape [1].
CALLS = {
    "vllm fp8 tensor": lambda x, s: vllm.scaled_fp8_quant(x),
    "vllm fp8 static": lambda x, s: vllm.scaled_fp8_quant(x, s, output=like(x)),
    "vllm fp8 static groups": lambda x, s: vllm.scaled_fp8_quant(x, s.repeat(len(x), 4)),
    "vllm fp8 static columns": lambda x, s: vllm.scaled_fp8_quant(x, s.repeat(2), group_shape=(-1, 128)),
    "vllm fp8 token": lambda x, s: first_rows(vllm.scaled_fp8_quant(x, None, 17, s, True), x),
    "vllm int8": lambda x, s: vllm.scaled_int8_quant(x, symmetric=False),
    "vllm int8 static": lambda x, s: vllm.scaled_int8_quant(x, s, (s * 100).int(), False),
    "vllm group": lambda x, s: vllm.per_token_group_quant_fp8(x, 128, 1e-10, None, True, True),
    "vllm group out": lambda x, s: vllm.per_token_group_quant_fp8(x, 64, 0.1, FP8, True, True, like(x)),
    "vllm packed": lambda x, s: vllm.per_token_group_quant_fp8_packed_for_deepgemm(x[None], 128),
    "vllm fp4": lambda x, s: vllm.scaled_fp4_quant(x, s * 1000),
    "vllm fp4 padded": lambda x, s: vllm.scaled_fp4_quant(x, s * 1000, padded_n=336),
    "sglang group": lambda x, s: sglang.per_token_group_quant_fp8(x, 128, 1e-10, True, True),
    "sglang cuda group": lambda x, s: sglang.sglang_per_token_group_quant_fp8(x, 128, output_q=like(x)),
    "sglang static": lambda x, s: sglang.static_quant_fp8(x, s, True),
    "sglang token": lambda x, s: sglang.sglang_per_token_quant_fp8(x, sglang.fp8_dtype),
    "sglang mla": lambda x, s: sglang.per_tensor_quant_mla_fp8(x[None], torch.zeros_like(s)),
    "sglang masked": lambda x, s: first_rows(
        sglang.per_token_group_quant_mla_deep_gemm_masked_fp8(x[None]), x
    ),
    "sglang int8": lambda x, s: sglang.per_token_quant_int8(x),
    "sglang to float8": lambda x, s: sglang.input_to_float8(x, torch.float8_e5m2),
    "sglang blocks": lambda x, s: sglang.block_quant_to_tensor_quant(fp8(x), s.repeat(1, 2), [128, 128]),
    "sglang channels": lambda x, s: sglang.channel_quant_to_tensor_quant(fp8(x), s.repeat(len(x), 1)),
    "sglang fnuz": lambda x, s: sglang.normalize_e4m3fn_to_e4m3fnuz(fp8(x), s),
}


@pytest.mark.parametrize("name", CALLS)
def test_fullgraph(name):
    torch.compiler.reset()
    call, scale = CALLS[name], scales(1)
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for rows in 5, 7:  # the second call is traced with a symbolic row count
        x = randn(rows, 256)
        found, expected = compiled(x, scale), call(x, scale)
        assert_results(found, expected)
        assert [p.stride() for p in found[:2]] == [p.stride() for p in expected[:2]]


def test_fullgraph_with_a_symbolic_group_size():
    torch.compiler.reset()
    compiled = torch.compile(
        vllm.per_token_group_quant_fp8, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    x = randn(5, 256)
    for size in 64, 128:
        assert_results(compiled(x, size), vllm.per_token_group_quant_fp8(x, size))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_cuda_graph(name):
    call, x, scale = CALLS[name], randn(5, 256), scales(1)
    call(x, scale)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = call(x, scale)
    x.copy_(randn(5, 256, seed=1))
    scale.mul_(3)
    graph.replay()
    assert_results(found, call(x, scale))
