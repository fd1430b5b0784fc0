"""The grouped matmul against a float64 loop over the groups."""

import pytest
import torch

import qgen
from qgen.runtime.core.shapes import round_up
from qgen.runtime.kernels.gemm.cuda import template, w8a8
from qgen.runtime.kernels.gemm.problem import Routes
from qgen.runtime.ops.grouped import describe
from tests.matmul.support import (
    BF16_WEIGHTS,
    FP8_SUMS,
    assert_grouped,
    assert_product,
    on_hopper,
    operand,
    run_config,
    tensor,
)
from tests.support import DEVICE, assert_same_bytes, normal, values

PAIRS = [
    ("fp8_group128", "fp8_block128", FP8_SUMS),
    ("int8_token_asym", "int8_token", 2e-7),
    (torch.bfloat16, "gguf_q4_0", BF16_WEIGHTS),
]


@pytest.mark.parametrize(("a", "b", "tolerance"), PAIRS, ids=str)
def test_contiguous(a, b, tolerance, backend):
    first, second, counts = operand(a, 30, 160), operand(b, 4, 70, 160, seed=1), [3, 0, 19, 5]
    out = torch.full((30, 70), torch.nan, device=DEVICE)
    qgen.grouped_matmul(first, second, tensor(counts), out=out, backend=backend)
    assert_grouped(out, first, second, counts, tolerance)
    assert not out[27:].any()


@pytest.mark.parametrize("counts", [[70, 130], [-5, 2**40], [300, 0]])
def test_taller_tiles_and_counts_out_of_range(counts, backend):
    a, b = operand("int8_token", 200 - 50 * (counts[0] < 0), 64), operand("int8(matrix)", 2, 20, 64, seed=1)
    found = qgen.grouped_matmul(a, b, tensor(counts, torch.int64), torch.float32, backend=backend)
    assert_grouped(found, a, b, counts, 2e-7)


@pytest.mark.parametrize(("a", "b", "tolerance"), [*PAIRS, ("fp8_block128", "fp8_token", FP8_SUMS)], ids=str)
def test_masked_rows_are_left_alone(a, b, tolerance, backend):
    first, second, counts = operand(a, 3, 18, 160), operand(b, 3, 20, 160, seed=1), tensor([17, 0, 99])
    out = torch.full((3, 18, 20), 7.0, device=DEVICE)
    qgen.grouped_matmul(first, second, counts, out=out, backend=backend)
    valid = torch.arange(18, device=DEVICE) < counts[:, None]
    x, w = values(first), values(second)
    assert_product(out[valid], (x @ w.mT)[valid], (x.abs() @ w.abs().mT)[valid], tolerance)
    assert (out[~valid] == 7).all()


@on_hopper
@pytest.mark.parametrize(
    ("name", "layout"), [("int4_group128_asym", "row_major"), ("nvfp4", "swizzled_128x4")]
)
@pytest.mark.parametrize("counts", [[3, 0, 19], [0, 70, 40]])
def test_four_bit_weights_in_cuda(name, layout, counts):
    a, b = operand(torch.float16, sum(counts) + 2, 288), operand(name, 3, 72, 288, seed=1, layout=layout)
    found = qgen.grouped_matmul(a, b, tensor(counts), backend="cuda", arch="sm90")
    assert_grouped(found, a, b, counts, 6e-4)


@on_hopper
@pytest.mark.parametrize(("a", "b"), [("fp8_group128", "fp8_block128"), ("int8_token", "int8_token")])
@pytest.mark.parametrize(
    "config", [[*w8a8.LargeM.times][-1], next(iter(w8a8.SmallM.times))], ids=["large", "small"]
)
def test_eight_bit_codes_in_cuda_are_gathered_weighed_and_scattered(a, b, config, monkeypatch):
    monkeypatch.setattr(template, "MOST_GATHERING_COLUMNS", 72 if "fp8" in a else 64)
    counts = [3, 0, config.block_m + 5, config.block_m // 2 + 1]
    rows, x, w = round_up(sum(counts) + 2, 9), operand(a, 9, 144), operand(b, 4, 72, 144, seed=1)
    targets, factors = torch.randperm(rows, device=DEVICE).int(), torch.rand(rows, device=DEVICE)
    out = torch.full((rows, 72), torch.nan, dtype=torch.float16, device=DEVICE)
    routes = Routes(tensor(counts), {}, targets % 9, targets, factors)
    run_config(w8a8.impl, config, describe(x, w, routes, out, "sm90"), x, w, out, routes=routes)
    assert_grouped(out[targets], values(x)[targets % 9], w, counts, 6e-4, factors[:, None])


empty = pytest.mark.parametrize(
    ("a", "b"), [((0, 8), (2, 4, 8)), ((3, 0), (2, 4, 0)), ((2, 3, 0), (2, 4, 0))]
)


@empty
def test_empty(a, b):
    found = qgen.grouped_matmul(normal(*a), qgen.quantize(normal(*b), "mxfp4"), tensor([3, 3]))
    assert found.shape == (*a[:-1], 4) and not found.any()


@empty
def test_empty_clears_out(a, b, backend):
    found = torch.ones(*a[:-1], 4, device=DEVICE)
    qgen.grouped_matmul(
        normal(*a), qgen.quantize(normal(*b), "mxfp4"), tensor([3, 3]), backend=backend, out=found
    )
    assert not found.any()


def test_fullgraph():
    a, b, counts = normal(5, 64), operand("nf4", 2, 24, 64), tensor([2, 3])
    torch.compiler.reset()
    compiled = torch.compile(
        lambda a, counts: qgen.grouped_matmul(a, b, counts), fullgraph=True, backend="aot_eager"
    )
    assert_same_bytes(compiled(a, counts), qgen.grouped_matmul(a, b, counts))


@pytest.mark.parametrize(
    ("a", "counts", "words"),
    [
        (lambda: normal(3, 5, 16), [1, 2], r"\[groups, rows, K\]"),
        (lambda: operand("int8_token", 5, 32), [1, 2], r"int8_token \[5, 32\].*mxfp4.*last dimensions"),
        (lambda: normal(5, 16), [1], "each of 2 groups"),
        (lambda: operand("fp8_block128", 5, 16), [1, 2], "blocks of rows"),
    ],
)
def test_bad_arguments(a, counts, words):
    with pytest.raises(ValueError, match=words):
        qgen.grouped_matmul(a(), operand("mxfp4", 2, 4, 16), tensor(counts))
