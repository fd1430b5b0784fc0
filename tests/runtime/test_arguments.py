"""What the ops accept, and what they say of the rest."""

import copy
import pickle

import pytest
import torch

import qgen
from tests.support import assert_same_bytes, assert_same_parts

X = torch.randn(4, 256, generator=torch.Generator().manual_seed(0))
Q = qgen.quantize(X, "fp8_group128")


def wrap(**changes):
    return qgen.QuantizedTensor("fp8_group128", changes.pop("shape", X.shape), **Q.parts | changes)


BAD = [
    (TypeError, "x must be a tensor, not list", lambda: qgen.quantize([1.0], "fp8_token")),
    (TypeError, "x must be a tensor, not ndarray", lambda: qgen.quantize(X.numpy(), "fp8_token")),
    (TypeError, "x must be a dense tensor", lambda: qgen.quantize(X.to_sparse(), "fp8_token")),
    (TypeError, "x must be bfloat16, float16 or float32", lambda: qgen.quantize(X.double(), "fp8_token")),
    (TypeError, "scheme must be a name", lambda: qgen.quantize(X, {"fp8_token": 1})),
    (ValueError, "did you mean .?fp8_token", lambda: qgen.quantize(X, "fp8_tokn")),
    (ValueError, "decode-only", lambda: qgen.quantize(X, "longlive_nvfp4")),
    (ValueError, "scale_layout must be one of", lambda: qgen.quantize(X, "fp8_token", scale_layout="tma")),
    (ValueError, "needs e8m0", lambda: qgen.quantize(X, "fp8_token", scale_layout="packed_ue8m0")),
    (ValueError, "needs one-byte", lambda: qgen.quantize(X, "fp8_token", scale_layout="swizzled_128x4")),
    (
        ValueError,
        "no field that is stored",
        lambda: qgen.quantize(X, "gguf_q4_0", scale_layout="tma_aligned"),
    ),
    (ValueError, "backend must be one of", lambda: qgen.quantize(X, "fp8_token", backend="hip")),
    (ValueError, "arch must be", lambda: qgen.quantize(X, "fp8_token", arch="h100")),
    (TypeError, "no input or field sclae", lambda: qgen.quantize(X, "fp8_token", sclae=1.0)),
    (ValueError, "scale cannot be given", lambda: qgen.quantize(X, "gguf_q4_0", scale=1.0)),
    (TypeError, "scale must be a number or a tensor", lambda: qgen.quantize(X, "fp8_token", scale="1")),
    (ValueError, r"scale is per row.*\[4, 1\]", lambda: qgen.quantize(X, "fp8_token", scale=torch.ones(3))),
    (
        ValueError,
        "scale is on meta",
        lambda: qgen.quantize(X, "fp8_token", scale=torch.ones(4, device="meta")),
    ),
    (TypeError, "out must be a QuantizedTensor", lambda: qgen.quantize(X, "fp8_token", out=X)),
    (ValueError, "out holds fp8_group128", lambda: qgen.quantize(X, "fp8_token", out=Q)),
    (ValueError, "out must have shape", lambda: qgen.quantize(X.repeat(2, 1), "fp8_group128", out=Q)),
    (
        ValueError,
        "out has scale_layout",
        lambda: qgen.quantize(X, Q.scheme, scale_layout="tma_aligned", out=Q),
    ),
    (
        ValueError,
        "out.scale has elements",
        lambda: qgen.quantize(X, Q.scheme, out=wrap(scale=Q.scale[:1].expand(4, 2))),
    ),
    (TypeError, "q must be a QuantizedTensor", lambda: qgen.dequantize(X)),
    (TypeError, "dtype must be bfloat16", lambda: qgen.dequantize(Q, torch.int8)),
    (TypeError, "out has dtype", lambda: qgen.dequantize(Q, torch.float16, out=X.clone())),
    (ValueError, "out must have shape", lambda: qgen.dequantize(Q, out=X.T.clone())),
    (TypeError, "scale is missing", lambda: wrap(scale=None)),
    (TypeError, "unexpected tensor zero_point", lambda: wrap(zero_point=Q.scale)),
    (TypeError, "codes must have dtype", lambda: wrap(codes=X)),
    (TypeError, "scale must have dtype", lambda: wrap(scale=Q.scale.half())),
    (ValueError, "codes must have shape", lambda: wrap(shape=(4, 512))),
    (ValueError, "scale must have shape", lambda: wrap(scale=Q.scale.T)),
    (ValueError, "scale is on meta", lambda: wrap(scale=Q.scale.to("meta"))),
    (ValueError, "shape must not be negative", lambda: wrap(shape=(-4, 256))),
]


@pytest.mark.parametrize(("kind", "message", "call"), BAD, ids=[message for _, message, _ in BAD])
def test_bad_arguments_are_named(kind, message, call):
    with pytest.raises(kind, match=f"(?is){message}"):
        call()


@pytest.mark.parametrize("scale", [0.5, torch.tensor(0.5), torch.tensor([0.5]).half(), torch.full((4,), 0.5)])
def test_a_static_scale_takes_many_forms(scale):
    q = qgen.quantize(X, "fp8_token", scale=scale, scale_ub=None)
    assert_same_bytes(q.codes, (X * 2).to(torch.float8_e4m3fn))
    assert q.scale.tolist() == [[0.5]] * 4


def test_a_stored_scale_can_be_given_back():
    q = qgen.quantize(X, "mxfp4")
    for scale in (q.scale, q.scale.view(torch.uint8), q.scale.float()):
        assert_same_parts(qgen.quantize(X, "mxfp4", scale=scale), q)


def test_the_upper_bound_bounds_amax():
    assert (qgen.quantize(X, "fp8_token", scale_ub=0.875).scale == 2.0**-9).all()


def test_the_codes_dtype_picks_the_branch():
    q = qgen.quantize(X, "fp8_token", arch="gfx942")
    wrapped = qgen.QuantizedTensor("fp8_token", X.shape, **q.parts)
    assert torch.equal(qgen.dequantize(wrapped), q.codes.float() * q.scale)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda q: pickle.loads(pickle.dumps(q))])
def test_quantized_tensors_copy(clone):
    q = qgen.quantize(X, "int8_group(size=48)")
    assert_same_bytes(qgen.dequantize(clone(q)), qgen.dequantize(q))
