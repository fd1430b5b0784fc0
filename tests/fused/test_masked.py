"""Batches of experts, each with a count of valid rows."""

import pytest
import torch

import qgen
from tests.fused import oracle
from tests.support import DEVICE, assert_same_bytes, assert_same_parts, randn


def poisoned(name, shape, layout="row_major"):
    q = qgen.empty(name, shape, scale_layout=layout, device=DEVICE)
    for part in q.parts.values():
        torch.empty(0, dtype=torch.uint8, device=DEVICE).set_(part.untyped_storage()).fill_(0x35)
    return q


def padded(x, counts, filler):
    live = torch.arange(x.shape[1], device=DEVICE)[:, None] < counts[:, None, None]
    return torch.where(live, x, filler)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("fp8_group128", "tma_aligned"),
        ("fp8_tensor", "row_major"),
        ("int8_tensor_asym", "row_major"),
        ("fp8_head", "row_major"),
        ("fp8_column", "row_major"),
        ("int8(matrix)", "row_major"),
        ("fp8_block(rows=16, columns=16)", "row_major"),
        ("nvfp4", "swizzled_128x4"),
        ("gguf_q5_0", "row_major"),
    ],
)
def test_valid_rows_are_as_with_zero_padding_and_the_rest_are_left_alone(name, layout, backend):
    x, counts = randn(5, 36, 128), torch.tensor([0, 1, 17, 99, -3], dtype=torch.int32, device=DEVICE)
    out = poisoned(name, x.shape, layout)
    qgen.quantize(padded(x, counts, torch.nan), name, valid_rows=counts, out=out, backend=backend)

    found, before = out.with_layout("row_major"), poisoned(name, x.shape)
    zero_padded = qgen.quantize(padded(x, counts, 0), name, backend="torch")
    levels = {field.name: field.level for field in found.variant.fields}
    for key, part in found.parts.items():
        expected, level = zero_padded.parts[key], levels.get(key)
        if level is None or (level.matrices and level.rows):
            for expert, count in enumerate(counts.clamp(0, 36).tolist()):
                cells = -(-count // (level.rows if level else 1))
                expected[expert, cells:] = before.parts[key][expert, cells:]
        assert_same_bytes(part, expected, key)


@pytest.mark.parametrize("name", ["fp8_group128", "fp8_tensor"])
def test_gated(name, backend):
    x, counts = randn(8, 64, 256).clamp(-8, 8), torch.ones(8, dtype=torch.int64, device=DEVICE)
    found = poisoned(name, (8, 64, 128))
    qgen.gated_quantize(padded(x, counts, torch.nan), name, valid_rows=counts, backend=backend, out=found)
    expected = qgen.quantize(oracle.gated(x[:, :1]), name, backend="torch")
    oracle.assert_close_codes(found.codes[:, :1], expected.codes)
    torch.testing.assert_close(qgen.dequantize(found)[:, :1], qgen.dequantize(expected), rtol=0.01, atol=0)


def test_a_residual_is_replaced_only_in_valid_rows(backend):
    x, residual, counts = randn(2, 5, 64), randn(2, 5, 64, seed=1), torch.tensor([2, 4], device=DEVICE)
    expected = padded(x + residual, counts, residual)
    qgen.rms_norm_quantize(x, None, "fp8_token", residual=residual, valid_rows=counts, backend=backend)
    assert_same_bytes(residual, expected)


def test_full_matrices_keep_their_layouts_padding(backend):
    x, counts = randn(2, 3, 32), torch.tensor([3, 3], device=DEVICE)
    out = poisoned("mxfp8", x.shape, "swizzled_128x4")
    qgen.quantize(x, "mxfp8", valid_rows=counts, out=out, backend=backend)
    assert_same_parts(out, qgen.quantize(x, "mxfp8", scale_layout="swizzled_128x4", backend="torch"))


@pytest.mark.parametrize(
    ("counts", "error"), [([1, 2], TypeError), (torch.ones(2), TypeError), (torch.ones(3).int(), ValueError)]
)
def test_bad_counts(counts, error):
    with pytest.raises(error, match="valid_rows"):
        qgen.quantize(randn(2, 4, 8).cpu(), "fp8_token", valid_rows=counts)
