"""Small integers as little-endian bit streams in int32 words, along the last dimension."""

import torch
import torch.nn.functional as F
from torch import Tensor


def count(values: int, bits: int) -> int:
    return -(-values * bits // 32)


def as_bytes(words: Tensor, values: int, bits: int) -> Tensor:
    """Which is how qgen holds codes."""
    return words.contiguous().view(torch.uint8)[..., : -(-values * bits // 8)]


def from_bytes(codes: Tensor) -> Tensor:
    return F.pad(codes, (0, -codes.shape[-1] % 4)).contiguous().view(torch.int32)


def unpack(words: Tensor, values: int, bits: int) -> Tensor:
    """One uint8 for each value."""
    stream = as_bytes(words, values, bits)
    start = torch.arange(values, device=words.device) * bits
    low, shift = start // 8, (start % 8).to(torch.uint8)
    found = stream.index_select(-1, low) >> shift
    if 8 % bits:  # some straddle two bytes
        found |= stream.index_select(-1, (low + 1).clamp(max=stream.shape[-1] - 1)) << 1 << (7 - shift)
    return found & (1 << bits) - 1


def pack(values: Tensor, bits: int) -> Tensor:
    """The inverse of `unpack`."""
    runs = F.pad(values, (0, -values.shape[-1] % 8)).unflatten(-1, (-1, 8))
    stream = runs.new_zeros((*runs.shape[:-1], bits + 1))
    for i in range(8):
        byte, shift = divmod(i * bits, 8)
        stream[..., byte] |= runs[..., i] << shift
        stream[..., byte + 1] |= runs[..., i] >> 1 >> (7 - shift)
    return from_bytes(stream[..., :bits].flatten(-2)[..., : -(-values.shape[-1] * bits // 8)])
