"""What a scheme does to a language model's predictions."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from qgen.checkpoints import slabs
from qgen.fake import fake_quantize
from qgen.models.swap import linear_layers, weight_of
from qgen.runtime.scheme import Scheme

KEPT_BYTES = 2 << 30
"""So much of the unquantized model's predictions is kept, and the rest are made again for each scheme."""


@dataclass(frozen=True)
class Quality:
    perplexity: float
    kl_divergence: float
    """In nats a token, from the unquantized model's predictions."""


class Judge:
    """Rounds the linear layers' weights and inputs through schemes, and leaves the model as it was."""

    def __init__(self, model: nn.Module, windows: Sequence[Tensor], backend: str | None = None) -> None:
        self.model, self.windows, self.backend = model, windows, backend
        self.layers = list(dict.fromkeys(linear_layers(model).values()))
        self.tokens, self._kept = sum(window.shape[1] - 1 for window in windows), list[Tensor]()

    @torch.no_grad()
    def judge(
        self, scheme: Scheme | None, activations: Scheme | None, advance: Callable[[], None]
    ) -> Quality:
        weights = [self._rounded(layer, scheme) for layer in self.layers] if scheme else []
        surprise = divergence = 0.0
        for number, window in enumerate(self.windows):
            found = exact = self._exact(number)
            if scheme:
                with self._quantized(weights, activations):
                    found = self._predicted(window)
            surprise -= found.gather(1, window[0, 1:, None]).sum(dtype=torch.float64).item()
            terms = (exact.exp() * (exact - found)).masked_fill(exact == -math.inf, 0)
            divergence += terms.sum(1).sum(dtype=torch.float64).item()
            advance()
        mean = surprise / self.tokens
        return Quality(math.inf if mean > 700 else math.exp(mean), divergence / self.tokens)

    def _predicted(self, window: Tensor) -> Tensor:
        return self.model(window, use_cache=False).logits[0, :-1].float().log_softmax(-1)  # type: ignore[no-any-return]

    def _exact(self, number: int) -> Tensor:
        if number < len(self._kept):
            return self._kept[number].to(self.windows[number].device)
        found = self._predicted(self.windows[number])
        if number == len(self._kept) and (number + 1) * found.nbytes <= KEPT_BYTES:
            self._kept.append(found.cpu())
        return found

    @staticmethod
    def _rounded(layer: nn.Module, scheme: Scheme) -> Tensor:
        """In the layer's own orientation."""
        assert isinstance(layer.weight, Tensor)
        weight = weight_of(layer)
        found = slabs.values(slabs.quantized(weight, scheme, None), weight.dtype)
        return found if isinstance(layer, nn.Linear) else found.T

    @contextlib.contextmanager
    def _quantized(self, weights: list[Tensor], activations: Scheme | None) -> Iterator[None]:
        def round_input(module: nn.Module, arguments: tuple[Tensor]) -> Tensor | None:
            return fake_quantize(arguments[0], activations, backend=self.backend) if activations else None

        with contextlib.ExitStack() as stack:
            for layer, weight in zip(self.layers, weights, strict=True):
                stack.callback(setattr, layer, "weight", layer.weight)
                stack.enter_context(layer.register_forward_pre_hook(round_input))
                layer.weight = nn.Parameter(weight, requires_grad=False)
            yield
