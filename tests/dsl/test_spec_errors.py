"""What a bad spec is told, and where."""

import pickle
import re

import pytest

from qgen.dsl.errors import SpecError
from qgen.dsl.library import builtins, load
from tests.dsl.support import RULE, SHORT_IN_YAML, refusal, spec


def assert_refused(marked, message, hint, yaml=False):
    """The error must point where `marked` has a §."""
    error, before = refusal(marked.replace("§", ""), yaml), marked[: marked.index("§")].split("\n")
    assert message in error.message
    assert hint in error.hint
    assert (error.line, error.column) == (len(before), len(before[-1]) + 1)


def test_the_whole_message():
    error = refusal(SHORT_IN_YAML.replace("448.0", "480"), yaml=True)
    assert isinstance(error, ValueError)
    assert (error.file, error.line, error.column) == ("my.yaml", 4, 12)
    assert str(error) == (
        "my.yaml:4:12: qmax 480 is beyond e4m3fn, whose largest finite value is 448\n"
        "      fp8_max: 480\n"
        "               ^^^ use 448 or less, or leave it out to take the format's own"
    )
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


@pytest.mark.parametrize(
    ("body", "message", "hint"),
    [
        ("scale_rule = amax /§\n", "unexpected end of line", "expected a value"),
        ("scale_rule = amax §qmax", "unexpected 'qmax'", "the end of the line"),
        ("scale_rule = amax §\u2212 1", "minus sign", "ASCII"),
        ("scale_rule = 2 §^ 3", "unexpected character", "**"),
        ("scale_rule = max§(amax, 1\nencode = x", "never closed", ")"),
        ("§scale_rul = amax", "unknown key", "did you mean scale_rule?"),
        ("scale_rule = §absmx", "unknown name 'absmx'", "did you mean absmax?"),
        ("scale_rule = §sqr(amax)", "unknown function", "did you mean sqrt?"),
        ("scale_rule = e8m0(amax, §upp)", "unknown rounding mode", "did you mean up?"),
        ("scale_rule = §clamp(amax, 1)", "wrong arguments", "clamp(v, low, high)"),
        ("scale_rule = §1e39", "beyond fp32", "inf"),
        ("scale_rule = §amax ** 2", "only constants", "v * v"),
        ("scale_rule = §amax % 2", "only for sizes", "floor"),
        ("scale_rule = §amax > 2", "not a number", "where"),
        ("scale_rule = where(§amax, 1, 2)", "not a condition", "compare"),
        ("scale_rule = 2 * §bf16", "is a format", "bf16(v)"),
        ("scale_rule = 2 * §mse", "holds statements", "scale_rule"),
        ("scale_rule = §abs(x) / 2", "one per element", "amax(v)"),
        ("scale_rule = sum(§amax)", "nothing to reduce", "per"),
        ("qmax = 100\n§fp8_max = 100", "qmax is given twice", "line 3"),
        (RULE + "qmax = §3.5", "not a value of int8", "the nearest is 4"),
        (RULE + "qmin = §-200", "whose lowest finite value is -128", "-128 or more"),
        (RULE + "qmax = 3; qmin = §3", "not below", "widen"),
        (RULE + "qmax = §amax", "must be a constant", "numbers"),
        (RULE + "store §scale: f16 = amax", "both define scale", "scale_format"),
        (RULE + "store §out: f32 = 1", "reserved", "another name"),
        (RULE + "input §lambda: f32", "Python keyword", "another name"),
        (RULE + "let §amax = 1", "built-in value", "another name"),
        (RULE + "let §_a = 1", "cannot be a name", "letter"),
        (RULE + "input a: §f16", "always f32", "round"),
        (RULE + "store §a: f16", "a has no value", "decode-only"),
        (RULE + "let §a = b\nlet b = a", "a -> b -> a", "break"),
        ("§scale_rule = max(abs(error))", "scale -> decode", "choice"),
        (RULE + "decode = code * §amax", "decode cannot use amax", "stored fields"),
        (RULE + "let a = §x\ndecode = code * a", "decode cannot use x", "stored fields"),
        (RULE + "decode = §input_dtype(code)", "decode cannot use input_dtype", "stored fields"),
        (RULE + "let §a per group(6) = 1", "whole blocks", "finest"),
        (RULE + "let a per matrix = 1; let §b per head = 1", "straddles matrix", "within"),
        (RULE + "let a per §rows = 1", "unknown level", "did you mean row?"),
        (RULE + "on §hopper {}", "not an architecture", "sm90"),
        (RULE + "on §sm90 { store more: f32 = 1 }", "differ from the default's", "cannot add"),
        (RULE + "on sm90 if §qmax > 1 {}", "only test the dtype", "dtype =="),
        (RULE + "choose a in §(1) by amax", "two candidates", "(6, 4)"),
        (RULE + "choose a in §(1, int4) by amax", "mix formats and numbers", "two choices"),
        (RULE + "choose a in (1, 2) by §error", "one per element", "sum(v)"),
        (RULE + "choose a in (1, 2) by a; decode = code * §a", "not stored", "store picked"),
        (RULE + "choose a in (1, 2.5) by a; store §b: int4 = a; decode = a", "cannot hold 2.5", "wider"),
        ("choose §a in (1, 2) by scale; store scale: f32 per row = sum(a)", "judges a choice", "per row"),
    ],
)
def test_bad_statements(body, message, hint):
    assert_refused(spec(body), message, hint)


