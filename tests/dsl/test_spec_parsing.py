"""Both front ends, the ways that people save and spell specs, and the printer."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from qgen.dsl.library import builtins, load, loads
from qgen.dsl.lower import lower
from qgen.dsl.printer import to_text
from tests.dsl.support import model, spec

EVERYTHING = """
format fp5  = float(exponent=2, mantissa=2, specials=none)
format lut5 = table(-4, -3, -2, -1.5, -1, -0.5, -1 / 3, -0.1, -0.0, 0.1, 1 / 3, 0.5, 1, 1.5, 2, 3, 4)

rule floored(v, least = 1e-10) = max(v, least)
rule nested {
    store outer: f16 per group(64) = floored(amax) / 16
    store scale: uint4 = ceil(amax / qmax / outer)
}

scheme base(size = 16, level) {
    granularity = group(size)
    input bias: f32 per level = 0
}

scheme s(gain = 2) extends base(size=32, level=row) {
    "Größe: a \\"quoted\\" word"    # a comment
    choose kind in (fp5, lut5) by sum(abs(error))
    dtype = kind
    scale_rule = nested
    let step = scale * outer
    let shifted = (x - bias) * gain
    store picked: uint4 = kind
    encode = shifted / step
    decode = code * step / gain
    record per group(64) = outer, scale, picked,
        codes(bits=0..3, order=halves(32)), pad(1), codes(bits=4, at=296 + i)
    on gfx942, gfx950 { let step = scale * outer * 2 }
}
"""

EVERYTHING_IN_YAML = """
formats:
  fp5: float(exponent=2, mantissa=2, specials=none)
  lut5: [-4, -3, -2, -1.5, -1, -0.5, -1 / 3, -0.1, -0.0, 0.1, 1 / 3, 0.5, 1, 1.5, 2, 3, 4]
rules:
  floored(v, least = 1e-10): max(v, least)
  nested:
    store:
      outer: {format: f16, per: group(64), value: floored(amax) / 16}
      scale: uint4 = ceil(amax / qmax / outer)
schemes:
  base:
    parameters: {size: 16, level: }
    granularity: group(size)
    input:
      bias: {per: level, default: 0}
s:
  description: 'Größe: a "quoted" word'
  parameters: {gain: 2.0}
  extends: base(size=32, level=per_token)
  dtype: kind
  let:
    shifted: (x - bias) * gain
    step: scale * outer
  choose:
    kind: {in: [fp5, lut5], by: sum(abs(error))}
  scale_rule: nested
  store: {picked: uint4 = kind}
  encode: shifted / step
  decode: |
    code * step  # a comment
      / gain
  record:
    per: group(64)
    items:
      - outer, scale, picked
      - codes(bits=0..3, order=halves(32))
      - pad(1)
      - codes(bits=4, at=296 + i)
  on:
    gfx950, gfx942:
      let: {step: scale * outer * 2}
