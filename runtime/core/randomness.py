"""The counter-based generator of stochastic rounding. Each backend's `noise` gives these bits."""

from typing import TypeVar

import torch
from torch import Tensor

from qgen.runtime.core.shapes import Triple

Word = TypeVar("Word", int, Tensor)

MASK, STRIDE, FACTORS = 0xFFFFFFFF, 0x9E3779B9, (0x53C5CA59, 0x74743C1B)


def stirred(v: Word) -> Word:
    """Twice, the halves of a 64-bit product joined by xor."""
    v = v & MASK
    for factor in FACTORS:
        product = v * factor
        v = (product ^ product >> 32) & MASK
    return v


def seed_key(seed: Word) -> Word:
    """The 32 bits that kernels take of a 64-bit seed."""
    return (seed ^ stirred(seed >> 32)) & MASK


def noise(key: Tensor, stream: int, size: Triple) -> Tensor:
    """Rows count through all matrices. A word serves two neighbours, with 15 bits each."""
    matrices, rows, columns = size
    row = torch.arange(matrices * rows, device=key.device).view(matrices, rows, 1)
    pair = torch.arange((columns + 1) // 2, device=key.device)
    start = stirred(stirred(key + (stream + 1) * STRIDE) + row * STRIDE)
    words = stirred(start + pair * STRIDE) | 0x10001
    halves = torch.stack([words & 0xFFFF, words >> 16], -1).flatten(-2)[..., :columns]
    return halves.float() * 2.0**-16 - 0.5
