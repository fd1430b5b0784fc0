"""The CUDA kernels for sm90. Without one, they run on the host's model of it."""

from dataclasses import replace

import pytest
import torch

import qgen
from qgen.runtime.kernels.gemm.cuda import mixed_input, w8a8
from qgen.runtime.ops.products import describe
from tests.matmul.support import assert_matmul, on_hopper, operand, run_config
from tests.support import DEVICE, HAS_GPU, assert_same_bytes, meta, normal, values

pytestmark = on_hopper
LARGE, SMALL, MIXED = w8a8.LargeM(), w8a8.SmallM(), mixed_input.MixedInput()
BF16, F16 = torch.bfloat16, torch.float16
PAIRS = [
    ("fp8_group128", "fp8_block128", "tma_aligned"),
    ("fp8_group128", "fp8_group128", "column_major"),
    ("fp8_token", "fp8_token", "row_major"),
    ("int8_token", "int8_token", "row_major"),
    ("int8_group128", "int8_block128", "row_major"),
    ("fp8_group128_ue8m0", "fp8_e5m2_tensor", "packed_ue8m0"),
    (BF16, "int4_group128", "row_major"),
    (F16, "int4_group128_asym(size=32)", "row_major"),
    (F16, "nvfp4", "swizzled_128x4"),
    (BF16, "mxfp4", "row_major"),
    (F16, "nf4", "column_major"),
    (F16, "four_by_rows", "row_major"),
]


def product(a, b, shape=(300, 1024), n=512, dtype=BF16):
    first = meta(*shape, dtype=a) if isinstance(a, torch.dtype) else qgen.empty(a, shape, device="meta")
    second = qgen.empty(b, (n, shape[-1]), device="meta")
    return describe(first, second, meta(n), None, meta(*shape[:-1], n, dtype=dtype), "sm90", False)


def impl_for(a):
    return mixed_input.impl if isinstance(a, torch.dtype) else w8a8.impl


@pytest.mark.parametrize(
    ("a", "b", "options", "words"),
    [
        ("int8_token_asym", "int8_token", {}, "no zero point"),
        ("fp8_token", "int8_token", {}, "FP8 or INT8 codes"),
        ("fp8_token", "int4_group128", {}, "FP8 or INT8 codes"),
        ("mxfp8", "fp8_token", {}, "multiples of 128"),
        ("fp8_token", "fp8_token", {"shape": (300, 1000)}, "aligned to 16 bytes"),
        ("fp8_block128", "fp8_token", {"shape": (2, 300, 1024)}, "one matrix"),
        ("fp8_token", "fp8_token", {"n": 500}, "whole, aligned vectors"),
        ("fp8_token", "fp8_token", {"dtype": torch.float32}, "16-bit result"),
        (BF16, "fp8_token", {}, "4-bit codes"),
        (torch.float32, "nf4", {}, "16-bit values"),
        (BF16, "gguf_q4_0", {}, "dense codes"),
        (BF16, "int4_group128(size=24)", {}, "multiples of 16"),
    ],
)
def test_what_is_left_to_triton(a, b, options, words):
    assert words in impl_for(a).unsupported(product(a, b, **options))


def check(a, b, layout, config, m, n, k):
    first = operand(a, m, k, layout=layout)
    second = operand(b, n, k, seed=1, layout=layout if isinstance(a, torch.dtype) else "row_major")
    frame, bias = torch.full((m + 2, n + 16), 7.0, dtype=F16, device=DEVICE), normal(n)
    out = frame[1:-1, 8:-8]
    problem = describe(first, second, bias, None, out, "sm90", False)
    run_config(impl_for(a), config, problem, first, second, out, bias)
    assert_matmul(out, first, second, 2e-3 if b == "int4_group128" else 6e-4, bias)
    if HAS_GPU:
        found = out.clone()
        run_config(impl_for(a), config, problem, first, second, out, bias)
        assert_same_bytes(out, found)
    out.fill_(7)
    assert (frame == 7).all()


@pytest.mark.parametrize(("a", "b", "layout"), PAIRS, ids=str)
def test_pairs(a, b, layout):
    for kernel in [MIXED] if isinstance(a, torch.dtype) else [LARGE, SMALL]:
        check(a, b, layout, next(iter(kernel.times)), 5, 72, 416)


@pytest.mark.gpu
@pytest.mark.parametrize(("a", "b", "layout"), PAIRS, ids=str)
def test_large_pairs(a, b, layout):
    for config in MIXED.times if isinstance(a, torch.dtype) else (*LARGE.times, *SMALL.times):
        check(a, b, layout, config, 2500, 9000, 1696)


@pytest.mark.parametrize("config", LARGE.tunable, ids=lambda t: f"{t.block_m}x{t.block_n}")
def test_large_m_tiles_hang_over_every_edge_and_go_round_the_pipeline(config):
    check(*PAIRS[0], config, config.block_m + 3, 4 * config.block_n - 8, 128 * config.stages // 2 + 16)


@pytest.mark.parametrize(
    ("pair", "config"),
    [(PAIRS[0], config) for config in SMALL.tunable] + [(PAIRS[7], config) for config in MIXED.tunable],
    ids=lambda each: f"{each.block_m}x{each.block_n}x{each.stages}" if hasattr(each, "block_m") else each[1],
)
def test_swapped_tiles_hang_over_every_edge_and_go_round_the_pipeline(pair, config):
    check(*pair, config, 3, 24, config.block_k * config.stages + 32)
    check(*pair, replace(config, split_k=3), config.block_m + 3, config.block_n + 8, config.block_k + 32)


@pytest.mark.parametrize(("pair", "kernel"), [(0, LARGE), (0, SMALL), (2, SMALL), (6, MIXED)])
def test_a_block_goes_from_tile_to_tile(pair, kernel):
    config = next(iter(kernel.times))
    check(*PAIRS[pair], config, 3, 9 * config.block_n * (200 if HAS_GPU else 1), 2 * config.block_k + 32)


@pytest.mark.parametrize("rows", [100, 200])
def test_the_last_tiles_are_halved(rows):
    check(*PAIRS[2], max(LARGE.times, key=lambda config: config.block_m), rows, 16, 128)


@pytest.mark.parametrize("shape", [(3, 20, 512), (1, 512), (512,)])
@pytest.mark.parametrize("plain", [False, True])
def test_whole_sums_are_rounded_once_and_leading_dimensions_merge(shape, plain):
    def whole(name, shape):
        q = qgen.empty(name, shape, device=DEVICE)
        q.codes.view(torch.uint8).random_(256), q.scale.fill_(2)
        return q

    a, b = whole("int8_tensor", shape), whole("int4_group128" if plain else "int8_tensor", (64, 512))
    a = qgen.dequantize(a, BF16, backend="torch") if plain else a
    found = qgen.matmul(a, b, backend="cuda", arch="sm90")
    assert_same_bytes(found, (values(a) @ values(b).T).float().bfloat16())
