"""What a scheme does to a language model's predictions."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qgen import slabs
from qgen.fake import fake_quantize
from qgen.models.attention import call_layers, with_forward
from qgen.models.calibration import cache_argument
from qgen.nn import offload
from qgen.nn.experts import plain_product, run_experts
from qgen.nn.structure import targets, weight_of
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

    def __init__(self, model: nn.Module, windows: Sequence[Tensor], backend: str | None = None) -> None:
        self.model, self.windows, self.backend = model, windows, backend
        self.tokens, self._kept = sum(window.shape[1] - 1 for window in windows), list[Tensor]()

    @functools.cached_property
    def layers(self) -> dict[nn.Module, tuple[str, ...]]:
        return {self.model.get_submodule(name): own for name, own in targets(self.model).items()}

    @torch.no_grad()
    def judge(
        self,
        scheme: Scheme | None,
        activations: Scheme | None,
        advance: Callable[[], None],
        kv: Scheme | None = None,
    ) -> Quality:
        weights = {layer: self._rounded(layer, scheme) for layer in self.layers} if scheme else {}
        surprise = divergence = 0.0
        for number, window in enumerate(self.windows):
            found = exact = self._exact(number)
            if scheme or kv:
                with self._quantized(weights, activations):
                    found = self._predicted(window, self._cache(kv) if kv else None)
            surprise -= found.gather(1, window[0, 1:, None]).sum(dtype=torch.float64).item()
            terms = (exact.exp() * (exact - found)).masked_fill(exact == -math.inf, 0)
            divergence += terms.sum(1).sum(dtype=torch.float64).item()
            advance()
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

    def _rounded(self, layer: nn.Module, scheme: Scheme) -> dict[str, Tensor]:
        with offload.onloaded(layer):
            weights = {name: weight_of(layer, name) for name in self.layers[layer]}
        rounded = {n: slabs.values(slabs.quantized(w, scheme, None), w.dtype) for n, w in weights.items()}
        return {name: w.cpu() for name, w in rounded.items()} if offload.is_offloaded(layer) else rounded

    @contextlib.contextmanager
    def _quantized(
        self, weights: dict[nn.Module, dict[str, Tensor]], activations: Scheme | None
    ) -> Iterator[None]:
        def round_input(x: Tensor) -> Tensor:
            return fake_quantize(x, activations, backend=self.backend) if activations else x

        def linear(layer: nn.Module, x: Tensor) -> Tensor:
            weight = weights[layer]["weight"].to(x.device)
            return nn.functional.linear(round_input(x), weight, layer._parameters.get("bias"))

        def grouped(layer: nn.Module, name: str, rows: Tensor, counts: Tensor) -> Tensor:
            return plain_product(round_input(rows), weights[layer][name].to(rows.device), counts)

        with contextlib.ExitStack() as stack:
            for layer, own in weights.items():
                experts = functools.partial(
                    run_experts, layer, type(layer), functools.partial(grouped, layer)
                )
                forward = functools.partial(linear, layer) if "weight" in own else experts
                stack.enter_context(with_forward(layer, forward))
            stack.enter_context(call_layers(self.model, weights))
            yield
