"""What each of sm90's kernel templates says of itself, and the program that a config makes of one."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch

from qgen.runtime.core.archs import features
from qgen.runtime.core.operand import Operand
from qgen.runtime.core.shapes import Triple, round_up
from qgen.runtime.jit import headers
from qgen.runtime.jit.cuda_program import CudaProgram
from qgen.runtime.kernels.common.cuda.traits import FORMATS, generated_headers, input_type, instance, traits
from qgen.runtime.kernels.common.reader import Arrays, TileReader, read
from qgen.runtime.kernels.common.tiling import Axis, Tiling
from qgen.runtime.kernels.gemm import method as methods
from qgen.runtime.kernels.gemm.method import Method
from qgen.runtime.kernels.gemm.problem import GemmConfig, GemmProblem

FOLDER = Path(__file__).parent
ARCH = "sm90"
SHARED_BYTES = features(ARCH).shared_bytes
MOST_GATHERING_COLUMNS = 512
"""Wider matmuls read each row so often that a sorted copy pays."""

Box = tuple[int, int]


@dataclass(frozen=True)
class GemmKernel:
    """All that is fixed at compile time. The readers fetch only fields, with tiles of one element."""

    a: TileReader
    b: TileReader
    method: Method
    out_dtype: torch.dtype
    bias_dtype: torch.dtype | None
    grouped: bool
    gathers: bool
    config: GemmConfig
    """Its warps multiply, and four more load."""

    @property
    def result_formats(self) -> tuple[str, str]:
        return FORMATS[self.out_dtype], FORMATS[self.bias_dtype] if self.bias_dtype else "NoBias"


class Grid(NamedTuple):
    """The clusters' tiles, and how many clusters go through them."""

    down: int
    across: int
    clusters: int
    halved: int = 0
    """So many of the last tiles are cut in two, to fill the last round."""


class Template(ABC):
    """By default the weights are the tensor cores' left operand, and a cluster's blocks share out K."""

    header: ClassVar[str]
    times: ClassVar[Mapping[GemmConfig, tuple[float, ...]]]
    """The configs among which the default is chosen, with their `costs.Times`."""
    only_tuned: ClassVar[tuple[GemmConfig, ...]] = ()
    splits: ClassVar[tuple[int, ...]] = (1, 2, 3, 4)

    @property
    def tunable(self) -> tuple[GemmConfig, ...]:
        return *self.times, *self.only_tuned

    def splits_for(self, problem: GemmProblem, config: GemmConfig) -> tuple[int, ...]:
        """Those with which a config is worth trying."""
        rows = min(128, max(16, problem.group_rows(problem.m)))
        if not rows // 2 <= config.block_m <= 2 * rows:
            return ()
        return self.splits if problem.m <= 512 else self.splits[:2]

    def cluster(self, config: GemmConfig) -> int:
        """Its blocks."""
        return config.split_k

    def grid(self, problem: GemmProblem, m: int, config: GemmConfig, resident: int) -> Grid:
        """Where so many clusters run at once. One that shares out K has one tile."""
        down, across = problem.row_blocks(m, config.block_m), -(-problem.n // config.block_n)
        return Grid(down, across, down * across if config.split_k > 1 else min(down * across, resident))

    @abstractmethod
    def boxes(self, config: GemmConfig) -> tuple[Box, Box]:
        """What TMA copies of each operand at once, in rows and bytes."""

    @abstractmethod
    def shared_bytes(self, kernel: GemmKernel) -> int: ...

    @abstractmethod
    def declarations(self, kernel: GemmKernel) -> str:
        """Of the types `A`, `B` and `Main`, from `TraitsA` and `TraitsB`."""


def swapped_config(block_m: int, block_n: int, block_k: int, stages: int) -> GemmConfig:
    return GemmConfig(block_m, block_n, block_k, block_n // 16, stages, True, backend="cuda")


def swapped(kernel: GemmKernel, mainloop: str) -> str:
    return f"using Main = {instance('SwapAB', mainloop, *kernel.result_formats, kernel.grouped)};"


def readers(problem: GemmProblem) -> tuple[tuple[TileReader, Arrays], ...]:
    return read(problem.a, problem.a_size, problem.arch, True), read(
        problem.b, problem.b_size, problem.arch, False
    )


def describe(problem: GemmProblem, config: GemmConfig) -> GemmKernel:
    a, b = (replace(each, tiling=Tiling(Axis(0), Axis(0), 1), aligned=False) for each, _ in readers(problem))
    bias, method = problem.bias.dtype if problem.bias else None, methods.choose(problem, problem.arch)
    grouping = bool(problem.grouping), gathers_itself(problem, config)
    return GemmKernel(a, b, method, problem.out.dtype, bias, *grouping, replace(config, split_k=1))


@functools.cache
def program(own: Template, kernel: GemmKernel) -> CudaProgram:
    threads, shared = 32 * kernel.config.warps + 128, own.shared_bytes(kernel)
    named = {"TraitsA": kernel.a, "TraitsB": kernel.b}
    declared = [traits(name, each, 1, {"Input": input_type(each.input, 1)}) for name, each in named.items()]
    return CudaProgram(
        name="qgen_matmul",
        includes=(FOLDER / own.header, *generated_headers(kernel.a.input, kernel.b.input)),
        declarations="\n".join([*declared, own.declarations(kernel), "using Kernel = Gemm<Main, A, B>;"]),
        arguments=headers.struct(
            FOLDER / "arguments.cuh", "GemmArguments", len(kernel.a.arrays), len(kernel.b.arrays)
        ),
        threads=threads,
        resident_blocks=max(1, min(SHARED_BYTES // (shared + 1024), 768 // threads)),
        shared_bytes=shared,
        arch=ARCH,
        specific=True,
    )


def pitches(problem: GemmProblem) -> list[int | None]:
    """Of a and b. Rows that are gathered first are dense."""
    size, gathers = problem.a.row_bytes(problem.k), problem.grouping and problem.grouping.gathers
    own = (None if size % 16 else size) if gathers else pitch_of(problem.a, problem.a_size)
    return [own, pitch_of(problem.b, problem.b_size)]


def pitch_of(operand: Operand, size: Triple) -> int | None:
    """The bytes from one row to the next, if TMA can step through those of all matrices."""
    first, (matrices, rows, _), width = operand.arrays[0], size, operand.row_bytes(size[2])
    matrix, row = (stride * first.itemsize for stride in first.strides[:2])
    pitch = row if rows > 1 else matrix if matrices > 1 else round_up(width, 16)
    if first.strides[2] != 1 or first.address or (matrices > 1 and matrix != rows * pitch):
        return None
    return pitch if pitch % 16 == 0 and pitch >= width else None


def gathers_itself(problem: GemmProblem, config: GemmConfig) -> bool:
    """Whether the kernel fetches a's rows from where they lie. Otherwise it is given them in order."""
    if (
        config.swap_ab
        or not (problem.grouping and problem.grouping.gathers)
        or problem.n > MOST_GATHERING_COLUMNS
    ):
        return False
    pitch = pitch_of(problem.a, problem.a_size)
    return bool(pitch and pitch * problem.a_size[1] < 1 << 32)
