"""A checkpoint's cache scales and their names."""

import math
import warnings

import pytest
import torch

from qgen import kv
from qgen.compat._vllm_cache import maybe_remap_kv_scale_name
from qgen.kv import scales


@pytest.mark.filterwarnings("ignore:an e4m3 KV cache")
@pytest.mark.parametrize(
    ("k", "v", "plain", "fnuz"),
    [
        (0.5, torch.tensor([0.25]), (0.5, 0.25), (1, 0.5)),
        (None, None, (1, 1), (1, 1)),
        (torch.tensor(-1.0), -1, (1, 1), (1, 1)),
        (0.5, -1, (0.5, 0.5), (1, 1)),
        (None, torch.tensor([[3.0]], dtype=torch.bfloat16), (3, 3), (6, 6)),
    ],
)
def test_resolving(k, v, plain, fnuz):
    found = kv.resolve_scales(k, v, "sm90")
    assert (found.k_scale, found.v_scale) == plain == kv.resolve_scales(k, v, "gfx950")
    assert kv.resolve_scales(k, v, arch="gfx942") == fnuz
    assert {type(scale) for scale in found} == {float}


@pytest.mark.parametrize(
    ("k", "v", "words"),
    [
        (math.nan, torch.ones(2), "v_scale has 2 elements.*per tensor"),
        (1.0, torch.tensor(math.nan), "v_scale is NaN"),
        (math.inf, 1.0, "k_scale is infinite"),
        (0.0, -math.inf, "v_scale is infinite"),
        (0.0, 0.0, "k_scale is zero"),
        (None, -0.0, "v_scale is zero"),
    ],
)
def test_bad_scales_are_refused_in_order(k, v, words):
    with pytest.raises(ValueError, match=words):
        kv.resolve_scales(k, v)


def test_a_missing_query_scale_is_the_keys():
    found = kv.resolve_scales(0.5, 0.25, "gfx942")
    assert [kv.resolve_query_scale(q, found, "gfx942") for q in (None, -1.0, 3.0)] == [1.0, 1.0, 6.0]
    with pytest.raises(ValueError, match="q_scale is zero"):
        kv.resolve_query_scale(0, found)


def test_only_an_e4m3_cache_at_one_warns_and_only_once():
    scales._warn_of_unit_scales.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kv.resolve_scales(None, None, cache_dtype="fp8_e5m2")
        kv.resolve_scales(1.0, 2.0, "sm90")
        assert not caught
        kv.resolve_scales(None, None, cache_dtype=torch.float8_e4m3fn)
        kv.resolve_scales(None, None)
    assert [(each.filename, "scale 1.0" in str(each.message)) for each in caught] == [(__file__, True)]


@pytest.mark.parametrize(
    ("saved", "wanted"),
    [
        ("self_attn.k_proj.k_scale", "self_attn.attn.k_scale"),
        ("self_attn.v_proj.v_scale", "self_attn.mla_attn.mla_attn.v_scale"),
        ("self_attn.qkv_proj.v_scale", "self_attn.attn.v_scale"),
        ("self_attn.qkqkv_proj.k_scale", "self_attn.attn.k_scale"),
        ("mixer.v_proj.v_scale", "mixer.attn.v_scale"),
        ("self_attn.q.scale", "self_attn.attn.q_scale"),
        ("self_attn.v_cache.scale", "self_attn.attn.v_scale"),
        ("self_attn.q_scale", "self_attn.attn.q_scale"),
        ("self_attn.k_zero_point", "self_attn.attn.k_zero_point"),
        ("self_attn.k_scale", "self_attn.k_scale"),
    ],
)
def test_names(saved, wanted):
    assert (
        maybe_remap_kv_scale_name(f"layers.0.{saved}", {f"layers.0.{wanted}": None}) == f"layers.0.{wanted}"
    )


def test_old_missing_and_unrelated_names():
    with pytest.warns(FutureWarning, match="deprecated"):
        assert kv.remap_scale_name("a.kv_scale", ["a.attn.k_scale"]) == "a.attn.k_scale"
    with pytest.warns(UserWarning, match=r"has no a\.attn\.v_scale"):
        assert kv.remap_scale_name("a.v_scale", []) is None
    assert kv.remap_scale_name("a.weight_scale", []) == "a.weight_scale"
