"""The kernel for 16-bit activations and 4-bit weights, which a table decodes in registers."""

import math

import torch

from qgen.dsl.ir.cxx import instance
from qgen.dsl.ir.formats import IntFormat, f32_bits
from qgen.dsl.ir.levels import ALL
from qgen.runtime.core.operand import Plain, Quantized
from qgen.runtime.core.scheme import Variant
from qgen.runtime.kernels.common.cuda.traits import FORMATS
from qgen.runtime.kernels.common.reader import Storage
from qgen.runtime.kernels.gemm.cuda.template import (
    SHARED_BYTES,
    Box,
    GemmKernel,
    HopperTemplate,
    hopper,
    swapped,
    swapped_config,
)
from qgen.runtime.kernels.gemm.method import constant_offset, needs_tables, offset_field
from qgen.runtime.kernels.gemm.problem import GemmConfig, GemmProblem

LEAST_GROUP, LONGEST_GROUP, TABLE_BYTES = 16, 256, 32 << 10


def _unsupported(problem: GemmProblem) -> str | None:
    stored = problem.b
    if not isinstance(problem.a, Plain) or problem.a.dtype.itemsize != 2:
        return "it needs 16-bit values by 4-bit codes"
    if not isinstance(stored, Quantized) or stored.variant.bits != 4:
        return "it needs 16-bit values by 4-bit codes"
    variant = stored.variant
    offset = offset_field(variant)
    whole = offset is None or all(
        isinstance(f, IntFormat) and f.bits <= 8 for f in (offset.format, *variant.formats)
    )
    if variant.linear is None or variant.record or not whole or needs_tables(variant):
        return "it needs dense codes that decode as (code - offset) * scale, with a small integer offset"
    if not _values(variant, problem.a.dtype).isfinite().all():
        return f"it needs codes that are finite in {problem.a.dtype}"
    if _group(variant) < LEAST_GROUP:
        return f"it needs scales shared by multiples of {LEAST_GROUP} along K"
    return None


def _group(variant: Variant) -> int:
    return math.gcd(LONGEST_GROUP, *(field.level.columns for field in variant.fields))


def _values(variant: Variant, dtype: torch.dtype) -> torch.Tensor:
    """Of the 16 codes, less an offset that is a number."""
    values = [variant.formats[0].value(code) - constant_offset(variant) for code in range(16)]
    return torch.tensor(values, dtype=dtype, device="cpu")


def _variant(kernel: GemmKernel) -> Variant:
    assert isinstance(kernel.b.input, Storage)
    return kernel.b.input.variant


def _pipeline(kernel: GemmKernel) -> tuple[int, int]:
    """As many of the stages as fit, and the bytes of each with its scales and barriers."""
    config, variant = kernel.config, _variant(kernel)
    scales = config.block_n * max(1, config.block_k // _group(variant)) * (4 if offset_field(variant) else 2)
    size = config.block_k * (2 * config.block_m + config.block_n // 2) + scales + 16
    return min(config.stages, (SHARED_BYTES - TABLE_BYTES) // size), size


def _slice(kernel: GemmKernel) -> int:
    """As much of K as there are registers to decode at once. A spill in this loop is costly."""
    rows, groups = kernel.config.block_m, kernel.config.block_n // 64
    if (rows, groups) == (128, 4):
        return 32
    most = {1: kernel.config.block_k, 3: 128}.get(groups, 64)
    return max(64, most // 2) if kernel.grouped and rows > 16 else most


class MixedInput(HopperTemplate):
    header = "mixed_input.cuh"
    times = {  # noqa: RUF012
        swapped_config(16, 64, 256, 4): (1.4, 0.13, 0.29, 0.67, 1.17),
        swapped_config(16, 128, 256, 3): (2.12, 0.42, 0.53, 0.68, 1.25),
        swapped_config(16, 128, 128, 6): (1.9, 0.21, 0.31, 0.6, 1.35),
        swapped_config(16, 192, 256, 5): (1.54, 1.04, 0.04, 0.65, 1.57),
        swapped_config(32, 64, 256, 3): (1.26, 0.23, 0.29, 0.62, 1.02),
        swapped_config(32, 192, 256, 4): (1.13, 1.21, 0, 0.96, 1.38),
        swapped_config(64, 128, 128, 6): (1.43, 0.6, 0.05, 1.0, 1.18),
        swapped_config(64, 256, 128, 5): (1.4, 1.17, 0.12, 1.22, 1.57),
        swapped_config(128, 128, 128, 4): (1.36, 0.7, 0.12, 2.09, 1.14),
        swapped_config(128, 256, 128, 3): (1.43, 1.48, 0, 3.86, 1.42),
    }

    def splits_for(self, problem: GemmProblem, config: GemmConfig) -> tuple[int, ...]:
        """Steps of different lengths cut K in the same places only where the longest divide it."""
        splits = super().splits_for(problem, config)
        return tuple(n for n in splits if n == 1 or not (problem.batch_invariant and problem.k % (256 * n)))

    def boxes(self, config: GemmConfig) -> tuple[Box, Box]:
        return (config.block_m, 128), (config.block_n, config.block_k // 2)

    def shared_bytes(self, kernel: GemmKernel) -> int:
        return math.prod(_pipeline(kernel)) + TABLE_BYTES

    def declarations(self, kernel: GemmKernel) -> str:
        config, variant, format = kernel.config, _variant(kernel), FORMATS[kernel.a.dtype]
        assert variant.linear is not None
        fields, values, offset = variant.fields, _values(variant, kernel.a.dtype), offset_field(variant)
        spanning = [
            i for i, f in enumerate(fields) if f.name in variant.linear.factors and f.level.columns == ALL
        ]
        words = [f"{bits % 2**64:#018x}" for bits in values.view(torch.int64).tolist()]
        largest, place = f32_bits(max(1.0, values.abs().max().item())), fields.index(offset) if offset else -1
        codes = instance("LinearCodes", "B", _group(variant), largest, *words, place, *spanning)
        shape = config.block_n // 64, config.block_k, _slice(kernel), _pipeline(kernel)[0]
        return f"""using A = Scales<TraitsA, false>;
using B = Scales<TraitsB, true>;
QG_REGISTER_MMA(Mma, {config.block_m}, "{format.lower()}.{format.lower()}")
{swapped(kernel, instance("MixedInputMainloop", "B", codes, "Mma", format, *shape))}"""


impl = hopper(_unsupported, MixedInput())
