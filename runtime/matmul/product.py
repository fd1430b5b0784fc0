"""Checking a matmul's arguments, and describing the call with everything but the data."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qgen.dsl.formats import IntFormat
from qgen.dsl.levels import ALL
from qgen.runtime import calls, shapes
from qgen.runtime.devices import arch_of, check_arch
from qgen.runtime.dtypes import check_value_dtype
from qgen.runtime.job import Job, Operand, Plain, Quantized
from qgen.runtime.storage import check_tensor
from qgen.runtime.tensor import QuantizedTensor

Matrix = Tensor | QuantizedTensor


@dataclass(frozen=True)
class Grouping:
    """Each group of a's rows has its own matrix of b."""

    masked: bool
    """The groups are a's matrices, rather than runs of its rows."""
    count_size: int
    gathers: bool
    scatters: bool
    weighs: bool


@dataclass(frozen=True)
class Product:
    """`a @ b.T`. Each operand is the job that would dequantize it."""

    a: Job
    b: Job
    out: Plain
    bias: Plain | None
    sums: Operand | None
    batch_invariant: bool
    grouping: Grouping | None = None
    grouped_rows: int = 0
    """Of all groups, or of each masked one."""

    @property
    def group_rows(self) -> int:
        """The rows that meet one matrix of b, on average."""
        if self.grouping is None:
            return self.rows
        return self.grouped_rows if self.grouping.masked else -(-self.grouped_rows // self.b.size[0])

    def most_blocks(self, height: int) -> int:
        """That the groups can be cut into, with the rows after them."""
        rows, groups = self.grouped_rows, self.b.size[0]
        if self.grouping and self.grouping.masked:
            return groups * -(-rows // height)
        return min(rows, (rows + (groups + 1) * (height - 1)) // height)

    @property
    def rows(self) -> int:
        """Of all of a's matrices."""
        return self.a.size[0] * self.a.size[1]

    @property
    def out_row_stride(self) -> int | None:
        """The one that steps through all those rows of the result, if one does."""
        (matrices, rows, _), (matrix, row, _) = self.a.size, self.out.values.strides
        if self.rows == 1:
            return self.n
        return matrix if rows == 1 else row if matrices == 1 or matrix == rows * row else None

    @property
    def n(self) -> int:
        return self.b.size[1]

    @property
    def k(self) -> int:
        return self.b.size[2]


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
) -> Product:
    arch, width = check_arch(arch) or arch_of(a.device), b.shape[-2]
    calls.check_writable(out, "out")
    if calls.plain(out).scattered:
        raise ValueError(f"one stride must step through the leading dimensions of out, not {out.stride()}")
    for vector, argument in ((bias, "bias"), (sums, "code_sums")):
        if vector is not None:
            check_tensor(vector, argument)
            if vector.shape != (width,) or vector.device != a.device:
                found = f"{list(vector.shape)} on {vector.device}"
                raise ValueError(f"{argument} must have shape [{width}] on {a.device}, not {found}")
    if bias is not None:
        check_value_dtype(bias.dtype, "bias")
    if sums is not None:
        _check_sums(a, b)
    return Product(
        _job(a, arch),
        _job(b, arch),
        calls.plain(out),
        None if bias is None else calls.plain(bias),
        None if sums is None else calls.indices(sums, "code_sums", a.device, 1),
        bool(batch_invariant),
    )


def _job(x: Matrix, arch: str | None) -> Job:
    if isinstance(x, QuantizedTensor):
        return calls.dequantizing(x, torch.float32, arch).job
    source = calls.plain(x)
    return Job(shapes.matrices_of(x.shape), x.dtype, source, source, {}, x.device, arch)


def is_int8_by_rows(source: object) -> bool:
    """Whether its codes are plain INT8, with one scale along each row."""
    if not isinstance(source, Quantized):
        return False
    variant = source.variant
    plain = (
        variant.linear is not None and variant.record is None and variant.formats == (IntFormat("", 8, True),)
    )
    return plain and all(field.level.columns == ALL for field in variant.fields)


def _check_sums(a: Matrix, b: Matrix) -> None:
    if isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor) and len(b.shape) == 2:
        offsets = [isinstance(x.variant.linear and x.variant.linear.offset, str) for x in (a, b)]
        if offsets == [True, False] and all(is_int8_by_rows(_job(x, None).source) for x in (a, b)):
            return
    raise ValueError(
        "code_sums is for INT8 with one scale along each row, a zero point in a alone, and one matrix as b; "
        f"not for {name_of(a)} by {name_of(b)}"
    )
