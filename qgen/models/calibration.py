"""Static scales, from the extremes that a model meets."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qgen.kv.scales import Scales
from qgen.models.attention import call_layers, with_forward
from qgen.models.chain import Call, cache_argument
from qgen.models.products import evaluating
from qgen.nn.experts import QuantizedExperts, plain_product, run_experts
from qgen.nn.linear import QuantizedLinear
from qgen.nn.structure import is_experts, is_linear, layer_name, weight_of
from qgen.runtime.core.scheme import Scheme, resolve
from qgen.sharding import shared_fields, tensor_scales
from qgen.slabs import ARCH

KV_SCHEME = "fp8_tensor"


@dataclass(frozen=True)
class Calibration:
    inputs: dict[str, dict[str, Tensor]]
    """The activation scheme's per-tensor fields, by linear layer, or by experts' parameter."""
    kv: dict[str, Scales]
    """For an e4m3 cache, by attention module."""


def calibrate(
    model: nn.Module, batches: Iterable[Any], activations: Scheme | str | None = None, *, kv: bool = False
) -> Calibration:
    """Run the model on each batch, and give the scales that cover every value seen.

    Args:
        batches: each is the model's argument, or a mapping of its keyword arguments.
        activations: a scheme with per-tensor fields, for the inputs of the linear layers and experts.
        kv: find the scales of a transformers model's keys and values too.
    """
    return static_scales(model, batches, activations, kv)


@torch.no_grad()
def static_scales(
    model: nn.Module,
    batches: Iterable[Any],
    activations: Scheme | str | None,
    kv: bool,
    run: Callable[[Iterable[Call]], Iterable[Any]] | None = None,
) -> Calibration:
    """`run` takes the place of calling the model."""
    if activations is not None and not shared_fields(resolve(activations).on(ARCH)):
        raise ValueError(f"{activations} has no per-tensor scale, so there is nothing to calibrate")
    seen: dict[tuple[str, str], Tensor] = {}

    def watch(key: tuple[str, str], x: Tensor) -> None:
        if x.numel():
            ends = torch.stack(x.aminmax())
            seen[key] = torch.stack(torch.cat([ends, seen.get(key, ends)]).aminmax())

    def watch_input(name: str, module: nn.Module, arguments: tuple[Tensor, ...], named: Any) -> None:
        watch((name, "input"), (*arguments, *named.values())[0])

    def multiply(module: nn.Module, weight: str, rows: Tensor, counts: Tensor) -> Tensor:
        for name in names[module]:
            watch((layer_name(name, weight), "input"), rows)
        if isinstance(module, QuantizedExperts):
            return module._grouped(weight, rows, counts)
        return plain_product(rows, weight_of(module, weight), counts)

    def call(batch: Any) -> Call:
        options = {cache_argument(model): _watching_cache(model, watch), "use_cache": True} if kv else {}
        return ((), {**batch, **options}) if isinstance(batch, Mapping) else ((batch,), options)

    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(module, []).append(name)
    watched = names if activations is not None else {}
    linear = {module for module in watched if is_linear(module) or isinstance(module, QuantizedLinear)}
    with contextlib.ExitStack() as stack:
        for module in watched:
            for name in names[module] if module in linear else ():
                hook = functools.partial(watch_input, name)
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            if is_experts(module) or isinstance(module, QuantizedExperts):
                kind = module._kind if isinstance(module, QuantizedExperts) else type(module)
                forward = functools.partial(run_experts, module, kind, functools.partial(multiply, module))
                stack.enter_context(with_forward(module, forward))
        stack.enter_context(call_layers(model, linear))
        stack.enter_context(evaluating(model))
        calls = map(call, batches)
        for _ in run(calls) if run else (model(*arguments, **named) for arguments, named in calls):
            pass
    if not seen:
        raise ValueError(
            "there was nothing to calibrate on: give batches, and a scheme for activations or kv=True"
        )
    if bad := [key for key, ends in seen.items() if not ends.isfinite().all()]:
        raise ValueError("the {1} of {0} holds NaN or Inf".format(*bad[0]))

    def fields(name: str, kind: str, scheme: Scheme | str) -> dict[str, Tensor]:
        return tensor_scales(seen[name, kind].cpu(), scheme, arch=ARCH)

    inputs = {name: fields(name, kind, activations) for name, kind in seen if kind == "input" and activations}
    scales = {
        name: Scales(*(fields(name, each, KV_SCHEME)["scale"].item() for each in ("key", "value")))
        for name, kind in seen
        if kind == "key"
    }
    return Calibration(inputs, scales)


def _watching_cache(model: nn.Module, watch: Any) -> Any:
    """Keys are cached after their rotation, which no module's output shows."""
    from transformers import DynamicCache

    attention = {
        module.layer_idx: name
        for name, module in model.named_modules()
        if hasattr(module, "layer_idx") and "Attention" in type(module).__name__
    }
    if not attention:
        raise ValueError("kv=True needs a transformers model with attention layers")

    class Watching(DynamicCache):
        def update(self, keys: Tensor, values: Tensor, layer_idx: int, *rest: Any, **options: Any) -> Any:  # type: ignore[override]
            watch((attention[layer_idx], "key"), keys), watch((attention[layer_idx], "value"), values)
            return super().update(keys, values, layer_idx, *rest, **options)

    return Watching(config=model.config)  # type: ignore[arg-type]