@pytest.mark.parametrize(
    ("dtype", "message"),
    [
        ("§e4m4", "unknown format"),
        ("§f16", "f16 has 16 bits"),
        ("§int3", "4 codes of 3 bits do not fill whole bytes"),
        ("§int(bits=24)", "too wide"),
        ("§float(8, 10, ieee)", "19 bits"),
        ("§float(exponent=4)", "needs mantissa"),
        ("float(4, 3, §special=nan)", "unknown argument"),
        ("§float(4, 0, ieee)", "specials=ieee needs"),
        ("§float(4, 3, fnuz, signed=false)", "no -0"),
        ("§float(4, 3, zero=false)", "cannot have a mantissa"),
        ("§float(8, 0, signed=false)", "beyond fp32"),
        ("§float(4, 3, bias=128)", "below fp32's"),
        ("§float(1, 0, nan)", "single magnitude"),
        ("table(0, §inf)", "cannot hold inf"),
        ("§table(1, 1)", "two different entries"),
        (f"§table({', '.join(map(str, range(257)))})", "the limit is 256"),
        ("§a; choose a in (int4, int8) by sum(abs(error))", "int4 has 4 bits and int8 has 8"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_formats(dtype, message):
    assert_refused(spec(RULE, dtype), message, "")


@pytest.mark.parametrize(
    ("text", "message", "hint"),
    [
        ("§", "empty", "declare"),
        ("scheme §s { dtype = int8; granularity = row }", "no scale_rule", "absmax"),
        ("scheme §s { dtype = int8 }", "no granularity", "group(128)"),
        ("scheme s §{ dtype = int8\n", "never closed", "}"),
        ("scheme s extends §fp8_tokn {}", "unknown scheme", "did you mean fp8_token?"),
        ("scheme s extends fp8_group(§sise=4) {}", "unknown argument", "did you mean size?"),
        ("scheme s extends fp8_group(§0) {}", "size cannot be 0", "1 to"),
        ("scheme s extends t {}\nscheme t extends §s {}", "extends itself", "another"),
        ("scheme s extends nf4 {}\nscheme §s extends nf4 {}", "given twice", "line 1"),
        ("scheme s extends nf4 { let §size = 1 }", "already a parameter", "another name"),
        ("scheme §s extends nf4 { scale_rule = even }", "no mantissa_bits (in mx.qg:", "another rule"),
        ("rule r { on §sm90 {} }", "does not belong", "scheme"),
    ],
)
def test_bad_declarations(text, message, hint):
    assert_refused(text, message, hint)


@pytest.mark.parametrize(
    ("text", "message", "hint"),
    [
        (SHORT_IN_YAML + "  §dtype: int8", "given twice", "line 3"),
        (SHORT_IN_YAML + "  §qmax: 448", "given twice", "line 4"),
        (SHORT_IN_YAML + "  §descripton: a", "unknown key", "did you mean description?"),
        (SHORT_IN_YAML + "  encode: 'x / §scal'", "unknown name", "did you mean scale?"),
        (SHORT_IN_YAML + "  encode: >-\n    x\n    / §scal\n", "unknown name", "did you mean scale?"),
        (SHORT_IN_YAML + "  encode: x /§", "unexpected end", "a value"),
        (SHORT_IN_YAML + "  encode:§", "missing", "remove the key"),
        (SHORT_IN_YAML + "  encode: §{a: b}", "single value", "text"),
        (SHORT_IN_YAML + "  store: {§a: {value: 1}}", "lacks the key 'format'", "add"),
        (SHORT_IN_YAML + "  let: {a: {value: 1, §pre: row}}", "unknown key", "did you mean per?"),
        (SHORT_IN_YAML + " §encode: x", "not valid YAML", "indentation"),
        (SHORT_IN_YAML.replace("s:", "§my-fp8:"), "cannot be a name", "letters"),
        ("s:\n\tdtype: int8\n  granularity§: row", "not valid YAML", "both tabs and spaces"),
        ("§dtype: int8\ngranularity: row", "not a scheme", "name"),
        ("§- a\n- b", "must be a mapping", "key: value"),
        ("s: &a {scale_rule: §*a}", "its own anchor", "extends"),
        ("s: §\x07", "unexpected character", "remove"),
    ],
)
def test_bad_yaml(text, message, hint):
    assert_refused(text, message, hint, yaml=True)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("fp8_group182", "did you mean fp8_group128?"),
        ("fp8", "needs the parameter level"),
        ("fp8_group(size=1.5)", "whole number"),
        ("mxfp8(rule=rciel)", "did you mean rceil?"),
        ("fp8_token(format=f32)", "32 bits"),
        ("fp8_group(size=", "never closed"),
        ("1 + 1", "expected a scheme's name"),
        ("", "expected a value"),
    ],
)
def test_bad_references(reference, message):
    with pytest.raises(SpecError, match=re.escape(message)):
        builtins().scheme(reference)


def test_bad_files(tmp_path):
    (tmp_path / "latin.qg").write_bytes(b'\nscheme s { "gr\xf6\xdfe" }\n')
    (tmp_path / "latin.yaml").write_bytes(b"s:\n  description: gr\xf6\xdfe\n")
    (tmp_path / "unmarked.qg").write_bytes("# a\nscheme s {}".encode("utf-16-le"))
    (tmp_path / "wide.yaml").write_bytes("s: {}".encode("utf-32"))
    (tmp_path / "cut.qg").write_bytes("scheme s {}\uff01".encode("utf-16")[:-1])
    for name, message in [
        ("latin.qg", ":2:15: this is not UTF-8"),
        ("latin.yaml", ":2:18: this is not UTF-8"),
        *((name, "this is not UTF-8") for name in ("unmarked.qg", "wide.yaml", "cut.qg")),
        ("no.qg", "cannot read"),
        ("a.txt", ".yml"),
    ]:
        with pytest.raises(SpecError, match=message):
            load(tmp_path / name)