"""

SHORT = spec("fp8_max = 448; scale_rule = absmax", "e4m3fn", "group(64)")
SHORT_IN_YAML = "s:\n  granularity: group(64)\n  dtype: e4m3fn\n  fp8_max: 448.0\n  scale_rule: absmax\n"


@pytest.mark.parametrize(("text", "yaml"), [(EVERYTHING, EVERYTHING_IN_YAML), (SHORT, SHORT_IN_YAML)])
def test_yaml_gives_the_same_model(text, yaml):
    assert model(yaml, yaml=True) == model(text)
    assert lower(model(yaml, yaml=True)) == lower(model(text))


def test_yaml_anchors_and_merges():
    library = loads(SHORT_IN_YAML.replace("s:", "a: &a") + "s: {<<: *a, dtype: e5m2}\n", yaml=True)
    assert library.scheme("s") == model(SHORT.replace("e4m3fn", "e5m2"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.qg", EVERYTHING), ("a.YML", EVERYTHING_IN_YAML)], ids=["qg", "yml"]
)
def test_files_as_editors_save_them(tmp_path, encoding, name, text):
    path = tmp_path / name
    path.write_bytes(("\ufeff" + text).replace("  ", "\t").replace("\n", "\r\n").encode(encoding))
    assert load(path).scheme("s") == model(EVERYTHING)


@pytest.mark.parametrize(
    "spelling", ["e4m3", "E4M3FN", "torch.float8_e4m3fn", "fp8_e4m3", "float(4, 3, nan)"]
)
def test_spellings_of_a_format(spelling):
    assert model(SHORT.replace("e4m3fn", spelling)) == model(SHORT)


@pytest.mark.parametrize("rule", ["scale_rule = {\n%s\n}", "scale_rule { %s }", "%s"])
def test_inline_rules(rule):
    inline = rule % "store scale: f32 = max(amax, 1e-10) / qmax"
    assert model(SHORT.replace("scale_rule = absmax", inline)) == model(SHORT)


def test_keywords_are_names_where_a_statement_cannot_start():
    text = "scheme s(rule = absmax, format = int8, order = 4, per_row = row)\n{ dtype = format\n"
    text += "granularity = group(order); scale_rule = rule }"
    assert model(text) == model(spec("scale_rule = absmax"))


@pytest.mark.parametrize("name", builtins().names)
def test_a_printed_builtin_parses_to_the_same_model(name):
    scheme = builtins().scheme(name)
    again = model(to_text(scheme), name)
    assert again == scheme
    assert lower(again) == lower(scheme)
    assert scheme.description


@pytest.mark.parametrize(
    "text",
    [
        EVERYTHING,
        spec("scale_rule = amax - (lo - hi) / (2 / 3) - -(-2) ** -2 ** 2 * (2 ** 3) ** 2"),
        spec("scale_rule = where(not (lo < 0 or hi > 1) and (not lo == hi), e8m0(amax, up), 1)"),
        spec("let f16 = amax; let int8 = half(f16); store scale: half = int8", dtype="int(8)"),
        spec("let a = table(1, 2)(amax); scale_rule = table(1, 3)(a)"),
        spec("let late = b; store a: f32 = z + late; store b: f32 = amax; let z = 1; scale_rule = a"),
        "format e4m3fn = int(8)\nscheme s extends fp8_token { scale_format = e4m3fn }",
        spec("scale_rule = amax").replace("{", r'{ "*/ \"\"\" {{ x }} \\ \n \u2028 😀"'),
    ],
    ids=range(8),
)
def test_printing_keeps_the_meaning(text):
    printed = to_text(model(text))
    assert model(printed) == model(text)
    assert to_text(model(printed)) == printed


def test_reference_names_only_what_differs():
    def name(reference):
        return lower(builtins().scheme(reference)).name

    assert name("fp8_group128(size=128.0, format=E4M3)") == "fp8_group128"
    assert name("fp8_group128(format=fp8_e5m2, size = 64)") == "fp8_group128(size=64, format=e5m2)"
    assert name("fp8(token)") == "fp8(level=row)"
    assert name("mxfp8(rceil)") == "mxfp8(rule=rceil)"


def test_names_are_those_that_need_no_arguments():
    assert loads(EVERYTHING + "scheme t extends base { dtype = int8 }\nscheme a extends s {}").names == (
        "s",
        "a",
    )


def test_shadowing_does_not_reach_into_the_builtins():
    library = loads("rule absmax = amax\nscheme int8_token extends int8_token { qmax = 100 }")
    assert library.scheme("int8_tensor") == builtins().scheme("int8_tensor")
    assert "max(amax, 1e-10) / qmax" in to_text(library.scheme("int8_token"))
    assert "qmax = 100" in to_text(library.scheme("int8_token"))


def test_errors_import_without_the_parsers():
    check = "import sys, qgen.dsl.errors; sys.exit(bool({'lark', 'yaml'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check], cwd=Path(__file__).parents[2]).returncode == 0


def test_the_examples_in_the_reference_load():
    page = (Path(__file__).parents[2] / "docs" / "language.md").read_text("utf-8")
    examples = re.findall(r"```(qg|yaml)\n(.*?)```", page, re.DOTALL)
    names = [name for language, text in examples for name in loads(text, yaml=language == "yaml").names]
    assert names == ["my_fp8", "my_int3", "roomy_fp8", "int_or_float", "my_q5", "my_fp4", "my_lut"]
