"""Lists of separately allocated chunks."""

import pytest
import torch

import qgen
from qgen import kv
from qgen.kv import chunks as chunking
from tests.kernels.data import random_bytes_like
from tests.support import DEVICE, assert_same_bytes


def chunks_of(name, *shapes, layout="row_major"):
    forms = (qgen.empty(name, shape, scale_layout=layout, device=DEVICE) for shape in shapes)
    return [random_bytes_like(form, seed) for seed, form in enumerate(forms)]


def joined(chunks, dtype):
    return torch.cat([qgen.dequantize(chunk, dtype, backend="torch") for chunk in chunks])


@pytest.mark.parametrize(
    ("name", "shape", "layout"),
    [
        ("nvfp4", (5, 128), "swizzled_128x4"),
        ("fp8_head", (4, 3, 64), "row_major"),
        ("int8_token_asym", (2, 3, 46), "row_major"),
        ("fp8_block(rows=16, columns=16)", (20, 32), "row_major"),
        ("gguf_q6_k", (3, 256), "row_major"),
        ("mxfp4", (64,), "row_major"),
    ],
)
def test_chunks_are_joined(name, shape, layout, backend):
    chunks = chunks_of(name, shape, shape, shape, layout=layout)
    assert_same_bytes(
        kv.dequantize_chunks(chunks, torch.bfloat16, backend=backend), joined(chunks, torch.bfloat16)
    )


def test_long_and_uneven_lists_into_a_view(backend, monkeypatch):
    monkeypatch.setattr(chunking, "MAX_MEMBERS", 2)
    chunks = chunks_of("int8_token", *[(2, 3, 32)] * 3, (0, 3, 32), (1, 3, 32)) + chunks_of(
        "mxfp4", (1, 3, 32)
    )
    out = torch.zeros(3, 8, 32, device=DEVICE).transpose(0, 1)
    assert_same_bytes(kv.dequantize_chunks(chunks, out=out, backend=backend), joined(chunks, torch.float32))


@pytest.mark.gpu
@pytest.mark.parametrize("count", [17, 130])
def test_many_chunks(count, kernels):
    chunks = chunks_of("nvfp4", *[(40, 128)] * count)
    assert_same_bytes(kv.dequantize_chunks(chunks, backend=kernels), joined(chunks, torch.float32))


@pytest.mark.parametrize(
    ("chunks", "error", "words"),
    [
        (list, ValueError, "must not be empty"),
        (lambda: [torch.ones(2)], TypeError, r"chunks\[0\] must be"),
        (lambda: chunks_of("mxfp4", (2, 32))[0], TypeError, "must be a list"),
        (lambda: chunks_of("mxfp4", (2, 32), (2, 64)), ValueError, "only in their first dimension"),
    ],
)
def test_bad_lists(chunks, error, words):
    with pytest.raises(error, match=words):
        kv.dequantize_chunks(chunks())
