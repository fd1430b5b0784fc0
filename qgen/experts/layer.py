"""A whole expert layer, from the sort to the sum."""

from typing import Any

import torch
from torch import Tensor

from qgen.dsl.ir.levels import ALL, TENSOR
from qgen.fused import gate_of
from qgen.runtime.core.archs import arch_of, check_arch
from qgen.runtime.core.dtypes import check_value_dtype
from qgen.runtime.core.operand import Matrix, indices
from qgen.runtime.core.producer import Producer
from qgen.runtime.core.scheme import Scheme, resolve
from qgen.runtime.core.storage import check_tensor
from qgen.runtime.core.tensor import QuantizedTensor
from qgen.runtime.core.tracing import is_tracing
from qgen.runtime.jit import backends
from qgen.runtime.kernels.gemm.problem import Routes
from qgen.runtime.ops import calls
from qgen.runtime.ops.convert import quantize
from qgen.runtime.ops.fused import fused_quantize, produce
from qgen.runtime.ops.grouped import multiply_groups
from qgen.runtime.ops.library import op
from qgen.runtime.ops.moe import combine, permute
from qgen.runtime.ops.products import name_of

MOST_TOKENS = 65536
"""So many are taken at once, which bounds the working memory."""


def moe(
    x: Tensor,
    w13: Matrix,
    w2: Matrix,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    input_scheme: Scheme | str | None = None,
    w13_input_scale: Tensor | float | None = None,
    w2_input_scale: Tensor | float | None = None,
    activation: Producer | str = "silu",
    weight_on_input: bool = False,
    expert_map: Tensor | None = None,
    no_combine: bool = False,
    inplace: bool = False,
    backend: str | None = None,
    arch: str | None = None,
) -> Tensor:
    """The weighted sum of each token's experts. It never waits for the device.

    Args:
        x: [..., H]. The result has its shape and dtype.
        w13: [experts, 2I, H], the gate's rows and then up's. Like `w2`, it is plain or of any scheme.
        w2: [experts, H, I].
        topk_weights: [..., k].
        topk_ids: [..., k], as int32 or int64. An id that names no expert, such as -1, adds nothing.
        input_scheme: quantizes the input of both products. None leaves it as it is.
        w13_input_scale: a static scale for that scheme, which must then be per tensor. Likewise for w2.
        activation: as for `gated_quantize`.
        weight_on_input: the router's weight multiplies the first product instead of the second.
        expert_map: each id's index among these experts, or -1 where it is elsewhere.
        no_combine: give each weighted expert's result, as [..., k, H].
        inplace: write the result over `x`.
    """
    _check_shapes(x, w13, w2, topk_weights, topk_ids)
    if inplace and no_combine:
        raise ValueError("inplace and no_combine exclude each other: the results would not fit x")
    if inplace and not is_tracing():
        calls.check_writable(x, "x")
    shape = (*topk_ids.shape, x.shape[-1]) if no_combine else x.shape
    direct = inplace and not is_tracing() and x.is_contiguous()
    out, scales = x if direct else x.new_empty(shape), (w13_input_scale, w2_input_scale)
    settings = input_scheme, gate_of(activation), bool(weight_on_input), backend, arch
    _moe(x, w13, w2, topk_weights, topk_ids, expert_map, scales, *settings, out)
    return x.copy_(out) if inplace and out is not x else out


def _check_shapes(x: Tensor, w13: Matrix, w2: Matrix, weights: Tensor, ids: Tensor) -> None:
    named = {"x": x, "w13": w13, "w2": w2, "topk_weights": weights, "topk_ids": ids}
    for name, value in named.items():
        if name not in ("w13", "w2") or not isinstance(value, QuantizedTensor):
            check_tensor(value, name)
            if name != "topk_ids":
                check_value_dtype(value.dtype, name)
        if value.device != x.device:
            raise ValueError(f"{name} is on {value.device}, but x is on {x.device}")
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"topk_ids must be int32 or int64, not {ids.dtype}")
    if x.ndim == 0 or len(w2.shape) != 3 or w2.shape[1] != x.shape[-1]:
        raise ValueError(
            f"w2 must be [experts, H, I] where x is [..., H]; not {name_of(w2)} for {list(x.shape)}"
        )
    if w13.shape != (wanted := (w2.shape[0], 2 * w2.shape[2], w2.shape[1])):
        raise ValueError(
            f"w13 must have shape {list(wanted)} to go with w2, {name_of(w2)}; not {name_of(w13)}"
        )
    if ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1] or weights.shape != ids.shape:
        found = f"{list(weights.shape)} and {list(ids.shape)}"
        raise ValueError(
            f"topk_weights and topk_ids must both be [..., k] for x, {list(x.shape)}; not {found}"
        )


