"""Attention over paged caches, against float64 over the gathered cache."""

import math

import pytest
import torch

import qgen
from qgen.runtime.kernels.attention import splitting
from tests.fixtures import backends
from tests.kv.attention import Pages, assert_attention, dense, poisoned, starts_of
from tests.support import DEVICE, HAS_GPU, assert_same_bytes, normal

backend, kernels = backends("torch", "cuda", "triton"), backends("cuda", "triton")
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def options_for(backend):
    return {"backend": backend, "arch": "sm90"}


def check(
    backend,
    key,
    value,
    lengths,
    counts=None,
    dtype=BF16,
    heads=(4, 2),
    widths=(64, 64),
    size=16,
    head_major=False,
    **options,
):
    tokens = counts or [1] * len(lengths)
    firsts = [
        max(0, n - count + 1 - options.get("window", n + 1)) for n, count in zip(lengths, tokens, strict=True)
    ]
    pages = Pages(lengths, size, firsts)
    caches = pages.caches(key, value, heads[1], widths, head_major)
    query = normal(sum(tokens) + 2 * bool(counts), heads[0], widths[0], seed=3).to(dtype)
    batch = pages.table, pages.seq_lens
    starts = counts and starts_of(counts)
    found = qgen.kv.attend(
        query, *caches, *batch, query_starts=starts, return_lse=True, **options, **options_for(backend)
    )
    assert found[0].dtype == dtype
    assert_attention(
        found, query, *qgen.kv.gather(*caches, *batch, dtype=F32, backend="torch"), lengths, tokens, **options
    )


IN_CUDA = [
    (BF16, BF16, BF16, 64),
    ("fp8_tensor", "fp8_head", BF16, 80),
    ("fp8_token", "int8_token", F16, 96),
    ("int8_token_asym", "fp8_e5m2_tensor", BF16, 64),
    ("nvfp4", "mxfp4", BF16, 96),
    ("mxfp4", "nvfp4", F16, 64),
    ("int4_group128_asym", "nf4", BF16, 128),
    ("nf4", "int4_group128_asym(size=32)", F16, 64),
    ("int2_g64", "mxfp8", BF16, 256),
]
OTHERS = [("int3_g64", "gguf_q5_1", BF16, 64), ("if4", "mxfp6_e2m3", F16, 80), (F16, "fp8_token", F32, 40)]


@pytest.mark.parametrize(("key", "value", "dtype", "width"), IN_CUDA + OTHERS, ids=str)
def test_schemes(backend, key, value, dtype, width):
    if backend == "cuda" and (key, value, dtype, width) in OTHERS:
        with pytest.raises(ValueError, match="cannot run attention"):
            check(backend, key, value, [5], dtype=dtype, widths=(width, width))
    else:
        lengths = [1, 0, 700, 2100] if HAS_GPU else [0, 83]
        check(
            backend,
            key,
            value,
            lengths,
            dtype=dtype,
            heads=(3, 1) if key == BF16 else (4, 2),
            widths=(width, width),
        )


@pytest.fixture
def many_splits(monkeypatch):
    monkeypatch.setattr(splitting, "LEAST_KEYS", 16)
    monkeypatch.setattr(splitting, "START", 1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window": 21, "softcap": 3.0, "size": 5, "head_major": True},
        {"sinks": True, "scale": -0.3, "size": 32},
    ],
    ids=str,
)
def test_a_mixed_batch(backend, options, many_splits):
    """A decode, a speculation, no token, a chunk, more tokens than the sequence has, and padding."""
    lengths, counts = [150, 70, 9, 900 if HAS_GPU else 90, 2], [1, 5, 0, 333 if HAS_GPU else 37, 3]
    options = options | ({"sinks": normal(4).float() + 3} if "sinks" in options else {})
    check(backend, "fp8_token", "nvfp4", lengths, counts, heads=(4, 1), widths=(32, 64), **options)


@pytest.mark.parametrize("heads", [(28, 4), (64, 1)])
def test_odd_head_ratios(backend, heads):
    check(backend, "fp8_tensor", "fp8_tensor", [20], heads=heads, widths=(32, 32))


