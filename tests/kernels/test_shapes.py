"""The skeletons at the shapes, strides, levels and layouts that bend their tiles."""

import pytest
import torch

import qgen
from tests.kernels.data import (
    check_dequantize,
    check_quantize,
    check_round_trip,
    edge_rows,
)
from tests.support import DEVICE, assert_same_bytes, assert_same_parts, randn

SPEC = qgen.parse_spec("""
scheme mean(level) {
    dtype = int4
    granularity = level
    store centre: f32 = mean(x)
    store scale: f32 = sqrt(mean((x - centre) * (x - centre))) / 2 + 1e-9
    encode = (x - centre) / scale
    decode = code * scale + centre
}
scheme signed_peak(level) {
    dtype = int8
    granularity = level
    scale_rule = peak / -128
}
scheme nested(inner, outer, format = int4) {
    dtype = format
    granularity = inner
    let step = amax / qmax
    store top: f16 per outer = max(step) / 15
    store spread: f32 per outer = sum(step) - min(step)
    store scale: uint4 = step / top
    encode = x / (scale * top)
    decode = code * (scale * top)
}
scheme narrow(format, size = 32) {
    dtype = format
    granularity = group(size)
    scale_rule = absmax
}
scheme awq_order extends narrow(int4) {
    record per group(8) = codes(order=(0, 2, 4, 6, 1, 3, 5, 7))
}
scheme k_quant extends nested(group(32), group(256), uint4) {
    store shift: int4 = lo * 4
    record = top, pad(3), scale(bits=0..1), shift, scale(bits=2..3), codes(order=halves(64))
}
scheme planes extends narrow(int3, 96) {
    scale_format = f16
    record = codes(bits=0..1), scale, codes(bits=2)
}
scheme shuffled extends narrow(int5, 24) {
    record = pad(1), codes(at=40 + 5 * (i * 7 % 24)), scale(at=8)
}
""")


def scheme(name):
    return (
        SPEC[name]
        if name.split("(")[0] in ("mean", "signed_peak", "nested", "narrow") or name in SPEC
        else name
    )


CASES = [
    ("fp8_group128", (3, 130)),
    ("fp8_group128", (2, 3, 70, 128)),
    ("fp8_group128", (7,)),
    ("fp8_group128", ()),
    ("fp8_group(size=7)", (5, 45)),
    ("fp8_group(size=96)", (5, 1248)),
    ("fp8_group(size=40000)", (2, 40016)),
    ("fp8_token", (3, 7168)),
    ("fp8_token", (2, 28672)),
    ("fp8_token", (2, 33001)),
    ("int8_token_asym", (70, 46)),
    ("int8_tensor_asym", (2, 33, 530)),
    ("fp8_column", (2, 140, 72)),
    ("fp8_column", (5, 77)),
    ("fp8_block128", (2, 130, 260)),
    ("fp8_block(rows=16, columns=16)", (40, 304)),
    ("fp8_block(rows=3, columns=24)", (20, 200)),
    ("fp8_block(rows=32, columns=1)", (70, 72)),
    ("fp8_block(rows=256, columns=256)", (260, 272)),
    ("int8(head)", (5, 3, 64)),
    ("int8(matrix)", (3, 5, 64)),
    ("mxfp4", (3, 45)),
    ("mxfp6_e2m3", (3, 45)),
    ("gguf_q5_0", (3, 45)),
    ("gguf_q8_0", (11, 608)),
    ("mean(row)", (3, 3000)),
    ("mean(tensor)", (2, 37, 1100)),
    ("mean(column)", (140, 24)),
    ("mean(block(6, 48))", (15, 112)),
    ("signed_peak(tensor)", (40, 600)),
    ("signed_peak(block(16, 32))", (20, 80)),
    ("signed_peak(row)", (3, 2048)),
    ("nested(group(24), group(72))", (5, 200)),
    ("nested(group(48), row)", (3, 1200)),
    ("nested(group(16), block(12, 64))", (30, 144)),
    ("nested(group(16), tensor)", (9, 80)),
    ("nested(row, matrix)", (2, 9, 80)),
    ("narrow(int2, 4)", (3, 70)),
    ("narrow(int3)", (3, 160)),
    ("narrow(int3)", (3, 176)),
    ("narrow(int4, 128)", (3, 80)),
    ("narrow(uint7, 8)", (3, 61)),
    ("awq_order", (3, 100)),
    ("k_quant", (3, 768)),
    ("k_quant", (3, 300)),
    ("planes", (5, 400)),
    ("shuffled", (3, 100)),
]


@pytest.mark.parametrize(("name", "shape"), CASES, ids=str)
def test_shapes(name, shape, kernels):
    check_round_trip(randn(*shape), scheme(name), kernels)
    check_quantize(-randn(*shape, seed=1).sign(), scheme(name), kernels)


