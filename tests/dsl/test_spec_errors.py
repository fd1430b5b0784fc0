"""What a bad spec is told, and where."""

import pickle
import random
import re
import time

import pytest

from qgen.dsl.errors import SpecError
from qgen.dsl.library import builtins, load, loads
from qgen.dsl.printer import to_text
from tests.dsl.support import refusal, spec
from tests.dsl.test_spec_parsing import EVERYTHING, EVERYTHING_IN_YAML, SHORT_IN_YAML

RULE = "scale_rule = absmax\n"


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
    (tmp_path / "latin.qg").write_bytes(b"\n# gr\xf6\xdfe\n")
    for name, message in [
        ("latin.qg", ":2:5: this is not UTF-8"),
        ("no.qg", "cannot read"),
        ("a.txt", ".yml"),
    ]:
        with pytest.raises(SpecError, match=message):
            load(tmp_path / name)


def lines(template, count):
    return "".join(template.format(n=n, next=n + 1) + "\n" for n in range(count))


RUNAWAYS = {
    "long file": "#" * (2**20 + 1),
    "long name": spec(f"let {'a' * 65} = 1"),
    "long sum": spec("scale_rule = amax" + " + 1" * 2000),
    "endless sum": spec("scale_rule = amax" + "+1" * 400_000),
    "deep parentheses": spec(f"scale_rule = {'(' * 400_000}amax{')' * 400_000}"),
    "deep calls": spec(f"scale_rule = {'abs(' * 2000}amax{')' * 2000}"),
    "deep blocks": spec("scale_rule { " * 2000 + "}" * 2000),
    "doubling rules": lines("rule r{n} = r{next} + r{next}", 40) + "rule r40 = 1\n" + spec("scale_rule = r0"),
    "doubling arguments": "rule d(v) = v + v\n" + spec(f"scale_rule = {'d(' * 40}amax{')' * 40}"),
    "rule uses itself": "rule r = 1 + r\n" + spec("scale_rule = r"),
    "block rule uses itself": "rule r { scale_rule = r }\n" + spec("scale_rule = r"),
    "format uses itself": "format a = b\nformat b = table(0, a(1))",
    "many parents": lines("scheme s{n} extends s{next} {{}}", 100) + "scheme s100 extends nf4 {}",
    "many choices": spec(RULE + lines("choose c{n} in (1, 2) by c{n}", 9)),
    "large trials": spec(
        lines("choose c{n} in (1, 2) by sum(error)", 8)
        + lines("let v{n} = v{next} * c0 * c1 * c2 * c3 * c4 * c5 * c6 * c7", 500)
        + "let v500 = amax; scale_rule = v0"
    ),
    "many architectures": spec(RULE + lines("on sm1{n} {{}}", 17)),
    "wide record": spec(RULE + "record per group(8192) = codes"),
    "distant codes": spec(RULE + "record = codes(at=i * 2 ** 40)"),
    "deep.yaml": "s: " + "[" * 5000,
    "aliases.yaml": "a0: &a0 [1, 1]\n" + lines("a{next}: &a{next} [*a{n}, *a{n}]", 30),
    "alias chain.yaml": "a0: &a0 {}\n" + lines("a{next}: &a{next} {{scale_rule: *a{n}}}", 500),
}


@pytest.mark.parametrize("name", RUNAWAYS)
def test_limits_are_met_quickly(name):
    builtins()
    start = time.process_time()
    error = refusal(RUNAWAYS[name], yaml=name.endswith(".yaml"))
    assert "the limit is" in error.message
    assert len(str(error)) < 500
    assert time.process_time() - start < 2


def test_specs_just_inside_the_limits_load():
    chain = lines("let v{n} = v{next} + 1", 2000) + "let v2000 = amax; scale_rule = v0"
    calls, groups = (f"scale_rule = {opening * 100}amax{')' * 100}" for opening in ("abs(", "1 - ("))
    for body in (chain, calls, groups):
        scheme = loads(spec(body)).scheme("s")
        assert loads(to_text(scheme)).scheme("s") == scheme


@pytest.mark.parametrize("yaml", [False, True])
def test_a_mangled_spec_loads_or_is_refused(yaml):
    words = re.findall(r"\w+|\s+|.", EVERYTHING_IN_YAML if yaml else EVERYTHING)
    generator, refused = random.Random(0), 0
    for _ in range(150):
        mangled = list(words)
        mangled[generator.randrange(len(words))] = generator.choice(["", *words])
        try:
            library = loads("".join(mangled), yaml=yaml)
        except SpecError as error:
            assert error.hint and str(error).startswith(f"<spec>:{error.line}:{error.column}: ")
            refused += 1
        else:
            for name in library.names:
                assert loads(to_text(library.scheme(name))).scheme(name) == library.scheme(name)
    assert 0 < refused < 150
