"""The programs that specs become."""

import math

import pytest

from qgen.dsl.ir.formats import F32, Cast, IntFormat, f32
from qgen.dsl.ir.levels import COLUMN, ELEMENT, ROW, TENSOR, Level
from qgen.dsl.ir.program import Input
from qgen.dsl.library import builtins, load
from qgen.dsl.lower.scheme import lower
from tests.dsl.support import branch, builtin, dequantize, model, ops, quantize, read_back, spec

GROUP = Level(1, 1, 4)


def reductions(program):
    return [(n.detail.statistic, n.detail.over, n.level) for n in program.nodes if n.op == "reduce"]


def givable(scheme):
    return {node.detail for node in scheme.quantize.nodes if node.op == "given"}


def probe(expression):
    """A scheme whose field `v` holds the expression."""
    return branch(spec(f"store v: f32 = {expression}; encode = x; decode = code"))


@pytest.mark.parametrize("name", builtins().names)
def test_builtin_programs_keep_the_contract(name):
    for scheme in lower(builtins().scheme(name)).branches:
        assert all(a.within(b) and a != b for a, b in zip(scheme.levels, scheme.levels[1:], strict=False))
        for program in filter(None, (scheme.quantize, scheme.dequantize)):
            nodes = program.nodes
            assert len({(n.op, n.args, n.level, repr(n.detail)) for n in nodes}) == len(nodes)
            assert {*program.results, *(arg for node in nodes for arg in node.args)} == set(range(len(nodes)))
            for position, node in enumerate(nodes):
                args = [nodes[arg] for arg in node.args]
                assert all(arg < position for arg in node.args)
                assert node.level in (ELEMENT, COLUMN, *scheme.levels, TENSOR)
                assert node.file.endswith(".qg") and "/" not in node.file and node.line > 0
                if args and node.op not in ("reduce", "input", "given", "carried", "loop", "final"):
                    assert node.level in [arg.level for arg in args] or COLUMN in [arg.level for arg in args]
                    assert all(node.level.within(arg.level) for arg in args)
                    assert any(arg.op != "const" for arg in args)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("amax", 3),
        ("lo", -3),
        ("peak", -3),
        ("hi - count", -1),
        ("mean(x)", 0.375),
        ("min(x * x)", 0.25),
        ("max(lo, -7, -5)", -3),
        ("clamp(amax, 0, 2)", 2),
        ("sum(where(x > 0 and not x >= 3 or isnan(x), x, 0))", 1.5),
        ("where(isfinite(amax / 0), 1, 2)", 2),
        ("round(amax - 0.5) + 10 * round_away(amax - 0.5)", 32),
        ("exponent(amax) + pow2(lo) + pow2_floor(lo) + pow2_ceil(lo)", 7.125),
        ("qmin + emax + mantissa_bits", -116),
        ("sum(code)", 1),
        ("sum(error)", -0.5),
    ],
)
def test_expressions(expression, expected):
    assert quantize(probe(expression), [0.5, -3, 3, 1])["v"][0] == expected


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("16777216 + 1 + 1", 16777216.0),
        ("0.1 * 3", f32(f32(0.1) * 3)),
        ("-2 ** 2", -4.0),
        ("min(0, -0.0)", -0.0),
        ("max(-0.0, 0)", 0.0),
        ("max(1, nan)", math.nan),
        ("1 / -0.0", -math.inf),
        ("0 / 0", math.nan),
        ("ceil(-0.5)", -0.0),
        ("exponent(2 ** -149)", -149.0),
        ("pow2(-150) + pow2_ceil(0)", 0.0),
        ("e4m3fn(1000) + int4(nan)", 448.0),
    ],
)
def test_constants_fold_in_fp32(expression, expected):
    program = probe(expression).quantize
    stored = program.nodes[program.nodes[program.results[1]].args[0]]
    assert (stored.op, stored.detail.hex()) == ("const", expected.hex())


def test_only_exact_rewrites():
    assert "div" not in ops(probe("amax / -8").quantize)
    assert "div" in ops(probe("amax / 3").quantize)
    assert "div" in ops(probe("amax / 2 ** -128").quantize)
    assert "add" in ops(probe("lo + 0").quantize)
    assert "where" not in ops(probe("where(lo < 0, amax, amax)").quantize)
    assert reductions(probe("max(abs(x))").quantize) == [("amax", ELEMENT, GROUP)]


def test_sums_take_one_level_at_a_time():
    scheme = branch(spec("let a per row = amax; store scale: f32 per tensor = sum(x) + max(a) + hi"))
    assert scheme.levels == (GROUP, ROW, TENSOR)
    assert reductions(scheme.quantize) == [
        ("amax", ELEMENT, ROW),
        ("sum", ELEMENT, GROUP),
        ("sum", GROUP, ROW),
        ("sum", ROW, TENSOR),
        ("max", ROW, TENSOR),
        ("max", ELEMENT, TENSOR),
    ]


def test_means_count_the_cells_that_exist():
    scheme = branch(spec("let a = amax; store scale: f32 per row = mean(a) + 100 * count"))
    assert quantize(scheme, [1, 0, 0, 0, 2])["scale"][0] == 501.5


def test_element_level_lets():
    scheme = branch(
        spec("let centred = x - mean(x); scale_rule = amax(centred); encode = centred / scale * 2")
    )
    assert quantize(scheme, [1, 2, 4, 5])["codes"] == [-2, -1, 1, 2]


