"""Faults that hand-written quantization kernels keep having, each with its known right answer."""

import pytest
import torch

import qgen
from tests.kernels.data import seeded
from tests.support import DEVICE, assert_same_bytes, assert_same_parts, randn, raw

OWN = [name for name in qgen.schemes() if name.startswith(("fp8", "int", "mx", "nv", "nf"))]


def row(*values, width=None, dtype=torch.bfloat16):
    padded = [*values, *[0] * ((width or len(values)) - len(values))]
    return torch.tensor([padded], dtype=dtype, device=DEVICE)


def round_trip(x, scheme, backend, **options):
    q = qgen.quantize(x, scheme, backend=backend, **options)
    return q, qgen.dequantize(q, backend=backend, arch=options.get("arch"))[0].tolist()


def hex_of(tensor):
    return bytes(raw(tensor).tolist()).hex(" ").upper()


@pytest.mark.parametrize("name", OWN)
def test_zero_tiny_and_huge_blocks_stay_finite(name):
    for x in (row(width=128), row(2.0**-123, width=128), row(2.0**126, -(2.0**126), width=128)):
        q = qgen.quantize(x, name, **seeded(name))
        values = qgen.dequantize(q)
        assert q.scale.float().isfinite().all() and values.isfinite().all()
        assert x.any() or not values.any()


def test_constant_row_with_a_zero_point(backend):
    q, values = round_trip(row(3, 3, 3, 3), "int8_token_asym", backend)
    assert q.scale.isfinite().all() and values == pytest.approx([3] * 4, rel=1e-2)


@pytest.mark.parametrize("arch", ["sm80", "sm89", "sm90", "gfx950"])
def test_casts_saturate_and_round_once_on_every_target(arch, backend):
    x = row(464, 465, 1000, -1000, 1.0625001, 126.2386, 17, dtype=torch.float32)
    q, values = round_trip(x, "fp8_tensor", backend, scale=1.0, arch=arch)
    assert hex_of(q.codes[0, :4]) == "7E 7E 7E FE"
    assert values[4:] == [1.125, 128, 16]


def test_integer_ties(backend):
    assert round_trip(row(127, 0.6, -0.6, 2.5), "int8_token", backend)[0].codes.tolist() == [[127, 1, -1, 2]]


def test_fp4_ties(backend):
    _, values = round_trip(row(6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, width=32), "mxfp4", backend)
    assert values[:8] == [6, 0, 1, 1, 2, 2, 4, 4]


def test_fnuz_has_no_negative_zero_and_stops_at_224(backend):
    q, values = round_trip(row(-0.0, -1e-4, 240), "fp8_tensor", backend, scale=1.0, arch="gfx942")
    assert q.codes.dtype == torch.float8_e4m3fnuz
    assert hex_of(q.codes[0, :2]) == "00 00" and values[2] == 224


@pytest.mark.parametrize(("rule", "expected"), [("floor", 896), ("rceil", 960)])
def test_power_of_two_scale_rules(rule, expected, backend):
    assert (
        round_trip(row(957, width=32, dtype=torch.float32), f"mxfp8(rule={rule})", backend)[1][0] == expected
    )


def test_exponents_come_from_bits(backend):
    just_above = torch.nextafter(
        row(448 * 2.0**-10, width=32, dtype=torch.float32), row(1.0, width=32, dtype=torch.float32)
    )
    assert qgen.quantize(just_above, "mxfp8(rule=rceil)", backend=backend).scale.item() == 2.0**-9


def test_the_ends_of_e8m0(backend):
    ones = torch.ones(1, 96, device=DEVICE).to(torch.float8_e4m3fn)
    scale = torch.tensor([[0x00, 0x86, 0xFF]], dtype=torch.uint8, device=DEVICE)
    low, middle, nan = qgen.dequantize(
        qgen.QuantizedTensor("mxfp8", (1, 96), codes=ones, scale=scale), backend=backend
    )[0, ::32]
    assert (low, middle) == (2.0**-127, 128) and nan.isnan()


def test_codes_use_the_scale_as_stored(backend):
    q, values = round_trip(row(*[3] * 128), "fp8_group128_ue8m0", backend)
    assert (q.scale.item(), q.codes[0, 0].item(), values[0]) == (2.0**-7, 384, 3)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "fp8_group(size=32)"])
