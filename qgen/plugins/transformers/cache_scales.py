"""Where a cache's static fields come from: a checkpoint's KV scales, or the tokens themselves."""

import copy
import re
import warnings
from typing import Any

import torch
from torch import Tensor

from qgen import kv
from qgen.checkpoints import Checkpoint
from qgen.kv import ranges
from qgen.runtime.core.scheme import Scheme
from qgen.runtime.core.tensor import QuantizedTensor
from qgen.runtime.ops.paging import static_fields
from qgen.slabs import ARCH

KEY = "qgen_kv_scales"
"""In the decoder's config: by layer number, the keys' and the values' scales, one or one for each head."""

HEADROOM = 2


def record(model: Any, checkpoint: Checkpoint, renamed: dict[str, str]) -> None:
    """Put the checkpoint's scales in the model's config, which is all that a cache sees of a model."""
    if model.config.is_encoder_decoder:  # several of its attention modules have one number
        return
    try:
        scales = checkpoint.kv_scales(ARCH)
    except ValueError as error:  # the model is still right with a plain cache
        warnings.warn(f"the KV scales of {checkpoint.source.name} are not used: {error}", stacklevel=1)
        return
    config, prefix = model.config.get_text_config(decoder=True), model.base_model_prefix
    numbers = {
        path.removeprefix(f"{prefix}."): module.layer_idx
        for path, module in model.named_modules()
        if getattr(module, "layer_idx", None) is not None
        and isinstance(getattr(module, "config", config), type(config))  # not a vision tower's
    }
    found = {}
    for name, target in renamed.items():
        match = re.fullmatch(r"(.*?)(?:\.[kv]_proj)?\.(?:k|v|kv)_scale", name)
        path = target.removeprefix(f"{prefix}.")
        while match and path and path not in numbers:
            path = path.rpartition(".")[0]
        if match and path:
            pair = [torch.as_tensor(each).flatten().tolist() for each in scales[match[1]]]
            if pair != [[1], [1]]:  # what tools write for a cache that they did not calibrate
                found[str(numbers[path])] = pair
    if found:
        setattr(config, KEY, found)


def recorded(config: Any) -> dict[str, list[list[float]]]:
    return getattr(config.get_text_config(decoder=True), KEY, None) or {}


def hand_over(source: Any, target: Any) -> None:
    """Give one config the scales of another, in place of its own."""
    forget(target)
    if scales := recorded(source):
        setattr(target.get_text_config(decoder=True), KEY, scales)


def forget(config: Any) -> None:
    vars(config.get_text_config(decoder=True)).pop(KEY, None)


class Range:
    """The magnitudes that a layer's keys, or its values, may have."""

    def __init__(self, scheme: Scheme, scales: list[float] | None) -> None:
        self.scheme, self.scales = scheme, scales
        self.names, self.by_head = static_fields(scheme.on(ARCH)), ranges.is_by_head(scheme)
        self.limit: Tensor | None = None
        """One number, or one for each head. It is None unless the tokens decide the fields."""

    def covering(self, x: Tensor) -> "Range":
        """This range, or a wider one if [sequences, heads, tokens, head size] needs it."""
        if not self.names or self.scales:
            return self
        largest = x.detach().nan_to_num(0, 0, 0).abs().amax((0, 2, 3)).float()
        largest = largest if self.by_head else largest.amax(0, keepdim=True)
        if self.limit is not None and (largest <= self.limit).all():
            return self
        wider, wanted = copy.copy(self), (largest * HEADROOM).nan_to_num()
        wider.limit = wanted if self.limit is None else torch.maximum(wanted, self.limit)
        return wider

    def allocate(self, x: Tensor, block: int) -> QuantizedTensor:
        """A cache of no blocks, for the tokens that `covering` was given."""
        heads, fields = x.shape[1], dict[str, Any]()
        if self.limit is not None:
            fields = ranges.reaching(self.scheme, self.limit.expand(heads))
        elif self.scales:
            fields = ranges.from_scales(self.scheme, self.scales, heads, x.device)
        return kv.allocate(self.scheme, (0, block, heads, x.shape[3]), device=x.device, **fields)
