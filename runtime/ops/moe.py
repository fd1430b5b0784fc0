"""Permuting a batch's assignments by expert, and combining each token's results."""

from typing import Any

import torch
from torch import Tensor

from qgen.runtime.core.archs import arch_of
from qgen.runtime.core.operand import Sizes
from qgen.runtime.jit import dispatch
from qgen.runtime.jit.dispatch import Run
from qgen.runtime.kernels import moe as family
from qgen.runtime.kernels.moe.problem import Combine, Permute, Permuted
from qgen.runtime.ops import launchers


def permute(
    ids: Tensor,
    weights: Tensor,
    expert_map: Tensor | None,
    experts: int,
    backend: str | None,
    arch: str | None,
) -> Permuted:
    """`ids` and `weights` are [tokens, choices]."""
    choices, ids, weights = ids.shape[1], ids.contiguous().view(-1), weights.float().contiguous().view(-1)
    expert_map, map_size = (None, 0) if expert_map is None else (expert_map.contiguous(), expert_map.itemsize)
    counts, order, tokens = (ids.new_empty(n, dtype=torch.int32) for n in (experts, len(ids), len(ids)))
    found = Permuted(counts, order, tokens, torch.empty_like(weights))
    _run(Permute, (experts, ids.itemsize, map_size), ids.device, backend, arch)(
        ids, weights, expert_map, choices, found
    )
    return found


def combine(each: Tensor, out: Tensor, backend: str | None, arch: str | None) -> None:
    """From [tokens, choices, width] to [tokens, 1, width], both contiguous."""
    aligned = each.shape[2] % 8 == 0 and out.data_ptr() % 16 == 0
    _run(Combine, (each.dtype, aligned), each.device, backend if aligned else "torch", arch)(each, out)


def _run(
    kind: Any, members: tuple[Any, ...], device: torch.device, backend: str | None, arch: str | None
) -> Run:
    """A backend with no such kernels leaves them to the default."""

    def bind() -> tuple[launchers.Resize, bool]:
        named = backend if any(impl.backend == backend for impl in family.IMPLS) else None
        launcher = dispatch.bind(
            family.IMPLS, kind(*members, device=device, arch=arch or arch_of(device)), named
        )
        return lambda *_: launcher(Sizes((1, 1, 1))), False

    key = ((kind, members, device, backend, arch),)
    return launchers.find(key) or launchers.make(key, bind)
