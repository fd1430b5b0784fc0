"""What a scheme does to a language model's predictions."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qgen import slabs
from qgen.fake import fake_quantize
from qgen.models.blockwise import rounded_weights
from qgen.models.calibration import cache_argument
from qgen.models.products import Chosen, Multiply, intercepted, parameters, weight_named
from qgen.nn import offload
from qgen.nn.structure import targets
from qgen.runtime.core.scheme import Scheme

KEPT_BYTES = 2 << 30
"""So much of the unquantized model's predictions is kept, and the rest are made again for each scheme."""


@dataclass(frozen=True)
class Quality:
    perplexity: float
    kl_divergence: float
    """In nats a token, from the unquantized model's predictions."""


class Judge:
    """Rounds what `quantize_model` would quantize through schemes, and leaves the model as it was."""

    def __init__(
        self,
        model: nn.Module,
        windows: Sequence[Tensor],
        backend: str | None = None,
        calibration: Sequence[Tensor] = (),
    ) -> None:
        """With windows for `calibration`, the weights' rounding is calibrated."""
        self.model, self.windows, self.backend, self.calibration = model, windows, backend, calibration
        self.tokens, self._kept = sum(window.shape[1] - 1 for window in windows), list[Tensor]()

    @functools.cached_property
    def chosen(self) -> Chosen:
        return targets(self.model)

    @torch.no_grad()
    def judge(
        self,
        scheme: Scheme | None,
        activations: Scheme | None,
        advance: Callable[[float], None],
        kv: Scheme | None = None,
        calibrates: bool = True,
    ) -> Quality:
        weights = self._rounded(scheme, self.calibration if calibrates else (), advance) if scheme else {}
        surprise = divergence = 0.0
        for number, window in enumerate(self.windows):
            found = exact = self._exact(number)
            if scheme or kv:
                with self._quantized(weights, activations):
                    found = self._predicted(window, self._cache(kv) if kv else None)
            surprise -= found.gather(1, window[0, 1:, None]).sum(dtype=torch.float64).item()
            terms = (exact.exp() * (exact - found)).masked_fill(exact == -math.inf, 0)
            divergence += terms.sum(1).sum(dtype=torch.float64).item()
            advance(1)
        mean = surprise / self.tokens
        return Quality(math.inf if mean > 700 else math.exp(mean), divergence / self.tokens)

    @torch.no_grad()
    def cache_bits(self, kv: Scheme) -> float:
        """Bits for each cached value, which depend on the size of the model's heads."""
        self._predicted(self.windows[0][:, :2], cache := self._cache(kv))
        if not cache.nbytes:
            raise ValueError(f"{type(self.model).__name__} puts no keys and values in a cache")
        return float(cache.bits_per_value)

    def _cache(self, kv: Scheme) -> Any:
        from qgen.plugins.transformers.cache import QuantizedCache

        return QuantizedCache(kv, config=self.model.config)

    def _predicted(self, window: Tensor, cache: Any = None) -> Tensor:
        given = {} if cache is None else {cache_argument(self.model): cache}
        return self.model(window, use_cache=bool(given), **given).logits[0, :-1].float().log_softmax(-1)  # type: ignore[no-any-return]

    def _exact(self, number: int) -> Tensor:
        if number < len(self._kept):
            return self._kept[number].to(self.windows[number].device)
        found = self._predicted(self.windows[number])
        if number == len(self._kept) and (number + 1) * found.nbytes <= KEPT_BYTES:
            self._kept.append(found.cpu())
        return found

    def _rounded(
        self, scheme: Scheme, text: Sequence[Tensor], advance: Callable[[float], None]
    ) -> dict[str, Tensor]:
        chosen, found = self.chosen, {}
        done = (
            rounded_weights(self.model, text, chosen, scheme, lambda _, share: advance(share * len(text)))
            if text
            else {}
        )
        for name in parameters(chosen):
            with offload.onloaded(layer := self.model.get_submodule(name.rpartition(".")[0])):
                weight = weight_named(self.model, name)
            values = slabs.values(
                done.pop(name) if name in done else slabs.quantized(weight, scheme, None), weight.dtype
            )
            found[name] = values.cpu() if offload.is_offloaded(layer) else values
        return found

    def _quantized(
        self, weights: dict[str, Tensor], activations: Scheme | None
    ) -> AbstractContextManager[None]:
        def product(name: str, x: Tensor, counts: Tensor | None, by: Multiply) -> Tensor:
            return by(
                weights[name], fake_quantize(x, activations, backend=self.backend) if activations else x
            )

        return intercepted(self.model, self.chosen if weights else {}, product)
