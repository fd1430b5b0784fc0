"""What the prepared matmul takes, and launching it."""

import functools
from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from qgen.runtime.core.archs import features
from qgen.runtime.core.operand import Matrix, Operand, Plain, Prepared, Quantized, Sizes
from qgen.runtime.core.prepared.layout import DEPTH, ROWS, layout_of
from qgen.runtime.core.prepared.tensor import PreparedTensor
from qgen.runtime.core.scheme import Variant
from qgen.runtime.core.shapes import ceil_div
from qgen.runtime.jit import driver
from qgen.runtime.jit.cuda_program import CudaProgram
from qgen.runtime.jit.dispatch import Launcher, Run
from qgen.runtime.kernels.common.reader import read
from qgen.runtime.kernels.common.tiling import divisor
from qgen.runtime.kernels.gemm import method
from qgen.runtime.kernels.gemm.costs import Times
from qgen.runtime.kernels.gemm.cuda import launch
from qgen.runtime.kernels.gemm.prepared import shapes
from qgen.runtime.kernels.gemm.prepared.decoders import decoder
from qgen.runtime.kernels.gemm.prepared.program import Kernel, Shape, fitted, kernel_of, program
from qgen.runtime.kernels.gemm.problem import GemmConfig, GemmProblem, Routes
from qgen.runtime.kernels.gemm.templated import Template, Templated, unsupported_sizes

DECODED_ROWS, READING_A = 20, 0.15
"""So many rows' products take as long as the cheapest decoding. A byte of a costs so much of a weight's."""
LEAST_LAUNCH, CLUSTER_LAUNCH = 1.2, 0.7
"""Microseconds that no wait for memory hides, whatever a fit makes of them."""
SUSTAINED = 4 * 10**11
"""In so many multiplications the GPU meets its power limit, where the tallest tiles are the fastest."""


def multiplies_codes(a: Variant, b: Variant, *archs: str | None) -> bool:
    """Whether a's codes can go to the 8-bit tensor cores as they lie."""
    [format, *_], offset = a.formats, a.linear.offset if a.linear else None
    if offset != 0 or a.record or method.needs_tables(a) or any(f.level.columns % DEPTH for f in a.fields):
        return False
    return format in (method.INT8, *method.fp8_formats(*archs)) and decoder(b, format) is not None


def unsupported_rest(problem: GemmProblem) -> str | None:
    """Why no form of a would do."""
    if not isinstance(problem.b, Prepared):
        return "it needs weights from qgen.prepare"
    if not all(features(arch).ptx for arch in (problem.arch, problem.target or problem.arch)):
        return "it needs sm80 or later"
    if isinstance(problem.a, Plain) and problem.a.dtype.itemsize != 2:
        return "it needs 16-bit or quantized values in a"
    if problem.b_size[0] > 1 and not problem.grouping:
        return "it needs b to be one matrix"
    if problem.sums or problem.out_row_stride is None:
        return "it takes no code_sums, and needs one stride for all rows of out"
    return unsupported_sizes(problem)


def takes_as_it_is(problem: GemmProblem) -> bool:
    """Of a. Otherwise its values must be copied into aligned rows of 16 bits."""
    a: Operand = problem.a
    if isinstance(a, Quantized):
        assert isinstance(problem.b, Prepared)
        merges = read(a, problem.a_size, problem.arch, True)[1].size[0] == 1
        if not (merges and multiplies_codes(a.variant, problem.b.variant, problem.arch, problem.target)):
            return False
    return launch.pitch_of_a(problem) is not None


def _unsupported(problem: GemmProblem) -> str | None:
    reason = unsupported_rest(problem)
    return reason or (
        None if takes_as_it_is(problem) else "it needs a's rows in 16 bits, aligned to 16 bytes"
    )


