"""A cache for transformers' `generate` that holds keys and values quantized."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from transformers import cache_utils

from qgen.plugins.transformers import cache_scales
from qgen.plugins.transformers.cache_layers import AttentionLayer, HybridLayer, LayerScales
from qgen.runtime.core.scheme import Scheme, resolve
from qgen.runtime.core.tensor import QuantizedTensor
from qgen.runtime.ops.paging import static_fields
from qgen.slabs import ARCH

ATTENTION = cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer
HYBRID = (
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)


class QuantizedCache(cache_utils.DynamicCache):  # type: ignore[misc]
    """Each token is quantized once, and attention gets it back in the model's dtype.

    Args:
        scheme: that of the keys, and by default of the values too.
        config: the model's. It gives the checkpoint's KV scales, the windows, and the layers that have a
            recurrent state. Without it, every layer keeps all its tokens.
    """

    layers: list[Any]

    def __init__(
        self, scheme: Scheme | str, value_scheme: Scheme | str | None = None, *, config: Any = None
    ) -> None:
        schemes = checked(scheme), checked(scheme if value_scheme is None else value_scheme)
        super().__init__(config=config)
        if not self.layers:
            self.layer_class_to_replicate = functools.partial(AttentionLayer, schemes)
            return
        scales = cache_scales.recorded(config)
        self.layers = [
            _replacement(layer, schemes, scales.get(str(number), (None, None)))
            for number, layer in enumerate(self.layers)
        ]
        if not any(isinstance(layer, AttentionLayer) for layer in self.layers):
            raise ValueError(f"a {config.model_type} model has no keys and values to quantize")

    @property
    def nbytes(self) -> int:
        """Of the keys and values, with their room to grow."""
        return sum(q.nbytes for q in self._caches())

    @property
    def bits_per_value(self) -> float:
        """Static fields do not count, as they do not grow. NaN while the cache is empty."""
        paged = sum(part.nbytes for q in self._caches() for part in q.parts.values() if part.ndim > 1)
        values = sum(q.shape.numel() for q in self._caches())
        return 8 * paged / values if values else math.nan

    def _caches(self) -> list[QuantizedTensor]:
        layers = (layer for layer in self.layers if isinstance(layer, AttentionLayer))
        return [q for layer in layers for run in layer.runs for q in run.caches]

    # A recurrent layer begins with one of these.
    def has_previous_state(self, *args: Any, **kwargs: Any) -> Any:
        self._check_config()
        return super().has_previous_state(*args, **kwargs)

    def get_conv_state(self, *args: Any, **kwargs: Any) -> Any:
        self._check_config()
        return super().get_conv_state(*args, **kwargs)

    def get_recurrent_state(self, *args: Any, **kwargs: Any) -> Any:
        self._check_config()
        return super().get_recurrent_state(*args, **kwargs)

    def update_conv_state(self, *args: Any, **kwargs: Any) -> Any:
        self._check_config()
        return super().update_conv_state(*args, **kwargs)

    def _check_config(self) -> None:
        if self.layer_class_to_replicate is not None:
            raise ValueError("this model has recurrent layers: give QuantizedCache config=model.config")


def checked(scheme: Scheme | str) -> Scheme:
    """A scheme that cannot serve a cache is refused before a model runs."""
    variant = (found := resolve(scheme)).on(ARCH)
    if variant.cannot_quantize:
        raise ValueError(f"{found} does not fit a cache: {variant.cannot_quantize}")
    assert variant.quantizer is not None
    for name in static_fields(variant):
        if name not in variant.quantizer.givable:
            raise ValueError(f"{found} does not fit a cache: its {name} cannot be given")
    return found


def _replacement(layer: Any, schemes: Sequence[Scheme], scales: LayerScales) -> Any:
    window = getattr(layer, "sliding_window", None)
    if type(layer) in ATTENTION:
        return AttentionLayer(schemes, scales, window)
    if type(layer) in HYBRID:
        return HybridLayer(schemes, scales, window, layer.number_of_states)
    if isinstance(layer, cache_utils.CacheLayerMixin):
        raise ValueError(
            f"a QuantizedCache cannot replace a {type(layer).__name__}, which holds more than keys and values"
        )
    return layer
