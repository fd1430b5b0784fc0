"""Checking a matmul's arguments, describing it as a problem, and binding that."""

import torch
from torch import Tensor

from qgen.dsl.ir.levels import ALL
from qgen.runtime.core import shapes
from qgen.runtime.core.archs import arch_of, check_arch
from qgen.runtime.core.batch import Batch
from qgen.runtime.core.dtypes import check_value_dtype
from qgen.runtime.core.operand import Matrix, Prepared, Sizes, indices, operand_of, plain
from qgen.runtime.core.prepared.tensor import PreparedTensor
from qgen.runtime.core.scheme import Variant
from qgen.runtime.core.storage import check_tensor
from qgen.runtime.core.tensor import QuantizedTensor
from qgen.runtime.jit import backends
from qgen.runtime.jit.dispatch import Run
from qgen.runtime.kernels.gemm import reference, tuning
from qgen.runtime.kernels.gemm.method import INT8
from qgen.runtime.kernels.gemm.problem import GemmProblem
from qgen.runtime.ops import calls, launchers
from qgen.runtime.ops.prepare import adapter


def name_of(x: Matrix) -> str:
    return f"{x.scheme if isinstance(x, QuantizedTensor) else x.dtype} {list(x.shape)}"


def check_operands(a: Matrix, b: Matrix) -> None:
    for x, argument in ((a, "a"), (b, "b")):
        if not isinstance(x, QuantizedTensor):
            check_tensor(x, argument)
            check_value_dtype(x.dtype, argument)


def mismatch(a: Matrix, b: Matrix) -> str:
    if a.shape[-1] != b.shape[-1]:
        return "their last dimensions differ"
    return f"a is on {a.device} and b on {b.device}" if a.device != b.device else ""


def result_shape(a: Matrix, b: Matrix) -> tuple[int, ...]:
    check_operands(a, b)
    if len(a.shape) < 1 or len(b.shape) < 2:
        reason = "a must be [..., K] and b [..., N, K]"
    elif len(b.shape) > 2 and a.shape[:-2] != b.shape[:-2]:
        reason = "b must be one matrix, or have the leading dimensions of a"
    elif not (reason := mismatch(a, b)):
        return (*a.shape[:-1], b.shape[-2])
    raise ValueError(f"cannot multiply a, {name_of(a)}, by b, {name_of(b)}: {reason}")


def result(
    a: Matrix, shape: tuple[int, ...], dtype: torch.dtype | None, out: Tensor | None, masked: bool = False
) -> Tensor:
    """A new tensor, or the caller's once it is checked. No kernel writes masked rows."""
    if out is None:
        dtype = dtype or (a.dtype if isinstance(a, Tensor) else torch.bfloat16)
        check_value_dtype(dtype, "out_dtype")
        return (torch.zeros if masked else torch.empty)(shape, dtype=dtype, device=a.device)
    check_tensor(out, "out")
    check_value_dtype(out.dtype, "out")
    if out.shape != shape or out.device != a.device:
        raise ValueError(
            f"out must have shape {list(shape)} on {a.device}, not {list(out.shape)} on {out.device}"
        )
    if dtype is not None and out.dtype != dtype:
        raise TypeError(f"out has dtype {out.dtype}, but out_dtype is {dtype}")
    return out


def describe(
    a: Matrix,
    b: Matrix,
    bias: Tensor | None,
    sums: Tensor | None,
    out: Tensor,
    arch: str | None,
    batch_invariant: bool,
) -> GemmProblem:
    arch, width = check_arch(arch) or arch_of(a.device), b.shape[-2]
    calls.check_writable(out, "out")
    if plain(out).scattered:
        raise ValueError(f"one stride must step through the leading dimensions of out, not {out.stride()}")
    for vector, argument in ((bias, "bias"), (sums, "code_sums")):
        if vector is not None:
            check_tensor(vector, argument)
            calls.check_shape(vector, argument, (width,), a.device)
    if bias is not None:
        check_value_dtype(bias.dtype, "bias")
    if sums is not None:
        _check_sums(a, b)
    return GemmProblem(
        operand_of(a),
        Prepared(b.variant) if isinstance(b, PreparedTensor) else operand_of(b),
        shapes.matrices_of(a.shape),
        shapes.matrices_of(b.shape),
        plain(out),
        None if bias is None else plain(bias),
        None if sums is None else indices(sums, "code_sums", a.device, 1),
        bool(batch_invariant),
        device=a.device,
        arch=arch,
    )


def bind(
    problem: GemmProblem, a: Matrix, b: Matrix, backend: str | None, again: Run
) -> tuple[launchers.Resize, bool]:
    """`again` is the op itself, for operands that must change their form first."""
    batch, empty = Batch(a.shape), 0 in (*problem.a_size, *problem.b_size)
    backends.check(backend, problem.device)
    resizable = batch.resizable and (len(a.shape) == 2 if problem.grouping else len(b.shape) == 2)
    if isinstance(b, PreparedTensor) and empty:
        return lambda *_: lambda *_: None, False
    if isinstance(b, PreparedTensor) and (adapt := adapter(problem, backend)):
        return lambda *_: lambda a, b, *rest: again(*adapt(a, b), *rest), resizable
    launcher = reference.bind(problem) if empty else tuning.bind(problem, backend)
    return lambda tokens, pitches: launcher(tuple.__new__(Sizes, (batch.size(tokens), pitches))), resizable


def _is_int8_by_rows(variant: Variant) -> bool:
    """Whether its codes are plain INT8, with one scale along each row."""
    plain = variant.linear is not None and variant.record is None and variant.formats == (INT8,)
    return plain and all(field.level.columns == ALL for field in variant.fields)


def _check_sums(a: Matrix, b: Matrix) -> None:
    if isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor) and len(b.shape) == 2:
        offsets = [isinstance(x.variant.linear and x.variant.linear.offset, str) for x in (a, b)]
        if offsets == [True, False] and all(_is_int8_by_rows(x.variant) for x in (a, b)):
            return
    raise ValueError(
        "code_sums is for INT8 with one scale along each row, a zero point in a alone, and one matrix as b; "
        f"not for {name_of(a)} by {name_of(b)}"
    )
