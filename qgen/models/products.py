"""Running a model with another function in place of its linear layers' and experts' products."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

from torch import Tensor, nn

from qgen.models.attention import call_layers, with_forward
from qgen.nn.experts import plain_product, run_experts
from qgen.nn.structure import weight_of

Chosen = Mapping[str, tuple[str, ...]]
"""The weights to quantize, by the name of their module."""


class Multiply(Protocol):
    def __call__(self, other: Tensor | None = None, rows: Tensor | None = None) -> Tensor:
        """The layer's product, with another weight or other rows if there are any."""


Product = Callable[[str, Tensor, Tensor | None, Multiply], Tensor]
"""Takes a parameter's name, its input, and for experts how many rows each has."""


def parameters(chosen: Chosen) -> list[str]:
    return [f"{module}.{weight}".lstrip(".") for module, own in chosen.items() for weight in own]


def weight_named(model: nn.Module, parameter: str) -> Tensor:
    module, _, weight = parameter.rpartition(".")
    return weight_of(model.get_submodule(module), weight)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has the mode that it had."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        yield


@contextlib.contextmanager
def intercepted(model: nn.Module, chosen: Chosen, product: Product) -> Iterator[None]:
    def multiply(name: str, layer: nn.Module, weight: str, x: Tensor, counts: Tensor | None = None) -> Tensor:
        def by(other: Tensor | None = None, rows: Tensor | None = None) -> Tensor:
            w, rows = (
                (weight_of(layer, weight) if other is None else other).to(x.device),
                x if rows is None else rows,
            )
            return nn.functional.linear(rows, w) if counts is None else plain_product(rows, w, counts)

        return product(f"{name}.{weight}".lstrip("."), x, counts, by) if weight in chosen[name] else by()

    def linear(name: str, layer: nn.Module, *arguments: Tensor, **named: Tensor) -> Tensor:
        y, bias = multiply(name, layer, "weight", *arguments, *named.values()), layer._parameters.get("bias")
        return y if bias is None else y + bias

    layers = {model.get_submodule(name): name for name in reversed(list(chosen))}
    with contextlib.ExitStack() as stack:
        stack.enter_context(evaluating(model))
        for layer, name in layers.items():
            experts = functools.partial(
                run_experts, layer, type(layer), functools.partial(multiply, name, layer)
            )
            forward = functools.partial(linear, name, layer) if "weight" in chosen[name] else experts
            stack.enter_context(with_forward(layer, forward))
        stack.enter_context(call_layers(model, layers))
        yield