@pytest.mark.parametrize(
    ("name", "layout", "shape"),
    [
        ("fp8_group128", "column_major", (2, 5, 384)),
        ("int8_token_asym", "tma_aligned", (5, 384)),
        ("fp8_group128_ue8m0", "packed_ue8m0", (2, 5, 640)),
        ("nvfp4", "swizzled_128x4", (130, 160)),
        ("mxfp8", "swizzled_128x4", (2, 3, 32)),
    ],
)
def test_layouts(name, layout, shape, kernels):
    check_round_trip(randn(*shape), name, kernels, scale_layout=layout)


VIEWS = {
    "transposed": lambda: randn(160, 6).T,
    "row pitch": lambda: randn(6, 192)[:, :128],
    "off by one": lambda: randn(6, 129)[:, 1:],
    "every other": lambda: randn(6, 256)[:, ::2],
    "expanded": lambda: randn(1, 128).expand(6, 128),
    "heads swapped": lambda: randn(2, 3, 4, 128).transpose(1, 2),
    "head size 46": lambda: randn(5, 3, 46),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_give_the_bytes_of_a_contiguous_copy(view, backend):
    x = VIEWS[view]()
    q = qgen.quantize(x, "fp8_token", backend=backend)
    assert_same_parts(q, qgen.quantize(x.contiguous(), "fp8_token", backend="torch"))
    if view != "expanded":
        assert_same_bytes(
            qgen.dequantize(q, backend=backend, out=x), qgen.dequantize(q, x.dtype, backend="torch")
        )


@pytest.mark.parametrize("name", ["mxfp4", "gguf_q4_0"])
def test_codes_may_be_any_view(name, backend):
    q = qgen.quantize(randn(6, 64), name, backend="torch")
    transposed = qgen.QuantizedTensor(
        name, q.shape, **q.parts | {"codes": torch.zeros_like(q.codes.T.contiguous()).T}
    )
    assert_same_parts(qgen.quantize(randn(6, 64), name, backend=backend, out=transposed), q)
    check_dequantize(transposed, backend)


@pytest.mark.parametrize("name", ["fp8_group128", "gguf_q4_0"])
def test_nothing_outside_the_callers_rows_is_written(name, backend):
    x, q = randn(3, 160), qgen.empty(name, (5, 160), device=DEVICE)
    frames = {
        key: torch.full((7, 64 + 4 * part.shape[1]), 0x5A, dtype=torch.uint8, device=DEVICE)
        for key, part in q.parts.items()
    }
    views = {key: frames[key].view(part.dtype)[1:6, 4 : 4 + part.shape[1]] for key, part in q.parts.items()}
    qgen.quantize(x, name, backend=backend, out=qgen.QuantizedTensor(name, (5, 160), **views))
    for key, part in qgen.quantize(x, name, backend="torch").parts.items():
        expected = torch.full_like(frames[key], 0x5A)
        expected.view(part.dtype)[1:4, 4 : 4 + part.shape[1]] = part
        assert_same_bytes(frames[key], expected, key)


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("fp8_tensor", lambda: {"scale": 0.01}),
        ("fp8_token", lambda: {"scale_ub": torch.tensor([1.5], device=DEVICE)}),
        ("fp8_column", lambda: {"scale": randn(256, dtype=torch.float32)}),
        ("fp8_block(rows=3, columns=40)", lambda: {"scale": randn(7, 1).abs()}),
        ("int8_tensor_asym", lambda: {"scale": 0.1, "zero_point": torch.tensor(-7, device=DEVICE)}),
        ("nvfp4_4over6", lambda: {"global_scale": torch.tensor(0.02)}),
    ],
)
def test_given_values(name, given, kernels):
    check_quantize(edge_rows(256, finite=False), name, kernels, **given())


@pytest.mark.parametrize(
    "scale", [0.0, -0.0, -3.0, 1e-45, 1e-39, 1e-25, 1e25, 3e38, float("inf"), float("nan")]
)
@pytest.mark.parametrize("name", ["fp8_tensor", "int8_tensor"])
def test_division_by_any_scale_is_exact(name, scale, kernels):
    near = randn(2, 64, dtype=torch.float32) * scale
    check_quantize(torch.cat([edge_rows(64, torch.float32, finite=False), near]), name, kernels, scale=scale)


@pytest.mark.parametrize(
    ("source", "target", "dtype"),
    [
        ("fp8_block128", "fp8_tensor", torch.float32),
        ("int8_token_asym", "mxfp4", torch.float16),
        ("gguf_q6_k", "fp8_group(size=96)", torch.bfloat16),
        ("fp8_column", "gguf_q4_0", torch.float32),
        ("narrow(int3)", "fp8_group(size=6)", torch.float32),
    ],
)
def test_requantize_equals_two_steps(source, target, dtype, backend):
    q = qgen.quantize(randn(133, 256 if source == "gguf_q6_k" else 272), scheme(source), backend="torch")
    expected = qgen.quantize(qgen.dequantize(q, dtype, backend="torch"), target, backend="torch")
    assert_same_parts(qgen.requantize(q, target, dtype=dtype, backend=backend), expected)
