"""`qgen build --arch`, and the processes that are pointed at its output."""

import functools
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import qgen
from qgen import kv
from qgen.aot import toolchain
from qgen.runtime.core.archs import arch_of
from qgen.runtime.jit import cache, cuda_program
from qgen.runtime.ops import launchers
from tests.cli.support import contents, edit
from tests.processes import needs_compilers, output, python
from tests.support import DEVICE

pytestmark = needs_compilers
KERNELS = Path("qgen_schemes", cache.BUILT)


@pytest.fixture(params=["nvcc", "nvrtc"])
def compiler(request, monkeypatch):
    if request.param == "nvrtc":
        monkeypatch.setattr(toolchain, "tools", lambda: None)
    elif not toolchain.tools():
        pytest.skip("needs ninja and nvcc")


@pytest.fixture
def serving(folder, monkeypatch):
    """Calls look their CUDA kernels up as on an sm90 that may not compile. Nothing is launched."""

    def start():
        monkeypatch.setenv("QGEN_KERNELS", str(folder / "qgen_schemes"))
        monkeypatch.setenv("QGEN_CACHE_DIR", str(folder / "empty"))
        monkeypatch.setenv("QGEN_NO_COMPILE", "1")
        monkeypatch.setattr(cuda_program, "load", load)
        launchers.forget()
        return loaded

    @functools.cache
    def load(program, device):
        loaded.append(replace(program, arch="sm90").compile()[:4])
        return SimpleNamespace(launcher=lambda *_: lambda *_: None, resident_clusters=lambda _: 1)

    loaded = []
    yield start
    launchers.forget()


@pytest.mark.crosscompile
def test_it_is_incremental_and_mends_a_damaged_kernel(command, compiler):
    words = "build", "examples/my.yaml", "--arch", "sm80,sm90", "--ops", "quantize", "--jobs", "1"
    assert "4 kernels for sm80, sm90, 4 of them new" in command(*words).out  # two launch shapes each
    entry = next(path for path in KERNELS.iterdir() if path.is_file())
    entry.write_bytes(entry.read_bytes()[:-1])
    assert "1 of them new" in command(*words).out
    assert cache.read_entry(entry)[:4] == b"\x7fELF"


@pytest.mark.crosscompile
def test_real_calls_of_any_size_find_every_cuda_kernel(command, serving, monkeypatch):
    monkeypatch.setattr(toolchain, "tools", lambda: None)
    build = "build", "--arch", "sm90", "--width", "256", "--jobs", "1"
    command(*build, "fp8_tensor", "--ops", "quantize,dequantize,add_rms_norm")
    command(*build, "int8_token", "--ops", "kv")
    command(*build, "fp8_token", "--ops", "matmul", "--activations", "fp8_token")
    loaded, options = serving(), {"backend": "cuda", "arch": "sm90"}

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device=DEVICE)

    for rows in (1, 37, 3000):
        x = empty(rows, 256)
        qgen.dequantize(qgen.quantize(x, "fp8_tensor", **options), x.dtype, **options)
        qgen.rms_norm_quantize(x, empty(256), "fp8_tensor", residual=empty(rows, 256), **options)
        paged, heads = qgen.empty("int8_token", (9, 32, 2, 256), device=DEVICE), empty(rows, 2, 256)
        kv.store(heads, heads, paged, paged, empty(rows, dtype=torch.int64).zero_(), **options)
        weights = qgen.empty("fp8_token", (4096, 256), device=DEVICE)
        qgen.matmul(qgen.quantize(x, "fp8_token", **options), weights, out_dtype=x.dtype, **options)
    assert len(loaded) > 8 and set(loaded) == {b"\x7fELF"}
    with pytest.raises(cache.NotCompiled, match="qgen build --arch"):
        qgen.quantize(empty(2, 256, dtype=torch.float16), "fp8_tensor", **options)


@pytest.mark.gpu
def test_built_kernels_run_in_a_process_that_may_not_compile(command):
    ops = "--ops", "quantize,matmul,moe", "--activations", "fp8_group128", "--width", "256"
    command("build", "fp8_block128", "--arch", arch_of(DEVICE), *ops, "--experts", "8,256")
    code = """
        import torch, qgen

        def normal(*shape):
            return torch.randn(shape, dtype=torch.bfloat16, device="cuda")

        w = qgen.quantize(normal(4096, 256), "fp8_block128")
        w13, w2 = (qgen.quantize(normal(8, n, 256), "fp8_block128", backend="torch") for n in (512, 256))
        for rows in (3, 700):
            x, routes = normal(rows, 256), torch.rand(rows, 8, device="cuda").topk(2)
            for run in (
                lambda **how: qgen.matmul(qgen.quantize(x, "fp8_group128", **how), w, **how),
                lambda **how: qgen.moe(x, w13, w2, *routes, input_scheme="fp8_group128", **how),
            ):
                found, expected = run().float(), run(backend="torch").float()
                print(float((found - expected).norm() / expected.norm()))
    """
    places = {"QGEN_KERNELS": "qgen_schemes", "QGEN_CACHE_DIR": "empty", "QGEN_NO_COMPILE": "1"}
    errors = output(python(code, **places)).split()
    assert len(errors) == 4 and all(float(error) < 0.02 for error in errors)


@pytest.mark.crosscompile
def test_a_moved_build_serves_tritons_kernels_for_a_users_spec(command, folder):
    command("build", "examples/my.yaml", "--arch", "gfx942", "--width", "192")
    shutil.move("qgen_schemes", "elsewhere")
    code = """
        import torch, qgen
        from qgen.runtime.jit import cache
        from qgen.verify.compiling import Target, dry_run

        for dtype in (torch.bfloat16, torch.float16):
            scheme, target = qgen.load_spec("examples/my.yaml")["my_fp8"], Target("triton", "gfx942")
            try:
                print(dry_run(scheme, "quantize", target, (5, 192), dtype).programs()[0].compile()[1:4])
            except cache.NotCompiled:
                print("refused")
    """
    places = {"QGEN_KERNELS": "elsewhere", "QGEN_CACHE_DIR": "empty", "TRITON_CACHE_DIR": "empty"}
    assert output(python(code, QGEN_NO_COMPILE="1", **places)) == "b'ELF'\nrefused\n"


def test_a_failure_leaves_earlier_output_whole(command):
    command("build", "examples/my.yaml")
    before = contents()
    edit("group(64)", "group(32)")
    said = command("build", "examples/my.yaml", "--arch", "sm90", "--given", "nothing", status=1).err
    assert "nothing was written" in said and "my_fp8 for sm90" in said
    assert contents() == before


def test_an_unknown_op_is_named(command):
    assert "there is no op 'sort'" in command("build", "nf4", "--arch", "sm90", "--ops", "sort", status=1).err
