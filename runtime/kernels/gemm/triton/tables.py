"""Configs of the Triton matmul, as measured on an H100."""

import itertools
from dataclasses import replace
from typing import TypeVar

from qgen.dsl.ir.formats import F32
from qgen.runtime.core.archs import features
from qgen.runtime.core.shapes import ceil_div
from qgen.runtime.kernels.gemm.method import INT8, Method
from qgen.runtime.kernels.gemm.problem import GemmConfig

Entry = TypeVar("Entry")

_FEW_8_BIT, _SOME_8_BIT = (
    GemmConfig(16, 64, 256, 4, 4, True, 0, 132),
    GemmConfig(64, 64, 128, 4, 5, False, 0, 132),
)
_FEW_UNPACKED, _SOME_UNPACKED = (
    GemmConfig(16, 64, 128, 4, 4, True, 0, 600),
    GemmConfig(128, 128, 128, 8, 3, True, 0, 132),
)
DEFAULTS = {
    "fp8": {16: _FEW_8_BIT, 256: _SOME_8_BIT, 0: GemmConfig(128, 128, 128, 8, 4, False)},
    "int8": {16: _FEW_8_BIT, 256: _SOME_8_BIT, 0: GemmConfig(128, 128, 128, 4, 3, False)},
    "grouped": {
        16: GemmConfig(16, 64, 128, 4, 5, True, 0, 220),
        256: _SOME_8_BIT,
        0: GemmConfig(128, 128, 128, 8, 4, False),
    },
    "16-bit": {
        16: replace(_FEW_8_BIT, block_k=128),
        256: replace(_SOME_8_BIT, block_k=64),
        0: GemmConfig(128, 128, 64, 8, 4, False),
    },
    "unpacked": {16: _FEW_UNPACKED, 0: _SOME_UNPACKED},
    "block scaled": {0: GemmConfig(128, 128, 128, 4, 3, False)},
    "fp32": {0: GemmConfig(64, 64, 32, 4, 2, False)},
}
"""By the kind of method, then by the most rows of a that each serves; 0 serves any."""
SMALL_SHARED_MEMORY = {
    16: GemmConfig(16, 64, 128, 4, 2, True, 0, 220),
    0: GemmConfig(64, 128, 64, 4, 2, True),
}
"""For GPUs with less of it."""
INVARIANT_ROWS = 256
"""A batch-invariant product takes this many rows' config, whatever it has."""
LEAST_STEPS = 4


def kind_of(method: Method, unpacks: bool) -> str:
    if method.a.mode == "block scaled":
        return "block scaled"
    if method.a.format == F32:
        return "fp32"
    if unpacks:
        return "unpacked"
    if method.a.format.bits == 16:
        return "16-bit"
    if method.longest_step:
        return "grouped"
    return "int8" if method.a.format == INT8 and not method.promotes else "fp8"


def defaults(kind: str, arch: str | None) -> dict[int, GemmConfig]:
    roomy = arch is None or features(arch).shared_bytes > 200 << 10
    return DEFAULTS[kind] if roomy or len(DEFAULTS[kind]) == 1 else SMALL_SHARED_MEMORY


def for_groups(table: dict[int, GemmConfig]) -> dict[int, GemmConfig]:
    """By the mean rows of a group. Many groups fill the GPU without narrow tiles or a split of K."""
    large = table[0]
    middle = replace(large, block_m=64, warps=large.warps if large.swap_ab else 4)
    return {16: table[16], 96: middle, 0: large} if 16 in table else table


def for_rows(table: dict[int, Entry], rows: int) -> Entry:
    return next(config for most, config in table.items() if rows <= most or not most)


def fitted(config: GemmConfig, method: Method) -> GemmConfig:
    """A step crosses no group's boundary."""
    return replace(config, block_k=min(config.block_k, method.longest_step or config.block_k))


def split_count(config: GemmConfig, blocks: int, k: int) -> int:
    """Few tiles leave multiprocessors idle, unless they share out K."""
    steps = ceil_div(k, config.block_k)
    wanted = config.split_k or min(config.min_blocks // blocks, steps // LEAST_STEPS)
    return ceil_div(steps, ceil_div(steps, max(1, wanted)))  # with none left empty


def candidates(kind: str, rows: int) -> list[GemmConfig]:
    """What `qgen tune` tries."""
    if len(DEFAULTS[kind]) == 1:
        return list(DEFAULTS[kind].values())
    unpacks = kind == "unpacked"
    if rows <= 32:
        shapes = [
            (16, 64, 128, 4, 4),
            (16, 64, 128, 4, 8),
            (16, 64, 256, 4, 4),
            (16, 128, 128, 8, 4),
            (16, 32, 256, 2, 4),
        ]
    elif rows <= 512:
        shapes = [
            (64, 64, 128, 4, 6),
            (128, 64, 128, 4, 4),
            (64, 128, 128, 4, 4),
            (128, 128, 128, 8, 4),
            (32, 64, 128, 4, 6),
        ]
    else:
        shapes = [(128, 128, 128, 8, 4), (64, 128, 128, 4, 4), (128, 64, 128, 4, 4), (128, 128, 128, 4, 3)]
        shapes += [(256, 128, 64, 8, 3)] if unpacks else [(256, 128, 128, 8, 3), (128, 256, 128, 8, 3)]
    splits = (1, 2, 4, 8) if rows <= 512 else (1,)
    return [
        GemmConfig(*shape, unpacks or shape[0] < 64, count)
        for shape, count in itertools.product(shapes, splits)
    ]
