"""Small helpers that many tests share."""

import torch

import qgen

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


def raw(tensor):
    """A tensor's bytes on the CPU, in the order of its elements."""
    return tensor.detach().cpu().clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)


def assert_same_bytes(found, expected, what="tensors"):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), what
    a, b = (raw(tensor).view(-1, tensor.element_size()) for tensor in (found, expected))
    wrong = (a != b).any(1).nonzero().flatten()
    assert not len(wrong), (
        f"{what}: {len(wrong)} of {len(a)} differ, first at {wrong[:6].tolist()}: "
        f"{a[wrong[:6]].tolist()} for {b[wrong[:6]].tolist()}"
    )


def assert_same_parts(found, expected):
    assert list(found.parts) == list(expected.parts)
    for name, part in found.parts.items():
        assert_same_bytes(part, expected.parts[name], name)


def randn(*shape, dtype=torch.bfloat16, seed=0):
    """Normal values whose rows differ in size, on the test device."""
    generator = torch.Generator().manual_seed(seed)
    spread = torch.randn((*shape[:-1], 1) if shape else (), generator=generator).mul(2).exp()
    return (torch.randn(shape, generator=generator) * spread).to(dtype).to(DEVICE)


def normal(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype).to(DEVICE)


def values(x):
    return (x if isinstance(x, torch.Tensor) else qgen.dequantize(x, backend="torch")).double()


def error(found, expected):
    assert found.shape == expected.shape
    return float((found.double() - expected).norm() / expected.norm())


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")
