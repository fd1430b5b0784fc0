"""Casts at every code point and rounding boundary, against ml_dtypes and against exact arithmetic."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch

import qgen
from tests.support import DEVICE, assert_same_bytes

ML_DTYPES = {
    "e4m3fn": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e8m0": ml_dtypes.float8_e8m0fnu,
    "float(exponent=3, mantissa=4, specials=ieee)": ml_dtypes.float8_e3m4,
    "float(exponent=4, mantissa=3, specials=fnuz, bias=11)": ml_dtypes.float8_e4m3b11fnuz,
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
}
SPEC = qgen.parse_spec("""
scheme codes_of(format) { dtype = format; granularity = row; encode = x; decode = code }
scheme field_of(format) {
    dtype = int8
    granularity = column
    store value: format = hi
    encode = 0
    decode = value
}
""")


def around(points):
    """The points, the midpoints between them, and the fp32 neighbours of both."""
    points = np.unique(points.astype(np.float64))
    marks = np.concatenate([points, (points[1:] + points[:-1]) / 2, [-0.0]]).astype(np.float32)
    found = np.concatenate(
        [marks, np.nextafter(marks, np.float32("inf")), np.nextafter(marks, np.float32("-inf"))]
    )
    return np.resize(found, -(-len(found) // 16) * 16)


def every_value(dtype):
    unsigned = np.uint16 if np.dtype(dtype).itemsize == 2 else np.uint8
    with np.errstate(invalid="ignore"):
        return np.arange(1 << ml_dtypes.finfo(dtype).bits, dtype=unsigned).view(dtype).astype(np.float32)


def stream(q, bits):
    """The codes of a one-row tensor, read from its bit stream."""
    bytes_ = q.codes.cpu().view(torch.uint8).numpy().ravel()
    return np.unpackbits(bytes_, bitorder="little").reshape(-1, bits) @ (1 << np.arange(bits))


def on_device(values):
    return torch.from_numpy(values)[None].to(DEVICE)


def same_values(found, expected):
    found = found.cpu().numpy().ravel()
    numbers = ~np.isnan(expected)
    return (np.isnan(found) != numbers).all() and (found.view("u4") == expected.view("u4"))[numbers].all()


HARDWARE = ("e4m3fn", "e5m2", "bf16", "f16")
CASTS = [(name, None) for name in ML_DTYPES] + [(name, "gfx942") for name in HARDWARE]
CASTS += [(name, "sm90") for name in HARDWARE[:2]]


@pytest.mark.parametrize(("name", "arch"), CASTS)
def test_rounding_matches_ml_dtypes(name, arch, backend):
    dtype = ML_DTYPES[name]
    values, bits = every_value(dtype), ml_dtypes.finfo(dtype).bits
    finite = values[np.isfinite(values)]
    if bits == 16 and DEVICE.type == "cpu" and backend != "torch":  # emulated kernels take a sample
        binades = [finite[start - 8 : start + 8] for start in range(1024, len(finite), 4096)]
        finite = np.concatenate([finite[:140], *binades, finite[-9:]])
    x = around(finite)
    if name == "e8m0":
        x = x[x >= 2.0**-126]  # below that ml_dtypes rounds up, not to nearest
    beyond = np.float32([np.finfo("f4").max, -np.finfo("f4").max] * 8)
    x = np.concatenate([x, beyond])
    expected = np.clip(x, values[np.isfinite(values)].min(), values[np.isfinite(values)].max()).astype(dtype)

    q = qgen.quantize(
        on_device(x), SPEC[f"{'field' if bits == 16 else 'codes'}_of({name})"], backend=backend, arch=arch
    )
    found = q.value.cpu().view(torch.uint16).numpy().ravel() if bits == 16 else stream(q, bits)
    assert (found == expected.view(f"u{expected.itemsize}")).all()
    assert same_values(qgen.dequantize(q, backend=backend, arch=arch), expected.astype(np.float32))


@pytest.mark.parametrize(("name", "arch"), [case for case in CASTS if "16" not in case[0]])
def test_every_code_decodes_as_in_ml_dtypes(name, arch, backend):
    values, bits = every_value(ML_DTYPES[name]), ml_dtypes.finfo(ML_DTYPES[name]).bits
    planes = (np.arange(len(values))[:, None] >> np.arange(bits) & 1).astype(np.uint8)
    codes = on_device(np.packbits(planes.ravel(), bitorder="little"))
    q = qgen.QuantizedTensor(SPEC[f"codes_of({name})"], (1, len(values)), codes=codes)
    assert same_values(qgen.dequantize(q, backend=backend, arch=arch), values)


FP4 = np.float64([0, 0.5, 1, 1.5, 2, 3, 4, 6])
CROWDED = [
    [float(np.float32(((i - 60) / 67) ** 5)) for i in range(100)],
    [2.0**i for i in range(-120, 120, 8)],
    [1 + i * 2.0**-23 for i in range(7)],
]
"""Tables with many thresholds in one bucket of the CUDA kernels' search, or with no room between buckets."""


