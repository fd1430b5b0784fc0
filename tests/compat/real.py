"""Inputs for the peers' own kernels."""

import functools

import torch

from tests.support import DEVICE, randn

FP8 = torch.float8_e4m3fn
ROWS, WIDTH = 515, 4096  # two million values, and rows that no alignment divides
HALVES = [torch.bfloat16, torch.float16]


@functools.cache
def values(dtype, rows=ROWS, width=WIDTH):
    return randn(rows, width, dtype=torch.float32).clamp(-6e4, 6e4).to(dtype)


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def scales(*shape):
    generator = torch.Generator().manual_seed(1)
    return (torch.rand(shape, generator=generator) * 0.1 + 0.003).to(DEVICE)
