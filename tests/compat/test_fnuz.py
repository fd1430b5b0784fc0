import pytest
import torch

import qgen
from qgen.fnuz import to_fnuz
from tests.support import DEVICE, assert_same_bytes, assert_same_parts, randn


def scheme_with(*statements):
    body = "\n".join(("dtype = e4m3fn", "granularity = group(32)", *statements))
    return qgen.parse_spec(f"scheme mine {{\n{body}\n}}")["mine"]


BRANCH = "on gfx942 { dtype = e4m3fnuz; fp8_max = 224 }"


@pytest.mark.parametrize(
    ("scheme", "layout"),
    [
        ("fp8_tensor", "row_major"),
        ("fp8_block128", "column_major"),
        ("fp8_group128", "tma_aligned"),
        ("fp8_group128_ue8m0", "row_major"),
        ("fp8_group128_ue8m0", "packed_ue8m0"),
        ("fp8_group128_ue8m0", "swizzled_128x4"),
    ],
)
def test_values_are_kept(scheme, layout):
    x = randn(2, 5, 700)
    q = qgen.quantize(x, scheme, scale_layout=layout)
    converted = to_fnuz(q)
    assert converted.variant is q.scheme.on("gfx942")
    assert (converted.codes.dtype, converted.scale_layout) == (torch.float8_e4m3fnuz, layout)
    assert converted.scale.stride() == q.scale.stride()
    assert torch.equal(qgen.dequantize(converted), qgen.dequantize(q))
    assert_same_parts(converted, converted.with_layout("row_major").with_layout(layout))  # padding stays zero
    assert_same_parts(q, qgen.quantize(x, scheme, scale_layout=layout))
    assert to_fnuz(converted) is converted


def test_every_code():
    bits = torch.arange(256, dtype=torch.uint8, device=DEVICE)
    scale = torch.tensor([0.3], device=DEVICE)
    converted = to_fnuz(qgen.QuantizedTensor("fp8_tensor", [256], codes=bits, scale=scale))
    expected = [{0x7F: 0x80, 0xFF: 0x80, 0x80: 0}.get(byte, byte) for byte in range(256)]
    assert converted.codes.view(torch.uint8).tolist() == expected
    assert_same_bytes(converted.scale, scale * 2)


def test_the_ends_of_e8m0():
    codes = torch.zeros(4, 128, dtype=torch.uint8, device=DEVICE)
    scale = torch.tensor([[0], [253], [254], [255]], dtype=torch.uint8, device=DEVICE)
    converted = to_fnuz(qgen.QuantizedTensor("fp8_group128_ue8m0", codes.shape, codes=codes, scale=scale))
    assert converted.scale.view(torch.uint8).flatten().tolist() == [1, 254, 255, 255]


def test_other_fields_are_copied():
    scheme = scheme_with(
        "store offset: f16 = lo",
        "store scale: bf16 = (hi - lo) / qmax",
        "encode = (x - offset) / scale",
        "decode = code * scale + offset",
        BRANCH,
    )
    q = qgen.quantize(randn(3, 64), scheme)
    assert torch.equal(qgen.dequantize(to_fnuz(q)), qgen.dequantize(q))


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ("mxfp8", "has no gfx942 branch"),
        ("int8_token", "e4m3fn codes"),
        ("fp8_e5m2_tensor", "e4m3fn codes"),
        (("store scale: f16 = amax / qmax", BRANCH), "could be doubled"),
        (
            ("store scale: f32 = qmax / amax", "encode = x * scale", "decode = code / scale", BRANCH),
            "product",
        ),
    ],
    ids=str,
)
def test_refusals(scheme, message):
    q = qgen.quantize(randn(2, 64), scheme if isinstance(scheme, str) else scheme_with(*scheme))
    with pytest.raises(ValueError, match=message):
        to_fnuz(q)


def test_a_plain_tensor_is_refused():
    with pytest.raises(TypeError, match="q must be a QuantizedTensor"):
        to_fnuz(randn(2, 64))
