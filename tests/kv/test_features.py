"""Rotated, stochastic and tabled schemes in a paged cache."""

import pytest
import torch

import qgen
from qgen import kv
from tests.kernels.features import book, scheme_of
from tests.kv.attention import Pages, dense
from tests.support import DEVICE, assert_same_parts, error, normal


def filled(name, backend, width=64):
    pages, scheme = Pages([21, 5]), scheme_of(name)
    static = {"book": book(16)} if "book" in name else {}
    caches = [kv.allocate(scheme, (pages.blocks, 16, 2, width), device=DEVICE, **static) for _ in "kv"]
    tokens = [normal(26, 2, width, seed=seed) for seed in (1, 2)]
    kv.store(*tokens, *caches, pages.slots, backend=backend, **({"seed": 3} if "dither" in name else {}))
    return pages, caches, tokens


@pytest.mark.parametrize("name", ["turboquant3", "dithered(int4)", "clipped", "booked(tensor)"])
def test_backends_store_the_same(name, kernels):
    for found, expected in zip(filled(name, kernels)[1], filled(name, "torch")[1], strict=True):
        assert_same_parts(found, expected)


@pytest.mark.parametrize(("name", "distortion"), [("turboquant3", 0.03454), ("turboquant4", 0.009497)])
def test_turboquant_has_lloyd_and_maxs_error_whatever_the_outliers(name, distortion):
    """The figures are those of Max's table for a normal distribution."""
    x = normal(512, 128).float()
    x[:, 5] *= 8
    assert error(qgen.dequantize(qgen.quantize(x, name)), x.double()) ** 2 < 1.02 * distortion


@pytest.mark.parametrize("backend", ["torch", "cuda", "triton"], indirect=True)
@pytest.mark.parametrize("name", ["turboquant4", "mxfp4_hadamard"])
def test_attention_rotates_the_query_and_the_result(name, backend):
    pages, caches, _ = filled(name, "torch", 128)
    query, batch = normal(2, 4, 128, seed=3), (pages.table, pages.seq_lens)
    expected = dense(query, *kv.gather(*caches, *batch, dtype=torch.float32), pages.lengths, [1, 1])[0]
    # The rotated query and result are each rounded to bf16 once more than the plain ones.
    assert error(kv.attend(query, *caches, *batch, backend=backend, arch="sm90"), expected) < 2.0**-7


def test_cuda_leaves_a_scale_that_is_rounded_to_a_table_to_triton():
    pages, caches, _ = filled("snapped(int8)", "torch", 128)
    query, batch = normal(2, 4, 128, seed=3), (pages.table, pages.seq_lens)
    with pytest.raises(ValueError, match="cannot run"):
        kv.attend(query, *caches, *batch, backend="cuda", arch="sm90")
    expected = dense(query, *kv.gather(*caches, *batch, dtype=torch.float32), pages.lengths, [1, 1])[0]
    assert error(kv.attend(query, *caches, *batch, backend="triton"), expected) < 2.0**-8


def test_attention_with_a_codebook():
    pages, caches, _ = filled("booked(tensor)", "torch")
    query, batch = normal(2, 4, 64, seed=3), (pages.table, pages.seq_lens)
    expected = dense(query, *kv.gather(*caches, *batch, dtype=torch.float32), pages.lengths, [1, 1])[0]
    assert error(kv.attend(query, *caches, *batch, backend="triton"), expected) < 2.0**-8


def latent_cache(name, latent):
    """With a rotary part of 64, which a record's raw bytes hold unrotated."""
    raw = name == "fp8_ds_mla"
    scheme = qgen.parse_spec(f"scheme rotated extends {name} {{ transform = hadamard(32) }}")["rotated"]
    pages = Pages([21, 5])
    cache = kv.allocate(scheme, (pages.blocks, 16, latent + 64 * (not raw)), device=DEVICE)
    return pages, cache, (normal(26, latent, seed=1), normal(26, 64, seed=2))


@pytest.mark.parametrize(("name", "latent"), [("mxfp4", 128), ("fp8_ds_mla", 512)])
def test_a_rotated_latent_cache_holds_what_quantize_gives(name, latent, backend):
    pages, cache, (kv_c, k_pe) = latent_cache(name, latent)
    kv.store_mla(kv_c, k_pe, cache, pages.slots, backend=backend)
    found = kv.gather_mla(cache, pages.table, pages.seq_lens, dtype=torch.float32, backend=backend)
    entries = torch.cat([kv_c, k_pe], 1)
    width, expected = cache.shape[2], entries.float()
    expected[:, :width] = qgen.dequantize(qgen.quantize(entries[:, :width], cache.scheme), torch.float32)
    assert torch.equal(torch.cat([found[0, :21], found[1, :5]]), expected)
    assert error(expected, entries.double()) < 0.15


@pytest.mark.parametrize("backend", ["torch", "cuda", "triton"], indirect=True)
@pytest.mark.parametrize(("name", "latent"), [("fp8_token", 512), ("fp8_ds_mla", 512)])
def test_attention_to_a_rotated_latent_cache(name, latent, backend):
    pages, cache, tokens = latent_cache(name, latent)
    kv.store_mla(*tokens, cache, pages.slots)
    query, batch = normal(2, 16, latent + 64, seed=3), (pages.table, pages.seq_lens)
    entries = kv.gather_mla(cache, *batch, dtype=torch.float32)[:, :, None]
    expected = dense(query, entries, entries[..., :latent], pages.lengths, [1, 1], scale=0.07)[0]
    found = kv.attend_mla(query, cache, *batch, scale=0.07, backend=backend, arch="sm90")
    assert error(found, expected) < 2.0**-7  # rounded twice more, as above


def test_a_rotation_across_the_end_of_the_latent_is_refused():
    pages, cache, _ = latent_cache("mxfp4", 128)
    with pytest.raises(ValueError, match="latent must be a multiple of 32"):
        kv.attend_mla(normal(2, 16, 192), cache, pages.table, pages.seq_lens, scale=0.07, latent=144)
