"""Compiles each kind of product for an absent GPU."""

import torch

import qgen
from qgen.runtime.matmul.product import describe
from qgen.runtime.triton import matmul
from tests.runtime.serving_jobs import meta

PAIRS = [
    ("fp8_group128", "fp8_block128"),
    ("int8_token_asym", "int8_token"),
    ("fp8_token", "int4_group128_asym"),
    (None, "gguf_q4_0"),
    (None, None),
    ("mxfp8", "mxfp8"),
    ("nvfp4", "nvfp4"),
]


def report(arch):
    """Each kernel's pair, its bytes of shared memory, and whether it has block-scaled instructions."""
    for place, pair in enumerate(PAIRS):
        a, b = (
            qgen.empty(name, (512, 1040), device="meta", arch=arch) if name else meta(512, 1040)
            for name in pair
        )
        product = describe(a, b, meta(512), None, meta(512, 512, dtype=torch.float16), arch, place > 0)
        table = matmul.lay_out(product, arch).defaults(arch)
        largest, split = table[0], [] if place else matmul.compile_for(product, table[16])
        for kernel in matmul.compile_for(product, largest) + split:
            print(
                ",".join(map(str, pair)), kernel.metadata.shared, "block_scale." in kernel.asm.get("ptx", "")
            )