def test_bounds_of_the_codes():
    def cast(body, dtype="int8"):
        program = branch(spec(f"scale_rule = absmax; {body}", dtype)).quantize
        return program.nodes[program.results[0]].detail

    assert cast("") == Cast(IntFormat("int8", 8), -128, 127)
    assert cast("qmax = 100").low == -100
    assert cast("qmax = 100; qmin = -3").low == -3
    assert cast("qmax = 100", "uint8").low == 0
    assert cast("", "e5m2").high == 57344


def test_only_fields_that_encode_reads_can_be_given():
    assert givable(builtin("nvfp4")) == {"scale", "global_scale"}
    assert givable(builtin("int8_token_asym")) == {"scale", "zero_point"}
    assert givable(builtin("gguf_q4_1")) == set()
    assert givable(branch(spec("scale_rule = amax; encode = where(1 < 2, x, x / scale)"))) == set()


def test_inputs():
    scheme = branch(spec("input a: f32; input b: f32 per row = 1 / 4; input unused: f32; scale_rule = a * b"))
    assert scheme.inputs == (Input("a", GROUP, None), Input("b", ROW, 0.25))
    assert quantize(scheme, [1, 2], a=2)["codes"] == [2, 4]


def test_a_field_reads_back_as_stored():
    scheme = branch(spec("scale_rule = amax / 8; scale_format = e8m0"))
    assert quantize(scheme, [9]) == {"codes": [9], "scale": [1]}


def test_decode_only():
    scheme = branch(spec("store scale: f16; store zero_point: uint8", "uint8"))
    assert scheme.quantize is None
    assert dequantize(scheme, {"codes": [5], "scale": [0.5], "zero_point": [1]}) == [2]


def test_a_new_scale_rule_takes_away_what_the_old_one_brought():
    scheme = branch("scheme s extends nvfp4_4over6 { scale_rule = absmax }")
    assert [(field.name, field.format) for field in scheme.fields] == [("scale", F32)]
    assert "where" not in ops(scheme.quantize)


def test_a_replaced_statement_may_use_a_new_let():
    scheme = branch("scheme s extends int8_token { store scale: f32 = half; let half = amax / 2 }")
    assert quantize(scheme, [8])["codes"] == [2]


def test_arguments_reach_parents():
    text = "scheme s(n = 2) extends fp8_group(size=n * 16) {}"
    assert [branch(text, name).levels[0].columns for name in ("s", "s(4)", "s(size=8)")] == [32, 64, 8]


def test_branches():
    def summary(scheme):
        branches = lower(scheme).branches
        return [
            (b.archs, b.formats[0].name, b.quantize.nodes[b.quantize.results[0]].detail.high)
            for b in branches
        ]

    assert summary(builtins().scheme("fp8_token")) == [((), "e4m3fn", 448), (("gfx942",), "e4m3fnuz", 224)]
    assert summary(builtins().scheme("fp8_token(format=e5m2)")) == [((), "e5m2", 57344)]
    assert summary(model("scheme s extends fp8_token { on gfx942 {} }")) == [((), "e4m3fn", 448)]
    several = model("scheme s extends int8_token { on sm80, gfx90a { qmax = 63 } }")
    assert summary(several) == [((), "int8", 127), (("gfx90a", "sm80"), "int8", 63)]


def test_the_first_candidate_wins_ties_and_nan():
    scheme = branch(spec("choose step in (4, 2, 3) by sum(abs(error)); scale_rule = step"))
    scales = quantize(scheme, [4, 8, 0, 0, 2, 6, 0, 0, 3, 9, 0, 0, 3, 9, math.nan, 0])["scale"]
    assert scales[::4] == [4, 2, 3, 4]
    assert [scheme.quantize.nodes[result].op for result in scheme.quantize.results] == ["encode", "encode"]


def test_candidates_may_be_expressions():
    scheme = branch(spec("choose top in (amax, mean(abs(x))) by sum(abs(error)); scale_rule = top; qmax = 1"))
    assert quantize(scheme, [8, 0, 0, 0, 6, 4, 3, 3])["scale"][::4] == [8, 4]


def test_a_choice_of_formats():
    body = "choose kind in (int4, e2m1) by sum(error * error); store picked: uint1 = kind\n"
    scheme = branch(spec(body + "scale_rule = amax / qmax; store top: f32 = kind(100)", dtype="kind"))
    x = [7, 5, 3, 1, 6, 0.5, 1.5, 4]
    stored = quantize(scheme, x)
    assert [format.name for format in scheme.formats] == ["int4", "e2m1"]
    assert (stored["picked"][::4], stored["top"][::4]) == ([0, 1], [7, 6])
    assert read_back(scheme, x) == x
    assert "where" in ops(scheme.dequantize)


def test_a_coarse_choice_tries_the_finer_one_for_each_candidate():
    body = "choose fine in (1, 2) by sum(abs(error)); choose coarse in (5, 3) per row by sum(abs(error))\n"
    scheme = branch(spec(body + "store outer: f32 per row = coarse; scale_rule = outer * fine; qmax = 1"))
    stored = quantize(scheme, [3, 3, 3, 3, 6, 6, 6, 6])
    assert (stored["outer"][0], stored["scale"][::4]) == (3, [3, 6])


def test_a_coarse_value_may_read_the_winners():
    scheme = branch(spec("choose a in (1, 2, 3) by abs(a - amax); store scale: f32 per row = sum(a)"))
    assert quantize(scheme, [1, 0, 0, 0, 3, 0, 0, 0])["scale"][0] == 4


def test_nodes_know_their_text(tmp_path):
    (tmp_path / "my.qg").write_text(spec("let d = amax / 3\nscale_rule = d"))
    nodes = lower(load(tmp_path / "my.qg").scheme("s")).branches[0].quantize.nodes
    assert [(node.op, node.file, node.line) for node in nodes if node.name == "d"] == [("div", "my.qg", 3)]
