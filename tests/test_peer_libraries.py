"""The torchao, gguf and compressed-tensors dialects against those libraries, on the CPU, byte for byte."""

import pytest
import torch

import qgen
from tests.support import assert_same_bytes, randn, raw


def values(dtype=torch.bfloat16):
    """Rows of very different sizes, one of zeros, and a height that leaves the last blocks short."""
    x = randn(200, 1024, dtype=dtype).cpu()
    x[3] = 0
    return x


def quantize(x, scheme, **options):
    return qgen.quantize(x, scheme, backend="torch", **options)


def assert_decodes_to(q, expected):
    assert_same_bytes(qgen.dequantize(q, backend="torch"), expected, "values")


def assert_same_memory(found, expected, what):
    """The libraries give the same bytes other shapes and dtypes."""
    assert_same_bytes(raw(found), raw(expected), what)


def fields_of(packed, bits):
    """The numbers of so many bits in a stream of bytes, lowest first."""
    stream = (raw(packed)[:, None] >> torch.arange(8)) & 1
    return (stream.view(-1, bits) << torch.arange(bits)).sum(1).to(torch.uint8)


TORCHAO_MX = {
    "torchao_mxfp4_floor": (torch.float4_e2m1fn_x2, "FLOOR"),
    "torchao_mxfp4_ceil": (torch.float4_e2m1fn_x2, "CEIL"),
    "torchao_mxfp4_even": (torch.float4_e2m1fn_x2, "EVEN"),
    "torchao_mxfp6_e2m3_floor": ("fp6_e2m3", "FLOOR"),
    "torchao_mxfp8_e4m3_floor": (torch.float8_e4m3fn, "FLOOR"),
    "torchao_mxfp8_e4m3_rceil": (torch.float8_e4m3fn, "RCEIL"),
}
GGUF = [
    "gguf_q8_0",
    "gguf_q4_0",
    "gguf_q5_0",
    "gguf_q4_1",
    "gguf_q5_1",
    "gguf_mxfp4",
    "gguf_tq1_0",
    "gguf_tq2_0",
]
# Where each record's fp16 fields start.
GGUF_FITTED = {
    "gguf_iq4_nl": [0], "gguf_iq4_xs": [0], "gguf_q2_k": [80, 82], "gguf_q3_k": [108], "gguf_q4_k": [0, 2],
    "gguf_q5_k": [0, 2], "gguf_q6_k": [208],
}  # fmt: skip
# The preset, the storage format, and the rows and columns that share a scale.
COMPRESSED_TENSORS = {
    "ct_fp8_tensor": ("FP8", "float-quantized", (200, 1024)),
    "ct_fp8_channel": ("FP8_DYNAMIC", "float-quantized", (1, 1024)),
    "ct_fp8_block128": ("FP8_BLOCK", "float-quantized", (128, 128)),
    "ct_int8_channel": ("W8A8", "int-quantized", (1, 1024)),
    "ct_int4_g128_sym": ("W4A16", "pack-quantized", (1, 128)),
    "ct_int4_g128_asym": ("W4A16_ASYM", "pack-quantized", (1, 128)),
    "ct_nvfp4": ("NVFP4", "nvfp4-pack-quantized", (1, 16)),
}
torchao_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def test_every_dialect_is_compared():
    dialects = {name for name in qgen.schemes() if name.startswith(("torchao_", "gguf_", "ct_"))}
    assert dialects == {*TORCHAO_MX, "torchao_nvfp4", *GGUF, *GGUF_FITTED, *COMPRESSED_TENSORS}


@torchao_dtypes
@pytest.mark.parametrize("scheme", TORCHAO_MX)
def test_torchao_mx(scheme, dtype):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x, (element, rule) = values(dtype), TORCHAO_MX[scheme]
    scale, codes = mx.to_mx(x, element, 32, mx.ScaleCalculationMode[rule])
    q = quantize(x, scheme)
    assert_same_memory(q.scale, scale, "scale")
    # torchao gives a six-bit code a byte of its own.
    assert_same_memory(fields_of(q.codes, 6) if "mxfp6" in scheme else q.codes, codes, "codes")
    assert_decodes_to(q, mx.to_dtype(codes, scale, element, 32, torch.float32))


