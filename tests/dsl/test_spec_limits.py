"""Specs at and beyond the limits."""

import cProfile

import pytest

from qgen.compiler import build
from qgen.dsl.library import builtins, loads
from qgen.dsl.sema.printer import to_text
from tests.dsl.support import RULE, refusal, spec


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
    "many lets": spec(lines("let v{n} = 1", 60_000) + RULE),
    "long table": f"format f = table({'1,' * 400_000}1)",
    "late nesting": lines("scheme s{n} extends nf4 {{}}", 9000) + "rule r = " + "(" * 200,
    "many lets.yaml": "s:\n  extends: nf4\n  let:\n" + lines("    v{n}: 1", 60_000),
    "long table.yaml": f"formats:\n  f: [{'1,' * 400_000}1]",
    "deep.yaml": "s: " + "[" * 5000,
    "aliases.yaml": "a0: &a0 [1, 1]\n" + lines("a{next}: &a{next} [*a{n}, *a{n}]", 30),
    "alias chain.yaml": "a0: &a0 {}\n" + lines("a{next}: &a{next} {{scale_rule: *a{n}}}", 500),
}


def calls(work):
    """A measure of work that does not depend on the machine's load."""
    with cProfile.Profile() as profile:
        work()
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("name", RUNAWAYS)
def test_limits_are_met_early(name):
    def refuse():
        error = refusal(RUNAWAYS[name], yaml=name.endswith(".yaml"))
        assert "the limit is" in error.message and len(str(error)) < 500

    builtins()
    assert calls(refuse) < 3_000_000


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("a.qg", "scheme s{n} extends nf4 {{ scale_rule = amax * {next} }}"),
        ("a.yaml", "s{n}: {{extends: nf4, scale_rule: amax * {next}}}"),
    ],
)
def test_ten_times_the_schemes_are_at_most_ten_times_the_work(name, scheme, tmp_path):
    def work(count):
        (path := tmp_path / name).write_text(lines(scheme, count + 2).split("\n", 2)[2])
        return calls(lambda: build.write(build.spec_files([path]), tmp_path / str(count)))

    work(1)
    assert work(100) <= 10.1 * work(10)  # a constant of more digits takes a few more calls to print


@pytest.mark.parametrize("yaml", [False, True])
def test_the_limit_on_terms_is_for_each_scheme_and_spares_prose(yaml):
    prose, chain = "word " * 25_000, " + ".join(["amax"] * 90)
    scheme = (
        "s{n}:\n  extends: nf4\n  scale_rule: %s" if yaml else "scheme s{n} extends nf4 {{ scale_rule = %s }}"
    )
    described = (
        f"d:\n  extends: nf4\n  description: {prose}" if yaml else f'scheme d extends nf4 {{ "{prose}" }}'
    )
    assert len(loads(f"# {prose}\n{lines(scheme % chain, 230)}{described}", yaml=yaml).names) == 231


def test_specs_just_inside_the_limits_load():
    chain = lines("let v{n} = v{next} + 1", 2000) + "let v2000 = amax; scale_rule = v0"
    calls, groups = (f"scale_rule = {opening * 100}amax{')' * 100}" for opening in ("abs(", "1 - ("))
    for body in (chain, calls, groups):
        scheme = loads(spec(body)).scheme("s")
        assert loads(to_text(scheme)).scheme("s") == scheme
