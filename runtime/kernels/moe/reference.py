"""Permuting and combining in plain PyTorch."""

import torch
from torch import Tensor

from qgen.runtime.jit.dispatch import Launcher, Program
from qgen.runtime.kernels.moe.problem import Combine, Permute, Permuted


def unsupported(problem: Permute | Combine) -> str | None:
    return None


def programs(problem: Permute | Combine) -> list[Program]:
    return []


def bind(problem: Permute | Combine) -> Launcher:
    return lambda sizes: _permute if isinstance(problem, Permute) else _combine


def _permute(ids: Tensor, weights: Tensor, expert_map: Tensor | None, choices: int, found: Permuted) -> None:
    if expert_map is not None:
        ids = torch.where(
            (ids >= 0) & (ids < len(expert_map)), expert_map[ids.clamp(0, len(expert_map) - 1)], -1
        )
    experts = len(found.counts)
    groups = torch.where((ids >= 0) & (ids < experts), ids, experts).long()
    order, counts = groups.argsort(stable=True), groups.new_zeros(experts + 1)
    counts.scatter_add_(0, groups, torch.ones_like(groups))
    for part, values in zip(found, (counts[:experts], order, order // choices, weights[order]), strict=True):
        part.copy_(values)


def _combine(each: Tensor, out: Tensor) -> None:
    torch.sum(each, 1, keepdim=True, out=out)
