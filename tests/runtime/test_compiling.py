"""What is compiled, when, and for which targets."""

import functools

import pytest
import torch

import qgen
from qgen.runtime.jit import backends, nvrtc
from qgen.runtime.ops import launchers
from tests.processes import needs_compilers, output, python
from tests.support import meta


def programs(name, calls):
    with launchers.dry_run() as noted:
        calls(backend=name, arch="sm90")
    return tuple(program for each in noted for program in each.programs())


@pytest.mark.parametrize(
    ("scheme", "layout"),
    [("fp8_token", "row_major"), ("fp8_tensor", "row_major"), ("fp8_column", "row_major"),
     ("fp8_group128", "column_major"), ("nvfp4", "swizzled_128x4"), ("gguf_q4_0", "row_major")],
)  # fmt: skip
def test_the_token_count_never_changes_a_kernel(kernels, scheme, layout):
    def calls(leading, **options):
        qgen.dequantize(
            qgen.quantize(meta(*leading, 7168), scheme, scale_layout=layout, **options), **options
        )

    shapes = [(1,), (3,), (16,), (129,), (4097,), (1 << 20,), (2, 5)]
    assert len({programs(kernels, functools.partial(calls, leading)) for leading in shapes}) == 1


def test_nor_does_it_change_a_fused_op_or_a_cache(kernels):
    def calls(tokens, **options):
        cache, slots = qgen.empty("nvfp4", (tokens, 16, 8, 128)), meta(tokens, dtype=torch.int64)
        qgen.rms_norm_quantize(meta(tokens, 7168), meta(7168), "fp8_tensor", **options)
        counts = meta(4, dtype=torch.int32)
        qgen.gated_quantize(meta(4, tokens, 512), "fp8_group128", valid_rows=counts, **options)
        qgen.kv.store(meta(tokens, 8, 128), meta(tokens, 8, 128), cache, cache, slots, **options)
        qgen.kv.gather(cache, cache, slots[None], **options)

    assert len({programs(kernels, functools.partial(calls, tokens)) for tokens in (1, 3, 16, 129, 4097)}) == 1


@pytest.mark.gpu
def test_nothing_compiles_after_warm_up(kernels, caplog, tmp_path, monkeypatch):
    def serve(rows):
        x = torch.ones(rows, 1408, dtype=torch.bfloat16, device="cuda")
        qgen.dequantize(qgen.quantize(x, "fp8_tensor", backend=kernels), backend=kernels)

    monkeypatch.setenv("QGEN_CACHE_DIR", str(tmp_path))
    serve(8)
    with caplog.at_level("INFO", "qgen"):
        for rows in (1, 3, 16, 129, 4097):
            serve(rows)
    assert "compiling" not in caplog.text


def test_a_built_in_runs_without_the_compiler():
    code = """
        import sys, torch, qgen
        device = "cuda" if torch.cuda.is_available() else "cpu"
        qgen.dequantize(qgen.quantize(torch.ones(2, 128, device=device), "fp8_group128"))
        print([name for name in ("lark", "jinja2", "yaml", "webencodings", "gguf") if name in sys.modules])
    """
    assert output(python(code)) == "[]\n"


def test_it_imports_and_runs_without_triton_or_cuda():
    code = """
        import sys
        sys.modules.update(dict.fromkeys(["triton", "cuda", "cuda.bindings"]))
        import torch, qgen, qgen.compat.sglang, qgen.compat.vllm
        from qgen.cli import main

        x = torch.ones(2, 128)
        print(qgen.matmul(x, qgen.quantize(x, qgen.parse_spec("scheme s extends mxfp4 {}")["s"])).tolist())
        main(["doctor"])
    """
    printed = output(python(code, CUDA_VISIBLE_DEVICES=""))
    assert printed.startswith("[[128.0, 128.0], [128.0, 128.0]]") and "Triton is not installed" in printed


@needs_compilers
def test_a_compiler_that_lacks_a_gpu_says_what_to_upgrade():

    cannot_compile = backends.triton_cannot_compile
    assert cannot_compile("sm90") is cannot_compile("gfx942") is nvrtc.unavailable("sm90") is None
    assert "upgrade Triton" in cannot_compile("sm990") and "upgrade torch" in nvrtc.unavailable("sm990")
    assert "gfx908" in cannot_compile("gfx906")
