"""Calls that reach every kernel template, compiled for an absent GPU in a process whose Triton compiles."""

import functools

import torch

import qgen
from qgen import kv
from qgen.compiler.named import Named
from qgen.runtime.core.archs import TARGETS, features
from qgen.runtime.jit import backends
from qgen.runtime.jit.triton_program import TritonProgram
from qgen.runtime.kernels.gemm.problem import GemmProblem
from qgen.runtime.ops import launchers
from tests.kernels import features as language
from tests.kernels.data import seeded
from tests.support import meta

CONVERSIONS = [
    ("int8_token_asym", 3001, "row_major"),
    ("nvfp4_4over6", 1024, "swizzled_128x4"),
    ("gguf_q5_0", 1024, "row_major"),
    ("ct_fp8_channel", 1024, "row_major"),
]
# Their tiles differ from those above, and depend on the target only by the size of its warps.
TILINGS = [
    ("fp8_group128", 1024, "tma_aligned"),
    ("fp8_block128", 1024, "row_major"),
    ("fp8_column", 1024, "row_major"),
]
PAIRS = [
    ("fp8_group128", "fp8_block128"),
    ("int8_token_asym", "int8_token"),
    ("fp8_token", "int4_group128_asym"),
    (None, "gguf_q4_0"),
    (None, None),
    ("mxfp8", "mxfp8"),
    ("nvfp4", "nvfp4"),
]


def share(names, arch):
    return names[TARGETS.index(arch) :: len(TARGETS)]


def stored(name, arch, *shape):
    return qgen.empty(name, shape, device="meta", arch=arch) if name else meta(*shape)


@functools.cache
def novel(op):
    """The built-ins whose `op` has an operation on a format, or a way of storing, that no earlier one has.

    `qgen build --check --arch all` compiles the others too.
    """
    seen, found = set(), []
    for name in dict.fromkeys([*(name for name, _, _ in CONVERSIONS + TILINGS), *qgen.schemes()]):
        branch = Named(name).lowered().branches[0]
        if program := getattr(branch, op):
            own = {(node.op, node.format, getattr(node.detail, "statistic", None)) for node in program.nodes}
            own |= {branch.record, bool(branch.rotation), *branch.levels}
            found += [name] * (not own <= seen)
            seen |= own
    return found


def conversions(arch, **options):
    """Each kind for this target, and its share of the built-in schemes and producers."""
    kinds = CONVERSIONS + (TILINGS if arch in ("sm90", "gfx942") else [])
    listed = {name for name, _, _ in CONVERSIONS + TILINGS}
    for op in ("quantize", "dequantize"):
        others = [(name, 1024, "row_major") for name in novel(op) if name not in listed]
        for name, width, layout in kinds + share(others, arch):
            if op == "quantize":
                qgen.quantize(meta(8, width), name, scale_layout=layout, arch=arch, **options, **seeded(name))
            else:
                q = qgen.empty(name, (8, width), scale_layout=layout, arch=arch)
                qgen.dequantize(q, torch.bfloat16, arch=arch, **options)
    for name in share(language.NAMES, arch):
        given = language.given_for(name, (8, 1024))
        given = {key: value.to("meta") if torch.is_tensor(value) else value for key, value in given.items()}
        q = qgen.quantize(meta(8, 1024), language.SPEC[name], arch=arch, **options, **given)
        qgen.dequantize(q, arch=arch, **options)
    if arch in ("sm80", "sm90", "gfx942"):
        qgen.quantize_with_transpose(meta(256, 1024), "fp8_group128", arch=arch, **options)
    x, slots, table = meta(2, 8, 1024), meta(2, dtype=torch.int64), meta(2, 3, dtype=torch.int32)
    cache, options = stored("fp8_token", arch, 4, 16, 8, 128), options | {"arch": arch}
    qgen.layer_norm_quantize(x, meta(1024), None, "fp8_token", residual=x, valid_rows=slots, **options)
    kv.store_mla(meta(2, 512), meta(2, 64), stored("fp8_ds_mla", arch, 4, 16, 512), slots, **options)
    kv.gather(cache, cache, table, slots, **options)
    kv.dequantize_chunks([cache] * 2, **options)
    for name in share(qgen.producers(), arch):
        inputs = {"residual": x, "weight": meta(1024), "eps": 1e-6}
        taken = {key: value for key, value in inputs.items() if key in qgen.producer(name).names}
        qgen.fused_quantize(x, name, "fp8_group128", **options, **taken)


