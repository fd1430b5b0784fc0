"""Sorting a batch's (token, choice) pairs by expert, and adding up each token's results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qgen.runtime import backends, plans, rehearsal


@dataclass(frozen=True)
class Sort:
    """What its kernels depend on. The size of the map's entries is 0 without a map."""

    experts: int
    id_size: int
    map_size: int


@dataclass(frozen=True)
class Sum:
    """Likewise."""

    dtype: torch.dtype


class Sorted(NamedTuple):
    """Pairs keep their order within an expert. Those with no expert here come last, and are not counted."""

    counts: Tensor
    pairs: Tensor
    tokens: Tensor
    weights: Tensor


def sort_pairs(
    ids: Tensor, weights: Tensor, expert_map: Tensor | None, experts: int, backend: str | None
) -> Sorted:
    """`ids` and `weights` are [tokens, choices]."""
    choices, ids, weights = ids.shape[1], ids.contiguous().view(-1), weights.float().contiguous().view(-1)
    kind = Sort(experts, ids.element_size(), 0 if expert_map is None else expert_map.element_size())
    if sort := _kernel(kind, backend, ids.device):
        counts, pairs, tokens = (ids.new_empty(n, dtype=torch.int32) for n in (experts, len(ids), len(ids)))
        found = Sorted(counts, pairs, tokens, torch.empty_like(weights))
        sort(ids, weights, expert_map if expert_map is None else expert_map.contiguous(), found, choices)
        return found
    if expert_map is not None:
        ids = torch.where(
            (ids >= 0) & (ids < len(expert_map)), expert_map[ids.clamp(0, len(expert_map) - 1)], -1
        )
    groups = torch.where((ids >= 0) & (ids < experts), ids, experts).long()
    pairs, counts = groups.argsort(stable=True).int(), groups.new_zeros(experts + 1)
    counts.scatter_add_(0, groups, torch.ones_like(groups))
    return Sorted(counts[:experts].int(), pairs, pairs // choices, weights[pairs])


def add_choices(each: Tensor, out: Tensor, backend: str | None) -> None:
    """From [tokens, choices, width] to [tokens, 1, width], both contiguous."""
    add = _kernel(Sum(each.dtype), backend, each.device) if each.shape[2] % 8 == 0 else None
    if add and out.data_ptr() % 16 == 0:
        add(each, out)
    else:
        torch.sum(each, 1, keepdim=True, out=out)


def _kernel(kind: Sort | Sum, backend: str | None, device: torch.device) -> Callable[..., None] | None:
    """Triton's, for the CUDA backend too."""
    if rehearsal.is_on():
        rehearsal.note(kind)
        return None
    if plan := plans.find(key := (kind, backend, device)):
        return plan
    if (backend or backends.default(device, without="cuda")) == "torch":
        return None
    backends.choose("triton", device)
    from qgen.runtime.triton.pairs import adder, sorter

    return plans.keep(key, sorter(kind, device) if isinstance(kind, Sort) else adder(kind, device))
