"""The two steps, with everything but the data. An assignment is one of a token's choices of expert."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qgen.runtime.jit.dispatch import Problem


@dataclass(frozen=True)
class Permute(Problem):
    """Its `Run` takes the flat ids and weights, the map, the choices of a token, and a `Permuted` to fill."""

    experts: int
    id_size: int
    map_size: int
    """0 without a map."""

    def __str__(self) -> str:
        return f"permuting for {self.experts} experts"


@dataclass(frozen=True)
class Combine(Problem):
    """Its `Run` adds up [tokens, choices, width] into [tokens, 1, width], both contiguous."""

    dtype: torch.dtype
    aligned: bool
    """Rows are whole vectors of eight."""

    def __str__(self) -> str:
        return f"combining in {self.dtype}"


class Permuted(NamedTuple):
    """Assignments keep their order within an expert. Those with none here come last, uncounted."""

    counts: Tensor
    assignments: Tensor
    tokens: Tensor
    weights: Tensor
