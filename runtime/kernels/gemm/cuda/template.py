"""What sm90's kernel templates for weights as they are stored share: their programs, and launching them."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from qgen.dsl.ir.cxx import instance
from qgen.runtime.core.archs import features
from qgen.runtime.core.operand import Matrix, Quantized, Sizes, parts_of
from qgen.runtime.jit import driver, headers
from qgen.runtime.jit.cuda_program import CudaProgram
from qgen.runtime.jit.dispatch import Avoidable, Launcher, Run
from qgen.runtime.kernels.common.cuda.traits import FORMATS, generated_headers, input_type, traits
from qgen.runtime.kernels.common.cuda.traits import describe as describe_arrays
from qgen.runtime.kernels.common.reader import Arrays, TileReader, read
from qgen.runtime.kernels.common.tiling import Axis, Tiling
from qgen.runtime.kernels.gemm import method as methods
from qgen.runtime.kernels.gemm.cuda import launch
from qgen.runtime.kernels.gemm.cuda.launch import pitch_of
from qgen.runtime.kernels.gemm.method import Method
from qgen.runtime.kernels.gemm.problem import GemmConfig, GemmProblem, Routes
from qgen.runtime.kernels.gemm.templated import Template, Templated, unsupported_sizes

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


class HopperTemplate(Template):
    header: ClassVar[str]

    def program(self, problem: GemmProblem, config: GemmConfig) -> CudaProgram:
        return _program(self, describe(problem, config))

    def launcher(self, problem: GemmProblem, config: GemmConfig) -> Launcher:
        gathers, cluster, index = gathers_itself(problem, config), self.cluster(config), problem.device.index
        start, described, resize = launch.load(self, problem, config, gathers)
        arrays, (a_box, b_box) = readers(problem)[1][1], self.boxes(config)
        describe_arrays(described.b.sizes, arrays.all, arrays.size)
        described.sizes.a_pitch = pitch_of(problem.a, problem.a_size) if gathers else 0
        b_width, b_pitch = problem.b.row_bytes(problem.k), pitch_of(problem.stored_b, problem.b_size) or 0
        b_maps = driver.TensorMaps(problem.b_size[0] * problem.n, b_width, b_pitch, b_box, index)
        twin = type(described)
        point, copy = launch.addresser(twin, problem, config, gathers), twin.from_buffer_copy
        set_b, of_b = headers.writer(twin, "b", "arrays", count=len(described.b.arrays))
        width, pitch = problem.a.row_bytes(problem.k), described.result.pitch

        def launcher(sizes: Sizes) -> Run:
            filled, m, clusters = resize(sizes)
            # TMA is slow to fill in rows that do not exist.
            a_maps = driver.TensorMaps(
                m, width, pitch, (min(a_box[0], m), a_box[1]) if config.swap_ab else a_box, index
            )

            def run(
                a: Matrix, b: Matrix, out: Tensor, bias: Tensor | None, sums: None, routes: Routes | None
            ) -> None:
                rows = point(arguments := copy(filled), m, a, out, bias, routes)
                set_b(arguments, of_b, *(right := [*map(Tensor.data_ptr, parts_of(b))]))
                arguments.a_map, arguments.b_map = a_maps[rows.data_ptr()], b_maps[right[0]]
                start(clusters * cluster, arguments)

            return run

        return launcher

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
        problem.stored_b, problem.b_size, problem.arch, False
    )


def describe(problem: GemmProblem, config: GemmConfig) -> GemmKernel:
    a, b = (replace(each, tiling=Tiling(Axis(0), Axis(0), 1), aligned=False) for each, _ in readers(problem))
    bias, method = problem.bias.dtype if problem.bias else None, methods.choose(problem, problem.arch)
    grouping = bool(problem.grouping), gathers_itself(problem, config)
    return GemmKernel(a, b, method, problem.out.dtype, bias, *grouping, replace(config, split_k=1))


@functools.cache
def _program(own: HopperTemplate, kernel: GemmKernel) -> CudaProgram:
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


def hopper(formats: Callable[[GemmProblem], str | None], *templates: HopperTemplate) -> Templated:
    """`formats` says why the operands' are not the templates'."""

    def unsupported(problem: GemmProblem) -> str | None:
        if problem.arch != ARCH or problem.target not in (ARCH, None):
            return f"it needs {ARCH}"
        if problem.grouping.masked if problem.grouping else problem.b_size[0] > 1:
            return "it needs each operand to be one matrix"
        return formats(problem) or ((reason := _unsupported_layout(problem)) and Avoidable(reason))

    return Templated(lambda problem: templates, unsupported)


def _unsupported_layout(problem: GemmProblem) -> str | None:
    out = problem.out.values
    pitches = launch.pitch_of_a(problem), pitch_of(problem.stored_b, problem.b_size)
    if (isinstance(problem.a, Quantized) and readers(problem)[0][1].size[0] > 1) or None in pitches:
        return "it needs each operand to be one matrix, whose rows are contiguous and aligned to 16 bytes"
    if (
        out.itemsize != 2
        or out.strides[2] != 1
        or out.address
        or problem.n % 8
        or (problem.out_row_stride or 1) % 8
    ):
        return "it needs a 16-bit result whose rows are whole, aligned vectors of 16 bytes"
    return unsupported_sizes(problem)


def gathers_itself(problem: GemmProblem, config: GemmConfig) -> bool:
    """Whether the kernel fetches a's rows from where they lie. Otherwise it is given them in order."""
    if config.swap_ab or not problem.gathers or problem.n > MOST_GATHERING_COLUMNS:
        return False
    pitch = pitch_of(problem.a, problem.a_size)
    return bool(pitch and pitch * problem.a_size[1] < 1 << 32)
