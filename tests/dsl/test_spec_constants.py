"""Constants at the ends of fp32, on every backend."""

import numpy as np
import pytest
import torch

import qgen
from qgen.templates.names import shortest
from tests.dsl.support import spec
from tests.support import DEVICE, assert_same_bytes

LARGEST = float(np.finfo(np.float32).max)
# The last lies so near a tie that C++ and Python read its shortest digits differently.
EXTREMES = [
    "3.4028235e38",
    "-3.4028235e38",
    "3.4028233e38",
    "1.1754944e-38",
    "1e-45",
    "-1e-45",
    "7.038531e-26",
]


def test_extreme_constants_keep_their_bits(backend):
    stores = "\n".join(f"store c{n}: f32 per row = {text}" for n, text in enumerate(EXTREMES))
    scheme = qgen.parse_spec(spec(f"scale_rule = min(amax, 3.4028235e38)\n{stores}"))["s"]
    q = qgen.quantize(torch.full((1, 4), torch.inf, device=DEVICE), scheme, backend=backend)
    assert q.scale.item() == LARGEST
    for n, text in enumerate(EXTREMES):
        assert_same_bytes(getattr(q, f"c{n}").flatten().cpu(), torch.tensor([float(text)]))


@pytest.mark.parametrize(
    ("body", "dtype"),
    [
        ("input top: f32 per tensor = 3.4028235e38\nscale_rule = top", "int8"),
        ("scale_rule = 1", "table(-3.4028235e38, 0, 1e-45, 3.4028235e38)"),
        ("scale_rule = (2 - 2 ** -23) * 2 ** 127", "e4m3fn"),
    ],
    ids=["default", "table", "folded"],
)
def test_the_largest_value_reads_back(body, dtype, backend):
    x = torch.tensor([[LARGEST, -LARGEST, 0, 0]], device=DEVICE)
    q = qgen.quantize(x, qgen.parse_spec(spec(body, dtype))["s"], backend=backend)
    assert_same_bytes(qgen.dequantize(q, backend=backend), x)


def test_digits_stay_short():
    assert [shortest(float(np.float32(v))) for v in (0.1, 0, -0.0, 1e-45)] == ["0.1", "0.0", "-0.0", "1e-45"]