@torchao_dtypes
@pytest.mark.parametrize("layout", ["row_major", "swizzled_128x4"])
def test_torchao_nvfp4(layout, dtype):
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = values(dtype)[:, :992].contiguous()  # 62 scales in a row, so the tiles are padded both ways
    global_scale = nvfp4.per_tensor_amax_to_scale(x.abs().max())
    theirs = nvfp4.NVFP4Tensor.to_nvfp4(
        x, per_tensor_scale=global_scale, is_swizzled_scales=layout == "swizzled_128x4"
    )
    q = quantize(x, "torchao_nvfp4", scale_layout=layout)
    assert_same_memory(q.global_scale, global_scale, "global_scale")
    assert_same_memory(q.scale, theirs.scale, "scale")
    assert_same_memory(q.codes, theirs.qdata, "codes")
    assert_decodes_to(q, theirs.dequantize(torch.float32))


@pytest.mark.parametrize(("rows", "groups"), [(1, 1), (128, 4), (130, 10), (300, 33)])
def test_the_swizzled_layout_is_torchaos(rows, groups):
    utils = pytest.importorskip("torchao.prototype.mx_formats.utils")
    q = quantize(randn(rows, 32 * groups).cpu(), "mxfp8")
    blocked = utils.to_blocked(q.scale.view(torch.uint8))
    assert_same_memory(q.with_layout("swizzled_128x4").scale, blocked, "scale")
    wrapped = qgen.QuantizedTensor(
        "mxfp8", q.shape, scale_layout="swizzled_128x4", codes=q.codes, scale=blocked
    )
    assert_decodes_to(wrapped, qgen.dequantize(q))


def gguf_type(gguf, scheme):
    return gguf.GGMLQuantizationType[scheme.removeprefix("gguf_").upper()]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("scheme", GGUF)
def test_gguf(scheme, dtype):
    gguf = pytest.importorskip("gguf")
    x, kind = values(dtype), gguf_type(gguf, scheme)
    records = gguf.quants.quantize(x.float().numpy(), kind)
    q = quantize(x, scheme)
    assert_same_bytes(q.codes, torch.from_numpy(records), "records")
    assert_decodes_to(q, torch.from_numpy(gguf.quants.dequantize(records, kind)))


@pytest.mark.parametrize("scheme", GGUF_FITTED)
def test_gguf_records_of_any_bytes(scheme):
    gguf = pytest.importorskip("gguf")
    kind = gguf_type(gguf, scheme)
    span, size = gguf.GGML_QUANT_SIZES[kind]
    generator = torch.Generator().manual_seed(0)
    records = torch.randint(256, (64, 1024 // span, size), dtype=torch.uint8, generator=generator)
    for start in GGUF_FITTED[scheme]:
        records[..., start + 1] &= 0xFB  # finite, as the exponent is no longer all ones
    codes = records.flatten(1)
    expected = torch.from_numpy(gguf.quants.dequantize(codes.numpy(), kind))
    assert_decodes_to(qgen.QuantizedTensor(scheme, (64, 1024), codes=codes), expected)


def ranges(x, rows, columns):
    """The least and greatest value of each block, as an observer reports them."""
    bands = [band.unflatten(1, (-1, columns)) for band in x.split(rows)]
    return torch.stack([b.amin((0, 2)) for b in bands]), torch.stack([b.amax((0, 2)) for b in bands])


@pytest.mark.parametrize("scheme", COMPRESSED_TENSORS)
def test_compressed_tensors(scheme):
    compressors = pytest.importorskip("compressed_tensors.compressors")
    from compressed_tensors.quantization import initialize_module_for_quantization, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    x, (preset, format, block) = values(), COMPRESSED_TENSORS[scheme]
    q, config = quantize(x, scheme), preset_name_to_scheme(preset, ["Linear"])
    layer = torch.nn.Linear(1024, 200, bias=False, dtype=x.dtype).requires_grad_(False)
    layer.weight.copy_(x)
    initialize_module_for_quantization(layer, config)
    global_scale = None
    if scheme == "ct_nvfp4":
        global_scale = layer.weight_global_scale.copy_(generate_gparam(x.min(), x.max()))
        assert_same_memory(q.global_scale, global_scale, "global_scale")
    found = calculate_qparams(*ranges(x, *block), config.weights, global_scale=global_scale)
    for parameter, value in zip((layer.weight_scale, layer.weight_zero_point), found, strict=True):
        parameter.copy_(value.view(parameter.shape))

    compressors.compress_module(layer, format)
    assert_same_memory(q.scale, layer.weight_scale, "scale")
    assert_same_memory(q.codes, layer.weight_packed if "pack" in format else layer.weight, "codes")
    if q.zero_point is not None:  # it packs those of eight rows into a word
        by_column = fields_of(layer.weight_zero_point.t(), 4).view(-1, 200)
        assert_same_bytes(q.zero_point, by_column.t(), "zero_point")
    compressors.decompress_module(layer, format)
    assert_decodes_to(q, layer.weight.float())
