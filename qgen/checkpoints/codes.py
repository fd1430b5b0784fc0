"""Telling codes and scales from plain values, so that none passes for a weight."""

import re
from collections import defaultdict
from collections.abc import Mapping

from qgen.checkpoints.errors import CheckpointError
from qgen.checkpoints.stored import Weight

STATIC_SCALE = re.compile(r"(^|\.)((?:[qkv]|kv|prob|activation)_scale|input_(?:global_)?scale)$")
"""The scales of a layer's input and of attention. No weight's values depend on them."""

_INTEGERS = ("I8", "U8", "I16", "U16", "I32", "U32")
_SCALE = re.compile(r"scale|scb|absmax|amax|zero|quant", re.IGNORECASE)
_TABLE = re.compile(r"(bias|mask|ids|idx|index|indices|shape)$")


def may_be_codes(weight: Weight) -> bool:
    """Whether it is a matrix of a narrow type, and not named as a scale, a mask or a table of indices is."""
    own = weight.key.rpartition(".")[2]
    narrow = weight.dtype.startswith("F8") or weight.dtype in _INTEGERS
    return narrow and len(weight.shape) > 1 and not _SCALE.search(own) and not _TABLE.search(own)


def check_plain(left: Mapping[str, Weight], method: str | None) -> None:
    """Refuse codes among the tensors that no reader took. FP8 with no scale and no config is plain."""
    beside = _possible_scales(left)
    for name, weight in left.items():
        module, _, own = name.rpartition(".")
        if may_be_codes(weight):
            scales = [each for each in beside.get(module, ()) if each != name]
            if own != "weight":  # its module may be a whole layer, with others' scales further down
                scales = [each for each in scales if _SCALE.search(each) and _is_near(each, name)]
            if (
                scales
                or (weight.dtype.startswith("F8") and method)
                or (weight.dtype in _INTEGERS and "weight" in own)
            ):
                why = "qgen does not know this form" if method else "there is no config beside it to say how"
                scale = f"; its scale may be {scales[0]}" if scales else ""
                raise CheckpointError(f"{name} is quantized, but {why} (its codes are {weight.dtype}{scale})")
        elif method and own == "weight" and len(weight.shape) > 1:
            for scale in (f"{name}_scale", f"{name}_scale_inv"):
                if scale in left:
                    raise CheckpointError(
                        f"{name} is stored as {weight.dtype}, not as the codes that {scale} scales"
                    )


def _is_near(scale: str, name: str) -> bool:
    return name in scale or scale.rpartition(".")[0] == name.rpartition(".")[0]


def _possible_scales(left: Mapping[str, Weight]) -> dict[str, list[str]]:
    """By module: scales whose names hold the module's, then whatever else lies beside its `weight`."""
    found = defaultdict(list)
    for name in left:
        if _SCALE.search(name) and not re.search(r"\.(?:[qkv]|kv)_scale$", name):
            path = name.split(".")
            spans = {".".join(path[i:j]) for j in range(1, len(path) + 1) for i in range(j)}
            for module in spans if len(path) > 1 else [""]:
                found[module].append(name)
    for name in left:
        module, _, own = name.rpartition(".")
        if module and f"{module}.weight" in left and own not in ("weight", "bias", "k_scale", "v_scale"):
            found[module].append(name)
    return found
