"""A few rows meet each tile of the weights as it is decoded. More meet slabs of them in PyTorch's matmul."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from qgen.dsl.ir.cxx import instance
from qgen.runtime.core.operand import Matrix, Operand, Quantized, parts_of
from qgen.runtime.core.shapes import ceil_div, matrices_of, round_up
from qgen.runtime.jit import headers
from qgen.runtime.jit.cxx import CpuProgram
from qgen.runtime.jit.dispatch import Launcher, Program
from qgen.runtime.kernels.common.cpu import traits
from qgen.runtime.kernels.gemm import reference
from qgen.runtime.kernels.gemm.cpu import codes
from qgen.runtime.kernels.gemm.problem import GemmConfig, GemmProblem, Routes

HEADER = Path(__file__).with_name("products.hpp")
FEW_ROWS, STEP = 8, 64
SLAB = 1 << 22
"""The most values of the weights that are decoded at once, unless one row has more."""


def unsupported(problem: GemmProblem) -> str | None:
    return reference.unsupported(problem)


def configs(problem: GemmProblem) -> list[GemmConfig]:
    return []


def programs(problem: GemmProblem) -> list[Program]:
    own = _Product(problem)
    decodes = [own.of_a] if isinstance(problem.a, Quantized) else []
    return [kernel.program for kernel in (own.dots, own.of_b, *decodes)]


def bind(problem: GemmProblem) -> Launcher:
    own = _Product(problem)
    own.dots.program.load()  # the others wait for a call with many rows
    return lambda sizes: own.multiply


@dataclass(frozen=True)
class _Kernel:
    file: str
    name: str
    types: tuple[object, ...]
    operands: tuple[Operand, ...]

    @functools.cached_property
    def program(self) -> CpuProgram:
        count = sum(len(each.arrays) for each in self.operands)
        schemes = (traits.generated(each.variant)[0] for each in self.operands if isinstance(each, Quantized))
        arguments = headers.struct(HEADER, "ProductArguments", count)
        return CpuProgram(
            (HEADER.with_stem(self.file), *schemes), instance(self.name, count, *self.types), arguments
        )

    @functools.cached_property
    def tile(self) -> tuple[int, int]:
        return traits.tile_columns(*self.operands, unit=STEP), traits.span(*self.operands)

    def run(self, tensors: Sequence[Matrix], first_row: int, count: int, out: Tensor, **more: int) -> None:
        """For so many rows of the first tensor, counted through its matrices."""
        (_, height, width), (columns, span) = matrices_of(tensors[0].shape), self.tile
        parts = (part for each in tensors for part in parts_of(each))
        memories = list(map(traits.memory, parts, (array for each in self.operands for array in each.arrays)))
        if (offsets := traits.matrix_offsets(self.operands[0])) is not None:
            memories[0] = memories[0]._replace(offsets=offsets.data_ptr())
        arguments = self.program.arguments(
            out=out.data_ptr(),
            first_row=first_row,
            height=height,
            width=width,
            room=round_up(min(columns, width), span),
            columns=columns,
            arrays=tuple(memories),
            **more,
        )
        self.program.launch(arguments, count, width)

    def decoded(self, q: Matrix, first_row: int, out: Tensor) -> Tensor:
        self.run([q], first_row, len(out), out, pitch=out.stride(0))
        return out


def _floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


class _Product:
    def __init__(self, problem: GemmProblem) -> None:
        a, b = problem.a, problem.stored_b
        self.problem, self.n, self.k = problem, problem.n, problem.k
        self.of_a, self.of_b = (
            _Kernel("products", "Slab", (traits.reading(0, each),), (each,)) for each in (a, b)
        )
        if not problem.gathers and (integers := codes.integers(b, a)):
            self.dots = _Kernel("integers", "IntegerDots", integers, (b, a))
        elif nibbles := codes.nibbles(b, self.k):
            self.dots = _Kernel("nibbles", "NibbleDots", nibbles, (b,))
        elif wider := codes.in_bytes(b, self.k):
            self.dots = _Kernel("bytes", "ByteDots", wider, (b,))
        else:
            self.dots = _Kernel("products", "FloatDots", self.of_b.types, (b,))

    @torch.no_grad()
    def multiply(
        self,
        a: Matrix,
        b: Matrix,
        out: Tensor,
        bias: Tensor | None,
        sums: Tensor | None,
        routes: Routes | None,
    ) -> None:
        if routes:
            return self._groups(a, b, out, routes)
        matrices, rows, _ = matrices_of(a.shape)
        matrices, rows = (matrices, rows) if len(b.shape) > 2 else (1, matrices * rows)
        each = [self._rows(a, b, matrix, matrix * rows, rows) for matrix in range(matrices)]
        found = (each[0] if matrices == 1 else torch.stack(each)).view(out.shape)
        if sums is not None:
            found += reference.correction(a, b, sums)
        out.copy_(found if bias is None else found.add_(bias))

    def _groups(self, a: Matrix, b: Matrix, out: Tensor, routes: Routes) -> None:
        counts, most = routes.counts.clamp(0, out.shape[-2]).tolist(), out.shape[-2]
        if len(a.shape) == 3:
            for group, count in enumerate(counts):
                out[group, :count] = self._rows(a, b, group, group * most, count)
            return
        if routes.sources is not None:
            a = self._values(a, 0, a.shape[0])[routes.sources]
        found, ends = _floats(*out.shape).zero_(), itertools.accumulate(counts, initial=0)
        for group, (start, end) in enumerate(itertools.pairwise(min(end, a.shape[0]) for end in ends)):
            if end > start:
                factors = 1 if routes.factors is None else routes.factors[start:end, None]
                found[start:end] = self._rows(a, b, group, start, end - start) * factors
        out[slice(None) if routes.targets is None else routes.targets] = found.to(out.dtype)

    def _values(self, a: Matrix, first: int, count: int) -> Tensor:
        if isinstance(a, Tensor):
            return a.reshape(-1, self.k)[first : first + count].float()
        return self.of_a.decoded(a, first, _floats(count, self.k))

    def _rows(self, a: Matrix, b: Matrix, matrix: int, first: int, count: int) -> Tensor:
        """So many of a's rows, by one matrix of b."""
        found, n, pitch = _floats(count, self.n), self.n, round_up(self.k, STEP)
        if count > FEW_ROWS and not self.problem.batch_invariant:
            x, height = self._values(a, first, count), ceil_div(n, ceil_div(n * self.k, SLAB))
            slab = _floats(height, self.k)
            with torch.autocast("cpu", enabled=False):
                for start in range(0, n, height):
                    weights = self.of_b.decoded(b, matrix * n + start, slab[: n - start])
                    torch.mm(x, weights.T, out=found[:, start : start + height])
            return found
        for start in range(0, count, FEW_ROWS):
            out = found[start : start + FEW_ROWS]
            if len(self.dots.operands) > 1:
                own = {"first_x": first + start, "x_height": matrices_of(a.shape)[1]}
                self.dots.run([b, a], matrix * n, n, out, rows=len(out), pitch=pitch, **own)
            else:
                x = torch.nn.functional.pad(
                    self._values(a, first + start, len(out)), (0, pitch - self.k)
                ).contiguous()
                self.dots.run([b], matrix * n, n, out, rows=len(out), pitch=pitch, x=x.data_ptr())
        return found
