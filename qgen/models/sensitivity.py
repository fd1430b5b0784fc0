"""How much each layer's quantized weight would change a language model's predictions."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from qgen import slabs
from qgen.models.products import Chosen, Multiply, intercepted, weight_named
from qgen.runtime.core.tensor import QuantizedTensor


def measure(
    model: nn.Module, windows: Sequence[Tensor], chosen: Chosen, weights: Mapping[str, QuantizedTensor]
) -> dict[str, float]:
    """By parameter, the KL divergence that its quantized weight alone would cause, in nats.

    To second order that is half the square of each token's change, along the gradient of sampled tokens.
    """
    damage = defaultdict[str, float](float)

    def product(name: str, x: Tensor, counts: Tensor | None, by: Multiply) -> Tensor:
        @torch.no_grad()
        def add(gradient: Tensor) -> None:
            change = slabs.values(weights[name], torch.float32) - weight_named(model, name)
            damage[name] += float((by(change.to(x.dtype)).float() * gradient).sum(-1).square().sum()) / 2

        (y := by()).register_hook(add)
        return y

    generator = torch.Generator(windows[0].device).manual_seed(0) if windows else None
    with intercepted(model, chosen, product), torch.enable_grad():
        for window in windows:
            embedded = model.get_input_embeddings()(window).detach().requires_grad_()  # type: ignore[operator]
            predicted = model(inputs_embeds=embedded, use_cache=False).logits[0].float().log_softmax(-1)
            sampled = torch.multinomial(predicted.detach().exp(), 1, generator=generator)
            torch.autograd.grad(predicted.gather(1, sampled).sum(), embedded)
    return dict(damage)
