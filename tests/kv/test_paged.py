"""Paged caches, against a loop over tokens."""

import pytest
import torch

import qgen
from qgen import kv
from tests.kv.support import integers
from tests.processes import python
from tests.support import DEVICE, HAS_GPU, assert_same_bytes, assert_same_parts, randn

SPEC = qgen.parse_spec("""
scheme own { dtype = int3; granularity = group(24); scale_rule = absmax; scale_format = bf16 }
scheme unstored extends int8_token { let top per tensor = amax; scale_rule = (amax + top) / 254 }
""")
BLOCKS, BLOCK_SIZE = 5, 6
SLOTS = [7, -1, 0, 29, -30, 12, -(2**40), 13, -(2**33), 3 - 2**32, 20]


def framed(name, heads, size, head_major=False, **static):
    """A cache of random bytes, and the same with a block more at each end, which nothing may touch."""
    whole = kv.allocate(
        name, (BLOCKS + 2, BLOCK_SIZE, heads, size), head_major=head_major, device=DEVICE, **static
    )
    for part in whole.parts.values():
        if part.ndim > 1:
            torch.empty(0, dtype=torch.uint8, device=DEVICE).set_(part.untyped_storage()).random_(1, 64)
    inner = {key: part[1:-1] if part.ndim > 1 else part for key, part in whole.parts.items()}
    return qgen.QuantizedTensor(name, (BLOCKS, BLOCK_SIZE, heads, size), **inner), whole


def copy(q):
    return qgen.QuantizedTensor(
        q.scheme, q.shape, **{key: part.contiguous().clone() for key, part in q.parts.items()}
    )