def test_a_bad_value_shows_in_its_own_block_alone(name, bad, backend):
    values = torch.tensor(round_trip(row(1, 1, bad, *[1] * 61), name, backend)[1])
    assert values[:32].isnan().all() and (values[32:] == 1).all()


def test_ragged_last_group(backend):
    x = row(*[448] * 128, 896, 896, *[torch.nan] * 14)[:, :130]
    assert qgen.quantize(x, "fp8_group128", backend=backend).scale.tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("name", "shape", "scales"),
    [
        ("fp8_group128", (0, 128), (0, 1)),
        ("fp8_group128", (3, 0, 128), (3, 0, 1)),
        ("fp8_token", (3, 0), (3, 1)),
        ("fp8_tensor", (0, 128), (1,)),
        ("nvfp4", (0, 128), (0, 8)),
        ("gguf_q4_0", (0, 64), (0, 2)),
    ],
)
def test_empty_tensors_launch_no_kernel(name, shape, scales, backend, monkeypatch):
    monkeypatch.setattr("qgen.runtime.jit.dispatch.bind", None)
    q = qgen.quantize(torch.empty(shape, device=DEVICE), name, backend=backend)
    assert q.scale.shape == scales and (q.scale.float() > 0).all()
    assert qgen.dequantize(q, backend=backend).shape == shape


def test_row_offsets_beyond_32_bits(backend):
    # The memory between the rows is never touched, so it costs only addresses.
    x = torch.empty_strided((3, 256), (2**30, 1), dtype=torch.bfloat16, device=DEVICE).copy_(randn(3, 256))
    expected = qgen.quantize(x.contiguous(), "fp8_group128", backend="torch")
    assert_same_parts(qgen.quantize(x, "fp8_group128", backend=backend), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "shape"), [("fp8_block128", (129, 4096, 4096)), ("fp8_group128", (1, 1, 129 << 24))]
)
def test_more_than_two_billion_elements(name, shape, kernels):
    x = torch.zeros(shape, dtype=torch.bfloat16, device=DEVICE)
    tail = x[-1, -128:, -4096:]
    expected = qgen.quantize(tail.copy_(randn(*tail.shape)), name, backend="torch")
    q = qgen.quantize(x, name, backend=kernels)
    assert_same_bytes(q.codes[-1, -128:, -4096:], expected.codes)
    qgen.dequantize(q, backend=kernels, out=x)
    assert_same_bytes(tail, qgen.dequantize(expected, x.dtype, backend="torch"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8_group128", "fp8_token"])
def test_more_rows_than_a_grid_has(name, kernels):
    x = randn(262141, 128)
    assert_same_parts(qgen.quantize(x, name, backend=kernels), qgen.quantize(x, name, backend="torch"))


def test_scale_padding_is_never_stale(backend):
    out = qgen.empty("nvfp4", (1, 16), scale_layout="swizzled_128x4", device=DEVICE)
    out.scale.view(torch.uint8).fill_(0x7F)
    qgen.quantize(row(*[6] * 16), "nvfp4", backend=backend, out=out, global_scale=1.0)
    assert raw(out.scale).tolist() == [0x38] + [0] * 511


@pytest.mark.parametrize("name", ["int8_token_asym", "mxfp4"])
def test_a_row_does_not_depend_on_its_batch(name, backend):
    x = randn(37, 512)
    together, alone = qgen.quantize(x, name, backend=backend), qgen.quantize(x[20:21], name, backend=backend)
    for key, part in alone.parts.items():
        assert_same_bytes(together.parts[key][20:21], part, key)


def test_granularity_is_never_guessed_from_a_shape():
    codes, scale = torch.ones(256, 128).to(torch.float8_e4m3fn), torch.tensor([[2.0], [3.0]])
    values = qgen.dequantize(qgen.QuantizedTensor("fp8_block128", (256, 128), codes=codes, scale=scale))
    assert (values[:128] == 2).all() and (values[128:] == 3).all()
    with pytest.raises(ValueError, match=r"scale must have shape \[256, 1\]"):
        qgen.QuantizedTensor("fp8_token", (256, 128), codes=codes, scale=scale)


def test_global_scales_that_multiply_and_that_divide_give_the_same_weights():
    q = qgen.quantize(randn(4, 64), "nvfp4", global_scale=0.25)
    dividing = qgen.QuantizedTensor("ct_nvfp4", q.shape, **q.parts | {"global_scale": 1 / q.global_scale})
    assert_same_bytes(qgen.dequantize(dividing), qgen.dequantize(q))
