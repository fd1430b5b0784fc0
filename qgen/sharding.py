"""Quantized tensors in parts, as tensor parallelism needs them."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from qgen.dsl.ir.levels import ALL, MATRIX, ROW, TENSOR, Level
from qgen.runtime.core import shapes, slicing
from qgen.runtime.core.archs import arch_of, check_arch
from qgen.runtime.core.dtypes import SIGNED, check_value_dtype
from qgen.runtime.core.prepared.tensor import unprepared
from qgen.runtime.core.scheme import Scheme, Variant, resolve
from qgen.runtime.core.storage import check_tensor
from qgen.runtime.core.tensor import QuantizedTensor, assemble, laid_out
from qgen.runtime.ops import launchers
from qgen.runtime.ops.convert import quantize
from qgen.runtime.ops.given import Given, present


def split(q: QuantizedTensor, sizes: int | Sequence[int], dim: int = 0) -> list[QuantizedTensor]:
    """As `torch.split`, between blocks. Parts are views where they can be, and share spanning fields."""
    launchers.describe_quantized(q := unprepared(q), "q")
    dim = _negative(dim, q)
    extent = q.shape[dim]
    if isinstance(sizes, int):
        if sizes < 1:
            raise ValueError(f"sizes must be positive, not {sizes}")
        sizes = [min(sizes, extent - start) for start in range(0, max(1, extent), sizes)]
    if sum(sizes) != extent or min(sizes, default=-1) < 0:
        raise ValueError(f"sizes must add up to {extent}, not {list(sizes)}")
    cuts, plain = _cuts(q.variant, sizes, dim), laid_out(q)
    return [laid_out(slicing.narrow(plain, dim, *ends), q.scale_layout) for ends in itertools.pairwise(cuts)]


def cat(tensors: Sequence[QuantizedTensor], dim: int = 0, *, keep_each: bool = False) -> QuantizedTensor:
    """As `torch.cat`, between blocks. No value changes.

    Where the parts differ in a field that spans them, such as a global scale, each keeps its own: the result
    then has a decode-only scheme with that field at a finer level. With `keep_each` so it has where they
    are equal too, and its scheme does not depend on their values.
    """
    if not tensors:
        raise ValueError("there is nothing to join")
    for q in (tensors := list(map(unprepared, tensors))):
        launchers.describe_quantized(q, "each tensor")
    first, dim = tensors[0], _negative(dim, tensors[0])
    shape, sizes = list(first.shape), [q.shape[dim] for q in tensors if len(q.shape) >= -dim]
    for q in tensors:
        shape[dim] = q.shape[dim] if len(q.shape) == len(shape) else -1
        if (q._key, list(q.shape), q.device) != (first._key, shape, first.device):
            raise ValueError(f"cannot join {first} and {q} along dimension {dim}")
    shape[dim], parts = _cuts(first.variant, sizes, dim)[-1], [laid_out(q) for q in tensors]
    slicing.check_runs(first.variant, shape[-1], *(q.shape[-1] for q in parts))
    variant = _keeping_every_field(parts, dim, keep_each and len(parts) > 1)
    joined = [_concatenated([q.codes for q in parts], dim)]
    for old, new in zip(first.variant.separate_fields, variant.separate_fields, strict=True):
        own, axis = [q.parts[old.name] for q in parts], slicing.axis_of(new.level, dim)
        if old.level != new.level:
            if old.level.matrices == ALL and len(shape) > 1:
                own = [each.reshape(-1, old.level.entries) for each in own]
            own = [
                each.expand(shapes.cells_shape(q.shape, new.level))
                for each, q in zip(own, parts, strict=True)
            ]
        joined.append(own[0].clone() if axis is None else _concatenated(own, axis))
    whole = assemble(variant.key, variant.names, joined, torch.Size(shape), "row_major")
    return laid_out(whole, first.scale_layout)


def _negative(dim: int, q: QuantizedTensor) -> int:
    if not -len(q.shape) <= dim < len(q.shape):
        raise ValueError(f"a tensor of shape {list(q.shape)} has no dimension {dim}")
    return dim % len(q.shape) - len(q.shape)


def _cuts(variant: Variant, sizes: Sequence[int], dim: int) -> list[int]:
    cuts, unit = list(itertools.accumulate(sizes, initial=0)), slicing.boundary(variant, dim)
    if inside := [cut for cut in cuts if cut % unit and cut != cuts[-1]]:
        raise ValueError(
            f"{inside[0]} lies within a block: {variant.scheme} parts only at multiples of {unit} there"
        )
    return cuts


def bits_of(part: Tensor) -> Tensor:
    return part.view(SIGNED[part.element_size()])


def _concatenated(parts: list[Tensor], dim: int) -> Tensor:
    return torch.cat(list(map(bits_of, parts)), dim).view(parts[0].dtype)


def _agree(parts: list[Tensor]) -> bool:
    return all(torch.equal(bits_of(part), bits_of(parts[0])) for part in parts)


def _keeping_every_field(parts: list[QuantizedTensor], dim: int, always: bool) -> Variant:
    variant, widths = parts[0].variant, [q.shape[-1] for q in parts]
    differing = [
        Level(*field.level.extents)
        for field in variant.separate_fields
        if slicing.axis_of(field.level, dim) is None
        and ((always and field.level.columns == ALL) or not _agree([q.parts[field.name] for q in parts]))
    ]
    if not differing:
        return variant
    uneven = dim == -1 and (len(set(widths[:-1])) > 1 or widths[-1] > widths[0])
    if uneven or any(level.columns != ALL for level in differing):
        raise ValueError(
            f"the parts differ in a field of {variant.scheme} that spans them, and no level holds one each"
        )
    from qgen.compiler.derive import with_levels

    def finer(level: Level) -> Level:
        return Level(1, 1, widths[0]) if dim == -1 else MATRIX if dim < -2 and level == TENSOR else ROW

    scheme = with_levels(variant.scheme, tuple((level, finer(level)) for level in differing))
    return scheme.on(variant.arch)


def tensor_scales(
    parts: Tensor | Iterable[Tensor],
    scheme: Scheme | str,
    *,
    group: "dist.ProcessGroup | None" = None,
    arch: str | None = None,
    **given: Given,
) -> dict[str, Tensor]:
    """The scheme's per-tensor fields for the tensor that `parts` make up together, to pass to `quantize`.

    Args:
        group: a process group, such as `torch.distributed.group.WORLD`, whose ranks all bring their parts.
        given: the scheme's inputs.
    """
    ends = dtype = None
    for part in [parts] if isinstance(parts, Tensor) else parts:
        check_tensor(part, "each part")
        check_value_dtype(dtype := part.dtype, "each part")
        own = torch.full((2,), -math.inf, device=part.device)
        if part.numel():
            low, high = part.detach().aminmax()
            own = torch.stack([-low, high]).float()
        ends = own if ends is None else torch.maximum(ends, own)
    if ends is None:
        raise ValueError("parts is empty")
    variant, given = resolve(scheme).on(check_arch(arch) or arch_of(ends.device)), present(given)
    names = shared_fields(variant, given)
    if group is not None:  # a reduction to the maximum may drop a NaN
        gathered = [torch.empty_like(ends) for _ in range(dist.get_world_size(group))]
        dist.all_gather(gathered, ends, group)
        ends = torch.stack(gathered).amax(0)
    if not names:
        return {}
    ends = ends.masked_fill((ends == -math.inf).all(), 0)  # no part has an element
    options: dict[str, Any] = {"arch": arch, **given}
    witness = quantize(torch.stack([-ends[0], ends[1]]).to(dtype)[None], variant.scheme, **options)
    return {name: witness.parts[name] for name in names}


def shared_fields(variant: Variant, given: Iterable[str] = ()) -> list[str]:
    """The per-tensor fields. They must follow from its extremes, and nothing else may need the whole."""
    quantizer = variant.quantizer
    if quantizer is None:
        raise ValueError(f"scheme {variant.scheme} is decode-only: its spec does not say how to quantize")
    names = [f.name for f in variant.separate_fields if f.level == TENSOR and f.name in quantizer.givable]
    behind = [quantizer.statistics[i] for i in quantizer.behind(tuple(names), list(given))]
    rest = [quantizer.statistics[i] for i in quantizer.behind(quantizer.needs, [*names, *given])]
    if any(each.ordered or not each.of_input for each in behind) or any(
        each.level == TENSOR for each in rest
    ):
        raise ValueError(f"{variant.scheme} needs more of the whole tensor than fields made of its extremes")
    return names