def compile_conversions(arch):
    with launchers.dry_run() as noted:
        for backend in backends.preference(arch)[:-1]:
            conversions(arch, backend=backend)
    assert {program.compile()[:4] for each in noted for program in each.programs()} == {b"\x7fELF"}


def triton_kernel(program):
    binary = program.binary()
    assert binary.metadata.shared <= features(program.arch).shared_bytes
    return binary.asm.get("ptx", "")


def compile_matmuls(arch):
    """The largest config of each pair, and the first pair's smallest, which splits K."""
    native, options = set(), {"backend": "triton", "arch": arch}
    for place, pair in enumerate(PAIRS):
        with launchers.dry_run() as noted:
            qgen.matmul(
                *(stored(name, arch, 512, 1040) for name in pair), meta(512), torch.float16, **options
            )
        programs = noted[0].programs()
        for program in programs[-1:] if place else programs:
            native |= {pair} if "block_scale." in triton_kernel(program) else set()
    assert native == (set(PAIRS[-2:]) if arch in ("sm100", "sm120") else set())


def compile_experts(arch):
    """The small kernels, and each size of config for one pair."""
    for size, (a, b) in enumerate([(None, "mxfp4"), ("int8_token", "int8_token"), PAIRS[0]]):
        with launchers.dry_run() as noted:
            weights, ids = stored(b, arch, 8, 1024, 1024), meta(256, 2, dtype=torch.int64)
            routes = ids.float(), ids
            qgen.moe(
                meta(256, 1024),
                weights,
                stored(b, arch, 8, 1024, 512),
                *routes,
                input_scheme=a,
                backend="triton",
                arch=arch,
            )
        matmuls = [each for each in noted if isinstance(each.problem, GemmProblem)]
        *configs, arranging = matmuls[size % 2].programs()
        small = [program for each in (noted[0], noted[-1]) for program in each.programs()]
        for program in [configs[min(size, len(configs) - 1)], *([] if size else [arranging, *small])]:
            triton_kernel(program)


def compile_hopper(a, b, grouped):
    with launchers.dry_run() as noted:
        x, options = stored(a, "sm90", 300, 1024), {"backend": "cuda", "arch": "sm90"}
        if grouped:
            qgen.grouped_matmul(x, stored(b, "sm90", 8, 512, 1024), meta(8, dtype=torch.int32), **options)
        else:
            qgen.matmul(x, stored(b, "sm90", 512, 1024), meta(512), **options)
    programs = noted[0].programs()
    assert {program.compile()[:4] for program in (programs[-2:] if grouped else programs)} == {b"\x7fELF"}


def compile_prepared(arch):
    """Every shape with one decoder or another, and each decoder with some shape."""
    pairs = [(None, name) for name in ("int4_group128_asym", "nvfp4", "nf4", "gguf_q4_k")]
    for place, (a, b) in enumerate(
        [*pairs, ("fp8_group128", "int4_group128"), ("int8_token", "int4_group128")]
    ):
        with launchers.dry_run() as noted:
            w = qgen.prepare(stored(b, arch, 512, 1024), arch=arch)
            qgen.matmul(stored(a, arch, 300, 1024), w, meta(512), arch=arch)
        for program in noted[-1].programs()[place % 2 if a else place :: 2 if a else len(pairs)]:
            assert program.name == "qgen_prepared_matmul" and program.compile()[:4] == b"\x7fELF"
            assert program.shared_bytes <= features(arch).shared_bytes


def compile_attention(arch):
    """A mixed batch with every option, and MLA's wide tiles."""
    batch, starts = (meta(2, 40, dtype=torch.int32), meta(2, dtype=torch.int32)), meta(3, dtype=torch.int32)
    with launchers.dry_run() as noted:
        caches = [stored(name, arch, 4, 16, 2, 128) for name in ("fp8_token", "nvfp4")]
        kv.attend(meta(9, 8, 128), *caches, *batch, query_starts=starts, softcap=9.0, arch=arch)
        kv.attend_mla(meta(2, 16, 576), stored("fp8_ds_mla", arch, 4, 16, 512), *batch, scale=0.1, arch=arch)
    for program in (program for each in noted for program in each.programs()):
        assert program.compile()[:4] == b"\x7fELF"
        if isinstance(program, TritonProgram):
            triton_kernel(program)
