"""How much each layer's quantized weight would change a language model's predictions."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from qgen.models.chain import Chain, Loaded, blocks_of, calls_of
from qgen.models.products import Chosen, Multiply, intercepted, weight_named


@torch.no_grad()
def measure(
    model: nn.Module,
    windows: Sequence[Tensor],
    chosen: Chosen,
    candidates: Sequence[Callable[[str], Tensor]],
    loaded: Loaded,
) -> dict[tuple[str, int], float]:
    """By parameter and candidate, the KL divergence that this weight alone would cause, in nats.

    To second order that is half the square of each token's change, along the gradient of sampled tokens.
    What the changes of different tokens add to each other is left out.
    """
    damage = defaultdict[tuple[str, int], float](float)

    @functools.cache
    def changes(name: str, dtype: torch.dtype) -> list[Tensor]:
        return [(weight(name) - weight_named(model, name)).to(dtype) for weight in candidates]

    def product(name: str, x: Tensor, counts: Tensor | None, by: Multiply) -> Tensor:
        @torch.no_grad()
        def add(gradient: Tensor) -> None:
            for number, change in enumerate(changes(name, x.dtype)):
                damage[name, number] += float((by(change).float() * gradient).sum(-1).square().sum()) / 2

        (y := by().requires_grad_()).register_hook(add)
        return y.clone()  # the model may change it in place

    @contextlib.contextmanager
    def measuring(block: str) -> Iterator[None]:
        with loaded(block), intercepted(model, chosen, product), torch.enable_grad():
            yield
        changes.cache_clear()

    if not windows:
        return {}
    blocks = blocks_of(model, chosen)
    chain, inputs = Chain(model, blocks, list(calls_of(model, windows)), loaded), {}
    for block in blocks:
        inputs[block] = list(chain.states)
        with loaded(block):
            chain.step(block)
    generator, later = torch.Generator(windows[0].device).manual_seed(0), _leaves(chain.states)
    with measuring(""):
        for number in range(len(windows)):
            predicted = chain.end(number).logits.flatten(0, 1).float().log_softmax(-1)
            sampled = torch.multinomial(predicted.detach().exp(), 1, generator=generator)
            predicted.gather(1, sampled).sum().backward()
    for block in reversed(blocks):
        states = _leaves(inputs.pop(block))
        with measuring(block):
            for number, state in enumerate(states):
                chain.run(block, number, state).backward(later[number].grad)  # type: ignore[no-untyped-call]
        later = states
    with measuring(""):
        for number, state in enumerate(later):
            if (start := chain.start(number)).requires_grad:
                start.backward(state.grad)  # type: ignore[no-untyped-call]
    return dict(damage)


def _leaves(states: list[Tensor]) -> list[Tensor]:
    return [each.requires_grad_() for each in states]
