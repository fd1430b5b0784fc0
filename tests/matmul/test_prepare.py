"""A prepared tensor is the same tensor."""

import copy
import io

import pytest
import torch
from torch.utils import _pytree as pytree

import qgen
from qgen.runtime.core.prepared import repacking
from qgen.runtime.core.prepared.codes import Codes, Floats, Integers
from qgen.runtime.core.prepared.layout import layout_of
from tests.matmul.formats import FORMATS, prepared, scheme_of, weights
from tests.matmul.support import assert_matmul, operand
from tests.support import DEVICE, assert_same_bytes, assert_same_parts, normal


@pytest.mark.parametrize("name", FORMATS)
def test_it_gives_back_the_same_bytes(name, monkeypatch):
    monkeypatch.setattr(repacking, "MOST_SLAB", 9000)
    for shape in (1, 1), (150, 601), (5, 3, 130), (2, 50, 512):
        q = weights(name, *shape)
        assert_same_parts(prepared(q).unpacked(), q)
    assert_same_bytes(qgen.dequantize(prepared(q), backend="torch"), qgen.dequantize(q, backend="torch"))


@pytest.mark.parametrize(
    ("name", "kind", "bits"),
    [
        ("int4_group128", Integers, 4.125),
        ("gguf_q6_k", Integers, 6.625),
        ("halves", Integers, 2.5),
        ("ternary", Integers, 2),
        ("gguf_mxfp4", Floats, 4.25),
        ("fp8_block128", Floats, 8.0625),
        ("if4", Codes, 5.125),
        ("companded", Codes, 4.5),
    ],
)
def test_codes_are_known_by_their_values_and_take_no_more_room(name, kind, bits):
    assert type(layout_of(scheme_of(name).on(None)).codes) is kind
    w = prepared(qgen.empty(scheme_of(name), (64, 4096), device=DEVICE))
    assert w.nbytes == pytest.approx(64 * (4096 * bits / 8 + 8), abs=4)


def test_ops_that_read_take_it(tmp_path):
    q = weights("nvfp4", 32, 256).with_layout("swizzled_128x4")
    w, file = prepared(q), io.BytesIO()
    qgen.checkpoints.save({"w": w}, tmp_path / "w.safetensors")
    torch.save(w, file)
    leaves, structure = pytree.tree_flatten(w)
    for found in (
        qgen.checkpoints.load(tmp_path / "w.safetensors")["w"].to(DEVICE),
        torch.load(io.BytesIO(file.getvalue())),
        copy.deepcopy(w),
        pytree.tree_unflatten(leaves, structure),
        qgen.cat(qgen.split(w, 16)),
        qgen.cat([w]),
    ):
        assert found.scale_layout == q.scale_layout
        assert_same_parts(found.with_layout("row_major"), q.with_layout("row_major"))
    assert_same_parts(qgen.requantize(w, "int8_token"), qgen.requantize(q, "int8_token"))
    assert_same_bytes(w.global_scale, q.global_scale)
    assert_matmul(qgen.matmul(w, w, out_dtype=torch.float32, backend="torch"), q, q, 1e-6)
    with pytest.raises(ValueError, match="holds contiguous"):
        pytree.tree_unflatten([leaves[0][:, :1], *leaves[1:]], structure)


def test_it_takes_new_weights_in_place_and_never_shares_with_its_source():
    q, x = weights("nvfp4", 32, 256), normal(32, 256, seed=5)
    before, w = copy.deepcopy(q), prepared(q)
    addresses = [each.data_ptr() for each in pytree.tree_leaves(w)]
    assert qgen.quantize(x, "nvfp4", out=w) is w
    assert_same_parts(w.unpacked(), qgen.quantize(x, "nvfp4"))
    assert_same_parts(q, before)
    assert_same_parts(w.copy_(q).unpacked(), q)
    assert addresses == [each.data_ptr() for each in pytree.tree_leaves(w)]
    with pytest.raises(ValueError, match="its own scheme"):
        w.copy_(weights("mxfp4", 32, 256))
    with pytest.raises(RuntimeError, match="nference"):
        w.codes.zero_()


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("int4_group128", (16, 128), {"backend": "triton"}),
        ("int4_group128", (16, 128), {"arch": "gfx942"}),
        ("int4_group128", (0, 128), {}),
        ("int4_group128", (128,), {}),
        ("fp8_column", (16, 128), {}),
        ("fp8_group(size=20)", (16, 128), {}),
        ("fp8_block128", (16, 128), {"activations": "fp8_group128"}),
        ("int8_token", (16, 128), {"activations": "int8_token_asym"}),
        ("nvfp4", (16, 128), {"activations": "nvfp4", "arch": "sm100"}),
    ],
)
def test_what_gains_nothing_is_given_back(name, shape, options):
    q = qgen.empty(name, shape, device=DEVICE)
    assert qgen.prepare(q, **{"backend": "cuda", "arch": "sm90"} | options) is q


def test_a_decoding_that_is_not_affine_is_left_alone():
    text = "scheme clipped { dtype = int4; granularity = group(32); store top: f16; decode = min(code, top) }"
    q = qgen.empty(qgen.parse_spec(text)["clipped"], (16, 128), device=DEVICE)
    assert qgen.prepare(q, backend="cuda", arch="sm90") is q


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_other_backends_and_fp32_multiply_it_as_stored(backend):
    a, q = operand(torch.float32, 3, 128), weights("int3_g64", 16, 128)
    assert_same_bytes(qgen.matmul(a, prepared(q), backend=backend), qgen.matmul(a, q, backend=backend))


def test_reordered_columns():
    q = qgen.ReorderedTensor(weights("int4_group128", 16, 128), torch.randperm(128, device=DEVICE))
    w = qgen.prepare(q, backend="cuda", arch="sm90")
    assert isinstance(w.stored, qgen.PreparedTensor)
    assert_same_bytes(qgen.dequantize(w), qgen.dequantize(q))


def test_a_graph_takes_it():
    a, w = operand(torch.bfloat16, 3, 128), prepared(weights("nvfp4", 16, 128))

    def both(a, w):
        return qgen.matmul(a, w), qgen.dequantize(w)

    for found, expected in zip(
        torch.compile(both, fullgraph=True, backend="aot_eager")(a, w), both(a, w), strict=True
    ):
        assert_same_bytes(found, expected)
