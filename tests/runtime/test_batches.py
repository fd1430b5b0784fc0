"""A new number of tokens binds nothing, and gives what a fresh binding gives."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import qgen
from qgen.runtime.ops import launchers
from tests.matmul.support import operand
from tests.support import DEVICE, assert_same_bytes, assert_same_parts, normal, randn


def quantizing(scheme, layout="row_major", shape=lambda n: (n, 256), **given):
    def call(n, **options):
        q = qgen.quantize(randn(*shape(n)), scheme, scale_layout=layout, **options, **given)
        return (
            q,
            qgen.dequantize(q, **options),
            qgen.requantize(q, "fp8_token", scale_layout="tma_aligned", **options),
        )

    return call


def into(n, **options):
    out = qgen.empty("fp8_group128", (n, 256), scale_layout="tma_aligned", device=DEVICE)
    return qgen.quantize(randn(n, 512)[:, 256:], "fp8_group128", out=out, **options)


def fused(n, **options):
    residual = randn(n, 256, seed=1)
    normed = qgen.rms_norm_quantize(randn(n, 256), randn(256), "fp8_token", residual=residual, **options)
    return (
        normed,
        residual,
        qgen.gated_quantize(randn(n, 256), "mxfp8", scale_layout="packed_ue8m0", **options),
    )


def caching(n, **options):
    keys, values = (torch.zeros(40, 4, 2, 64, dtype=torch.bfloat16, device=DEVICE) for _ in range(2))
    qgen.kv.store(
        randn(n, 2, 64), randn(n, 2, 64, seed=1), keys, values, torch.arange(n, device=DEVICE), **options
    )
    return qgen.kv.gather(keys, values, torch.arange(n, device=DEVICE)[:, None] % 40, **options)


def multiplying(n, **options):
    a = qgen.quantize(randn(n, 256), "fp8_group128", scale_layout="tma_aligned", backend="torch")
    return qgen.matmul(a, operand("fp8_block128", 16, 256), arch="sm90", **options)


def experts(n, backend):
    ids, weights = (
        torch.arange(2 * n, device=DEVICE).view(n, 2) % 3,
        operand("mxfp4", 3, 64, 64),
    )
    return qgen.moe(
        normal(n, 64), weights, operand("mxfp4", 3, 64, 32), ids / 2, ids, backend=backend, arch="sm90"
    )


CALLS = {
    "rows": quantizing("fp8_group128", "tma_aligned"),
    "columns": quantizing("int8_group128", "column_major"),
    "swizzled": quantizing("nvfp4", "swizzled_128x4"),
    "blocks": quantizing("fp8_block128"),
    "passes": quantizing("fp8_tensor", shape=lambda n: (1, n, 256)),
    "given": quantizing("fp8_token", shape=lambda n: (n, 2, 64), scale=torch.ones(1, device=DEVICE)),
    "out": into,
    "fused": fused,
    "cache": caching,
    "matmul": multiplying,
    "moe": experts,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_new_number_of_tokens(name, backend, monkeypatch):
    call, counts = CALLS[name], (2, 131) if name != "moe" else (2, 11)
    launchers.forget()
    call(5, backend=backend)
    with monkeypatch.context() as patch:
        patch.setattr(
            "qgen.runtime.jit.dispatch.bind", lambda _, problem, *rest: pytest.fail(f"{problem} is bound")
        )
        found = [call(n, backend=backend) for n in counts]
    for n, resized in zip(counts, found, strict=True):
        launchers.forget()
        for ours, fresh in zip(tree_leaves(resized), tree_leaves(call(n, backend=backend)), strict=True):
            assert_same_bytes(ours, fresh)
            assert ours.stride() == fresh.stride()


def test_what_follows_the_tokens_is_still_checked():
    scale = torch.ones(8, device=DEVICE)
    qgen.quantize(randn(8, 64), "fp8_token", scale=scale)
    with pytest.raises(ValueError, match="must have shape"):
        qgen.quantize(randn(16, 64), "fp8_token", scale=scale)
    qgen.quantize(randn(8, 64), "fp8_token", out=(out := qgen.empty("fp8_token", (8, 64), device=DEVICE)))
    with pytest.raises(ValueError, match="out must have shape"):
        qgen.quantize(randn(16, 64), "fp8_token", out=out)


def test_scales_that_turn_column_major_only_with_more_rows(kernels):
    for rows in (2, 300):
        found, expected = (
            qgen.quantize(randn(rows, 256), "fp8_block128", scale_layout="column_major", backend=each)
            for each in (kernels, "torch")
        )
        assert_same_parts(found, expected)
