"""Inputs on which quantizers tend to disagree, and the comparison of a backend with the reference."""

import torch

import qgen
from qgen.runtime.core.scheme import resolve
from tests.support import DEVICE, assert_same_bytes, assert_same_parts, randn


def edge_rows(columns, dtype=torch.bfloat16, finite=True):
    """One kind of trouble a row."""
    info, place = torch.finfo(dtype), torch.arange(columns)
    noise = randn(1, columns, dtype=torch.float32, seed=7)[0].cpu()
    noise /= noise.abs().max()
    signs = 1.0 - 2 * (place % 2)
    huge = min(info.max, 2.0**126)
    rows = [
        torch.zeros(columns),
        -torch.zeros(columns),
        signs * 0.0,
        torch.full((columns,), 3.0),
        signs * 3,
        -noise.abs(),
        (place == 5) * info.tiny * 8,
        noise * info.tiny,
        noise * info.tiny * 2**20,
        noise * huge,
        signs * huge,
        torch.where(place % 16 == 3, huge, noise * info.tiny),
        torch.where(place % 16 == 0, 6.0, signs * (place % 25) / 4),
        torch.where(place % 16 == 0, 127.0, signs * (place % 100 + 0.5)),
        torch.where(place % 16 == 0, 448.0, signs * (place % 32 + 16) * 2.0 ** (place % 15 - 12)),
        signs * 2.0 ** (place % 28 - 14),
    ]
    if not finite:
        rows += [
            torch.where(place == columns // 3, bad, noise)
            for bad in (torch.nan, -torch.nan, torch.inf, -torch.inf)
        ]
        rows.append(signs * info.max)
    return torch.stack(rows).to(dtype).to(DEVICE)


def random_bytes_like(q, seed=0):
    """A tensor of the same form whose every byte is random, so that every code and scale turns up."""
    generator = torch.Generator().manual_seed(seed)

    def noise(part):
        size = (*part.shape, part.element_size())
        return (
            torch.randint(256, size, dtype=torch.uint8, generator=generator)
            .view(part.dtype)[..., 0]
            .to(DEVICE)
        )

    parts = {name: noise(part) for name, part in q.parts.items()}
    return qgen.QuantizedTensor(q.scheme, q.shape, scale_layout=q.scale_layout, **parts)


def seeded(scheme):
    return {"seed": 7} if "seed" in resolve(scheme).variants[0].arguments else {}


def check_quantize(x, scheme, backend, **options):
    options = seeded(scheme) | options
    expected = qgen.quantize(x, scheme, backend="torch", **options)
    poisoned = qgen.empty(
        scheme, x.shape, device=x.device, scale_layout=expected.scale_layout, arch=options.get("arch")
    )
    for part in poisoned.parts.values():
        torch.empty(0, dtype=torch.uint8, device=x.device).set_(part.untyped_storage()).fill_(0x5A)
    assert_same_parts(qgen.quantize(x, scheme, backend=backend, out=poisoned, **options), expected)
    return expected


def check_dequantize(q, backend, dtype=torch.float32, arch=None):
    expected = qgen.dequantize(q, dtype, backend="torch")
    out = torch.full_like(expected, 1234.0)
    assert_same_bytes(qgen.dequantize(q, backend=backend, arch=arch, out=out), expected, "values")


def check_round_trip(x, scheme, backend, **options):
    q = check_quantize(x, scheme, backend, **options)
    check_dequantize(q, backend, x.dtype, options.get("arch"))


ENCODING = [name for name in qgen.schemes() if qgen.scheme(name).variants[0].quantizer]
