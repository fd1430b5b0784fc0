"""A launch shape of the prepared matmul, and the program that it makes for a problem."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from qgen.dsl.ir.cxx import instance
from qgen.dsl.ir.formats import FloatFormat, Format
from qgen.dsl.ir.levels import ALL
from qgen.runtime.core.archs import features
from qgen.runtime.core.dtypes import VALUE_FORMATS
from qgen.runtime.core.operand import Plain, Prepared
from qgen.runtime.core.prepared.layout import DEPTH, ROWS, layout_of
from qgen.runtime.core.scheme import Variant
from qgen.runtime.jit import headers
from qgen.runtime.jit.cuda_program import CudaProgram
from qgen.runtime.kernels.common.cuda.traits import FORMATS, generated_headers, input_type, traits
from qgen.runtime.kernels.common.reader import Storage, TileReader, read
from qgen.runtime.kernels.common.tiling import Axis, Tiling
from qgen.runtime.kernels.gemm.prepared.decoders import Decoder, decoder
from qgen.runtime.kernels.gemm.problem import GemmConfig, GemmProblem

FOLDER = Path(__file__).parent
RESERVED_BYTES = 1024
"""Of shared memory, for each block."""


@dataclass(frozen=True)
class Shape:
    rows: int
    """Of a."""
    columns: int
    warps: int
    """That multiply."""
    stages: int
    """At most, as fewer may fit."""
    ways: int = 1
    """Among so many sets of those warps K is shared out."""
    wgmma: bool = False
    bulk: bool = False
    """TMA loads it, and not cp.async."""
    blocks: int = 1
    """That fit a multiprocessor."""
    splits: bool = False
    """A cluster may share out K."""
    in_turn: bool = False
    """One block sums the parts of K that a cluster would share out, to the same bits."""
    prefetched: int = 48 << 10
    """Bytes of b that a block asks for while the kernel before it runs."""

    @property
    def config(self) -> GemmConfig:
        return GemmConfig(
            self.rows,
            self.columns,
            DEPTH * self.ways,
            self.warps,
            self.stages,
            True,
            backend="cuda",
        )


@dataclass(frozen=True)
class Kernel:
    """All but the shape that is fixed at compile time. The reader fetches only a's fields."""

    a: TileReader
    b: Variant
    out_dtype: torch.dtype
    paired: bool
    """Two neighbouring results are one aligned store."""
    bias_dtype: torch.dtype | None
    groups: str
    arch: str | None
    target: str | None

    @property
    def a_format(self) -> Format:
        return (
            self.a.input.variant.formats[0]
            if isinstance(self.a.input, Storage)
            else VALUE_FORMATS[self.a.dtype]
        )

    @property
    def scales_by_step(self) -> bool:
        """Whether a has scales along K."""
        stored = self.a.input
        return isinstance(stored, Storage) and any(
            field.level.columns != ALL for field in stored.variant.fields
        )

    @property
    def shared_bytes(self) -> int:
        return min(features(arch).shared_bytes for arch in (self.arch, self.target))

    @property
    def decoder(self) -> Decoder:
        found = decoder(self.b, self.a_format, self.shared_bytes)
        assert found is not None
        return found


