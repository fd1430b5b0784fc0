"""Schemes with a search, against what ggml 0.12, HQQ 0.2.8 and bitsandbytes 0.51 gave for the same values.

The four bands of eight rows in peers.safetensors are normal, small, heavy-tailed and shifted.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import qgen
from tests.support import assert_same_bytes

THEIRS = load_file(Path(__file__).with_name("peers.safetensors"))
X = THEIRS["x"].float()


@pytest.mark.parametrize("name", [name for name in THEIRS if name.startswith("gguf_")])
def test_the_squared_error_is_at_most_1_percent_above_ggmls(name):
    """That of `ggml_quantize_chunk` in each band, without an importance matrix and with one."""
    for importance, theirs in zip((None, THEIRS["importance"]), THEIRS[name], strict=True):
        errors = (qgen.dequantize(qgen.quantize(X, name, importance=importance)) - X).square()
        assert (
            (errors * (1 if importance is None else importance)).view(4, -1).sum(1) <= 1.01 * theirs
        ).all()


def test_hqq():
    q = qgen.quantize(X, "hqq4")
    for name in ("scale", "zero_point"):  # HQQ's are in fp32
        torch.testing.assert_close(q.parts[name].float(), THEIRS[f"hqq4.{name}"], rtol=2.0**-10, atol=0)
    assert float((qgen.dequantize(q) - X).abs().mean()) == pytest.approx(float(THEIRS["hqq4"]), rel=1e-3)


def test_bitsandbytes_double_quantization():
    """It flattens a tensor, and puts a byte's first code in the high half."""
    q = qgen.quantize(X.view(1, -1), "nf4_double")
    for name, part in (q.parts | {"codes": q.codes >> 4 | q.codes << 4}).items():
        torch.testing.assert_close(part.flatten(), THEIRS[f"nf4_double.{name}"], rtol=1e-6, atol=0)
    assert_same_bytes(qgen.dequantize(q).view_as(X)[:4], THEIRS["nf4_double"])
