"""The kernels for FP8 or INT8 codes, which go from memory to the tensor cores as they are."""

from qgen.dsl.ir.cxx import instance
from qgen.dsl.ir.formats import FloatFormat
from qgen.dsl.ir.levels import ALL
from qgen.runtime.core.operand import Prepared, Quantized
from qgen.runtime.core.shapes import ceil_div
from qgen.runtime.kernels.common.reader import Storage
from qgen.runtime.kernels.gemm import method as methods
from qgen.runtime.kernels.gemm.costs import Grid
from qgen.runtime.kernels.gemm.cuda.template import (
    Box,
    GemmKernel,
    HopperTemplate,
    gathers_itself,
    hopper,
    swapped,
    swapped_config,
)
from qgen.runtime.kernels.gemm.problem import GemmConfig, GemmProblem

BLOCK_K, SCALE_ROWS = 128, 128


def _unsupported(problem: GemmProblem) -> str | None:
    if isinstance(problem.b, Prepared):
        return "it needs FP8 or INT8 codes as they are stored"
    method = methods.choose(problem, problem.arch)
    for stored, side in ((problem.a, method.a), (problem.b, method.b)):
        if (
            not isinstance(stored, Quantized)
            or not methods.holds_as_is(stored.variant, side)
            or side.corrects
        ):
            return "it needs FP8 or INT8 codes in both operands, and no zero point"
        if side.format.bits != 8 or side.group % BLOCK_K or methods.needs_tables(stored.variant):
            return f"it needs codes of one family, and scales shared by multiples of {BLOCK_K} along K"
    return None


def _is_by_row(kernel: GemmKernel) -> bool:
    """Whether b's scales along K differ within a tile."""
    assert isinstance(kernel.b.input, Storage)
    return kernel.method.b.group != ALL and any(
        f.level.rows % SCALE_ROWS for f in kernel.b.input.variant.fields
    )


def _pipeline_bytes(kernel: GemmKernel) -> int:
    """The stages, with their scales and barriers."""
    config, method = kernel.config, kernel.method
    chunks = 3 if method.b.group != ALL and config.block_n == 192 else 1
    scales = 0 if method.a.group == method.b.group == ALL else 4 * config.block_m * chunks
    scales = 4 * (config.block_m + config.block_n) if _is_by_row(kernel) else scales
    return config.stages * ((config.block_m + config.block_n) * BLOCK_K + scales + 16)


def _operands(kernel: GemmKernel) -> str:
    a, b, config = kernel.method.a, kernel.method.b, kernel.config
    formats = (side.format for side in ((b, a) if config.swap_ab else (a, b)))
    types = ".".join(f"e{f.exponent}m{f.mantissa}" if isinstance(f, FloatFormat) else "s8" for f in formats)
    family = "INTEGER" if a.format == methods.INT8 else "FLOAT"
    scales = instance("Scales", "TraitsB", b.group != ALL)
    return f"""using A = {instance("Scales", "TraitsA", a.group != ALL)};
using B = {instance("ByRow", scales) if _is_by_row(kernel) else scales};
QG_{family}_MMA(Mma, {config.block_m if config.swap_ab else config.block_n}, "{types}")
"""


def _large(block_m: int, block_n: int, stages: int, warps: int = 8) -> GemmConfig:
    return GemmConfig(block_m, block_n, BLOCK_K, warps, stages, False, backend="cuda")


class LargeM(HopperTemplate):
    """The two blocks of a cluster share the rows of a."""

    header, splits = "w8a8_large_m.cuh", (1,)
    times = {  # noqa: RUF012
        _large(128, 64, 8): (1.85, 0.2, 0.07, 0.67),
        _large(128, 128, 6): (1.43, 0.35, 0.09, 0.79),
        _large(128, 192, 5): (1.15, 0.29, 0.35, 1.31),
        _large(192, 128, 4, 12): (1.36, 0.17, 0.37, 1.6),
        _large(256, 128, 4): (1.62, 0.54, 0.21, 2.29),
    }

    def splits_for(self, problem: GemmProblem, config: GemmConfig) -> tuple[int, ...]:
        # Beside three warpgroups that multiply, the warps that gather fall behind.
        usable = config.warps == 8 or not gathers_itself(problem, config)
        return self.splits if usable and problem.group_rows(problem.m) > 16 else ()

    def cluster(self, config: GemmConfig) -> int:
        return 2

    def grid(self, problem: GemmProblem, m: int, config: GemmConfig, resident: int) -> Grid:
        down, across = problem.row_blocks(m, config.block_m), ceil_div(problem.n, 2 * config.block_n)
        last = down * across % resident
        halved = last if config.block_m == 256 and 2 * last <= resident and not problem.grouping else 0
        return Grid(down, across, min(down * across + halved, resident), halved)

    def boxes(self, config: GemmConfig) -> tuple[Box, Box]:
        return (config.block_m // 2, BLOCK_K), (config.block_n, BLOCK_K)

    def shared_bytes(self, kernel: GemmKernel) -> int:
        """With room for each warp's results."""
        return _pipeline_bytes(kernel) + kernel.config.warps * 16 * 128

    def declarations(self, kernel: GemmKernel) -> str:
        config, flags = kernel.config, (kernel.method.promotes, kernel.grouped, kernel.gathers)
        shape = config.warps // 4, config.block_m // (16 * config.warps), config.stages
        main = instance("W8A8LargeM", "A, B, Mma", *kernel.result_formats, *shape, *flags)
        return f"{_operands(kernel)}using Main = {main};"


class SmallM(HopperTemplate):
    """Its time goes to reading the weights."""

    header, only_tuned = "w8a8_small_m.cuh", (swapped_config(64, 128, BLOCK_K, 8),)
    times = {  # noqa: RUF012
        swapped_config(16, 64, BLOCK_K, 10): (1.76, 0.01, 0.12, 0.44, 1.58),
        swapped_config(16, 64, BLOCK_K, 6): (2.05, 0.01, 0.19, 0.44, 0.79),
        swapped_config(16, 128, BLOCK_K, 4): (3.61, 0, 0.3, 0.04, 1.61),
        swapped_config(32, 64, BLOCK_K, 6): (2.08, 0, 0.22, 0.58, 1.01),
        swapped_config(64, 64, BLOCK_K, 6): (1.35, 0.03, 0.21, 0.83, 0.92),
        swapped_config(128, 128, BLOCK_K, 6): (1.23, 0.37, 0.16, 2.36, 1.22),
    }

    def splits_for(self, problem: GemmProblem, config: GemmConfig) -> tuple[int, ...]:
        return super().splits_for(problem, config) if problem.group_rows(problem.m) <= 512 else ()

    def boxes(self, config: GemmConfig) -> tuple[Box, Box]:
        return (config.block_m, BLOCK_K), (config.block_n, BLOCK_K)

    def shared_bytes(self, kernel: GemmKernel) -> int:
        return _pipeline_bytes(kernel)

    def declarations(self, kernel: GemmKernel) -> str:
        shape = kernel.config.block_n // 64, kernel.config.stages, kernel.method.promotes
        return _operands(kernel) + swapped(kernel, instance("W8A8Mainloop", "A, B, Mma", *shape))


impl = hopper(_unsupported, LargeM(), SmallM())
