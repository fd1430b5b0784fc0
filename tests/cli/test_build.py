"""`qgen build`."""

import importlib
from pathlib import Path

import qgen
from tests.support import assert_same_bytes, assert_same_parts, randn

SPEC = Path("examples/my.yaml")


def contents(folder="qgen_schemes"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def edit(old, new):
    SPEC.write_text(SPEC.read_text().replace(old, new))


def test_the_package_imports_as_the_command_says(command, folder, monkeypatch):
    assert "from built_here import my_fp8" in command("build", str(SPEC), "--out", "built_here").out
    monkeypatch.syspath_prepend(folder)
    module, x = importlib.import_module("built_here.my_fp8"), randn(3, 70)
    expected = qgen.quantize(x, qgen.load_spec(SPEC)["my_fp8"])
    assert_same_parts(module.quantize(x), expected)
    assert_same_bytes(module.dequantize(expected), qgen.dequantize(expected))


def test_check_finds_stale_output_and_writes_nothing(command):
    command("build", str(SPEC))
    assert "0 files changed" in command("build", str(SPEC)).out
    assert "up to date" in command("build", str(SPEC), "--check").out
    before = contents()
    edit("group(64)", "group(32)")
    assert "__init__.py" in command("build", str(SPEC), "--check", status=1).err
    assert contents() == before


def test_a_bad_spec_leaves_earlier_output_whole(command):
    command("build", str(SPEC))
    before = contents()
    edit("448", "480")
    command("build", "examples/fp5.qg", str(SPEC), status=1)
    assert contents() == before


def test_a_file_that_the_user_wrote_is_never_replaced(command):
    command("build", str(SPEC))
    Path("qgen_schemes/my_fp8/reference.py").write_text("mine = True\n")
    before = contents()
    edit("group(64)", "group(32)")
    assert "was not made by qgen build" in command("build", str(SPEC), status=1).err
    assert contents() == before


def test_a_spec_of_producers_alone(command, folder, monkeypatch):
    Path("p.qg").write_text("producer rectified { value = max(x, 0) }")
    assert "1 producer" in command("build", "p.qg", "--out", "with_producers").out
    monkeypatch.syspath_prepend(folder)
    producer, x = importlib.import_module("with_producers.rectified").PRODUCER, randn(3, 70)
    assert_same_parts(qgen.fused_quantize(x, producer, "int8_token"), qgen.quantize(x.relu(), "int8_token"))
