"""Quantized tensors in pickles and as pytrees."""

import io
import pickle
import re
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree

import qgen
from tests.support import assert_same_bytes, assert_same_parts, randn

FIRST = torch.load(Path(__file__).with_name("first_tensors.pt"))
"""Tensors that qgen 0.1 saved, with the values that it gave for them."""


@pytest.mark.parametrize(("q", "expected"), FIRST, ids=[str(q.scheme) for q, _ in FIRST])
def test_old_and_new_pickles_pass_the_default_check(q, expected):
    torch.save(q, file := io.BytesIO())
    for each in (q, torch.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(q))):
        assert type(each) is type(q) and each.scheme == q.scheme
        assert_same_bytes(qgen.dequantize(each, torch.float16), expected)


def test_new_ones_hold_public_names_only():
    layer = qgen.QuantizedLinear(FIRST[-1][0], activations="fp8_token")
    pickled = pickle.dumps([FIRST, layer, qgen.producer("rms_norm")], 2)
    assert set(re.findall(rb"c(qgen[\w.]*)\n", pickled)) == {b"qgen"}


def test_parts_that_do_not_fit_are_refused():
    scheme, arch, parts, _, layout = FIRST[3][0].__getstate__()
    with pytest.raises(ValueError, match="codes must have shape"):
        object.__new__(qgen.QuantizedTensor).__setstate__((scheme, arch, parts, (300, 128), layout))
    with pytest.raises(TypeError, match="codes must have dtype"):
        pytree.tree_map(torch.Tensor.float, FIRST[3][0])


@pytest.mark.parametrize(("q", "expected"), FIRST, ids=[str(q.scheme) for q, _ in FIRST])
def test_a_pytree(q, expected):
    leaves, spec = pytree.tree_flatten(q)
    again = pytree.tree_unflatten(
        [leaf.clone() for leaf in leaves], pytree.treespec_loads(pytree.treespec_dumps(spec))
    )
    assert_same_bytes(qgen.dequantize(again, torch.float16), expected)
    assert pytree.tree_leaves(pytree.tree_map(lambda leaf: 1, q)) == [1] * len(leaves)


def test_an_exported_program_takes_and_gives_them_with_any_rows():
    class Requantize(torch.nn.Module):
        def forward(self, q):
            return qgen.requantize(q, "nvfp4")

    q, other = (qgen.quantize(randn(rows, 64), "fp8_token") for rows in (4, 9))
    rows = {0: torch.export.Dim("rows", min=2)}
    torch.export.save(
        torch.export.export(Requantize(), (q,), dynamic_shapes=([rows, rows],)), file := io.BytesIO()
    )
    assert_same_parts(
        torch.export.load(io.BytesIO(file.getvalue())).module()(other), qgen.requantize(other, "nvfp4")
    )