def one_head(scores, backend, name="fp8_tensor", dtype=BF16, **options):
    """Keys with these scores, and values of 1."""
    pages, ones = Pages([len(scores)]), torch.ones(len(scores), 1, 32, device=DEVICE)
    caches = [qgen.kv.allocate(name, (pages.blocks, 16, 1, 32), device=DEVICE) for _ in "kv"]
    largest = max(1, *scores)
    qgen.kv.store(
        ones * torch.tensor(scores, device=DEVICE)[:, None, None] / largest,
        ones,
        *caches,
        pages.slots,
        backend="torch",
    )
    query = ones[:1].to(dtype)
    found = qgen.kv.attend(
        query,
        *caches,
        pages.table,
        pages.seq_lens,
        scale=largest / 32,
        return_lse=True,
        **options,
        **options_for(backend),
    )
    return found[0].float().unique().tolist(), found[1].item()


def test_known_results(backend):
    many = 8192 if HAS_GPU else 600
    assert one_head([5000], backend, softcap=50) == ([1], pytest.approx(50))
    assert one_head([0] * 4, backend) == ([1], pytest.approx(math.log(4), abs=1e-5))
    assert one_head([0] * many, backend, sinks=torch.tensor([math.log(many)], device=DEVICE))[0] == [0.5]
    assert one_head([8] + [0] * (many - 1), backend)[0] == [1]


@pytest.mark.parametrize("size", [1e-12, 1e12])
@pytest.mark.parametrize("name", ["int8_token", "mxfp4"])
def test_values_of_any_size(backend, name, size):
    pages = Pages([40])
    caches = [poisoned(name, (pages.blocks, 16, 1, 32)) for _ in "kv"]
    qgen.kv.store(
        *(normal(40, 1, 32, seed=i) * size for i in range(2)), *caches, pages.slots, backend="torch"
    )
    query, batch = normal(1, 2, 32, seed=3) / size, (pages.table, pages.seq_lens)
    found = qgen.kv.attend(query, *caches, *batch, return_lse=True, **options_for(backend))
    assert_attention(found, query, *qgen.kv.gather(*caches, *batch, backend="torch"), [40], [1])


def test_a_missing_block_reads_as_zero_and_a_live_nan_shows(backend):
    pages = Pages([40, 9])
    caches = pages.caches("int4_group128_asym", "fp8_tensor", 1, (32, 32))
    table, query = pages.table.long(), normal(2, 2, 32, seed=3)
    table[0, 0], table[0, 1] = -1, 2**32 + 1
    found = qgen.kv.attend(
        query, *caches, table, pages.seq_lens.long(), return_lse=True, **options_for(backend)
    )
    assert_attention(
        found, query, *qgen.kv.gather(*caches, table, pages.seq_lens, backend="torch"), [40, 9], [1, 1]
    )
    caches[1].codes.view(torch.uint8)[table[1, 0], 3, 0, 7] = 0x7F
    found = qgen.kv.attend(query, *caches, table, pages.seq_lens.long(), **options_for(backend))
    assert found.isnan().nonzero()[:, ::2].tolist() == [[1, 7]] * 2


def test_a_sequences_bits_do_not_depend_on_its_batch(backend, many_splits):
    pages = Pages([130, 60, 45])
    caches, query = pages.caches("fp8_token", "nvfp4", 1, (32, 64)), normal(22, 4, 32, seed=3)
    options = {"batch_invariant": True, **options_for(backend)}
    whole = qgen.kv.attend(
        query, *caches, pages.table, pages.seq_lens, query_starts=starts_of([1, 20, 1]), **options
    )
    assert_same_bytes(
        qgen.kv.attend(query[:1], *caches, pages.table[:1], pages.seq_lens[:1], **options), whole[:1]
    )
    alone = qgen.kv.attend(
        query[1:21],
        *caches,
        pages.table[1:2, :4],
        pages.seq_lens[1:2],
        query_starts=starts_of([20]),
        **options,
    )
    assert_same_bytes(alone, whole[1:21])


