"""The CUDA kernels for sm90. Without one, they are only compiled."""

import pytest
import torch

import qgen
from qgen.runtime.cuda import matmul, nvrtc
from qgen.runtime.devices import arch_of
from qgen.runtime.matmul.product import describe
from tests.fused.test_producers import normal
from tests.matmul.test_products import error, operand, values
from tests.runtime.serving_jobs import meta
from tests.support import DEVICE, assert_same_bytes

on_hopper = pytest.mark.skipif(arch_of(DEVICE) != "sm90", reason="needs an sm90 GPU")
PAIRS = [
    ("fp8_group128", "fp8_block128", "tma_aligned"),
    ("fp8_token", "fp8_token", "row_major"),
    ("int8_token", "int8_token", "row_major"),
    ("int8_group128", "int8_block128", "row_major"),
    ("fp8_group128_ue8m0", "fp8_e5m2_tensor", "packed_ue8m0"),
]


def product(a, b, layout="row_major", shape=(300, 1024), n=512, dtype=torch.bfloat16):
    first = qgen.empty(a, shape, scale_layout=layout, device="meta")
    second = qgen.empty(b, (n, shape[-1]), device="meta")
    return describe(first, second, meta(n), None, meta(*shape[:-1], n, dtype=dtype), "sm90", False)


@pytest.mark.skipif(bool(nvrtc.obstacle()), reason="needs NVRTC")
@pytest.mark.parametrize(("a", "b", "layout"), PAIRS)
def test_they_compile(a, b, layout):
    found = product(a, b, layout)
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
    ],
)
def test_what_is_left_to_triton(a, b, options, words):
    assert words in matmul.refusal(product(a, b, **options))


@on_hopper
@pytest.mark.parametrize(("a", "b", "layout"), PAIRS)
def test_products(a, b, layout):
    """Each tile shape, tiles that hang over every edge, and many tiles for each block."""
    for m, n, k in [(1, 8, 16), (130, 392, 400), (2048, 2048, 1024), (2500, 9000, 656)]:
        first, second, bias = operand(a, m, k, layout=layout), operand(b, n, k, seed=1), normal(n)
        frame = torch.full((m + 2, n + 16), 7.0, dtype=torch.float16, device=DEVICE)
        found = qgen.matmul(first, second, bias, out=frame[1:-1, 8:-8], backend="cuda").clone()
        assert error(found, values(first) @ values(second).T + bias) < 5e-4
        assert_same_bytes(qgen.matmul(first, second, bias, torch.float16, backend="cuda"), found)
        frame[1:-1, 8:-8] = 7
        assert (frame == 7).all()


@on_hopper
def test_integer_sums_are_rounded_once_and_leading_dimensions_merge():
    one = torch.ones(1, device=DEVICE)
    a, b = (
        qgen.QuantizedTensor(
            "int8_tensor", shape, codes=torch.randint(-128, 128, shape, device=DEVICE).char(), scale=one
        )
        for shape in ((3, 100, 512), (256, 512))
    )
    assert_same_bytes(qgen.matmul(a, b, backend="cuda"), (values(a) @ values(b).T).float().bfloat16())
