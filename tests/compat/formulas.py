"""The peers' arithmetic in plain torch, on the CPU, where every division is a true one."""

import torch

from tests.support import DEVICE, assert_same_bytes, randn

FP8 = torch.float8_e4m3fn
ONE = torch.tensor(1.0)


def million(dtype=torch.bfloat16):
    """x / s and x * (1 / s) differ in few codes, so a smaller input would pass with the wrong one."""
    return randn(257, 4096, dtype=dtype)


def tensor(value, dtype=torch.float32):
    return torch.tensor(value, dtype=dtype, device=DEVICE)


def scales(*shape):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(1)) * 0.1 + 0.003).to(DEVICE)


def wide(x):
    return x.cpu().float()


def groups(x, size):
    """The values with a last dimension of `size`, and each group's amax."""
    grouped = wide(x).unflatten(-1, (-1, size))
    return grouped, amax(grouped)


def amax(values):
    return values.abs().amax(-1, keepdim=True)


def ungrouped(codes, scale):
    return codes.flatten(-2), scale.squeeze(-1)


def spread(scale, rows, columns, shape):
    """The scale of each element, from those of tiles."""
    every = wide(scale).repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return every[..., : shape[-2], : shape[-1]]


def fp8(values):
    return values.clamp(-448, 448).to(FP8)


def int8(values):
    """Truncating."""
    return values.clamp(-128, 127).to(torch.int8)


def pow2_ceil(values):
    return ((values.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)


def assert_results(found, expected):
    assert len(found) == len(expected)
    for index, (a, b) in enumerate(zip(found, expected, strict=True)):
        if isinstance(b, torch.Tensor):
            assert_same_bytes(a, b, f"result {index}")
        else:
            assert a == b
