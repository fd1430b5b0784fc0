"""Each kernel template compiles for every target, within its shared memory, and each operation for one."""

import pytest

from qgen.runtime.core.archs import TARGETS
from qgen.runtime.jit import headers, nvrtc
from tests.processes import Compiling, needs_compilers

pytestmark = [needs_compilers, pytest.mark.crosscompile]


@pytest.fixture(scope="module")
def run():
    with Compiling() as process:
        yield lambda function, *arguments: process.call("tests.runtime.targets", function, *arguments)


@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize("family", ["conversions", "matmuls", "experts", "attention"])
def test_every_target(family, arch, run):
    run(f"compile_{family}", arch)


@pytest.mark.parametrize(
    ("a", "b", "grouped"),
    [
        ("fp8_group128", "fp8_block128", False),
        ("fp8_group128", "fp8_group128", False),
        ("int8_token", "int8_token", False),
        (None, "int4_group128_asym(size=32)", False),
        (None, "nvfp4", False),
        (None, "nvfp4", True),
    ],
)
def test_the_kernels_of_sm90(a, b, grouped, run):
    run("compile_hopper", a, b, grouped)


@pytest.mark.parametrize("arch", ["sm80", "sm86", "sm89", "sm90", "sm100", "sm120"])
def test_the_prepared_matmul(arch, run):
    run("compile_prepared", arch)


@pytest.mark.parametrize("header", sorted(headers.ROOT.rglob("*.cuh")), ids=lambda path: path.name)
def test_a_header_includes_what_it_uses(header):
    assert nvrtc.compile_source(headers.joined([header]), nvrtc.options_for("sm90", True), header.name)
