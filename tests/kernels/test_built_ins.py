"""Every built-in scheme gives the reference's bytes on every backend. A new one is enrolled by existing."""

import pytest
import torch

import qgen
from tests.kernels.data import (
    ENCODING,
    check_dequantize,
    check_quantize,
    check_round_trip,
    edge_rows,
    random_bytes_like,
    seeded,
)
from tests.support import DEVICE, assert_same_bytes, assert_same_parts, randn

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize("name", qgen.schemes())
def test_backends_agree(name, kernels):
    # The ordinary rows come first on their own, as one bad value spoils all that shares its scale.
    inputs = [randn(7, 512), edge_rows(256)[:9], edge_rows(256), edge_rows(256, finite=False)[14:]]
    for x in inputs if name in ENCODING else ():
        check_quantize(x, name, kernels)
    if name in ENCODING:
        check_dequantize(qgen.quantize(edge_rows(128), name, backend="torch", **seeded(name)), kernels)
    check_dequantize(random_bytes_like(qgen.empty(name, (3, 512), device=DEVICE)), kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ENCODING)
def test_backends_agree_on_a_million_values(name, kernels):
    for dtype, arch in zip(
        [*DTYPES, torch.bfloat16, torch.float32], [None, None, None, "sm80", "gfx942"], strict=True
    ):
        for x in (
            randn(520, 2048, dtype=dtype),
            edge_rows(2048, dtype),
            edge_rows(2048, dtype, finite=False),
        ):
            check_round_trip(x, name, kernels, arch=arch)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ENCODING)
def test_the_reference_is_the_same_on_cpu_and_gpu(name):
    for x in (randn(64, 512), edge_rows(512), edge_rows(512, finite=False)):
        on_cpu, on_gpu = (qgen.quantize(each, name, backend="torch", **seeded(name)) for each in (x.cpu(), x))
        assert_same_parts(on_gpu, on_cpu)
        assert_same_bytes(qgen.dequantize(on_gpu, backend="torch"), qgen.dequantize(on_cpu))


@pytest.mark.parametrize("arch", ["sm80", "gfx942"])
@pytest.mark.parametrize("name", ["fp8_group128", "fp8_e5m2_tensor", "nvfp4"])
def test_software_casts(name, arch, kernels):
    for x in (randn(9, 256, dtype=torch.float32), edge_rows(256, torch.float32, finite=False)):
        check_round_trip(x, name, kernels, arch=arch)


@pytest.mark.parametrize("name", ["fp8_token", "int4_group128_asym", "gguf_q4_0", "ct_int8_channel"])
def test_fp16(name, kernels):
    for x in (randn(9, 256, dtype=torch.float16), edge_rows(256, torch.float16, finite=False)):
        check_round_trip(x, name, kernels)
