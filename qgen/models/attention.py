"""PyTorch's attention and encoder read their linear layers' weights. This makes them call the layers."""

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn


def call_layers(model: nn.Module, layers: Collection[nn.Module]) -> contextlib.ExitStack:
    """Have the modules around `layers` call them, until the result is closed."""
    undo = contextlib.ExitStack()
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention) and module.out_proj in layers:
            if type(module).forward is nn.MultiheadAttention.forward:
                undo.enter_context(with_forward(module, functools.partial(_attend, module)))
        elif isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer):
            if not any(each in layers for each in module.modules()):
                continue
            if isinstance(module, nn.TransformerEncoderLayer):
                undo.enter_context(module.register_forward_pre_hook(_no_fast_path))
            else:
                undo.callback(setattr, module, "use_nested_tensor", module.use_nested_tensor)
                module.use_nested_tensor = False
    return undo


def with_forward(module: nn.Module, forward: Callable[..., Any]) -> contextlib.ExitStack:
    """Replace its `forward`, within accelerate's if it has that, until the result is closed."""
    undo, own = contextlib.ExitStack(), vars(module)
    name = "_old_forward" if "_old_forward" in own else "forward"
    undo.callback(*((own.__setitem__, name, own[name]) if name in own else (own.pop, name)))
    own[name] = forward
    return undo


def _no_fast_path(module: nn.Module, arguments: Any) -> None:
    """An encoder layer with any hook calls its submodules."""


class _Identity:
    def __init__(self, like: Tensor, size: int) -> None:
        self.weight, self.bias = torch.eye(size, dtype=like.dtype, device=like.device), like.new_zeros(size)


class _Unprojected:
    """An attention module whose last projection changes nothing."""

    def __init__(self, attention: nn.MultiheadAttention, like: Tensor) -> None:
        self.attention, self.out_proj = attention, _Identity(like, attention.embed_dim)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.attention, name)


def _attend(attention: nn.MultiheadAttention, query: Tensor, *arguments: Any, **named: Any) -> Any:
    y, weights = nn.MultiheadAttention.forward(_Unprojected(attention, query), query, *arguments, **named)  # type: ignore[arg-type]
    return attention.out_proj(y), weights