@pytest.mark.parametrize(
    ("name", "values", "ties"),
    [
        ("int3", [0, 1, 2, 3, -4, -3, -2, -1], "even"),
        ("uint4", range(16), "even"),
        ("int8", [*range(128), *range(-128, 0)], "even"),
        ("float(exponent=1, mantissa=1, bias=0, specials=none)", [0, 1, 2, 3, 0, -1, -2, -3], "even"),
        ("float(exponent=2, mantissa=1, specials=none, signed=false)", [0, 0.5, 1, 1.5, 2, 3, 4, 6], "even"),
        ("float(exponent=2, mantissa=1, bias=-3, specials=none)", [*FP4 * 16, *FP4 * -16], "even"),
        ("float(exponent=2, mantissa=1, bias=21, specials=none)", [*FP4 / 2**20, *FP4 / -(2**20)], "even"),
        *((f"table({', '.join(map(repr, each))})", each, "lowest") for each in CROWDED),
        ("table(-1, -0.25, 0.25, 1)", [-1, -0.25, 0.25, 1], "lowest"),
        ("table(3, -2, 0, 3, 0.5)", [3, -2, 0, 3, 0.5], "lowest"),
    ],
    ids=lambda each: each[:60] if isinstance(each, str) else "",
)
def test_the_nearest_value_wins(name, values, ties, backend):
    def nearest(v):
        def cost(code):
            return abs(Fraction(values[code]) - Fraction(float(v))), code % 2 if ties == "even" else code

        return values[min(range(len(values)), key=cost)]

    x = np.concatenate([around(np.float32(values)), np.float32([3e38, -3e38, np.inf, -np.inf, np.nan] * 16)])
    q = qgen.quantize(on_device(x), SPEC[f"codes_of({name})"], backend=backend)
    expected = [nearest(v) for v in np.nan_to_num(x, posinf=3e38, neginf=-3e38)]
    assert qgen.dequantize(q, backend=backend).flatten().tolist() == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_dequantizing_saturates_but_hides_nothing(dtype, backend):
    x = torch.tensor([[3.4e38, -3.4e38, torch.inf, -torch.inf, torch.nan, 1, 0, -0.0] * 2], device=DEVICE)
    y = qgen.dequantize(qgen.quantize(x, SPEC["field_of(f32)"], backend=backend), dtype, backend=backend)
    top = torch.finfo(dtype).max
    assert same_values(y.float(), np.float32([top, -top, np.inf, -np.inf, np.nan, 1, 0, -0.0] * 2))


@pytest.mark.parametrize("power", [-140, -62, -59, 0, 57, 60, 125])
def test_scaled_codes_divide_as_ieee_does_at_any_size(power, kernels):
    scheme = qgen.parse_spec("""
        scheme thirds { dtype = e2m1; granularity = group(16); store scale: f32; decode = code * scale / 3 }
    """)["thirds"]
    q = qgen.empty(scheme, (4, 64), device=DEVICE)
    q.codes.view(torch.uint8).random_(256), q.scale.uniform_(1, 2).mul_(2.0**power)
    q.scale[0, 0] = 0
    assert_same_bytes(qgen.dequantize(q, backend=kernels), qgen.dequantize(q, backend="torch"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["int8", "e4m3fn", "f32"])
def test_shared_divisors_of_every_mantissa_divide_as_ieee_does(name, kernels):
    """The short sequence rests on the hardware's reciprocal, which no emulation has."""
    scheme = qgen.parse_spec(f"""
        scheme divided {{
            dtype = {"int8" if name == "f32" else name}
            granularity = group(16)
            store scale: f32 = amax
            {"store check: f32 = sum(x / scale)" if name == "f32" else ""}
        }}""")["divided"]
    scale = (
        (torch.arange(1 << 23, dtype=torch.int32, device=DEVICE) + (127 << 23))
        .view(torch.float32)
        .view(-1, 256)
    )
    ties = torch.randint(-100, 100, (*scale.shape, 16), device=DEVICE) + 0.5
    x = (ties * scale[..., None]).flatten(1)
    found, expected = (qgen.quantize(x, scheme, backend=b, scale=scale) for b in (kernels, "torch"))
    for key, part in found.parts.items():
        assert torch.equal(part.view(torch.uint8), expected.parts[key].view(torch.uint8))


def test_a_decode_may_round_to_a_table(kernels):
    scheme = qgen.parse_spec("""
        format coarse = table(-3, -1, -0.25, 0.5, 2)
        scheme snapped extends int4_group128 { decode = coarse(code * scale) }
    """)["snapped"]
    q = qgen.quantize(torch.linspace(-4, 4, 256, device=DEVICE).view(2, 128), scheme)
    found = qgen.dequantize(q, backend=kernels)
    assert found.unique().tolist() == [-3, -1, -0.25, 0.5, 2]
    assert_same_bytes(found, qgen.dequantize(q, backend="torch"))
