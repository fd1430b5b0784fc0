"""Launching the kernels that sort an expert layer's pairs and add up their results."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qgen.runtime.devices import arch_of
from qgen.runtime.dtypes import SIGNED, VALUE_FORMATS
from qgen.runtime.matmul.pairs import Sort, Sum
from qgen.runtime.shapes import round_up
from qgen.runtime.tiling import ceil_log2
from qgen.runtime.triton.backend import interpreting
from qgen.runtime.triton.device import pairs as kernels
from qgen.runtime.triton.facts import format_facts
from qgen.runtime.triton.matmul_plan import result_facts
from qgen.runtime.triton.small import Small, pointer

FEW_PAIRS, SORTED_PAIRS, MOST_SHARES, SUMMED_COLUMNS = 1024, 256, 128, 1024
FEWEST_PAIRS = 64
"""So many fit one warp, which needs no barrier."""


@functools.cache
def sorting(sort: Sort) -> tuple[Small, ...]:
    """The two kernels for few pairs, and the two for more."""
    ids, mapping = (f"*i{8 * (size or sort.id_size)}" for size in (sort.id_size, sort.map_size))
    results, sizes, mapped = (*["*i32"] * 3, "*fp32"), ("i32",) * 4, ("MAPPED", sort.map_size > 0)
    shared = mapped, ("BLOCK", SORTED_PAIRS), ("GROUPS", _groups(sort))
    few = ids, "*fp32", mapping, results, sizes
    return (
        Small(kernels.sort_few, few, (mapped, ("BLOCK", FEWEST_PAIRS)), 32),
        Small(kernels.sort_few, few, (mapped, ("BLOCK", FEW_PAIRS))),
        Small(kernels.count_shares, (ids, mapping, "*i32", sizes, "i32"), shared),
        Small(kernels.sort_shares, (ids, "*fp32", mapping, "*i32", results, sizes, "i32"), shared),
    )


def _groups(sort: Sort) -> int:
    """With one for pairs that have no expert and one past the last pair, and at least a warp's."""
    return max(64, 1 << ceil_log2(sort.experts + 2))


def sorter(kind: Sort, device: torch.device) -> Callable[..., None]:
    """All the kernels are loaded, so that a new number of tokens causes no compile."""
    fewest, few, count, many = (small.launcher(device) for small in sorting(kind))

    def run(
        ids: Tensor, weights: Tensor, expert_map: Tensor | None, found: Sequence[Tensor], choices: int
    ) -> None:
        mapped = ids if expert_map is None else expert_map
        read, results = tuple(map(pointer, (ids, weights, mapped))), tuple(map(pointer, found))
        sizes = len(ids), kind.experts, len(mapped), choices
        if len(ids) <= FEW_PAIRS:
            (fewest if len(ids) <= FEWEST_PAIRS else few)(kind.experts + 1, *read, results, sizes)
            return
        share = round_up(-(-len(ids) // MOST_SHARES), SORTED_PAIRS)
        table = found[0].new_empty((programs := -(-len(ids) // share), _groups(kind)))
        count(programs, read[0], read[2], pointer(table), sizes, share)
        many(programs, *read, pointer(table), results, sizes, share)

    return run


@functools.cache
def adding(kind: Sum, runs_on: str | None) -> Small:
    format, out = format_facts(VALUE_FORMATS[kind.dtype]), result_facts(kind.dtype, True, runs_on)
    signature = *[f"*i{8 * kind.dtype.itemsize}"] * 2, "i32", "i32"
    return Small(
        kernels.add_choices, signature, (("FORMAT", format), ("OUT", out), ("BLOCK", SUMMED_COLUMNS)), 128
    )


def adder(kind: Sum, device: torch.device) -> Callable[..., None]:
    launch = adding(kind, None if interpreting() else arch_of(device)).launcher(device)

    def run(each: Tensor, out: Tensor) -> None:
        (tokens, choices, width), items = each.shape, SIGNED[each.element_size()]
        programs = tokens * -(-width // SUMMED_COLUMNS)
        launch(programs, pointer(each, items), pointer(out, items), choices, width // 8)

    return run
