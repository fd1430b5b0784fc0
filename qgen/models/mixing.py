"""Choosing a scheme for each weight, for the least damage in a size."""

import re
from collections.abc import Iterable, Sequence

import torch

from qgen.checkpoints.plan import FUSED

MERGED = (*FUSED, ("q_a_proj", "kv_a_proj_with_mqa"))
STEPS = 1 << 14
"""Sizes are rounded up to this share of the room."""


def groups(names: Iterable[str]) -> list[list[str]]:
    """The weights that an engine holds as one: merged layers, and all of a mixture's experts."""
    found: dict[str, list[str]] = {}
    for name in names:
        parent, _, own = name.removesuffix(".weight").rpartition(".")
        first = next((merged[0] for merged in MERGED if own in merged), own)
        experts = re.match(r".*\.experts(?=\.)", name)
        found.setdefault(experts[0] if experts else f"{parent}.{first}", []).append(name)
    return list(found.values())


def best(sizes: Sequence[Sequence[int]], damages: Sequence[Sequence[float]], room: int) -> list[int]:
    """For each group, one of its options. The smallest ones must fit."""
    spare = room - sum(map(min, sizes))
    least = torch.zeros(STEPS + 1, dtype=torch.float64)
    steps = [
        [
            -(-(size - min(own)) * STEPS // max(1, spare)) + (size > min(own)) * (not spare) * STEPS
            for size in own
        ]
        for own in sizes
    ]
    choices = []
    for own, damage in zip(steps, damages, strict=True):
        options = torch.full((len(own), STEPS + 1), torch.inf, dtype=torch.float64)
        for option, step, cost in zip(options, own, damage, strict=True):
            option[step:] = least[: max(0, STEPS + 1 - step)] + cost
        least, choice = options.min(0)
        choices.append(choice)
    found, left = list[int](), STEPS
    for own, choice in zip(reversed(steps), reversed(choices), strict=True):
        found.append(int(choice[left]))
        left -= own[found[-1]]
    return found[::-1]
