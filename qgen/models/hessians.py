"""Gathering what calibrated rounding needs to know of a weight's inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qgen.models.products import Multiply

Total = Callable[[Tensor], Tensor]
"""Sums over the ranks that share the text."""

PRIOR = 0.5
"""The share of the mean diagonal that is added to it, at one token for each column. Few tokens say little."""


class Hessians(Sequence[Tensor]):
    """One for each matrix of a weight. Experts keep their rows, which are smaller than their Hessians."""

    def __init__(self, weight: Tensor, device: torch.device, total: Total) -> None:
        self.width, self.device, self.total = weight.shape[-1], device, total
        self.rows: list[list[Tensor]] = [[] for _ in range(len(weight) if weight.ndim == 3 else 1)]
        self.sum: Tensor | None = None
        self.tokens = 0

    def add_rows(self, x: Tensor, counts: Tensor) -> None:
        for kept, rows in zip(self.rows, x.tensor_split(counts.cumsum(0).tolist()), strict=False):
            kept.append(rows.clone())

    def add(self, product: Tensor, tokens: int) -> None:
        self.sum, self.tokens = product if self.sum is None else self.sum + product, self.tokens + tokens

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, matrix: Any) -> Any:
        rows = torch.cat([torch.empty(0, self.width, device=self.device), *self.rows[matrix]]).float()
        hessian = self.total(rows.T @ rows if self.sum is None else self.sum.clone())
        tokens = int(self.total(torch.tensor(self.tokens + len(rows))))
        hessian.diagonal().add_(hessian.diagonal().mean() * PRIOR * self.width / max(1, tokens))
        return hessian


class Gatherer:
    """A `Product` that leaves the model's results as they are."""

    def __init__(self, hessians: dict[str, Hessians]) -> None:
        self.hessians = hessians
        self._last: tuple[Tensor, Tensor] | None = None

    def __call__(self, name: str, x: Tensor, counts: Tensor | None, by: Multiply) -> Tensor:
        if counts is not None:
            self.hessians[name].add_rows(x, counts)
            return by()
        rows = x.reshape(-1, x.shape[-1]).float()
        # The query, key and value have one input.
        if self._last is None or not torch.equal(self._last[0], rows):
            self._last = rows.clone(), rows.T @ rows
        self.hessians[name].add(self._last[1], len(rows))
        return by()
