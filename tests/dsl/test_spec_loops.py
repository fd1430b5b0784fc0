"""Loops, rotations and codebooks as text: YAML, errors, and older specs that use their words as names."""

import pytest
import torch

import qgen
from tests.kernels.features import SPEC
from tests.support import assert_same_bytes, assert_same_parts, normal

BASE = "scheme s { dtype = int4; granularity = group(32); "
WORDS = "transform hadamard stochastic repeat carry then range index peak_index sign pow log2 codebook seed"


def test_yaml_says_the_same(tmp_path):
    (path := tmp_path / "s.yaml").write_text("""
refitted:
  dtype: int4
  granularity: group(32)
  transform: none
  repeat:
    times: 5
    let: {level: int4(x / step)}
    carry:
      step: max(amax, 1e-6) / 7 then max(sum(x * level) / max(sum(level * level), 1), 1e-7)
  scale_rule: step
""")
    x = normal(4, 64)
    assert_same_parts(qgen.quantize(x, qgen.load_spec(path)["refitted"]), qgen.quantize(x, SPEC["refitted"]))


@pytest.mark.parametrize("word", WORDS.split())
def test_a_new_word_is_still_a_name(word):
    x = normal(2, 32)
    expected = qgen.dequantize(qgen.quantize(x, qgen.parse_spec(BASE + "scale_rule = amax / 7 }")["s"]))
    for text in (
        f"{BASE} let {word} = amax; scale_rule = {word} / 7 }}",
        f"{BASE} input {word}: f32 = 7; scale_rule = amax / {word} }}",
        f"{BASE} store {word}: f32 = amax / 7; encode = x / {word}; decode = code * {word} }}",
        f"rule {word}(v) = v / 7\n{BASE} scale_rule = {word}(amax) }}",
        f"format {word} = int(4)\n{BASE.replace('int4', word)} scale_rule = amax / 7 }}",
    ):
        assert_same_bytes(qgen.dequantize(qgen.quantize(x, qgen.parse_spec(text)["s"])), expected)


def test_a_child_of_a_type_that_only_decoded():
    text = "scheme s extends gguf_iq4_nl { store scale: f16 = amax / 127 }"
    x = normal(2, 32)
    expected = (x.abs().amax(1).float() / 127).half()
    assert_same_bytes(
        qgen.quantize(x, qgen.parse_spec(text)["s"]).codes[:, :2].view(torch.half)[:, 0], expected
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("transform = hadamard(24); scale_rule = absmax", "power of two"),
        ("transform = hadamard(16, signs=(1, -1)); scale_rule = absmax", "16"),
        ("choose t in range(2, 1, 0.1) by t; scale_rule = t", "range"),
        ("choose t in range(0, 1, 1e-9) by t; scale_rule = t", "1,?024"),
        ("repeat 1000000 { carry s = 1 then s }; scale_rule = s", "1,?024"),
        ("scale_rule = f16(amax, stochastic)", "element"),
        ("codebook b: f16 per row; scale_rule = amax", "uint"),
    ],
)
def test_errors(text, words):
    with pytest.raises(qgen.SpecError, match=words):
        qgen.parse_spec(f"{BASE}{text} }}")
