"""Producers in float64, rounded where the separate PyTorch ops round, and comparing codes with theirs."""

import torch
import torch.nn.functional as F

import qgen


def rms_norm(x, weight, eps=1e-6):
    wide = x.double()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * weight


def layer_norm(x, weight, bias, eps=1e-5):
    return F.layer_norm(x.double(), x.shape[-1:], weight.double(), bias.double(), eps).to(x.dtype)


ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda g: F.gelu(g, approximate="tanh")}


def gated(x, activation="silu"):
    gate, up = x.chunk(2, -1)
    return ACTIVATIONS[activation](gate.double()).to(x.dtype) * up


def ranks(codes):
    """One-byte codes as integers that rise by one from each value to the next."""
    if codes.dtype == torch.int8:
        return codes.int()
    bits = codes.view(torch.uint8).int()
    return torch.where(bits < 128, bits, 128 - bits)


def assert_close_codes(found, expected):
    """Fewer than 0.1% differ, by one step. Small tensors are allowed two."""
    steps = (ranks(found) - ranks(expected)).abs()
    assert steps.max() <= 1
    assert steps.sum() <= max(2, steps.numel() // 1000 - 1)


def assert_close(found, values, **options):
    """`found` is the quantization of `values`, but for the last bits of a few of them."""
    expected = qgen.quantize(
        values, found.scheme, scale_layout=found.scale_layout, backend="torch", **options
    )
    assert [(p.shape, p.stride()) for p in found.parts.values()] == [
        (p.shape, p.stride()) for p in expected.parts.values()
    ]
    if found.codes.dtype != torch.uint8:
        assert_close_codes(found.codes, expected.codes)
    ours, theirs = (qgen.dequantize(q, backend="torch") for q in (found, expected))
    assert (ours - theirs).norm() <= 0.1 * (theirs - values).norm()
