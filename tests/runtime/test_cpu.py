"""The CPU backend's threads, processes, instruction sets, memory and dot products."""

import logging
import platform

import pytest
import torch

import qgen
from qgen.cli import main
from qgen.runtime.jit import backends, cxx
from qgen.runtime.ops import launchers
from tests.kernels.data import check_round_trip, edge_rows
from tests.matmul.formats import weights
from tests.matmul.support import assert_matmul, operand
from tests.processes import output, python
from tests.support import assert_same_bytes, assert_same_parts, meta, normal, randn

pytestmark = pytest.mark.usefixtures("cpu")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_it_is_the_default_and_the_reference_is_without_a_compiler(monkeypatch, capsys):
    assert backends.default(torch.device("cpu")) == "cpu"
    monkeypatch.delenv("QGEN_CXX")
    monkeypatch.setattr(cxx, "compiler", lambda: None)
    assert backends.default(torch.device("cpu")) == "torch"
    with pytest.raises(ValueError, match=r"install g\+\+"):
        qgen.quantize(normal(2, 32), "mxfp4", backend="cpu")
    assert main(["doctor"]) == 0
    assert "cpu     cannot run: it needs a C++ compiler" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["nvfp4", "fp8_block128", "fp8_column", "nf4_double"])
def test_the_number_of_threads_changes_nothing(name, set_threads):
    x = randn(300, 4200)
    for count in (1, 2):
        set_threads(count)
        check_round_trip(x, name, "cpu")


def test_a_row_longer_than_a_tile():
    check_round_trip(randn(2, 70_016), "turboquant4", "cpu")


def test_more_threads_than_cpus_are_not_started(set_threads, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    set_threads(16)
    assert cxx.threads() == 2


def test_a_process_that_flushes_denormals():
    x = torch.cat([edge_rows(256, torch.float32), randn(2, 256).float() * 1e-40])
    expected = qgen.quantize(x, "mxfp8", backend="torch")
    values = qgen.dequantize(expected, backend="torch")
    assert torch.set_flush_denormal(True)
    try:
        found = qgen.quantize(x, "mxfp8", backend="cpu")
        restored, still_flushes = qgen.dequantize(found, backend="cpu"), not (x[-1] * 2).any()
    finally:
        torch.set_flush_denormal(False)
    assert_same_parts(found, expected)
    assert_same_bytes(restored, values)
    assert still_flushes


def test_a_forked_worker_and_the_memory_of_a_call():
    code = """
        import multiprocessing, resource, torch, qgen

        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

        torch.set_num_threads(2)
        x = torch.empty(4096, 8192, dtype=torch.bfloat16).normal_()
        qgen.quantize(x[:64], "nvfp4")
        before = peak()
        q = qgen.quantize(x, "nvfp4")
        print((peak() - before - q.nbytes) / x.nbytes)

        def again(_):
            return bytes(qgen.quantize(x, "nvfp4").codes[-1].tolist())

        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.map_async(again, [0]).get(60) == [again(0)])
    """
    extra, is_same = output(python(code)).split()
    assert float(extra) < 0.1 and is_same == "True"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 has several sets of instructions")
def test_each_set_of_instructions_has_its_own_kernels(monkeypatch):
    """The plainest has the vectors, and the code, of NEON."""
    with launchers.dry_run() as noted:
        qgen.quantize(meta(8, 256), "mxfp4")
    binaries = set()
    for name in ("AVX512", "AVX2", "DEFAULT"):
        monkeypatch.setattr(cxx, "instructions", lambda name=name: name)
        binaries.add(noted[0].programs()[0].compile())
    assert len(binaries) == 3
    cxx._entry.cache_clear()
    for name in ("gguf_q5_1", "mxfp4_hadamard", "nf4"):
        check_round_trip(edge_rows(256, finite=False), name, "cpu")
    x = operand(torch.bfloat16, 2, 256)
    for a, b in ((x, "nvfp4"), (x, "nf4"), (x, "fp8_token"), (qgen.quantize(x, "gguf_q8_0"), "gguf_q4_0")):
        w = weights(b, 9, 256)
        assert_matmul(qgen.matmul(a, w, out_dtype=torch.float32), a, w, 2e-6)
    cxx._entry.cache_clear()


@pytest.mark.parametrize(("code", "total"), [(127, 516128), (-128, 524288)])
def test_dots_of_bytes_do_not_overflow(code, total):
    codes = torch.full((1, 32), code, dtype=torch.int8)
    q = qgen.QuantizedTensor("int8_tensor", (1, 32), codes=codes, scale=torch.ones(1))
    assert qgen.matmul(q, q, out_dtype=torch.float32) == total


@pytest.mark.parametrize("k", [32, 96])
def test_an_odd_number_of_blocks(k):
    a, b = (qgen.quantize(torch.ones(1, k), name) for name in ("gguf_q8_0", "gguf_q4_0"))
    assert float(qgen.matmul(a, b, out_dtype=torch.float32)) == pytest.approx(k, rel=1e-3)


@pytest.mark.parametrize(
    ("a", "b", "kernel"),
    [
        *(
            (torch.bfloat16, b, "Nibble")
            for b in ("int4_group128_asym", "nvfp4", "nf4", "gguf_q2_k", "table3")
        ),
        *(
            (torch.bfloat16, b, "Byte")
            for b in ("fp8_block128", "mxfp8_e5m2", "mxfp6_e2m3", "int8_token_asym", "gguf_q5_k", "gguf_q8_0")
        ),
        ("gguf_q8_0", "gguf_q6_k", "Integer"),
        ("int8_token", "gguf_iq4_nl", "Integer"),
        ("nvfp4", "mxfp4", "Integer"),
        (torch.bfloat16, "if4", "Float"),
    ],
)
def test_few_rows(a, b, kernel):
    x, w = operand(a, 3, 2304), weights(b, 40, 2304)
    assert_matmul(qgen.matmul(x, w, out_dtype=torch.float32), x, w, 2e-6)
    with launchers.dry_run() as noted:
        qgen.matmul(x.to("meta"), w.to("meta"))
    assert noted[0].programs()[0].kernel.startswith(kernel)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz])
