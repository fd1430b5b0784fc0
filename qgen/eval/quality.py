"""What a scheme does to a language model's predictions."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qgen import slabs
from qgen.fake import fake_quantize
from qgen.models.chain import Call, Loaded, cache_argument, outputs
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


class Trial(NamedTuple):
    weights: Scheme | None = None
    kv: Scheme | None = None
    calibrated: bool = False


Weights = Callable[[str], Tensor]
"""A parameter's values, as [..., N, K]."""


def predicted_tokens(windows: Sequence[Tensor]) -> int:
    return sum(window.shape[1] - 1 for window in windows)


class Judge:
    """Rounds what `quantize_model` would quantize through schemes, and leaves the model as it was."""

    def __init__(
        self,
        model: nn.Module,
        windows: Sequence[Tensor],
        activations: Scheme | None = None,
        backend: str | None = None,
    ) -> None:
        self.model, self.windows, self.activations, self.backend = model, windows, activations, backend
        self.tokens, self._kept = predicted_tokens(windows), list[Tensor]()
        self.blocks: list[str] = []
        """Those that run one at a time."""

    @functools.cached_property
    def chosen(self) -> Chosen:
        return targets(self.model)

    def judge(self, trial: Trial, advance: Callable[[float], None] = lambda share: None) -> Quality:
        mean, divergence = (self._sums(trial, advance) / self.tokens).tolist()
        return Quality(math.inf if mean > 700 else math.exp(mean), divergence)

    @torch.no_grad()
    def _sums(self, trial: Trial, advance: Callable[[float], None]) -> Tensor:
        """Of the tokens' surprise, and of their divergence."""
        loaded = functools.partial(self._quantized, self._weights(trial)) if trial.weights else self._loaded
        caches = (trial.kv and self._cache(trial.kv) for _ in self.windows)
        predicted, surprise, divergence = self._predicted(self.windows, caches, loaded), 0.0, 0.0
        for window, exact in zip(self.windows, self._exact(), strict=True):
            found = next(predicted) if trial.weights or trial.kv else exact
            surprise -= found.gather(1, window[0, 1:, None]).sum(dtype=torch.float64).item()
            terms = (exact.exp() * (exact - found)).masked_fill(exact == -math.inf, 0)
            divergence += terms.sum(1).sum(dtype=torch.float64).item()
            advance(1 / len(self.windows))
        return torch.tensor([surprise, divergence], dtype=torch.float64)

    @torch.no_grad()
    def cache_bits(self, kv: Scheme) -> float:
        """Bits for each cached value, which depend on the size of the model's heads."""
        next(self._predicted([self.windows[0][:, :2]], [cache := self._cache(kv)], self._loaded))
        if not cache.nbytes:
            raise ValueError(f"{type(self.model).__name__} puts no keys and values in a cache")
        return float(cache.bits_per_value)

    def _cache(self, kv: Scheme) -> Any:
        from qgen.plugins.transformers.cache import QuantizedCache

        return QuantizedCache(kv, config=self.model.config)

    def _predicted(
        self, windows: Sequence[Tensor], caches: Iterable[Any], loaded: Loaded
    ) -> Iterator[Tensor]:
        def call(window: Tensor, cache: Any) -> Call:
            given = {} if cache is None else {cache_argument(self.model): cache}
            return (window,), {"use_cache": bool(given), **given}

        for each in outputs(self.model, self.blocks, map(call, windows, caches), loaded):
            yield each.logits[0, :-1].float().log_softmax(-1)

    def _exact(self) -> Iterator[Tensor]:
        yield from (each.to(self.windows[0].device) for each in self._kept)
        rest = self._predicted(self.windows[len(self._kept) :], itertools.repeat(None), self._loaded)
        for number, found in enumerate(rest, len(self._kept)):
            if number == len(self._kept) and (number + 1) * found.nbytes <= KEPT_BYTES:
                self._kept.append(found.cpu())
            yield found

    def _loaded(self, block: str) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def _weights(self, trial: Trial) -> Weights:
        assert trial.weights and not trial.calibrated
        found = {}
        for name in parameters(self.chosen):
            with offload.onloaded(layer := self.model.get_submodule(name.rpartition(".")[0])):
                weight = weight_named(self.model, name)
            values = slabs.values(slabs.quantized(weight, trial.weights, None), weight.dtype)
            found[name] = values.cpu() if offload.is_offloaded(layer) else values
        return found.__getitem__

    @contextlib.contextmanager
    def _quantized(self, weights: Weights, block: str) -> Iterator[None]:
        weight = functools.cache(lambda name, dtype: weights(name).to(dtype))

        def product(name: str, x: Tensor, counts: Tensor | None, by: Multiply) -> Tensor:
            rows = fake_quantize(x, self.activations, backend=self.backend) if self.activations else x
            return by(weight(name, x.dtype), rows)

        with self._loaded(block), intercepted(self.model, self.chosen, product):
            yield