def kernel_of(problem: GemmProblem) -> Kernel:
    assert isinstance(problem.b, Prepared)
    reader, out = read(problem.a, problem.a_size, problem.arch, True)[0], problem.out.values
    paired = (
        out.strides[2] == 1
        and not (out.address // out.itemsize | problem.n | (problem.out_row_stride or 0)) % 2
    )
    groups = "none" if not problem.grouping else "masked" if problem.grouping.masked else "runs"
    if isinstance(problem.a, Plain):  # nothing but its dtype matters
        dense = Plain(replace(problem.a.values, strides=(0, 0, 1)), problem.a.dtype)
        reader = read(dense, (1, 1, 16), None, True)[0]
    else:
        reader = replace(reader, tiling=Tiling(Axis(0), Axis(0), 1), aligned=False)
    bias, target = problem.bias.dtype if problem.bias else None, problem.target or problem.arch
    return Kernel(reader, problem.b.variant, problem.out.dtype, paired, bias, groups, problem.arch, target)


@functools.cache
def fitted(kernel: Kernel, shape: Shape) -> tuple[int, int, int] | None:
    """Its stages, blocks and shared bytes, if two stages fit. Fewer blocks make room for large tables."""
    boxes = kernel.a_format.bits // 8
    stage = shape.ways * (boxes * shape.rows * 128 + shape.columns // ROWS * layout_of(kernel.b).size)
    stage += 16 * _halves(kernel, shape) + kernel.scales_by_step * shape.ways * max(8, shape.rows) * 4
    fixed = kernel.decoder.table_bytes + (shape.ways - 1) * shape.columns * max(8, shape.rows) * 4
    # At most, a `Table` holds 13 bytes a code and its buckets.
    static = sum((13 << bits) + 128 for bits in layout_of(kernel.b).decoding.lookups)
    limit = kernel.shared_bytes + RESERVED_BYTES
    for blocks in range(shape.blocks, 0, -1):
        room = limit // blocks - RESERVED_BYTES - fixed - -(-static // 1024) * 1024
        least = 2 if blocks == 1 else 3 if shape.ways >= 4 else 4  # with more ways, a stage is deeper
        if (stages := min(shape.stages, room // stage)) >= min(shape.stages, least):
            holds_sums = not shape.splits or 4 * shape.rows * shape.columns <= stages * stage - 4096
            return (stages, blocks, stages * stage + fixed) if holds_sums else None
    return None


def _halves(kernel: Kernel, shape: Shape) -> int:
    return 2 if shape.wgmma and shape.rows >= 128 and kernel.a_format.bits == 16 else 1


def _mma(kernel: Kernel, shape: Shape) -> str:
    formats = kernel.decoder.format, kernel.a_format
    if kernel.a_format.bits == 16:
        types, family = ".".join(each.name for each in formats), "" if shape.wgmma else "_HALF"
    else:
        types = ".".join(
            f"e{f.exponent}m{f.mantissa}" if isinstance(f, FloatFormat) else "s8" for f in formats
        )
        family = "_FLOAT" if isinstance(kernel.a_format, FloatFormat) else "_INTEGER"
    if shape.wgmma:
        return f'QG{family}_REGISTER_MMA(Mma, {shape.rows}, "{types}")'
    return f'QG{family}_WARP_MMA(Mma, "{types}")'


def _rows_of_a(kernel: Kernel) -> str:
    if not isinstance(stored := kernel.a.input, Storage):
        return "using A = PlainRows;"
    declared = traits("TraitsA", kernel.a, 1, {"Input": input_type(stored, 1)})
    return f"{declared}using A = {instance('Scales', 'TraitsA', kernel.scales_by_step)};"


@functools.cache
def program(kernel: Kernel, shape: Shape) -> CudaProgram:
    stages, blocks, shared_bytes = fitted(kernel, shape) or (0, 0, 0)
    sums = shape.rows * shape.columns // (32 * shape.warps) * (16 // kernel.a_format.bits + shape.in_turn)
    registers = {8: 232, 12: 160}.get(shape.warps, 0) * (shape.wgmma and sums >= 96)
    loaders = 1 + kernel.scales_by_step if shape.bulk and not registers else 4
    own = {
        name: getattr(shape, name)
        for name in ("rows", "columns", "warps", "ways", "prefetched", "splits", "in_turn")
    }
    own["turns"] = shape.wgmma and kernel.a_format.bits == 8 and shape.rows >= 64 and shape.warps > 4
    own |= {"stages": stages, "halves": _halves(kernel, shape), "loaders": loaders, "registers": registers}
    own |= {
        "shared_bytes": shared_bytes,
        "scalers": kernel.scales_by_step,
        "polls": not features(kernel.arch).wgmma,
    }
    members = ", ".join(f"{name} = {int(value)}" for name, value in own.items())
    main = instance(
        "PreparedGemm",
        "Shape, Decoder",
        "BulkLoader" if shape.bulk else "VectorLoader",
        instance("WarpgroupProducts" if shape.wgmma else "WarpProducts", "Mma", shape.rows),
        "A",
        FORMATS[kernel.out_dtype],
        FORMATS[kernel.bias_dtype] if kernel.bias_dtype else "NoBias",
        kernel.paired,
        f"Groups::{kernel.groups}",
    )
    parts = (
        kernel.decoder.declarations,
        _rows_of_a(kernel),
        f"struct Shape {{ static constexpr u32 {members}; }};",
    )
    return CudaProgram(
        name="qgen_prepared_matmul",
        includes=(
            FOLDER / "kernel.cuh",
            kernel.b.scheme.folder / "kernels.cuh",
            *generated_headers(kernel.a.input),
        ),
        declarations="\n".join([*parts, _mma(kernel, shape), f"using Kernel = {main};"]),
        arguments=headers.struct(FOLDER / "stages.cuh", "PreparedArguments", len(kernel.a.arrays)),
        threads=32 * (shape.warps + loaders),
        resident_blocks=blocks,
        shared_bytes=shared_bytes,
        arch=kernel.target,
        specific=shape.wgmma,
    )
