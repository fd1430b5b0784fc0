"""Reading the `mxfp4` method's checkpoints, such as gpt-oss's."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from qgen.checkpoints.checkpoint import Entry, Parts
from qgen.checkpoints.stored import Weight
from qgen.runtime.core.tensor import QuantizedTensor


def entries(config: dict[str, Any], stored: Mapping[str, Weight]) -> dict[str, Entry]:
    """The codes are stored as [experts, N, K], where the model's parameter is [experts, K, N]."""
    names = (name.removesuffix("_blocks") for name in stored if name.endswith("_blocks"))
    return {name: Entry(functools.partial(_weight, name), transposed=True) for name in names}


def _weight(name: str, parts: Parts) -> QuantizedTensor:
    blocks = parts.get(f"{name}_blocks", None, torch.uint8)
    if blocks.ndim < 3 or blocks.shape[-1] != 16:
        raise ValueError(f"{name}_blocks has shape {list(blocks.shape)}, which is not rows of 16-byte blocks")
    scale = parts.get(f"{name}_scales", tuple(blocks.shape[:-1]), (torch.uint8, torch.float8_e8m0fnu))
    shape = (*blocks.shape[:-2], 32 * blocks.shape[-2])
    return QuantizedTensor("mxfp4", shape, codes=blocks.flatten(-2), scale=scale)