def after_storing(whole, x, slots, **static):
    expected, q = copy(whole), qgen.quantize(x, whole.scheme, backend="torch", **static)
    for token, slot in enumerate(slots):
        for key, part in expected.parts.items():
            if part.ndim > 1 and 0 <= slot < BLOCKS * BLOCK_SIZE:
                part[1 + slot // BLOCK_SIZE, slot % BLOCK_SIZE] = q.parts[key][token]
    return expected


CASES = [
    ("fp8_tensor", 128, 128, False, {"scale": 0.02}),
    ("fp8_head", 80, 48, True, {"scale": torch.tensor([0.5, 0.01, 3.0])}),
    ("fp8_token", 128, 576, True, {}),
    ("int8_token", 46, 7, False, {}),
    ("int8_token_asym", 64, 64, False, {}),
    ("int8_tensor_asym", 64, 64, False, {"scale": 0.1, "zero_point": -7}),
    ("nvfp4", 128, 96, False, {"global_scale": 0.25}),
    ("mxfp4", 128, 72, True, {}),
    ("gguf_q4_0", 64, 96, True, {}),
    (SPEC["own"], 96, 60, False, {}),
]


@pytest.mark.parametrize(
    ("name", "key_size", "value_size", "head_major", "static"), CASES, ids=lambda v: str(v)[:12]
)
def test_store_then_gather(name, key_size, value_size, head_major, static, backend):
    static = {key: v.to(DEVICE) if isinstance(v, torch.Tensor) else v for key, v in static.items()}
    packed = randn(len(SLOTS) + 2, 3 * (key_size + value_size))
    values = [part.unflatten(1, (3, -1)) for part in packed.split([3 * key_size, 3 * value_size], 1)]
    caches, wholes = zip(*(framed(name, 3, x.shape[2], head_major, **static) for x in values), strict=True)
    expected = [after_storing(whole, x, SLOTS, **static) for whole, x in zip(wholes, values, strict=True)]
    kv.store(*values, *caches, integers(SLOTS), backend=backend)
    for whole, wanted in zip(wholes, expected, strict=True):
        assert_same_parts(whole, wanted)

    table, lengths = [[4, 1, 0], [2, -1, 3], [5, 2**31 - 1, 2], [0, 0, 0]], [18, 14, 99, 0]
    found = kv.gather(
        *caches,
        integers(table, torch.int32),
        integers(lengths),
        dtype=torch.bfloat16,
        length=17,
        backend=backend,
    )
    for tokens, whole in zip(found, expected, strict=True):
        plain, wanted = qgen.dequantize(whole, torch.bfloat16, backend="torch"), torch.zeros_like(tokens)
        for sequence, length in enumerate(lengths):
            for token in range(min(length, 17)):
                if 0 <= (block := table[sequence][token // BLOCK_SIZE]) < BLOCKS:
                    wanted[sequence, token] = plain[1 + block, token % BLOCK_SIZE]
        assert_same_bytes(tokens, wanted)


def test_scales_are_not_ignored(backend):
    twos = torch.full((1, 1, 16), 2.0, dtype=torch.bfloat16, device=DEVICE)
    caches = [kv.allocate("fp8_tensor", (1, 1, 1, 16), device=DEVICE, scale=scale) for scale in (0.5, 0.25)]
    kv.store(twos, twos, *caches, integers([0], torch.int32), backend=backend)
    assert [cache.codes.view(torch.uint8).unique().tolist() for cache in caches] == [[0x48], [0x50]]
    for values in kv.gather(*caches, integers([[0]]), backend=backend):
        assert (values.dtype, values.unique().tolist()) == (torch.float32, [2.0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_plain_cache_keeps_every_bit(dtype, backend):
    noise = torch.randint(256, (2, 2, 2, 32 * dtype.itemsize), dtype=torch.uint8, device=DEVICE)
    noise[..., :4] = 0xFF  # a NaN of its own
    key, value = noise.view(dtype)
    caches = torch.zeros(3, 2, 4, 2, 32, dtype=dtype, device=DEVICE).unbind(1)
    kv.store(key, value, *caches, integers([8, 9]), backend=backend)
    for found, expected in zip(
        kv.gather(*caches, integers([[2]]), length=2, backend=backend), (key, value), strict=True
    ):
        assert_same_bytes(found[0], expected)


def test_caches_may_differ_and_take_inputs(backend):
    x, caches = (
        randn(2, 1, 32),
        [kv.allocate(n, (1, 2, 1, 32), device=DEVICE) for n in ("fp8_token", "fp8_group(size=16)")],
    )
    kv.store(x, x, *caches, integers([0, 1]), scale_ub=0.5, backend=backend)
    for cache in caches:
        assert_same_parts(cache, qgen.quantize(x[None], cache.scheme, scale_ub=0.5, backend="torch"))


@pytest.mark.parametrize("slots", [[], [-1, -1]])
def test_nothing_to_store(slots, backend):
    (cache, whole), x = framed("fp8_token", 2, 16), randn(2, 2, 16)
    before = copy(whole)
    kv.store(x, x, cache, copy(cache), integers(slots), backend=backend)
    assert_same_parts(whole, before)


@pytest.mark.skipif(HAS_GPU, reason="a GPU asserts instead")
@pytest.mark.parametrize("slot", [BLOCKS * BLOCK_SIZE, 2**32, 2**63 - 1])
def test_a_slot_past_the_end_fails_and_nothing_is_written(slot, backend):
    (cache, whole), x = framed("fp8_token", 2, 16), randn(2, 2, 16)
    before = copy(whole)
    with pytest.raises(IndexError, match=f"slot {slot}, which is out of bounds"):
        kv.store(x, x, cache, copy(cache), integers([0, slot]), backend=backend)
    assert_same_parts(whole, before)


@pytest.mark.gpu
def test_a_slot_past_the_end_asserts_on_a_gpu(backend):
    code = f"""
        import qgen, torch
        x, cache = torch.ones(2, 1, 16).cuda(), qgen.kv.allocate("fp8_token", (2, 4, 1, 16), device="cuda")
        qgen.kv.store(x, x, cache, cache, torch.tensor([0, 8]).cuda(), backend="{backend}")
        torch.cuda.synchronize()"""
    said = "".join(python(code).communicate())
    assert "past the cache's end" in said and "device-side assert" in said


def test_an_empty_cache_reads_as_zeros(backend):
    cache, out = (
        kv.allocate("fp8_token", (0, 4, 2, 16), device=DEVICE),
        torch.ones(2, 1, 4, 2, 16, device=DEVICE),
    )
    kv.store(randn(1, 2, 16), randn(1, 2, 16), cache, cache, integers([-1]), backend=backend)
    kv.gather(cache, cache, integers([[0]]), out=tuple(out), backend=backend)
    assert not out.any()


@pytest.mark.gpu
def test_slots_beyond_32_bits_of_offset(kernels):
    caches = [qgen.empty("fp8_token", (300_000, 16, 8, 128), device=DEVICE) for _ in range(2)]
    x, slots = randn(16, 8, 128), torch.arange(16, device=DEVICE) + 299_999 * 16
    kv.store(x, x, *caches, slots, backend=kernels)
    for found in kv.gather(*caches, integers([[299_999]]), backend=kernels):
        assert_same_bytes(found[0], qgen.dequantize(qgen.quantize(x, "fp8_token")))


def storing(name="fp8_token", x=None, slots=None, **options):
    cache = qgen.empty(name, (2, 4, 2, 16), device=DEVICE) if isinstance(name, str | qgen.Scheme) else name
    x = randn(1, 2, 16) if x is None else x
    kv.store(x, x, cache, cache, integers([0]) if slots is None else slots, **options)


def gathering(table=((0, 1),), **options):
    cache = kv.allocate("fp8_token", (2, 4, 2, 16), device=DEVICE)
    kv.gather(cache, cache, integers(table), **options)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: storing("fp8_block128"), ValueError, "does not fit a cache"),
        (lambda: storing("fp8_column"), ValueError, "does not fit a cache"),
        (lambda: storing(SPEC["unstored"]), ValueError, "statistic per tensor"),
        (lambda: storing("longlive_nvfp4"), ValueError, "decode-only"),
        (lambda: storing("fp8_tensor", scale=2.0), ValueError, "the cache's own"),
        (lambda: storing(torch.zeros(2, 4, 2, 16, dtype=torch.uint8)), TypeError, "wrap quantized bytes"),
        (lambda: storing(randn(2, 4, 32)), ValueError, "key_cache must be"),
        (lambda: storing(randn(1, 4, 2, 16).expand(2, 4, 2, 16)), ValueError, "share memory"),
        (lambda: storing(x=randn(1, 2, 8)), ValueError, "key must be"),
        (lambda: storing(slots=integers([0, 1])), ValueError, "2 tokens or more"),
        (lambda: storing(slots=randn(1)), TypeError, "slot_mapping must be int32 or int64"),
        (lambda: storing(slots=[0]), TypeError, "slot_mapping must be a tensor"),
        (lambda: gathering((0, 1)), ValueError, "block_table must be"),
        (lambda: gathering(length=9), ValueError, "reaches 8 tokens"),
        (lambda: gathering(seq_lens=integers([1, 2])), ValueError, "seq_lens"),
        (lambda: gathering(dtype=torch.int8), TypeError, "dtype must be"),
        (lambda: gathering(out=(randn(1, 8, 2, 8),) * 2), ValueError, "out must have shape"),
        (lambda: kv.allocate("fp8_token", (2, 4, 2, 16), scale=1.0), TypeError, "no static field scale"),
        (
            lambda: kv.allocate("fp8_head", (2, 4, 2, 16), scale=torch.ones(3)),
            ValueError,
            "scale is per head",
        ),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()
