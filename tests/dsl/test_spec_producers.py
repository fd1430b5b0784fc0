"""Producers in specs, and records with raw bytes."""

import pytest

from qgen.dsl.errors import SpecError
from qgen.dsl.ir.levels import COLUMN, ELEMENT, TENSOR
from qgen.dsl.library import loads
from qgen.dsl.lower.scheme import lower


def test_yaml_and_the_dsl_agree_and_unread_inputs_are_dropped():
    text = """producer p {
        "Scaled"
        input weight: f32 per column
        input eps: f32 = 0.5
        input unread: f32
        value = scaled * weight
        let scaled = total * rsqrt(mean(total * total) + eps)
        let total = x + residual
        new_residual = total
    }"""
    yaml = """
producers:
  p:
    description: Scaled
    input: {weight: f32 per column, eps: {default: 0.5}, unread: f32}
    let:
      total: x + residual
      scaled: total * rsqrt(mean(total * total) + eps)
    new_residual: total
    value: scaled * weight
"""
    found = loads(text).producer("p")
    assert found == loads(yaml, yaml=True).producer("p")
    assert [(each.name, each.level, each.default) for each in found.inputs] == [
        ("x", ELEMENT, None), ("residual", ELEMENT, None), ("weight", COLUMN, None), ("eps", TENSOR, 0.5)
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("body", "words", "column"),
    [
        ("let a = x", "has no value", 10),
        ("valeu = x", "unknown key 'valeu'", 14),
        ("value = x * gate", "in one way", 22),
        ("value = 1", "in one way", 22),
        ("value = x * wieght; input weight: f32", "unknown name 'wieght'", 26),
        ("value = x / amax", "unknown name 'amax'", 26),
        ("value = sigmod(x)", "unknown function 'sigmod'", 22),
        ("value = exp(x, 2)", "wrong arguments", 22),
        ("value = x * sum(2)", "nothing to reduce", 30),
        ("value = x > 0", "true or false", 22),
        ("let a = b; let b = a; value = x", "depends on itself", None),
        ("input w: f32 per group(8); value = x", "cannot be per group", 20),
        ("input w: bf16; value = x", "always f32", 23),
        ("input up: f32; value = x", "reserved", 20),
        ("input out: f32; value = x", "reserved", 20),
        ("let a per row = 1; value = x", "has no level", 18),
        ("store s: f32 = 1; value = x", "does not belong", 20),
        ("value = x; value = x", "value", 25),
    ],
)
def test_errors(body, words, column):
    with pytest.raises(SpecError, match=words) as caught:
        loads(f"producer p {{ {body} }}")
    assert caught.value.line == 1 and column in (None, caught.value.column) and caught.value.hint


def test_a_scheme_and_a_producer_cannot_share_a_name():
    with pytest.raises(SpecError, match="the name p"):
        loads("producer p { value = x }\nscheme p extends fp8_token {}")


def test_a_scheme_cannot_use_the_approximate_functions():
    with pytest.raises(SpecError, match="unknown function 'exp'"):
        loads("scheme s extends fp8_token { scale_rule = exp(amax) }")


def test_raw_bytes_come_last():
    found = lower(loads("scheme s extends int8_group(32) { record = codes, scale, raw(6) }").scheme("s"))
    assert (found.branches[0].record.size, found.branches[0].record.raw) == (42, 6)
    assert lower(loads(found.text).scheme("s")).branches == found.branches
    with pytest.raises(SpecError, match="nothing can follow"):
        loads("scheme s extends int8_group(32) { record = codes, raw(6), scale }")
