"""`qgen show`, whose kernels must work with no qgen."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

import qgen
from qgen.runtime.jit import nvrtc
from tests.support import DEVICE, assert_same_bytes, randn


@pytest.fixture
def without_qgen(monkeypatch):
    def run(text):
        Path("kernel.py").write_text(text)
        with monkeypatch.context() as hiding:
            for name in [name for name in sys.modules if name.split(".")[0] == "qgen"]:
                hiding.setitem(sys.modules, name, None)
            return runpy.run_path("kernel.py", run_name="kernel")

    return run


def test_the_explanation_ends_with_a_spec_that_rebuilds_the_scheme(command):
    out = command("show", "fp8_group(size=64)").out
    assert "bits per value  8.50" in out and "on gfx942" in out
    again, x = qgen.parse_spec(out[out.index("\nformat ") :])["fp8_group"], randn(2, 128).cpu()
    assert_same_bytes(qgen.quantize(x, again).scale, qgen.quantize(x, "fp8_group(size=64)").scale)


@pytest.mark.parametrize("name", ["fp8_group128", "nvfp4_4over6", "nf4", "gguf_q4_1", "mxint8"])
def test_the_torch_file_stands_alone(command, without_qgen, name):
    module, x = without_qgen(command("show", name, "--target", "torch").out), randn(2, 3, 160).float().cpu()
    grid = module["Grid"](x.shape, x.device)
    found = module["dequantize"](grid, *module["quantize"](grid, x))
    assert_same_bytes(found, qgen.dequantize(qgen.quantize(x, name)))


def test_the_triton_file_stands_alone(command, without_qgen):
    pytest.importorskip("triton")
    arch = () if DEVICE.type == "cuda" else ("--arch", "gfx942")  # the interpreter cannot run PTX
    module = without_qgen(
        command("show", "int8_group128", "--target", "triton", "--shape", "4,256", *arch).out
    )
    x = randn(4, 256)
    expected = qgen.quantize(x, "int8_group128", backend="torch")
    codes, scale = torch.zeros_like(expected.codes), torch.zeros_like(expected.scale)
    operands = x.view(torch.int16), codes, scale.view(torch.int32)
    module["launch_1"](operands, tuple((0, *operand.stride()) for operand in operands), 1, 4, 256)
    assert_same_bytes(codes, expected.codes)
    assert_same_bytes(scale, expected.scale)


@pytest.mark.skipif(bool(nvrtc.unavailable()), reason="needs NVRTC")
def test_each_cuda_file_compiles_alone(command):
    files = command("show", "examples/fp5.qg", "--target", "cuda", "--arch", "sm90", "--out", "o").out.split()
    assert [Path(file).name for file in files] == ["fp5_quantize_pass1.cu", "fp5_quantize_pass2.cu"]
    for file in files:
        assert nvrtc.cubin(Path(file).read_text(), "sm90", file).startswith(b"\x7fELF")


def test_a_fused_triton_file_stands_alone(command, without_qgen):
    pytest.importorskip("triton")
    Path("p.qg").write_text("producer halved { value = e5m2(x) * 0.5 }")
    arch = () if DEVICE.type == "cuda" else ("--arch", "gfx942")
    words = "--producer", "p.qg:halved", "--target", "triton", "--shape", "4,256", *arch
    module, x = without_qgen(command("show", "int8_token", *words).out), randn(4, 256)
    expected = qgen.quantize(x.to(torch.float8_e5m2).float() / 2, "int8_token", backend="torch")
    codes, scale = torch.zeros_like(expected.codes), torch.zeros_like(expected.scale)
    operands = x.view(torch.int16), codes, scale.view(torch.int32)
    module["launch_1"](operands, tuple((0, *operand.stride()) for operand in operands), 1, 4, 256)
    assert_same_bytes(codes, expected.codes)


def test_a_fused_cuda_file_holds_both_parts(command):
    out = command("show", "nvfp4", "--producer", "add_rms_norm", "--target", "cuda").out
    assert qgen.producer("add_rms_norm").digest in out and qgen.scheme("nvfp4").digest in out


def test_out_replaces_only_its_own_unedited_files(command):
    words = "show", "examples/fp5.qg", "--target", "cuda", "--arch", "sm90", "--out", "o"
    first, second = map(Path, command(*words).out.split())
    before = first.read_text()
    command(*words, "--shape", "8,512")
    assert (after := first.read_text()) != before
    for mine in ("// tuned\n" + second.read_text(), ""):
        second.write_text(mine)
        assert "was not made by qgen show, or was edited" in command(*words, status=1).err
        assert (first.read_text(), second.read_text()) == (after, mine)
