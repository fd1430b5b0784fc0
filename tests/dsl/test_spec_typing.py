"""Specs as people type them: commas in numbers, comments in long values, and comments in a code page."""

import pytest

from qgen.dsl.library import load
from tests.dsl.support import model, refusal, spec

YAML = "s:\n  dtype: int8\n  granularity: group(4)\n"
RULES = "rule loose(v, low, gain=1) = max(v, low) * gain\nrule between(v, a, b) = clamp(v, a, b)\n"


def assert_blames(number, text, yaml=False):
    error = refusal(text, yaml)
    assert error.message.startswith(f"{number} has a decimal comma or a thousands separator")
    assert text[error.at.start : error.at.end] == number


@pytest.mark.parametrize(
    ("value", "number"),
    [
        ("max(amax, 0,001)", "0,001"),
        ("max(amax,0,001)", "0,001"),
        ("min(amax, 1,000)", "1,000"),
        ("min(amax, 1,000.5)", "1,000.5"),
        ("min(amax, 1.000,5)", "1.000,5"),
        ("min(amax,65,504)", "65,504"),
        ("min(amax, 1,234,567)", "1,234,567"),
        ("max(amax, 0,5)", "0,5"),
        ("max(-0,5, amax)", "0,5"),
        ("max(amax, 1,5e-3)", "1,5e-3"),
        ("min(amax * 1,5, 448)", "1,5"),
        ("clamp(amax, 0,001)", "0,001"),
        ("clamp(amax, 0,5, 6)", "0,5"),
        ("sqrt(amax * 1,5)", "1,5"),
        ("f16(amax * 1,05)", "1,05"),
        ("amax / 127,5", "127,5"),
    ],
)
def test_a_comma_in_a_number_is_named(value, number):
    assert_blames(number, spec(f"scale_rule = {value}"))
    for written in (value, f'"{value}"', f">\n    {value}"):
        assert_blames(number, f"{YAML}  scale_rule: {written}\n", yaml=True)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("format t = table(0, 0,5, 1)", "0,5"),
        (spec("choose k in (1, 0,75) by sum(error * error)\nscale_rule = amax * k"), "0,75"),
        (spec("scale_rule = absmax", granularity="block(1,024)"), "1,024"),
        (spec("scale_rule = absmax", granularity="group(2,500)"), "2,500"),
        (RULES + spec("scale_rule = loose(amax, 0,5)"), "0,5"),
        ("scheme s extends fp8_group(size=1,280) {}", "1,280"),
        ("scheme p(a, b, c=1) extends int8_token {}\nscheme s extends p(2, 0,5) {}", "0,5"),
        ("rule r(a=0,5) = a", "0,5"),
    ],
)
def test_every_list_of_the_language(text, number):
    assert_blames(number, text)


@pytest.mark.parametrize(
    "text",
    [
        "formats: {t: [0, 0,75, 1]}",
        "s: {extends: int8_token, parameters: {clip: 0,75}}",
        YAML + "  choose:\n    k: {in: [1, 0,75], by: sum(error)}",
        YAML + "  input:\n    k: {default: 0,75, per: tensor}",
    ],
)
def test_every_list_of_yaml(text):
    assert_blames("0,75", text, yaml=True)


@pytest.mark.parametrize(
    "text",
    [
        spec("scale_rule = max(amax,0,1)"),
        spec("scale_rule = max(amax, 1e-5,1)"),
        spec("scale_rule = max(amax, 0.5,1)"),
        spec("scale_rule = clamp(amax, 1,255)", "float(4,3, nan)", "block(1,128)"),
        spec("scale_rule = absmax", "table(-1,0,1,100)"),
        spec("scale_rule = absmax", "table(-2,-1, 0,1)"),
        spec("scale_rule = absmax", "table(0,1,2,3,4,5,\n6,7)", "group(8)"),
        spec("choose k in (4,6) by sum(error * error)\nscale_rule = amax / k"),
        RULES + spec("scale_rule = between(amax, 1,5)"),
    ],
)
def test_commas_that_separate_need_no_space(text):
    assert model(text) == model(text.replace(",", ", "))


@pytest.mark.parametrize(
    "value",
    [
        '>\n    amax  # the largest\n    / 7  # it\'s "seven"\n    + 1',
        ">-  # a header\n    # first\n    amax\n\n    / 7 # a\n      + 1",
        "&anchor >2\n    amax # a\n    / 7 + 1",
        "|\n    amax # a\n    / 7 + 1",
        '"amax # the \\"largest\\"\n    / 7 # b\n    + 1 # c"',
        '"amax # a\\n / 7 # b \\\n    + 1"',
        "!!str 'amax # it''s\n    / 7\n    + 1'  # outside",
        "amax# a\n    / 7 + 1",
    ],
)
def test_a_comment_in_a_yaml_value_ends_with_its_line(value):
    assert model(f"{YAML}  scale_rule: {value}\n", yaml=True) == model(spec("scale_rule = amax / 7 + 1"))


@pytest.mark.parametrize(
    ("comment", "encoding"), [("größe … 5 €", "cp1252"), ("масштаб", "cp1251"), ("ひとつの表", "cp932")]
)
def test_a_comment_in_a_code_page(tmp_path, comment, encoding):
    texts = {
        "a.qg": f"# {comment}\n" + spec(f"scale_rule = amax # {comment}"),
        "a.yaml": f"# {comment}\n{YAML}  scale_rule: >\n    # {comment}\n    amax\n",
    }
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.encode(encoding))
        assert load(tmp_path / name).scheme("s") == model(spec("scale_rule = amax"))
