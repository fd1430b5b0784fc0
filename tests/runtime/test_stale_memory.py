"""No tensor that qgen allocates shows what its memory held before."""

import pytest
import torch

import qgen
from qgen.compat import sglang, vllm
from qgen.runtime.ops import launchers
from tests.support import DEVICE, randn, raw

COUNTS = torch.tensor([3, 0], device=DEVICE)


@pytest.fixture(autouse=True)
def stale_memory():
    """In this mode torch fills new tensors with NaN or the largest integer."""
    launchers.forget()
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", ["int8_token_asym", "mxfp4", "gguf_q4_0"])
def test_masked_rows_are_zero_bytes(name, backend):
    x, options = randn(2, 8, 64), {"valid_rows": COUNTS, "backend": backend}
    for q in (
        qgen.quantize(x, name, **options),
        qgen.gated_quantize(x, name, **options),
        qgen.requantize(qgen.quantize(x, "int8_token"), name, **options),
    ):
        assert raw(q.codes[0, :3]).any()
        assert not any(raw(rows).any() for part in q.parts.values() for rows in (part[0, 3:], part[1]))


def test_masked_rows_are_zero_in_a_graph():
    def run(x):
        return qgen.quantize(x, "int8_token", valid_rows=COUNTS).scale

    assert not torch.compile(run, fullgraph=True, backend="aot_eager")(randn(2, 8, 64))[:, 3:].any()


def test_masked_rows_of_a_product_are_zero():
    y = qgen.grouped_matmul(randn(2, 8, 64), randn(2, 16, 64), COUNTS)
    assert y[0, :3].all() and not y[0, 3:].any() and not y[1].any()


def test_the_drop_ins_pad_with_zeros():
    x = randn(5, 256)
    _, packed = vllm.per_token_group_quant_fp8_packed_for_deepgemm(x, 32)
    assert packed.stride() == (1, 8) and packed.all() and not packed.as_strided((3, 2), (1, 8), 5).any()
    masked = sglang.per_token_group_quant_mla_deep_gemm_masked_fp8(x[None])
    padded = vllm.scaled_fp8_quant(x, num_token_padding=9, use_per_token_if_dynamic=True)
    padded += sglang.scaled_fp8_quant(x, num_token_padding=9, use_per_token_if_dynamic=True)
    assert not any(raw(part[5:]).any() for part in (masked[0][0], masked[1][0], *padded))
