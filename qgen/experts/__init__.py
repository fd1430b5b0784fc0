"""Mixtures of experts: the layer, and the preparation of checkpoints' weights."""

from qgen.experts.layer import moe
from qgen.experts.weights import (
    collapse_input_scales,
    fold_int4_scales,
    for_fnuz,
    from_int4_words,
    merge_gate_up,
    shuffle_nvfp4,
    shuffle_tiles,
)

__all__ = [
    "collapse_input_scales",
    "fold_int4_scales",
    "for_fnuz",
    "from_int4_words",
    "merge_gate_up",
    "moe",
    "shuffle_nvfp4",
    "shuffle_tiles",
]