def test_few_rows_decode_every_code(dtype):
    codes = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 16).view(dtype)
    w = qgen.QuantizedTensor(
        f"fp8_tensor(format={str(dtype)[13:]})", (256, 16), codes=codes, scale=torch.ones(1)
    )
    found = qgen.matmul(torch.ones(1, 16), w)[0]
    torch.testing.assert_close(found, 16 * codes[:, 0].float(), rtol=0, atol=0, equal_nan=True)


def test_many_rows_take_slabs_and_invariant_ones_do_not(monkeypatch):
    monkeypatch.setattr("qgen.runtime.kernels.gemm.cpu.impl.SLAB", 4000)
    x, w = operand(torch.bfloat16, 20, 256), weights("nvfp4", 70, 256)
    assert_matmul(qgen.matmul(x, w, out_dtype=torch.float32), x, w, 2e-6)
    whole, alone = (qgen.matmul(each, w, None, torch.float32, batch_invariant=True) for each in (x, x[-1:]))
    assert_same_bytes(whole[-1:], alone)


def test_show_prints_a_file_that_compiles(capsys):
    assert main(["show", "mxfp4", "--target", "cpu"]) == 0
    assert cxx.compile_source(capsys.readouterr().out, cxx.options())


def test_kernels_built_ahead_of_time_need_no_compiler(tmp_path, monkeypatch, caplog):
    assert main(["build", "mxfp6_e2m3", "--arch", "cpu", "--out", str(tmp_path), "--jobs", "1"]) == 0
    for name, value in {"KERNELS": tmp_path, "CACHE_DIR": tmp_path / "empty", "CXX": "none"}.items():
        monkeypatch.setenv(f"QGEN_{name}", str(value))
    cxx._entry.cache_clear()
    with caplog.at_level(logging.INFO, "qgen"):
        check_round_trip(randn(5, 4096), "mxfp6_e2m3", "cpu")
    assert "compiling" not in caplog.text
