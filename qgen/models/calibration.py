"""Static scales, from the extremes that a model meets."""

import contextlib
import functools
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qgen.checkpoints.slabs import ARCH
from qgen.kv.scales import Scales
from qgen.models.linear import QuantizedLinear
from qgen.models.swap import is_linear
from qgen.runtime.scheme import Scheme, resolve
from qgen.sharding import shared_fields, tensor_scales

KV_SCHEME = "fp8_tensor"


@dataclass(frozen=True)
class Calibration:
    inputs: dict[str, dict[str, Tensor]]
    """The activation scheme's per-tensor fields, by linear layer."""
    kv: dict[str, Scales]
    """For an e4m3 cache, by attention module."""


@torch.no_grad()
def calibrate(
    model: nn.Module, batches: Iterable[Any], activations: Scheme | str | None = None, *, kv: bool = False
) -> Calibration:
    """Run the model on each batch, and give the scales that cover every value seen.

    Args:
        batches: each is the model's argument, or a mapping of its keyword arguments.
        activations: a scheme with per-tensor fields, for the inputs of the linear layers.
        kv: find the scales of a transformers model's keys and values too.
    """
    if activations is not None and not shared_fields(resolve(activations).on(ARCH)):
        raise ValueError(f"{activations} has no per-tensor scale, so there is nothing to calibrate")
    seen: dict[tuple[str, str], Tensor] = {}

    def watch(key: tuple[str, str], x: Tensor) -> None:
        if x.numel():
            ends = torch.stack(x.aminmax())
            seen[key] = torch.stack(torch.cat([ends, seen.get(key, ends)]).aminmax())

    def watch_input(name: str, module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        watch((name, "input"), arguments[0])

    modules = dict(model.named_modules(remove_duplicate=False))
    with contextlib.ExitStack() as stack:
        for name, module in modules.items():
            stack.callback(setattr, module, "training", module.training)
            if activations is not None and (is_linear(module) or isinstance(module, QuantizedLinear)):
                stack.enter_context(module.register_forward_pre_hook(functools.partial(watch_input, name)))
        model.eval()
        for batch in batches:
            options = {_cache_argument(model): _watching_cache(model, watch), "use_cache": True} if kv else {}
            model(**{**batch, **options}) if isinstance(batch, Mapping) else model(batch, **options)
    if not seen:
        raise ValueError(
            "there was nothing to calibrate on: give batches, and a scheme for activations or kv=True"
        )
    if bad := [key for key, ends in seen.items() if not ends.isfinite().all()]:
        raise ValueError("the {1} of {0} holds NaN or Inf".format(*bad[0]))

    def fields(name: str, kind: str, scheme: Scheme | str) -> dict[str, Tensor]:
        return tensor_scales(seen[name, kind].cpu(), scheme, arch=ARCH)

    inputs = {name: fields(name, kind, activations) for name, kind in seen if kind == "input" and activations}
    attention = [name for name, kind in seen if kind == "key"]
    scales = [
        Scales(*(fields(name, kind, KV_SCHEME)["scale"].item() for kind in ("key", "value")))
        for name in attention
    ]
    return Calibration(inputs, dict(zip(attention, scales, strict=True)))


def _cache_argument(model: nn.Module) -> str:
    """Its name depends on the version of transformers."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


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
