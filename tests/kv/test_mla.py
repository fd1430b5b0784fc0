"""MLA caches: plain, in any scheme, and with the 656-byte entry."""

import pytest
import torch

import qgen
from qgen import kv
from tests.kv.support import entry, integers
from tests.support import DEVICE, assert_same_bytes, randn


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_656_byte_entry(dtype, backend):
    kv_c, k_pe = randn(4, 576, dtype=dtype).split([512, 64], 1)
    kv_c[0, :128] = 0
    cache = kv.allocate("fp8_ds_mla", (3, 2, 512), device=DEVICE)
    cache.codes.fill_(1)
    kv.store_mla(kv_c, k_pe, cache, integers([4, 5, -1, 0]), backend=backend)
    stored, values = entry(kv_c, k_pe)
    expected = torch.ones(6, 656, dtype=torch.uint8, device=DEVICE)
    expected[[4, 5, 0]] = stored[[0, 1, 3]]
    assert_same_bytes(cache.codes.flatten(0, 1), expected)
    found = kv.gather_mla(cache, integers([[2, 0]]), integers([3]), raw_dtype=dtype, backend=backend)
    assert_same_bytes(found[0], torch.cat([values[[0, 1, 3]], torch.zeros(1, 576, device=DEVICE)]))


def test_without_a_rotary_part_the_raw_bytes_are_zeroed(backend):
    kv_c, cache = randn(1, 512), kv.allocate("fp8_ds_mla", (1, 1, 512), device=DEVICE)
    cache.codes.fill_(1)
    kv.store_mla(kv_c, kv_c[:, :0], cache, integers([0]), backend=backend)
    assert_same_bytes(cache.codes[0], entry(kv_c, torch.zeros_like(kv_c[:, :64]))[0])


@pytest.mark.parametrize("name", [None, "fp8_tensor", "int8_token", "mxfp4"])
def test_the_two_parts_lie_side_by_side(name, backend):
    kv_c, k_pe, static = randn(3, 80), randn(3, 16, seed=1), {"scale": 0.1} if name == "fp8_tensor" else {}
    expected = torch.cat([kv_c, k_pe], 1)
    cache = torch.zeros(2, 4, 96, dtype=torch.bfloat16, device=DEVICE)
    if name:
        cache = kv.allocate(name, cache.shape, device=DEVICE, **static)
        expected = qgen.dequantize(qgen.quantize(expected, name, **static), torch.bfloat16)
    kv.store_mla(kv_c, k_pe, cache, integers([4, 5, 6]), backend=backend)
    assert_same_bytes(
        kv.gather_mla(cache, integers([[1]]), dtype=torch.bfloat16, length=3, backend=backend)[0], expected
    )


@pytest.mark.parametrize(
    ("name", "width", "parts", "words"),
    [
        ("fp8_ds_mla", 512, (512, 32), "128 bytes of k_pe"),
        ("fp8_ds_mla", 1024, (1024, 64), "one record wide"),
        ("fp8_tensor", 96, (80, 8), "cache holds 96"),
        ("fp8_head", 96, (80, 16), "no heads"),
    ],
)
def test_parts_that_do_not_fit(name, width, parts, words):
    cache = qgen.empty(name, (1, 2, width), device=DEVICE)
    with pytest.raises(ValueError, match=words):
        kv.store_mla(randn(1, parts[0]), randn(1, parts[1]), cache, integers([0]))
