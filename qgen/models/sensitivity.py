"""How much each scheme would change a language model's predictions, in each layer."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from qgen import slabs
from qgen.models.products import Chosen, Multiply, intercepted, weight_named
from qgen.runtime.core.scheme import Scheme

Damage = dict[tuple[str, Scheme], float]
"""By parameter and scheme, in nats."""


def measure(
    model: nn.Module,
    windows: Sequence[Tensor],
    chosen: Chosen,
    schemes: Sequence[Scheme],
    advance: Callable[[], None],
) -> Damage:
    """The KL divergence to second order: half the square of each change, along the gradient of sampled tokens."""
    damage: Damage = defaultdict(float)

    def product(name: str, x: Tensor, counts: Tensor | None, by: Multiply) -> Tensor:
        @torch.no_grad()
        def add(gradient: Tensor) -> None:
            weight = weight_named(model, name)
            for scheme in schemes:
                change = slabs.values(slabs.quantized(weight, scheme), torch.float32) - weight
                damage[name, scheme] += (
                    float((by(change.to(x.dtype)).float() * gradient).sum(-1).square().sum()) / 2
                )

        (y := by()).register_hook(add)
        return y

    generator = torch.Generator(windows[0].device).manual_seed(0) if windows else None
    with intercepted(model, chosen, product), torch.enable_grad():
        for window in windows:
            embedded = model.get_input_embeddings()(window).detach().requires_grad_()  # type: ignore[operator]
            predicted = model(inputs_embeds=embedded, use_cache=False).logits[0].float().log_softmax(-1)
            sampled = torch.multinomial(predicted.detach().exp(), 1, generator=generator)
            torch.autograd.grad(predicted.gather(1, sampled).sum(), embedded)
            advance()
    return dict(damage)
