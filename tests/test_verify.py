"""`verify` passes every built-in scheme, and finds the faults that are planted here."""

import os
from types import SimpleNamespace

import pytest
import torch

import qgen
from qgen.runtime.core.operand import Plain
from qgen.runtime.jit.backends import BACKENDS
from qgen.runtime.kernels import convert
from qgen.runtime.kernels.convert.reference import impl as reference
from qgen.runtime.ops import launchers
from qgen.verify import compiling, verify, workers
from qgen.verify.findings import source
from tests.support import DEVICE

CPU = torch.device("cpu")


@pytest.fixture
def spec(tmp_path):
    def write(body, dtype="e4m3fn", granularity="group(32)"):
        """A scheme called `s`, with `body` from line 3 on."""
        path = tmp_path / "my.qg"
        path.write_text(f"scheme s {{\ndtype = {dtype}; granularity = {granularity}\n{body}\n}}\n")
        return path

    return write


def findings(name, file=None):
    return verify(name, file, backends=["torch"], archs=(), device=CPU)


@pytest.mark.parametrize("name", qgen.schemes())
def test_a_built_in_scheme_has_no_faults(name):
    assert [str(fault) for fault in findings(name).faults] == []


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("let r = qmax / amax\nscale_rule = 1 / r\nencode = x * r", ["all-zero", "line 3 divides by amax"]),
        ("scale_rule = amax / qmax", ["an all-zero block gives NaN", "divides by scale, which is 0"]),
        ("store scale: f16 = absmax", ["all-zero block gives NaN", "divides by scale"]),
        ("scale_rule = max(sqrt(max(x * x)), 1e-10)", ["line 3 overflows in x * x"]),
        ("scale_rule = max(sqrt(hi), 1e-10)", ["line 3 takes sqrt of hi"]),
        ("scale_rule = absmax\non gfx942 { scale_rule = amax }", ["on gfx942, an all-zero block"]),
    ],
)
def test_a_fault_is_told_in_words_with_the_smallest_input(spec, body, words):
    path = spec(body)
    fault = findings("s", path).faults[0]
    assert all(word in fault.message for word in words), fault.message
    assert fault.x.numel() == 1
    x = eval(source(fault.x).removeprefix("x = "))
    q = qgen.quantize(x, qgen.load_spec(path)["s"], arch="gfx942")
    assert not qgen.dequantize(q).isfinite().all()


def test_zeros_that_read_back_as_something_else(spec):
    [fault] = findings("s", spec("scale_rule = max(amax, 1) / qmax\nencode = x / scale + 1", "int8")).faults
    assert "another code would give 0" in fault.message


def test_a_decode_only_scheme_is_tried_at_every_code(spec):
    [fault] = findings("s", spec("store scale: f16\ndecode = scale / (code - 5)", "uint4")).faults
    assert fault.message.startswith("code 5 ") and "line 4 divides by" in fault.message


@pytest.mark.parametrize(
    ("body", "note"),
    [
        ("store scale: f16 = absmax", "scale, stored at line 3, overflows f16"),
        ("scale_rule = absmax\ndecode = code * scale * -1", "does decode undo encode?"),
        ("store scale: uint8 = amax", "a block that holds NaN or Inf reads back as finite"),
    ],
)
def test_what_may_be_meant_is_only_a_note(spec, body, note):
    report = findings("s", spec(body, "int8"))
    assert not report.faults
    assert any(note in finding.message for finding in report.findings), report.findings


def test_a_sound_backend_passes(kernels):
    report = verify("int8_token", backends=[kernels], archs=(), device=DEVICE)
    assert (report.ran, report.findings) == ([kernels], [])


@pytest.fixture
def fake_triton(monkeypatch):
    """Makes the triton backend run the reference, and then spoil the operands of each quantizer."""

    def install(spoil):
        def bind(problem):
            def launcher(sizes):
                run = reference.bind(problem)(sizes)
                return (
                    run if isinstance(problem.output, Plain) else lambda arrays: (run(arrays), spoil(*arrays))
                )

            return launcher

        monkeypatch.setitem(
            vars(convert.IMPLS[1]), "code", SimpleNamespace(unsupported=lambda _: None, bind=bind)
        )
        monkeypatch.setitem(BACKENDS, "triton", BACKENDS["torch"])
        return verify("int8_token", backends=["triton"], archs=(), device=CPU)

    launchers.forget()
    yield install
    launchers.forget()


def test_a_backend_that_rounds_one_tie_wrongly(fake_triton):
    [fault] = fake_triton(
        lambda x, codes, *rest: codes.masked_fill_((x == 100.5) & (codes == 100), 101)
    ).faults
    assert "the triton backend differs from the reference on every code point and tie" in fault.message
    assert fault.message.endswith("is 0x65, not 0x64")
    assert fault.x.dim() == 1 and 100.5 in fault.x


def test_a_backend_that_raises(fake_triton):
    [fault] = fake_triton(lambda *operands: 1 / 0).faults
    assert "the triton backend fails: ZeroDivisionError" in fault.message


def test_compiles_are_reported_for_each_target(monkeypatch):
    monkeypatch.setattr(
        compiling, "cannot_compile", lambda backend: "it is absent" if backend == "cuda" else None
    )
    monkeypatch.setattr(compiling, "failures", lambda tasks: [t.arch == "gfx942" and "why" for _, t in tasks])
    report = verify("int8_token", backends=[], archs=["sm90", "gfx942"], device=CPU)
    assert [fault.message for fault in report.faults] == ["it does not compile with triton for gfx942: why"]
    assert report.compiled == [compiling.Target("triton", "sm90")]
    assert report.untried == {"compiling with cuda": "it is absent"}


def test_a_compiler_that_crashes_takes_only_its_own_task():
    assert list(workers.each(os._exit, [3])) == [workers.Crash("the process ended with status 3")]
