"""What linear layers and experts share: taking a rank's pieces as they come, and holding them joined."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qgen import sharding, slabs
from qgen.nn.holder import Activations
from qgen.nn.module import QuantizedModule
from qgen.plugins.vllm.carrier import Carrier, Piece, cut
from qgen.runtime.core.operand import Matrix
from qgen.runtime.core.scheme import Scheme

DUMMY_SIZE = 1e-3
"""That of vLLM's own random weights."""


class Recipe(NamedTuple):
    """How plain values are quantized."""

    scheme: Scheme
    inputs: Activations | None


class Held(QuantizedModule):
    """A layer's weights, which its method fills."""

    _skip_layerwise_reload = True

    def put(self, name: str, piece: Piece) -> None:
        """In place after the first time, so that captured graphs see the new values."""
        weight, (scheme, static) = piece.weight, piece.inputs or (None, {})
        if name not in self._slots and name not in self._buffers:
            if isinstance(weight, Tensor):
                return self.register_buffer(name, weight, persistent=False)
            return self._hold(name, weight, scheme, static)
        old, slot = self.matrix(name), self._slots.get(name)
        form = slot and (slot.key, slot.activations, set(slot.static))
        new = None if isinstance(weight, Tensor) else (weight.variant.key, scheme, set(static))
        if form != new or old.shape != weight.shape:
            raise ValueError(f"it holds {_named(old)}, and cannot take {_named(weight)} or other inputs")
        with torch.inference_mode():
            if isinstance(old, Tensor):
                old.copy_(weight)  # type: ignore[arg-type]
            else:
                self._fill(name, weight)  # type: ignore[arg-type]
                for field, own in self._static(name).items():
                    own.copy_(static[field])

    def matrix(self, name: str) -> Matrix:
        return self._stored(name) if name in self._slots else getattr(self, name)


def _named(weight: Matrix) -> str:
    return f"{weight.dtype if isinstance(weight, Tensor) else weight.scheme}{list(weight.shape)}"


class Method:
    """A subclass says when it has all of its pieces, and joins them."""

    def __init__(self, prefix: str, recipe: Recipe | None, is_dummy: bool) -> None:
        self.prefix, self.recipe, self.is_dummy = prefix, recipe, is_dummy
        self.pieces: dict[Any, Piece] = {}
        self.recipes: dict[Hashable, Recipe | None] = {}
        self.is_loaded = False

    def attach(self, layer: Any, dtype: torch.dtype, loaders: dict[str, Callable[..., Any]]) -> None:
        """The parameters only give vLLM somewhere to bring the weights."""
        for name, loader in loaders.items():
            layer.register_parameter(name, parameter := nn.Parameter(torch.empty(0, dtype=dtype), False))
            vars(parameter).update(weight_loader=loader)
        layer.qgen = self.held = Held(dtype)
        self.device = parameter.device
        # vLLM would swap the layer's tensors for a reload, and it ends each load with this hook.
        layer._skip_layerwise_reload, layer.process_weights_after_loading = True, self.finish

    def take(self, key: Hashable, loaded: Tensor, row: int, column: int, shape: torch.Size) -> None:
        """A rectangle of `loaded`. Plain values are quantized whole, so no scale depends on the ranks."""
        try:
            weight, inputs = loaded.piece() if isinstance(loaded, Carrier) else Piece(loaded.detach())
            if not isinstance(weight, Tensor):
                self.recipes[key] = Recipe(weight.scheme, inputs)
            elif recipe := self.recipes.setdefault(key, self.recipe):
                weight, inputs = slabs.quantized(weight.to(self.device), recipe.scheme), recipe.inputs
            own = cut(weight, row, column, shape)
            own = (
                own.to(self.device, self.held.dtype, copy=True)
                if isinstance(own, Tensor)
                else own.to(self.device)
            )
            self.pieces[key] = Piece(own, inputs)
            if not self.missing():
                pieces, self.pieces = self.pieces, {}
                self.join(pieces)
                self.is_loaded = True
        except ValueError as error:
            self.pieces = {}
            raise ValueError(f"{self.prefix}: {error}") from None

    def finish(self, layer: Any = None) -> None:
        """vLLM itself does not check that a quantized model got all of its weights."""
        for key, shape in self.shapes() if self.is_dummy and not self.is_loaded else ():
            values = torch.randn(shape, dtype=self.held.dtype, device=self.device) * DUMMY_SIZE
            self.take(key, values, 0, 0, values.shape)
        if self.pieces or not self.is_loaded:
            missing, self.pieces = self.missing(), {}
            raise ValueError(f"{self.prefix}: the weights that were loaded lack {missing}")

    process_weights_after_loading = finish

    def shapes(self) -> list[tuple[Hashable, tuple[int, int]]]:
        """Pieces that would make up the whole."""
        raise NotImplementedError

    def missing(self) -> str | None:
        raise NotImplementedError

    def join(self, pieces: dict[Any, Piece]) -> None:
        raise NotImplementedError


def form_of(piece: Piece) -> Hashable:
    """Pieces can be joined if it is the same."""
    weight, inputs = piece
    return None if isinstance(weight, Tensor) else (weight.variant.key, inputs and inputs.scheme)


def joined(pieces: list[Piece], dim: int) -> Piece:
    """The result's scheme does not depend on the values. A static input scale is the largest."""
    weights: list[Any] = [piece.weight for piece in pieces]
    if isinstance(weights[0], Tensor):
        return Piece(torch.cat(weights, dim))
    inputs = [piece.inputs for piece in pieces if piece.inputs]
    given = {}
    for name in inputs[0].given if inputs else ():
        each = torch.stack([own.given[name] for own in inputs])
        if name != "scale" and not (each == each[0]).all():
            raise ValueError(f"its parts differ in their input's {name}")
        given[name] = each.amax(0)
    whole = sharding.cat(weights, dim, keep_each=True)
    return Piece(whole, Activations(inputs[0].scheme, given) if inputs else None)
