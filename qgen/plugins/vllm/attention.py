"""vLLM's attention backend on `qgen.kv`."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config, get_current_vllm_config_or_none
from vllm.v1.attention import backend as base
from vllm.v1.kv_cache_interface import KVQuantMode

from qgen import kv
from qgen.kv import ranges
from qgen.plugins.vllm import pages
from qgen.plugins.vllm.settings import settings_of
from qgen.runtime.core.operand import Matrix
from qgen.runtime.core.scheme import Scheme
from qgen.runtime.core.tensor import QuantizedTensor
from qgen_vllm import BACKEND, NAME


def _scheme(config: Any) -> Scheme:
    if (scheme := settings_of(config).kv) is None:
        raise ValueError("--kv-cache-dtype qgen needs a scheme: pass --additional-config.qgen_kv SCHEME")
    return scheme


class Backend(base.AttentionBackend):  # type: ignore[misc]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", NAME]
    forward_includes_kv_cache_update = False
    last_config: ClassVar[Any] = None
    """That of the latest layer, as vLLM does not always say whose pages it is counting."""

    @staticmethod
    def get_name() -> str:
        return BACKEND

    @staticmethod
    def get_impl_cls() -> type:
        return Attention

    @staticmethod
    def get_builder_cls() -> type:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [base.MultipleOf(16)]

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if spec.kv_quant_mode != KVQuantMode.CUSTOM:
            return spec
        scheme, sizes = _scheme(get_current_vllm_config_or_none() or cls.last_config), (spec.head_size,) * 2
        forms = [kv.allocate(scheme, (0, 1, 1, size), device="cpu") for size in sizes]
        return replace(spec, state_content_bytes=pages.entry_bytes(forms))

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


@dataclass
class Metadata:
    num_actual_tokens: int
    block_table: Tensor
    seq_lens: Tensor
    query_starts: Tensor | None
    slot_mapping: Tensor


class Builder(base.AttentionMetadataBuilder):  # type: ignore[misc]
    _cudagraph_support = base.AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Metadata:
        batch = common_attn_metadata
        if batch.causal is not True:
            raise ValueError("qgen's attention is causal")
        only_decodes = batch.max_query_len == 1 and batch.num_actual_tokens == len(batch.seq_lens)
        starts = None if only_decodes else batch.query_start_loc
        return Metadata(
            batch.num_actual_tokens, batch.block_table_tensor, batch.seq_lens, starts, batch.slot_mapping
        )


class Attention(base.AttentionImpl):  # type: ignore[misc]
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = base.AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        Backend.last_config = config = get_current_vllm_config()
        self.scheme = _scheme(config) if kv_cache_dtype == NAME else None
        if config.cache_config.cache_dtype != NAME and settings_of(config).kv:
            raise ValueError("--additional-config.qgen_kv needs --kv-cache-dtype qgen")
        if alibi_slopes is not None or config.speculative_config is not None:
            feature = "speculative decoding" if alibi_slopes is None else "ALiBi"
            raise ValueError(f"qgen's attention does not support {feature} in vLLM")
        if kv_sharing_target_layer_name is not None and self.scheme:
            raise ValueError("qgen's caches do not support layers that share one")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.sinks = float(scale), kv_cache_dtype, sinks
        self.options: dict[str, Any] = {
            "scale": self.scale,
            "window": sliding_window,
            "softcap": logits_soft_cap or None,
            "batch_invariant": envs.VLLM_BATCH_INVARIANT,
        }
        self._forms: list[QuantizedTensor] = []
        self._layer: Any = None
        self._caches: tuple[Any, list[Any]] = None, []

    def _empty_caches(self, layer: Any) -> list[QuantizedTensor]:
        """They hold the static fields. A scale of 1 is vLLM's word for none."""
        assert self.scheme is not None
        scales, device = (layer._k_scale_float, layer._v_scale_float), layer._k_scale.device
        if scales == (1, 1) and ranges.needs_calibration(self.scheme):
            raise ValueError(f"a cache of {self.scheme} needs KV scales: use qgen convert --calibrate --kv")
        shape = 0, 1, self.num_kv_heads, self.head_size
        fields: Any = (ranges.from_scales(self.scheme, [each], shape[2], device) for each in scales)
        return [kv.allocate(self.scheme, shape, device=device, **own) for own in fields]

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """A reload may bring new KV scales, which captured graphs must see."""
        if self._forms:
            with torch.inference_mode():
                for old, new in zip(self._forms, self._empty_caches(self._layer), strict=True):
                    for name, part in old.parts.items():
                        part.copy_(new.parts[name])

    def _views(self, layer: Any, kv_cache: Tensor) -> list[Matrix]:
        """Made once for each allocation, when both kinds of batch are compiled too."""
        if self._caches[0] != (key := (kv_cache.data_ptr(), kv_cache.shape, kv_cache.stride())):
            caches: list[Any]
            if self.scheme is None:
                caches = list(kv_cache.transpose(1, 2).split(self.head_size, -1))
            else:
                self._layer, self._forms = layer, self._forms or self._empty_caches(layer)
                caches = pages.caches_in(kv_cache, self._forms)
            self._caches, none = (key, caches), kv_cache.new_zeros((0, 1), dtype=torch.int32)
            query = kv_cache.new_empty((0, self.num_heads, self.head_size), dtype=layer.dtype)
            for starts in (None, none.new_zeros(1)):
                kv.attend(query, caches[0], caches[1], none, none[:, 0], query_starts=starts, **self.options)
        return self._caches[1]

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if kv_cache.numel():
            keys, values = self._views(layer, kv_cache)
            kv.store(key, value, keys, values, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if (batch := attn_metadata) is None:  # vLLM is measuring its memory
            return output.zero_()
        (keys, values), own = self._views(layer, kv_cache), slice(batch.num_actual_tokens)
        table = batch.block_table[: len(batch.seq_lens)]
        more: dict[str, Any] = {"query_starts": batch.query_starts, "sinks": self.sinks, "out": output[own]}
        kv.attend(query[own], keys, values, table, batch.seq_lens, **more, **self.options)
        return output
