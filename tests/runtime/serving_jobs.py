"""The jobs of fused ops and caches, caught on their way to a backend, and compiled for an absent GPU."""

import torch

import qgen
from qgen import kv
from qgen.runtime import backends, plans, rehearsal
from qgen.runtime.devices import TARGETS


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def jobs_of(call):
    """Those of each launch, or of each set of passes."""
    plans.forget()
    with rehearsal.rehearsing() as caught:
        call()
    plans.forget()
    return caught


def compile_all(arch):
    """Each skeleton for this target, and its share of the built-in producers."""
    x, slots, table = meta(2, 8, 1024), meta(2, dtype=torch.int64), meta(2, 3, dtype=torch.int32)
    cache, entries = (
        qgen.empty(name, shape, device="meta", arch=arch)
        for name, shape in (("fp8_token", (4, 16, 8, 128)), ("fp8_ds_mla", (4, 16, 512)))
    )

    def call():
        qgen.layer_norm_quantize(x, meta(1024), None, "fp8_token", residual=x, valid_rows=slots, arch=arch)
        kv.store_mla(meta(2, 512), meta(2, 64), entries, slots, arch=arch)
        kv.gather(cache, cache, table, slots, arch=arch)
        kv.dequantize_chunks([cache] * 2, arch=arch)
        for name in qgen.producers()[TARGETS.index(arch) :: len(TARGETS)]:
            inputs = {"residual": x, "weight": meta(1024), "eps": 1e-6}
            taken = {key: value for key, value in inputs.items() if key in qgen.producer(name).names}
            qgen.fused_quantize(x, name, "fp8_group128", arch=arch, **taken)

    compilers = [backends.load(name) for name in backends.preference(arch)[:-1]]
    return {code[:4] for jobs in jobs_of(call) for each in compilers for code in each.compile_for(*jobs)}
