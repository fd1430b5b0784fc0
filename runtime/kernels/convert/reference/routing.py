"""Paged caches in plain PyTorch: rows move between a cache and a dense tensor, with no wait for the device.

Each of a cache's parts is [blocks, block size, heads, ...], or 1-D if it belongs to the whole cache.
"""

import torch
from torch import Tensor

from qgen.runtime.core.dtypes import SIGNED
from qgen.runtime.kernels.convert.problem import BlockTable, ConvertProblem, Slots


def _bits(part: Tensor) -> Tensor:
    return part.detach().view(SIGNED[part.element_size()])


def dense_output(problem: ConvertProblem, cache: list[Tensor]) -> list[Tensor]:
    return [
        part.new_empty((problem.size[0], *part.shape[2:]) if part.ndim > 1 else part.shape) for part in cache
    ]


def check_slots(slots: Tensor, capacity: int) -> None:
    torch._assert_async(slots.max() < capacity, "slot_mapping has a slot past the cache's end")


def scatter(problem: ConvertProblem, dense: list[Tensor], cache: list[Tensor], slots: Tensor) -> None:
    """A skipped token repeats one that is not. If all are skipped, they rewrite what slot 0 holds."""
    assert isinstance(problem.routing, Slots)
    block_size = problem.routing.block_size
    check_slots(slots, problem.routing.blocks * block_size)
    live = (slots >= 0) & (slots < problem.routing.blocks * block_size)
    tokens = torch.where(live, torch.arange(len(slots), device=slots.device), live.int().argmax())
    slots = torch.where(live, slots, 0)[tokens].long()
    for rows, part in zip(map(_bits, dense), map(_bits, cache), strict=True):
        if part.ndim > 1:
            part[slots // block_size, slots % block_size] = torch.where(live.any(), rows[tokens], part[0, 0])


def places_of(
    routing: BlockTable, table: Tensor, lengths: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's block, its place there, and whether it is live."""
    position = torch.arange(routing.length, device=table.device)
    blocks = table[:, position // routing.block_size].long()
    live = (blocks >= 0) & (blocks < routing.blocks)
    if lengths is not None:
        live &= position < lengths[:, None]
    return torch.where(live, blocks, 0), position % routing.block_size, live


def gather(problem: ConvertProblem, cache: list[Tensor], *table: Tensor) -> tuple[list[Tensor], Tensor]:
    """The dense parts, and which of their matrices are live."""
    assert isinstance(problem.routing, BlockTable)
    block, place, live = places_of(problem.routing, *table)
    dense = [
        _bits(part)[block, place].flatten(0, 1).view(part.dtype) if part.ndim > 1 else part for part in cache
    ]
    return dense, live.reshape(-1, 1, 1)
