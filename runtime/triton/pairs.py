"""Launching the kernels that sort an expert layer's pairs and add up their results."""

import functools
from collections.abc import Sequence

from torch import Tensor

from qgen.runtime.devices import arch_of
from qgen.runtime.dtypes import SIGNED, VALUE_FORMATS
from qgen.runtime.matmul.pairs import Sort, Sum
from qgen.runtime.triton.backend import interpreting
from qgen.runtime.triton.device import pairs as kernels
from qgen.runtime.triton.facts import format_facts
from qgen.runtime.triton.matmul_plan import result_facts
from qgen.runtime.triton.small import Small, pointer

FEW_PAIRS, MANY_PAIRS, SUMMED_COLUMNS = 1024, 8192, 1024


@functools.cache
def sorting(sort: Sort) -> tuple[Small, Small]:
    """For few pairs, and for many."""
    ids, mapping = (f"*i{8 * (size or sort.id_size)}" for size in (sort.id_size, sort.map_size))
    signature = ids, "*fp32", mapping, (*["*i32"] * 3, "*fp32"), ("i32",) * 4
    few, many = (
        Small(kernels.sort_pairs, signature, (("MAPPED", sort.map_size > 0), ("BLOCK", block)), threads)
        for block, threads in ((FEW_PAIRS, 256), (MANY_PAIRS, 512))
    )
    return few, many


def sort(
    kind: Sort, ids: Tensor, weights: Tensor, expert_map: Tensor | None, found: Sequence[Tensor], choices: int
) -> None:
    """Both kernels are loaded, so that a new number of tokens causes no compile."""
    experts, mapped = len(found[0]), ids if expert_map is None else expert_map
    launches = [small.launcher(experts + 1, ids.device) for small in sorting(kind)]
    launches[len(ids) > FEW_PAIRS](
        *map(pointer, (ids, weights, mapped)),
        tuple(map(pointer, found)),
        (len(ids), experts, len(mapped), choices),
    )


@functools.cache
def adding(kind: Sum, runs_on: str | None) -> Small:
    format, out = format_facts(VALUE_FORMATS[kind.dtype]), result_facts(kind.dtype, True, runs_on)
    signature = *[f"*i{8 * kind.dtype.itemsize}"] * 2, "i32", "i32"
    return Small(
        kernels.add_choices, signature, (("FORMAT", format), ("OUT", out), ("BLOCK", SUMMED_COLUMNS)), 128
    )


def add(each: Tensor, out: Tensor) -> None:
    (tokens, choices, width), items = each.shape, SIGNED[each.element_size()]
    small = adding(Sum(each.dtype), None if interpreting() else arch_of(each.device))
    launch = small.launcher(tokens * -(-width // SUMMED_COLUMNS), each.device)
    launch(pointer(each, items), pointer(out, items), choices, width // 8)
