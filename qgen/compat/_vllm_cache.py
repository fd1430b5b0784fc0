"""vLLM 0.35.0's cache writers, and its names for their scales."""

from collections.abc import Collection

import torch
from torch import Tensor

from qgen import kv
from qgen.compat._common import check_rank, check_scale, check_single, destination, fp8_of
from qgen.runtime.core.storage import check_tensor
from qgen.runtime.core.tensor import QuantizedTensor
from qgen.runtime.core.tracing import reinterpreted

_UNQUANTIZED = ("auto", "float16", "bfloat16")
_FP8 = ("fp8", "fp8_e4m3", "fp8_e5m2")
_ENTRIES = {656: "fp8_ds_mla", 528: "fp8_ds_mla_528"}


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    """Copy each token into its slot, or for FP8 store it over a scale for the tensor or for each head."""
    if kv_cache_dtype in _UNQUANTIZED:
        return kv.store(key, value, key_cache, value_cache, slot_mapping)
    _check_kind(kv_cache_dtype)
    keys = _fp8_cache(key_cache, "key_cache", 4, kv_cache_dtype, k_scale, "k_scale")
    values = _fp8_cache(value_cache, "value_cache", 4, kv_cache_dtype, v_scale, "v_scale")
    kv.store(key, value, keys, values, slot_mapping)


def concat_and_cache_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    scale: Tensor,
    skip_scale: bool = False,
) -> None:
    """Put each token's two parts side by side in its slot. "fp8_ds_mla" has its own scales."""
    if kv_cache_dtype in _UNQUANTIZED:
        return kv.store_mla(kv_c, k_pe, kv_cache, slot_mapping)
    _check_kind(kv_cache_dtype, "fp8_ds_mla")
    if kv_cache_dtype in _FP8:
        check_tensor(kv_cache, "kv_cache")
        scale = kv_cache.new_ones(1, dtype=torch.float32) if skip_scale else scale
        cache = _fp8_cache(kv_cache, "kv_cache", 3, kv_cache_dtype, scale, "scale")
    else:
        entries = _bytes(kv_cache, "kv_cache", 3)
        if entries.shape[2] not in _ENTRIES:
            raise ValueError(f"an entry of kv_cache must be 656 or 528 bytes, not {entries.shape[2]}")
        shape = torch.Size((*entries.shape[:2], 512))
        cache = destination(
            _ENTRIES[entries.shape[2]], shape, "row_major", reinterpreted(entries, torch.uint8)
        )
    kv.store_mla(kv_c, k_pe, cache, slot_mapping)


def maybe_remap_kv_scale_name(name: str, params_dict: Collection[str]) -> str | None:
    """The model's name for a checkpoint's attention scale; None, with a warning, if it has none."""
    return kv.remap_scale_name(name, params_dict)


def _check_kind(kind: str, *others: str) -> None:
    if kind not in (*_FP8, *others):
        raise ValueError(
            f"kv_cache_dtype must be one of {', '.join((*_UNQUANTIZED, *_FP8, *others))}; not {kind!r}"
        )


def _bytes(cache: Tensor, argument: str, rank: int) -> Tensor:
    check_tensor(cache, argument)
    check_rank(cache, argument, rank)
    if cache.element_size() != 1:
        raise TypeError(f"{argument} must be uint8 or FP8 for a quantized cache, not {cache.dtype}")
    return cache


def _fp8_cache(
    cache: Tensor, argument: str, rank: int, kind: str, scale: Tensor, name: str
) -> QuantizedTensor:
    _bytes(cache, argument, rank)
    check_scale(scale, name, cache)
    if rank == 3:
        check_single(scale, name)
    elif scale.numel() not in (1, cache.shape[2]):
        raise ValueError(f"{name} must have one value, or one for each of {cache.shape[2]} heads")
    if kind == "fp8_e5m2":
        scheme = "fp8_e5m2_tensor" if scale.numel() == 1 else "fp8_head(format=e5m2)"
        dtype = torch.float8_e5m2
    else:
        scheme, dtype = "fp8_tensor" if scale.numel() == 1 else "fp8_head", fp8_of(cache.device)
    if scale.ndim != 1 or scale.dtype is not torch.float32:
        scale = scale.float().reshape(-1)
    return destination(scheme, cache.shape, "row_major", reinterpreted(cache, dtype), scale)