@pytest.mark.parametrize(
    ("name", "latent", "rotary"),
    [("fp8_ds_mla", 512, 64), (BF16, 128, 64), ("fp8_tensor", 128, 64), ("nvfp4", 48, 32)],
    ids=str,
)
def test_mla(backend, name, latent, rotary, many_splits):
    backend = "triton" if (backend, name) == ("cuda", "nvfp4") else backend
    lengths, counts = ([1500, 400], [1, 40]) if HAS_GPU else ([50, 9], [2, 3])
    pages = Pages(lengths)
    cache = poisoned(name, (pages.blocks, 16, latent + rotary * (name != "fp8_ds_mla")))
    qgen.kv.store_mla(
        *(normal(len(pages.slots), n, seed=n) for n in (latent, rotary)), cache, pages.slots, backend="torch"
    )
    query, batch = normal(sum(counts), 16, latent + rotary, seed=3), (pages.table, pages.seq_lens)
    options = {"scale": 0.07, "query_starts": starts_of(counts), "return_lse": True, **options_for(backend)}
    found = qgen.kv.attend_mla(query, cache, *batch, latent=None if rotary == 64 else latent, **options)
    entries = qgen.kv.gather_mla(cache, *batch, dtype=F32, backend="torch")[:, :, None]
    assert_attention(found, query, entries, entries[..., :latent], lengths, counts, scale=0.07)


def arguments(**changes):
    pages = Pages([5, 3])
    key_cache, value_cache = pages.caches("fp8_token", "fp8_token", 2, (32, 32))
    own = {
        "key_cache": key_cache,
        "value_cache": value_cache,
        "block_table": pages.table,
        "seq_lens": pages.seq_lens,
    }
    return {"query": normal(2, 4, 32), **own, **changes}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("query", normal(2, 4, 16)),
        ("query", normal(2, 3, 32)),
        ("query", normal(3, 4, 32)),
        ("query", normal(2, 128)),
        ("value_cache", normal(4, 8, 2, 32)),
        ("key_cache", qgen.empty("fp8_block128", (4, 16, 2, 32), device=DEVICE)),
        ("block_table", normal(2, 2)),
        ("seq_lens", starts_of([1, 1])),
        ("query_starts", starts_of([2])),
        ("sinks", normal(3)),
        ("out", normal(2, 4, 16)),
        ("window", 0),
        ("softcap", -1.0),
        ("scale", math.nan),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_error_names_the_argument(name, value):
    with pytest.raises((ValueError, TypeError), match="fit a cache" if name == "key_cache" else name):
        qgen.kv.attend(**arguments(**{name: value}))


def test_no_tokens_and_a_strided_query(backend):
    given = arguments(query=normal(32, 4, 2).permute(2, 1, 0)) | options_for(backend)
    assert_same_bytes(
        qgen.kv.attend(**given), qgen.kv.attend(**given | {"query": given["query"].contiguous()})
    )
    none = {name: given[name][:0] for name in ("query", "block_table", "seq_lens")}
    assert qgen.kv.attend(**given | none).shape == (0, 4, 32)


def test_out_may_be_the_query(backend):
    given = arguments() | options_for(backend)
    expected = qgen.kv.attend(**given)
    assert qgen.kv.attend(**given, out=given["query"]) is given["query"]
    assert_same_bytes(given["query"], expected)


def test_it_compiles():
    given = arguments(window=4, softcap=9.0, sinks=normal(4), return_lse=True)
    found = torch.compile(lambda given: qgen.kv.attend(**given), fullgraph=True, backend="aot_eager")(given)
    for ours, expected in zip(found, qgen.kv.attend(**given), strict=True):
        assert_same_bytes(ours, expected)


@pytest.mark.gpu
def test_one_graph_serves_any_lengths_in_a_cache_past_32_bits(kernels):
    pages, far = Pages([3000, 3000]), 2**32 // (16 * 8 * 128)
    caches = [qgen.kv.allocate("fp8_token", (far + pages.blocks, 16, 8, 128), device=DEVICE) for _ in "kv"]
    qgen.kv.store(normal(6000, 8, 128), normal(6000, 8, 128, seed=1), *caches, pages.slots + 16 * far)
    query, batch, graph = (
        normal(2, 32, 128, seed=3),
        (pages.table + far, pages.seq_lens),
        torch.cuda.CUDAGraph(),
    )
    qgen.kv.attend(query, *caches, *batch, backend=kernels)
    with torch.cuda.graph(graph):
        found = qgen.kv.attend(query, *caches, *batch, backend=kernels)
    for lengths in [3000, 1], [0, 1234]:
        pages.seq_lens.copy_(torch.tensor(lengths)), graph.replay()
        expected = dense(query, *qgen.kv.gather(*caches, *batch), lengths, [1, 1])[0]
        assert (found - expected).norm() <= 0.004 * expected.norm()
