"""Stored tensors that a model has no place for."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from qgen.checkpoints import Checkpoint

HARMLESS = re.compile(
    r"(^|\.)("
    r"([qkv]|kv|prob)_(scale|zero_point)|[qkv]_bmm_quantizer\.\w+"  # transformers' cache is not quantized
    r"|input_(global_scale|scale|zero_point)|activation_scale"  # the readers have used these
    r"|inv_freq|(cos|sin)_cached|position_ids|masked_bias|causal_mask"  # the model computes these
    r")$"
    r"|^(model\.)?(mtp\w*|v_head|value_head)\."  # heads for drafting and for training
)


class ScaledActivation(nn.Module):
    """AWQ multiplies a layer's columns by `scales`, and divides the activation before it by them."""

    scales: Tensor

    def __init__(self, act: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act = act
        self.register_buffer("scales", scales)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.act(x)
        return y / self.scales.to(y.dtype)


def make_room(model: Any, checkpoint: Checkpoint, left: dict[str, str]) -> bool:
    """Wrap the activations that have stored scales. Says whether there were any."""
    modules, wrapped = dict(model.named_modules()), False
    for name, target in left.items():
        owner, _, own = target.rpartition(".")
        path = next((each for each in (owner, f"{model.base_model_prefix}.{owner}") if each in modules), "")
        shape = checkpoint.meta(name).shape
        if own == "scales" and len(shape) == 1 and re.search(r"\.(act\w*|gelu\w*)$", path):
            model.set_submodule(path, ScaledActivation(modules[path], torch.empty(shape, device="meta")))
            wrapped = True
    return wrapped


def harmless(model: Any, checkpoint: Checkpoint, left: dict[str, str]) -> set[str]:
    """Those that would change no result."""
    computed = {name for name, _ in model.named_buffers()}
    ignored = list(model._keys_to_ignore_on_load_unexpected or ())
    text = model.config.get_text_config()
    drafting = range(getattr(text, "num_nextn_predict_layers", 0) or 0)
    ignored += [rf"layers\.{text.num_hidden_layers + n}\." for n in drafting]
    unusual = any(".input_" in name and not HARMLESS.search(name) for name in left)
    given = {
        f"{name.removesuffix('.weight')}.input_{field}"
        for name in (checkpoint if unusual else ())
        if (inputs := checkpoint.activations(name))
        for field in inputs.given
    }

    def is_harmless(name: str, target: str) -> bool:
        if name in given or HARMLESS.search(name) or any(re.search(each, target) for each in ignored):
            return True
        if not computed.isdisjoint((target, f"{model.base_model_prefix}.{target}")):
            return True
        if not name.endswith(".bias") or not isinstance(bias := checkpoint[name], Tensor):
            return False
        return bias.ndim == 4 or not bias.any()  # an old causal mask, or the zeros that GPTQ's tools add

    return {name for name, target in left.items() if is_harmless(name, target)}
