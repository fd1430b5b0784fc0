"""Caches kept as a list of separately allocated chunks."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qgen.runtime.core.dtypes import check_value_dtype
from qgen.runtime.core.operand import Plain, Sizes
from qgen.runtime.core.storage import check_tensor
from qgen.runtime.core.tensor import QuantizedTensor
from qgen.runtime.kernels.convert.problem import Members
from qgen.runtime.ops import calls, launchers
from qgen.runtime.ops.library import op

MAX_MEMBERS = 128
"""Of one launch, whose arguments hold every chunk's addresses."""


def dequantize_chunks(
    chunks: Sequence[QuantizedTensor],
    dtype: torch.dtype | None = None,
    *,
    backend: str | None = None,
    arch: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`torch.cat([dequantize(chunk, dtype) for chunk in chunks])`, without the tensors in between.

    Neighbours with the same scheme, shape and strides share a launch, up to 128 of them. Nothing is copied
    to the device, so a CUDA graph can capture the call.
    """
    if not isinstance(chunks, list | tuple):
        raise TypeError(f"chunks must be a list of quantized tensors, not {type(chunks).__name__}")
    if not chunks:
        raise ValueError("chunks must not be empty")
    for place, chunk in enumerate(chunks):
        if not isinstance(chunk, QuantizedTensor):
            raise TypeError(f"chunks[{place}] must be a QuantizedTensor, not {type(chunk).__name__}")
        if not chunk.shape or chunk.shape[1:] != chunks[0].shape[1:] or chunk.device != chunks[0].device:
            found = f"{list(chunk.shape)} on {chunk.device}, and chunks[0] is {list(chunks[0].shape)}"
            raise ValueError(f"chunks may differ only in their first dimension; chunks[{place}] is {found}")
    shape, device = (sum([chunk.shape[0] for chunk in chunks]), *chunks[0].shape[1:]), chunks[0].device
    if out is None:
        check_value_dtype(dtype := dtype or torch.float32, "dtype")
        out = torch.empty(shape, dtype=dtype, device=device)
    else:
        check_tensor(out, "out")
        if out.shape != shape:
            raise ValueError(f"out must have shape {list(shape)}, not {list(out.shape)}")
        if dtype is not None and out.dtype != dtype:
            raise TypeError(f"out has dtype {out.dtype}, but dtype is {dtype}")
    _dequantize_chunks(chunks, out, backend, arch)
    return out


@op("out")
def _dequantize_chunks(
    chunks: Sequence[QuantizedTensor], out: Tensor, backend: str | None, arch: str | None
) -> None:
    forms = tuple(map(launchers.describe, chunks))
    key = (("chunks", backend, arch, launchers.describe(out), forms),)
    (launchers.find(key) or launchers.make(key, _bind, chunks, forms, out, backend, arch))(chunks, out)


def _bind(
    chunks: Sequence[QuantizedTensor],
    forms: Sequence[Hashable],
    out: Tensor,
    backend: str | None,
    arch: str | None,
) -> tuple[launchers.Resize, bool]:
    calls.check_writable(out, "out")
    launches, start = [], 0
    for _, alike in itertools.groupby(range(len(chunks)), forms.__getitem__):
        places = list(alike)
        for first in places[::MAX_MEMBERS]:
            count, rows = min(MAX_MEMBERS, places[-1] + 1 - first), chunks[first].shape[0]
            problem = calls.dequantizing(chunks[first], out.dtype, arch, out.narrow(0, start, rows)).problem
            assert isinstance(problem.output, Plain)
            output = replace(
                problem.output, values=replace(problem.output.values, outer=rows * out.stride(0))
            )
            run = calls.bind(replace(problem, output=output, routing=Members(count)), backend)(
                Sizes(problem.size)
            )
            launches.append((run, slice(first, first + count), slice(start, start + count * rows)))
            start += count * rows

    def call(chunks: Sequence[QuantizedTensor], out: Tensor) -> None:
        for run, members, rows in launches:
            parts = zip(*[chunk._parts for chunk in chunks[members]], strict=True)
            run([*parts, out[rows] if len(launches) > 1 else out])

    return lambda *_: call, False
