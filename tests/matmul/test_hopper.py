"""The CUDA kernels for sm90. Without one, they run on the host's model of it."""

from dataclasses import replace

import pytest
import torch

import qgen
from qgen.runtime.cuda import matmul, nvrtc
from qgen.runtime.cuda.matmul import direct, lookup, narrow
from qgen.runtime.devices import arch_of
from qgen.runtime.matmul.product import describe
from tests.fused.test_producers import normal
from tests.matmul.test_products import error, operand, values
from tests.runtime.serving_jobs import meta
from tests.support import DEVICE, HAS_GPU, assert_same_bytes

pytestmark = pytest.mark.skipif(HAS_GPU and arch_of(DEVICE) != "sm90", reason="needs an sm90 GPU, or none")
BF16, F16 = torch.bfloat16, torch.float16
PAIRS = [
    ("fp8_group128", "fp8_block128", "tma_aligned"),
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


@pytest.mark.skipif(bool(nvrtc.obstacle()), reason="needs NVRTC")
@pytest.mark.parametrize(("a", "b"), [PAIRS[n][:2] for n in (0, 2, 6, 7)], ids=str)
def test_they_compile(a, b):
    found = product(a, b)
    assert matmul.refusal(found) is None
    for text in matmul.sources(found):
        assert nvrtc.cubin(text, "sm90", "a matmul", specific=True).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("a", "b", "options", "words"),
    [
        ("int8_token_asym", "int8_token", {}, "no zero point"),
        ("fp8_token", "int8_token", {}, "FP8 or INT8 codes"),
        ("fp8_token", "int4_group128", {}, "FP8 or INT8 codes"),
        ("mxfp8", "fp8_token", {}, "multiples of 128"),
        ("fp8_token", "fp8_group128", {}, "blocks of 128 rows"),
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
    assert words in matmul.refusal(product(a, b, **options))


def check(a, b, layout, tiles, m, n, k):
    first = operand(a, m, k, layout=layout)
    second = operand(b, n, k, seed=1, layout=layout if isinstance(a, torch.dtype) else "row_major")
    frame, bias = torch.full((m + 2, n + 16), 7.0, dtype=F16, device=DEVICE), normal(n)
    out = frame[1:-1, 8:-8]
    run = matmul.launcher(describe(first, second, bias, None, out, "sm90", False), tiles)
    run(first, second, bias, None, out)
    assert error(out, values(first) @ values(second).T + bias) < (2e-3 if b == "int4_group128" else 6e-4)
    if HAS_GPU:
        found = out.clone()
        run(first, second, bias, None, out)
        assert_same_bytes(out, found)
    out.fill_(7)
    assert (frame == 7).all()


@pytest.mark.parametrize(("a", "b", "layout"), PAIRS, ids=str)
def test_pairs(a, b, layout):
    for kernel in [lookup] if isinstance(a, torch.dtype) else [direct, narrow]:
        check(a, b, layout, next(iter(kernel.SHAPES)), 5, 72, 416)


@pytest.mark.gpu
@pytest.mark.parametrize(("a", "b", "layout"), PAIRS, ids=str)
def test_large_pairs(a, b, layout):
    for tiles in lookup.SHAPES if isinstance(a, torch.dtype) else (*direct.SHAPES, *narrow.SHAPES):
        check(a, b, layout, tiles, 2500, 9000, 1696)


@pytest.mark.parametrize("tiles", direct.TUNABLE, ids=lambda t: f"{t.rows}x{t.columns}")
def test_direct_tiles_hang_over_every_edge_and_go_round_the_ring(tiles):
    check(*PAIRS[0], tiles, tiles.rows + 3, 4 * tiles.columns - 8, 128 * tiles.stages // 2 + 16)


@pytest.mark.parametrize(
    ("pair", "tiles"),
    [(PAIRS[0], tiles) for tiles in narrow.TUNABLE] + [(PAIRS[7], tiles) for tiles in lookup.TUNABLE],
    ids=lambda each: f"{each.rows}x{each.columns}x{each.stages}" if hasattr(each, "rows") else each[1],
)
def test_swapped_tiles_hang_over_every_edge_and_go_round_the_ring(pair, tiles):
    check(*pair, tiles, 3, 24, tiles.depth * tiles.stages + 32)
    check(*pair, replace(tiles, splits=3), tiles.rows + 3, tiles.columns + 8, tiles.depth + 32)


@pytest.mark.parametrize(("pair", "kernel"), [(0, direct), (0, narrow), (2, narrow), (6, lookup)])
def test_a_block_goes_from_tile_to_tile(pair, kernel):
    tiles = next(iter(kernel.SHAPES))
    check(*PAIRS[pair], tiles, 3, 9 * tiles.columns * (200 if HAS_GPU else 1), 2 * tiles.depth + 32)


@pytest.mark.parametrize("rows", [100, 200])
def test_the_last_tiles_are_halved(rows):
    check(*PAIRS[2], max(direct.SHAPES, key=lambda tiles: tiles.rows), rows, 16, 128)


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
