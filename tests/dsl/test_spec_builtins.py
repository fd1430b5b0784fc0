"""What the built-in specs decide about awkward values."""

import math

import pytest
import torch

import qgen
from qgen.dsl.library import builtins
from tests.dsl.support import branch, builtin, quantize, read_back
from tests.kernels.data import seeded

DIALECTS = ("ct_", "fouroversix_", "gguf_", "sglang_", "torchao_", "vllm_")
QUANTIZERS = [name for name in builtins().names if builtin(name).quantize]
OWN = [name for name in QUANTIZERS if not name.startswith(DIALECTS)]
OWN += [f"mxfp4(rule={rule})" for rule in ("ceil", "even", "rceil")] + ["mxint8(rule=rceil)"]


def through(name, x):
    return qgen.dequantize(qgen.quantize(torch.tensor([x]).float(), name, **seeded(name)))[0].tolist()


def near(name, x):
    """Two values rotate to one and a zero, and TurboQuant's tables have no zero."""
    return pytest.approx(x, rel=0.3 if name.startswith("turboquant") else 0.08)


@pytest.mark.parametrize("name", QUANTIZERS)
def test_zero_tiny_and_constant_blocks(name):
    assert through(name, [0, 0]) == [0, 0]
    for x in ([0.0, 0.0], [2.0**-123, 0.0]):
        fields = qgen.quantize(torch.tensor([x]), name, **seeded(name)).parts.values()
        assert all(field.float().isfinite().all() for field in fields)
        assert all(abs(value) < 1e-30 for value in through(name, x))
    assert through(name, [3, 3]) == near(name, [3, 3])


@pytest.mark.parametrize("name", [name for name in OWN if name != "hqq4"])  # whose scale is an f16
def test_huge_values(name):
    x = [2.0**126, -(2.0**126)]
    assert through(name, x) == near(name, x)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", OWN)
def test_bad_values_read_back_as_nan(name, bad):
    assert math.isnan(through(name, [bad, 1])[0])


@pytest.mark.parametrize(("name", "given"), [("mxfp4", {}), ("mxint8", {}), ("nvfp4", {"global_scale": 1})])
def test_a_bad_value_stays_in_its_block(name, given):
    values = read_back(builtin(name), [math.inf] + [1.5] * 63, **given)
    assert all(map(math.isnan, values[:16]))
    assert values[32:] == [1.5] * 32


@pytest.mark.parametrize(
    ("rule", "scales"),
    [("floor", [1, 1, 1, 1]), ("ceil", [1, 2, 2, 2]), ("even", [1, 1, 1, 2]), ("rceil", [1, 1, 2, 2])],
)
def test_power_of_two_rules(rule, scales):
    scheme = branch(f"s:\n  granularity: column\n  dtype: e2m1\n  scale_rule: {rule}", yaml=True)
    assert scheme.fields[0].format.name == "e8m0"
    assert quantize(scheme, [4, 5, 6.5, 7])["scale"] == scales


def test_the_top_of_an_mx_block():
    assert read_back(builtin("mxfp8"), [957]) == [896]
    assert read_back(builtin("mxfp8(rule=rceil)"), [957]) == [960]
    assert quantize(builtin("mxint8"), [1.5, -1.999]) == {"codes": [96, -127], "scale": [1, 1]}


def test_a_power_of_two_scale_is_rounded_before_encoding():
    assert quantize(builtin("fp8_group128_ue8m0"), [3]) == {"codes": [384], "scale": [2**-7]}


def test_static_scales_and_bounds():
    assert quantize(builtin("fp8_tensor"), [464, 465, 1000, -1000], scale=1)["codes"] == [448, 448, 448, -448]
    assert quantize(builtin("fp8_token"), [1000], scale_ub=896)["scale"] == [2]
    assert quantize(builtin("int8_tensor_asym"), [1, 500], scale=0.5, zero_point=-3)["codes"] == [-1, 127]
    assert quantize(builtin("int8_token"), [127, 0.6, -0.6, 2.5])["codes"] == [127, 1, -1, 2]


def test_nvfp4_uses_the_whole_range_of_its_scales():
    stored = quantize(builtin("nvfp4"), [6] * 16 + [6 * 2**-9] * 16 + [2**-12] * 16, global_scale=1)
    assert (stored["scale"][::16], stored["codes"][::16]) == ([1, 2**-9, 0], [6, 6, 0])


@pytest.mark.parametrize(
    ("rule", "tops"),
    [("static_6", [6, 6]), ("static_4", [4, 4]), ("mse", [6, 4]), ("mae", [6, 4]), ("abs_max", [6, 4])],
)
def test_four_over_six_rules(rule, tops):
    scheme = branch(f"s:\n  granularity: group(2)\n  dtype: e2m1\n  scale_rule: {rule}", yaml=True)
    assert quantize(scheme, [6, 1, 6, 4.5])["codes"][::2] == tops


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("vllm_int8_token", [127, 2, -2]),
        ("sglang_int8_token", [127, 3, -2]),
        ("vllm_int8_group", [127, 2, -1]),
    ],
)
def test_the_engines_round_differently(name, codes):
    assert quantize(builtin(name), [127, 2.5, -1.75])["codes"] == codes
