"""What is compiled, when, and for which targets."""

import pytest
import torch

import qgen
from qgen.runtime import backends, calls
from qgen.runtime.cuda import nvrtc
from qgen.runtime.devices import TARGETS
from qgen.runtime.schedule import schedule
from tests.processes import needs_compilers, output, python
from tests.runtime.serving_jobs import jobs_of, meta


@needs_compilers
@pytest.mark.parametrize("arch", TARGETS)
def test_each_skeleton_compiles_for_every_target_and_each_scheme_for_one(arch):
    share = qgen.schemes()[TARGETS.index(arch) :: len(TARGETS)]
    skeletons = [
        ("fp8_group128", (8, 1024), "tma_aligned"),
        ("int8_token_asym", (8, 3001), "row_major"),
        ("fp8_block128", (8, 1024), "row_major"),
        ("fp8_column", (8, 1024), "row_major"),
        ("nvfp4_4over6", (8, 1024), "swizzled_128x4"),
        ("gguf_q5_0", (8, 1024), "row_major"),
        ("ct_fp8_channel", (8, 1024), "row_major"),
    ]
    cases = skeletons + [(name, (8, 1024), "row_major") for name in share]
    code = f"""
        import torch, qgen
        from qgen.runtime import backends, calls

        for name, shape, layout in {cases}:
            x = torch.empty(shape, dtype=torch.bfloat16, device="meta")
            q = qgen.empty(name, shape, scale_layout=layout, device="meta", arch={arch!r})
            jobs = [calls.dequantizing(q, x.dtype, {arch!r}).job]
            if q.variant.quantizer:
                jobs.append(calls.quantizing(x, name, x.dtype, layout, {arch!r}).job)
            compilers = [backends.load(name) for name in backends.preference({arch!r})[:-1]]
            print({{code[:4] for each in compilers for job in jobs for code in each.compile_for(job)}})
    """
    assert output(python(code)).splitlines() == [str({b"\x7fELF"})] * len(cases)


@needs_compilers
@pytest.mark.parametrize("arch", TARGETS)
def test_producers_and_routings_compile_for_every_target(arch):
    code = f"""
        from tests.runtime.serving_jobs import compile_all

        print(compile_all({arch!r}))
    """
    assert output(python(code)) == str({b"\x7fELF"}) + "\n"


def shared_memory(arch):
    return {"sm80": 163, "sm90": 227, "sm100": 227, "gfx942": 64, "gfx950": 160}.get(arch, 99) * 1024


@needs_compilers
@pytest.mark.parametrize("arch", TARGETS)
def test_the_expert_layer_compiles_for_every_target_within_its_shared_memory(arch):
    sizes = output(python(f"from tests.experts.compiling import report; report({arch!r})")).split()
    assert len(sizes) == 9 and max(map(int, sizes)) <= shared_memory(arch)


@needs_compilers
@pytest.mark.parametrize("arch", TARGETS)
def test_each_kind_of_matmul_compiles_for_every_target_within_its_shared_memory(arch):
    code = f"""
        from tests.matmul.compiling import report

        report({arch!r})
    """
    lines = [line.split() for line in output(python(code)).splitlines()]
    assert len(lines) > 7 and all(int(shared) <= shared_memory(arch) for _, shared, _ in lines)
    native = {pair for pair, _, block_scaled in lines if block_scaled == "True"}
    assert native == ({"mxfp8,mxfp8", "nvfp4,nvfp4"} if arch in ("sm100", "sm120") else set())


@pytest.mark.parametrize("name", ["cuda", "triton"])
@pytest.mark.parametrize(
    ("scheme", "layout"),
    [("fp8_token", "row_major"), ("fp8_tensor", "row_major"), ("fp8_column", "row_major"),
     ("fp8_group128", "column_major"), ("nvfp4", "swizzled_128x4"), ("gguf_q4_0", "row_major")],
)  # fmt: skip
def test_the_token_count_never_changes_a_kernel(name, scheme, layout):
    def kernels(*leading):
        x = torch.empty(*leading, 7168, dtype=torch.bfloat16, device="meta")
        q = qgen.empty(scheme, x.shape, scale_layout=layout, device="meta")
        jobs = calls.quantizing(x, scheme, x.dtype, layout).job, calls.dequantizing(q, x.dtype).job
        return tuple(each.kernel for job in jobs for each in schedule(job, backends.load(name).shapes).passes)

    assert (
        len({kernels(*leading) for leading in [(1,), (3,), (16,), (129,), (4097,), (1 << 20,), (2, 5)]}) == 1
    )


@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_nor_does_it_change_a_fused_op_or_a_cache(name):
    def kernels(tokens):
        cache, slots = (
            qgen.empty("nvfp4", (tokens, 16, 8, 128), device="meta"),
            meta(tokens, dtype=torch.int64),
        )

        def calls():
            qgen.rms_norm_quantize(meta(tokens, 7168), meta(7168), "fp8_tensor")
            qgen.gated_quantize(meta(4, tokens, 512), "fp8_group128", valid_rows=meta(4, dtype=torch.int32))
            qgen.kv.store(meta(tokens, 8, 128), meta(tokens, 8, 128), cache, cache, slots)
            qgen.kv.gather(cache, cache, slots[None])

        plans = (schedule(job, backends.load(name).shapes) for jobs in jobs_of(calls) for job in jobs)
        return tuple(each.kernel for planned in plans for each in planned.passes)

    assert len(set(map(kernels, (1, 3, 16, 129, 4097)))) == 1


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
        print([name for name in ("lark", "jinja2", "yaml") if name in sys.modules])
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
    from qgen.runtime.triton.backend import cannot_compile

    assert cannot_compile("sm90") is cannot_compile("gfx942") is nvrtc.obstacle("sm90") is None
    assert "upgrade Triton" in cannot_compile("sm990") and "upgrade torch" in nvrtc.obstacle("sm990")
    assert "gfx908" in cannot_compile("gfx906")
