"""The matmul in plain PyTorch: the dequantized operands, multiplied in float64 where the device has it."""

import itertools

import torch
from torch import Tensor

from qgen.runtime.core.archs import has_float64
from qgen.runtime.core.operand import Matrix, Prepared, quantized
from qgen.runtime.core.shapes import matrices_of
from qgen.runtime.core.slicing import matrix_of
from qgen.runtime.core.tensor import QuantizedTensor, assemble
from qgen.runtime.jit.dispatch import Launcher, Program
from qgen.runtime.kernels.convert.reference.impl import decode
from qgen.runtime.kernels.gemm.problem import GemmConfig, GemmProblem, Routes


def unsupported(problem: GemmProblem) -> str | None:
    return "it needs weights as they are stored" if isinstance(problem.b, Prepared) else None


def programs(problem: GemmProblem) -> list[Program]:
    return []


def configs(problem: GemmProblem) -> list[GemmConfig]:
    return []


def bind(problem: GemmProblem) -> Launcher:
    return lambda sizes: _multiply


@torch.no_grad()
def _multiply(
    a: Matrix, b: Matrix, out: Tensor, bias: Tensor | None, sums: Tensor | None, routes: Routes | None
) -> None:
    if routes:
        return _multiply_groups(values_of(a), b, routes, out)
    exact = values_of(a) @ values_of(b).mT
    if sums is not None and a.shape[-1]:
        exact += correction(a, b, sums)
    out.copy_(exact if bias is None else exact + bias)


def correction(a: Matrix, b: Matrix, sums: Tensor) -> Tensor:
    """What it adds that the caller's sums of b's codes are not the true ones."""
    assert isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor)
    return _of_code(a, 0) * (_of_code(b, 1).flatten() * (sums - b.codes.sum(1)))


def _multiply_groups(x: Tensor, b: Matrix, routes: Routes, out: Tensor) -> None:
    """Unlike the kernels, this waits for the counts."""
    counts = routes.counts.clamp(0, out.shape[-2]).tolist()

    def weights(group: int) -> Tensor:
        return values_of(b[group] if isinstance(b, Tensor) else matrix_of(b, group)).T

    if x.ndim == 3:
        for group, count in enumerate(counts):
            out[group, :count] = x[group, :count] @ weights(group)
        return
    x, found = x if routes.sources is None else x[routes.sources], out.new_zeros(out.shape)
    for group, (start, end) in enumerate(itertools.pairwise(itertools.accumulate(counts, initial=0))):
        if len(rows := x[start:end]):
            factors = 1 if routes.factors is None else routes.factors[start:end, None]
            found[start:end] = rows @ weights(group) * factors
    out[slice(None) if routes.targets is None else routes.targets] = found


def values_of(x: Matrix) -> Tensor:
    dtype, size = torch.float64 if has_float64(x.device) else torch.float32, matrices_of(x.shape)
    if isinstance(x, Tensor) or 0 in size:
        return x.to(dtype) if isinstance(x, Tensor) else x.codes.new_empty(x.shape, dtype=dtype)
    stored = quantized(x.variant, x.scale_layout, x._parts)
    return decode(stored, x._parts, size).expand(size).reshape(x.shape).to(dtype)


def _of_code(q: QuantizedTensor, code: int) -> Tensor:
    """What one code means in each row."""
    shape = torch.Size((*q.shape[:-1], 1))
    return values_of(
        assemble(q._key, q._names, [q.codes.new_full(shape, code), *q._parts[1:]], shape, q.scale_layout)
    )
