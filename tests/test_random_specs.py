"""Properties of any spec, tried on seeded random ones. QGEN_RANDOM_SPECS=N runs N of them on the kernels."""

import os

import pytest
import torch

import qgen
from qgen.dsl.library import loads
from qgen.dsl.lower.scheme import lower
from qgen.dsl.sema.printer import to_text
from tests.kernels.data import check_dequantize, check_quantize, edge_rows, random_bytes_like
from tests.random_specs import random_spec
from tests.support import randn

RUN = range(int(os.environ.get("QGEN_RANDOM_SPECS", "8")))


@pytest.mark.parametrize("seed", range(112))
def test_a_printed_model_parses_to_an_equal_one(seed):
    model = loads(random_spec(seed)).scheme("drawn")
    printed = to_text(model)
    again = loads(printed).scheme("drawn")
    assert again == model
    assert to_text(again) == printed
    assert lower(again) == lower(model)


@pytest.mark.parametrize("seed", RUN)
def test_backends_agree(seed, kernels):
    text = random_spec(seed)
    print(text)
    scheme = qgen.parse_spec(text)["drawn"]
    # One width and dtype a spec, so that its kernels compile once. All but 192 are ragged.
    columns = (192, 77, 200)[seed % 3]
    dtype = (torch.bfloat16, torch.float32, torch.float16, torch.float32, torch.bfloat16)[seed % 5]
    edges = edge_rows(columns, dtype, finite=False)
    # The mild rows come on their own too, as one bad value spoils all that shares its scale.
    for x in (torch.stack([randn(9, columns, dtype=dtype, seed=seed), edges[:9]]), edges):
        q = check_quantize(x, scheme, kernels)
    check_dequantize(q, kernels)
    check_dequantize(random_bytes_like(q, seed), kernels)