def _check_scheme(scheme: Scheme | str | None, arch: str | None, scales: dict[str, Any]) -> None:
    variant = None if scheme is None else resolve(scheme).on(arch)
    if variant and any(field.level.rows not in (1, ALL) for field in variant.fields):
        raise ValueError(
            f"input_scheme {variant.scheme} shares scales among blocks of tokens, which the sort parts"
        )
    for name, scale in scales.items():
        if scale is None:
            continue
        if variant is None:
            raise ValueError(f"{name} needs an input_scheme to be the scale of")
        if not any(field.name == "scale" and field.level == TENSOR for field in variant.fields):
            raise ValueError(
                f"{name} is static, so it must be per tensor; {variant.scheme} has no such scale"
            )
        if isinstance(scale, Tensor) and scale.numel() != 1:
            raise ValueError(
                f"{name} is static, so it must be per tensor, not of shape {list(scale.shape)}; "
                "qgen.experts.collapse_input_scales gives the experts' largest"
            )


@op("out")
@torch.no_grad()
def _moe(
    x: Tensor,
    w13: Matrix,
    w2: Matrix,
    weights: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    input_scales: tuple[Any, Any],
    scheme: Scheme | str | None,
    gate: Producer | str,
    weight_on_input: bool,
    backend: str | None,
    arch: str | None,
    out: Tensor,
) -> None:
    """Between the products, rows stay sorted by expert."""
    backends.check(backend, x.device)
    first_scale, second_scale = input_scales
    scales = {"w13_input_scale": first_scale, "w2_input_scale": second_scale}
    _check_scheme(scheme, check_arch(arch) or arch_of(x.device), scales)
    if expert_map is not None:
        indices(expert_map, "expert_map", x.device, 1)
    if 0 in (ids.numel(), *w2.shape) or (expert_map is not None and not len(expert_map)):
        out.zero_()
        return
    (experts, hidden, inner), choices = w2.shape, ids.shape[-1]
    options: dict[str, Any] = {"backend": backend, "arch": arch}

    def run(x: Tensor, weights: Tensor, ids: Tensor, out: Tensor) -> None:
        counts, assignments, tokens, factors = permute(ids, weights, expert_map, experts, backend, arch)
        rows: Matrix = x if scheme is None else quantize(x, scheme, scale=first_scale, **options)
        both, tables = x.new_empty((len(assignments), 2 * inner)), dict[int, Tensor]()
        gathering = Routes(counts, tables, tokens, None, factors if weight_on_input else None)
        multiply_groups(rows, w13, gathering, both, **options)
        if scheme is None:
            rows = produce(both, gate, **options)
        else:
            rows = fused_quantize(both, gate, scheme, scale=second_scale, **options)
        del both
        each = out.view(-1, hidden) if out.shape[1] == choices else x.new_empty((len(assignments), hidden))
        scattering = Routes(counts, tables, None, assignments, None if weight_on_input else factors)
        multiply_groups(rows, w2, scattering, each, **options)
        if out.shape[1] != choices:
            combine(each.view(-1, choices, hidden), out, backend, arch)

    count = ids.numel() // choices
    whole = (
        x.reshape(count, hidden),
        weights.reshape(count, -1),
        ids.reshape(count, -1),
        out.view(count, -1, hidden),
    )
    for start in range(0, count, MOST_TOKENS):
        run(*(whole if count <= MOST_TOKENS else (each[start : start + MOST_TOKENS] for each in whole)))
