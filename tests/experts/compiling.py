"""Compiles an expert layer's Triton kernels for an absent GPU."""

import torch

import qgen
from qgen.runtime.matmul.grouped import Routes, describe
from qgen.runtime.matmul.pairs import Sort, Sum
from qgen.runtime.triton import grouped, matmul, pairs
from tests.runtime.serving_jobs import meta


def product(a, b, arch, first=True):
    """The first of a layer's two, or the second."""
    rows, indices = 256 if first else 512, meta(512, dtype=torch.int32)
    x = qgen.empty(a, (rows, 1024), device="meta", arch=arch) if a else meta(rows, 1024)
    routes = Routes(indices[:8], indices) if first else Routes(indices[:8], None, indices, indices.float())
    return describe(x, qgen.empty(b, (8, 512, 1024), device="meta", arch=arch), routes, meta(512, 512), arch)


def report(arch):
    """Each kernel's bytes of shared memory."""
    small = *pairs.sorting(Sort(8, 8, 4)), pairs.adding(Sum(torch.bfloat16), arch)
    kernels = [each.compile_for(arch) for each in (*small, grouped.arranging(product(None, "nf4", arch)))]
    for found, rows in (
        (product("fp8_group128", "fp8_block128", arch), 0),
        (product("int8_token", "int8_token", arch, first=False), 96),
        (product(None, "mxfp4", arch), 16),
    ):
        kernels += matmul.compile_for(found, matmul.lay_out(found, arch).defaults(arch)[rows])
    print(*(kernel.metadata.shared for kernel in kernels))