class PreparedTemplate(Template):
    def __init__(
        self, times: Mapping[Shape, tuple[float, ...]], work: float = 1, narrowing: float = 0
    ) -> None:
        """`work` is the decoder's, and `narrowing` the bytes of a value of a over those of a weight."""
        self.work, self.narrowing = work, narrowing
        self.shapes = {shape.config: shape for shape in times}
        self.times = {shape.config: own for shape, own in times.items()}
        self.tallest = max(shape.rows for shape in times)

    def shape_of(self, config: GemmConfig) -> Shape:
        return self.shapes[replace(config, split_k=1)]

    def splits_for(self, problem: GemmProblem, config: GemmConfig) -> tuple[int, ...]:
        rows = min(self.tallest, problem.group_rows(problem.m))
        if not rows // 4 <= config.block_m <= max(32, 4 * rows):
            return ()
        shape = self.shape_of(config)
        if problem.m * problem.n * problem.k > SUSTAINED and shape.rows < rows and not shape.in_turn:
            return ()
        return self.splits if shape.splits else self.splits[1:] if shape.in_turn else (1,)

    def weighted(self, config: GemmConfig, times: Times) -> Times:
        """Decoding weighs less the more rows share it. Narrow tiles read a again and again."""
        slower = 1 + (self.work - 1) * min(0.85, DECODED_ROWS / config.block_m)
        memory = 1 + READING_A * self.narrowing * config.block_m / config.block_n
        launch = max(times.launch, LEAST_LAUNCH) + (config.split_k > 1) * CLUSTER_LAUNCH
        return Times(launch, times.step * slower, times.shared_step * slower, times.ends, times.split, memory)

    def spread(self, config: GemmConfig) -> GemmConfig:
        return replace(config, split_k=1) if self.shape_of(config).in_turn else config

    def cluster(self, config: GemmConfig) -> int:
        return config.split_k if self.spread(config).split_k > 1 else 0

    def program(self, problem: GemmProblem, config: GemmConfig) -> CudaProgram:
        return program(kernel_of(problem), self.shape_of(config))

    def launcher(self, problem: GemmProblem, config: GemmConfig) -> Launcher:
        shape, cluster, index = self.shape_of(config), self.cluster(config), problem.device.index
        start, described, resize = launch.load(self, problem, config, False)
        described.parts = divisor(config.split_k)
        described.tiles, described.depth = ceil_div(problem.n, ROWS), ceil_div(problem.k, DEPTH)
        described.out_column = problem.out.values.strides[2] * problem.out.dtype.itemsize
        point, copy = launch.addresser(twin := type(described), problem, config, False), twin.from_buffer_copy
        width, pitch = problem.a.row_bytes(problem.k), described.result.pitch
        matrices = problem.a_size[0] if problem.grouping else 1

        def launcher(sizes: Sizes) -> Run:
            filled, m, clusters = resize(sizes)
            filled.box_rows = min(shape.rows, matrices * m)
            a_maps = driver.TensorMaps(matrices * m, width, pitch, (filled.box_rows, 128), index)
            blocks = clusters * (cluster or 1)

            def run(
                a: Matrix,
                b: PreparedTensor,
                out: Tensor,
                bias: Tensor | None,
                sums: None,
                routes: Routes | None,
            ) -> None:
                rows, held = point(arguments := copy(filled), m, a, out, bias, routes), b._held
                arguments.chunks, arguments.row_scales = held[0].data_ptr(), held[1].data_ptr()
                if shape.bulk:
                    arguments.a_map = a_maps[rows.data_ptr()]
                start(blocks, arguments)

            return run

        return launcher


@functools.cache
def _template(kernel: Kernel, batch_invariant: bool) -> PreparedTemplate:
    hopper = all(features(arch).wgmma for arch in (kernel.arch, kernel.target))
    listed = shapes.table(hopper, kernel.a_format.bits, kernel.groups != "none", batch_invariant)
    narrowing = kernel.a_format.bits * ROWS * DEPTH / (8 * layout_of(kernel.b).size)
    usable = {shape: times for shape, times in listed.items() if fitted(kernel, shape)}
    return PreparedTemplate(usable or shapes.SMALLEST, kernel.decoder.work, narrowing)


impl = Templated(lambda problem: (_template(kernel_of(problem), problem.batch_invariant),), _unsupported)
