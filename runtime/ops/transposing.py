"""Quantizing a tensor and its transpose from one read, as a training step needs."""

import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qgen.dsl.ir.program import SEED
from qgen.runtime.core.operand import Sizes
from qgen.runtime.core.scheme import Scheme, resolve
from qgen.runtime.core.storage import check_tensor
from qgen.runtime.core.tensor import QuantizedTensor, empty
from qgen.runtime.core.tracing import constant_when_traced, is_tracing, key_of
from qgen.runtime.kernels.convert.schedule import Unfusable
from qgen.runtime.ops import calls, launchers
from qgen.runtime.ops.convert import as_passed, new_result, quantize
from qgen.runtime.ops.given import Given, is_seed
from qgen.runtime.ops.library import op


def quantize_with_transpose(
    x: Tensor,
    scheme: Scheme | str,
    transposed_scheme: Scheme | str | None = None,
    *,
    scale_layout: str = "row_major",
    transposed_scale_layout: str | None = None,
    transposed_given: Mapping[str, Given] | None = None,
    backend: str | None = None,
    arch: str | None = None,
    **given: Given,
) -> tuple[QuantizedTensor, QuantizedTensor]:
    """`quantize(x, scheme)` and `quantize(x.mT, transposed_scheme)`. The options are those of `quantize`.

    Args:
        transposed_scheme: by default `scheme`, and likewise for `transposed_scale_layout`.
        transposed_given: what `given` is for `scheme`. By default it is `given` where the two share a scheme.
            A `seed` serves whichever is stochastic.
    """
    check_tensor(x, "x")
    if x.ndim < 2:
        raise ValueError(f"x must have two dimensions or more, not shape {list(x.shape)}")
    other = scheme if transposed_scheme is None else transposed_scheme
    theirs = dict(
        (given if transposed_scheme is None else {}) if transposed_given is None else transposed_given
    )
    if SEED in given and is_stochastic(key_of(other)):
        theirs.setdefault(SEED, given[SEED] if is_stochastic(key_of(scheme)) else given.pop(SEED))
    q = _new(x, scheme, scale_layout, arch)
    transposed = _new(x.mT, other, transposed_scale_layout or scale_layout, arch)
    _quantize_with_transpose(
        x, backend, arch, as_passed(given, None, x), as_passed(theirs, None, x), q, transposed
    )
    return q, transposed


@constant_when_traced
def is_stochastic(scheme: str) -> bool:
    return is_seed(resolve(scheme).variants[0].arguments.get(SEED))


def _new(x: Tensor, scheme: Scheme | str, scale_layout: str, arch: str | None) -> QuantizedTensor:
    if is_tracing():
        return new_result(x, scheme, scale_layout, None, arch, {})
    return empty(scheme, x.shape, scale_layout=scale_layout, device=x.device, arch=arch)


@op("out", "transposed")
@torch.no_grad()
def _quantize_with_transpose(
    x: Tensor,
    backend: str | None,
    arch: str | None,
    given: Mapping[str, Given],
    theirs: Mapping[str, Given],
    out: QuantizedTensor,
    transposed: QuantizedTensor,
) -> None:
    def in_turn(x: Tensor, *ends: tuple[QuantizedTensor, Mapping[str, Given]]) -> None:
        for values, (q, own) in zip((x, x.mT.contiguous()), ends, strict=True):
            quantize(values, q.scheme, backend=backend, arch=arch, out=q, **own)  # type: ignore[arg-type]

    def bind() -> tuple[launchers.Resize, bool]:
        first, second = (
            calls.quantizing(values, q.scheme, x.dtype, q.scale_layout, arch, q, own)
            for values, q, own in ((x, out, given), (x.mT, transposed, theirs))
        )
        problem = replace(first.problem, paired=replace(second.problem, is_transposed=True))
        try:
            if not x.numel() or any(each.variant.codebook for each in (out, transposed)):
                raise Unfusable
            launch = calls.bind(problem, backend)(Sizes(problem.size))
        except Unfusable:
            return lambda *_: in_turn, False

        def call(x: Tensor, *ends: tuple[QuantizedTensor, Mapping[str, Given]]) -> None:
            arrays: list[Any] = []
            for values, (q, own), checked in zip((x, x.mT), ends, (first, second), strict=True):
                arrays += values, *q._parts, *map(operator.call, checked.converters, own.values())
            launch(arrays)

        return lambda *_: call, False

    described = map(launchers.describe, (x, out, transposed, *given.values(), *theirs.values()))
    key = (("with transpose", backend, arch, tuple(given), tuple(theirs), *described),)
    (launchers.find(key) or launchers.make(key, bind))(x, (out, given), (transposed, theirs))
