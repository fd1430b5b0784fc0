"""What all commands share, and `list`, `doctor` and `verify`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import qgen
from qgen.cli import COMMANDS, doctor, main
from tests.cli.conftest import ROOT

BAD = "bad:\n  granularity: group(64)\n  dtype: e4m3fn\n  fp8_max: 480\n  scale_rule: absmax\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help_and_a_section_of_the_manual(command, name):
    assert f"usage: qgen {name}" in command(name, "--help").out
    page = (ROOT / "docs" / "cli.md").read_text(encoding="utf-8")
    assert f"## qgen {name}\n" in page or f"[`qgen {name}`](" in page


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("show fp8_grup128", "did you mean fp8_group128?"),
        ("show fp8_group(size=0)", "size cannot be 0"),
        ("show examples/my.yaml:other", "unknown scheme 'other'"),
        ("show fp8_token --shape 4,8", "--shape needs --target"),
        ("show longlive_nvfp4 --target cuda --op quantize", "decode-only"),
        ("show fp8_token --target cuda --arch gfx942", "use --target triton"),
        ("list no_such", "no built-in scheme has 'no_such'"),
        ("build bad.yaml", "bad.yaml:4:12: qmax 480 is beyond e4m3fn"),
        ("build missing.qg", "cannot read this file"),
        ("build fp8_token", "already built"),
        ("build examples/my.yaml --out bad.yaml", "is not a folder"),
        ("build examples/fp5.qg examples/fp5_draft.qg", "both declare a scheme named fp5"),
        ("verify fp8_token bad.yaml", "bad.yaml:4:12"),
        ("verify fp8", "needs the parameter level"),
        ("verify fp8_token --device cuda:99", "there is no device"),
        ("eval fp8_token --on missing.safetensors", "there is no file or folder"),
        ("eval fp8_token --on examples", "has no .safetensors or .gguf file"),
        ("eval fp8_token --on bad.yaml", "not a whole safetensors file"),
        ("eval longlive_nvfp4 --on examples", "decode-only"),
    ],
)
def test_a_mistake_gets_a_message(command, words, message):
    Path("bad.yaml").write_text(BAD)
    outcome = command(*words.split(), status=1)
    assert message in outcome.err
    assert "QGEN_DEBUG" not in outcome.err and not outcome.out


@pytest.mark.parametrize("words", ["frobnicate", "verify", "build --arch sm70", "build --jobs 0", "eval nf4"])
def test_bad_usage(command, words):
    assert "usage: qgen" in command(*words.split(), status=2).err


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [(KeyError("x"), 1, "QGEN_DEBUG=1"), (KeyboardInterrupt(), 130, "interrupted")],
)
def test_a_traceback_is_shown_only_on_request(command, monkeypatch, error, status, message):
    def fail(args):
        raise error

    monkeypatch.setattr(doctor, "run", fail)
    assert message in command("doctor", status=status).err
    monkeypatch.setenv("QGEN_DEBUG", "1")
    with pytest.raises(type(error)):
        main(["doctor"])


def test_a_closed_pipe_ends_a_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as closed:
        words = [sys.executable, "-m", "qgen", "show", "nf4"]
        done = subprocess.run(words, cwd=ROOT, stdout=closed, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


def test_list(command):
    rows = {line.split()[0]: line.split()[1:] for line in command("list", "--all").out.splitlines() if line}
    assert set(qgen.schemes()) <= set(rows)
    assert rows["gguf_q4_0"][:3] == ["4.50", "uint4", "group(32)"]
    assert rows["silu_mul"][:2] == ["gate,", "up"]
    assert rows["int8"][0] == "level"
    assert "int8_token" not in command("list", "mxfp").out
    usual = command("list").out
    assert "gguf_q4_k" in usual and "vllm_int8_token" not in usual


def test_doctor_runs_each_backend_and_reports_one_that_fails(command, monkeypatch):
    assert "torch   works" in command("doctor").out
    monkeypatch.setattr(qgen, "dequantize", lambda q, backend=None: q.codes.float())
    assert "torch   FAILS: its values are far off" in command("doctor", status=1).out


def test_verify_goes_on_after_a_fault_and_then_fails(command):
    words = "verify", "examples/fp5_draft.qg", "nf4", "--backend", "torch", "--arch", "none"
    out = command(*words, status=1).out
    assert "fp5: 1 fault" in out and "nf4: no faults" in out
