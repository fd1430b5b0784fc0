"""Both front ends, the ways that people save and spell specs, and the printer."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from qgen.dsl.library import builtins, load, loads
from qgen.dsl.lower.scheme import lower
from qgen.dsl.sema.printer import to_text
from tests.dsl.support import EVERYTHING, EVERYTHING_IN_YAML, SHORT_IN_YAML, model, spec

SHORT = spec("fp8_max = 448; scale_rule = absmax", "e4m3fn", "group(64)")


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
    assert names == [
        "my_fp8",
        "my_int3",
        "roomy_fp8",
        "int_or_float",
        "refitted",
        "my_q5",
        "my_fp4",
        "my_lut",
    ]
