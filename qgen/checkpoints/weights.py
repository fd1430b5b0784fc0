"""A source's tensors as a conversion takes them: turned to [..., N, K], and stacks of experts taken apart."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from qgen import slabs
from qgen.checkpoints.checkpoint import Checkpoint
from qgen.checkpoints.structure import Role
from qgen.nn.holder import flipped
from qgen.runtime.core.operand import Matrix


@dataclass(frozen=True)
class Piece:
    stack: str
    expert: int
    rows: slice


class Weights:
    """`apart` names the stacks whose pieces take their place."""

    def __init__(self, source: Checkpoint, roles: dict[str, Role], apart: Iterable[str] = ()) -> None:
        self.source, self.roles, self._source_roles = source, dict(roles), roles
        self._pieces: dict[str, Piece] = {}
        self._last: dict[str, Tensor] = {}
        for stack in apart:
            (experts, rows, _), role = self.shape(stack), self.roles.pop(stack)
            rows //= len(role.pieces)
            for expert in range(experts):
                for number, layer in enumerate(role.pieces):
                    name, target = (
                        f"{each.rpartition('.')[0]}.{expert}.{layer}.weight" for each in (stack, role.target)
                    )
                    self._pieces[name] = Piece(stack, expert, slice(number * rows, (number + 1) * rows))
                    self.roles[name] = (
                        Role("linear", target)
                        if role.needs_pieces
                        else Role("expert", role.target, reworked=True)
                    )

    def origin(self, name: str) -> str:
        """The source's tensor that holds it."""
        return self._pieces[name].stack if name in self._pieces else name

    def shape(self, name: str) -> torch.Size:
        """That of `matrix`."""
        if piece := self._pieces.get(name):
            return torch.Size((piece.rows.stop - piece.rows.start, self.shape(piece.stack)[-1]))
        return flipped(self.source.meta(name).shape, self._needs_turning(name))

    def matrix(self, name: str) -> Matrix:
        """With K last, ready to quantize."""
        if piece := self._pieces.get(name):
            if piece.stack not in self._last:
                self._last.clear()
                self._last[piece.stack] = slabs.values(self.matrix(piece.stack), torch.float32)
            return self._last[piece.stack][piece.expert, piece.rows].clone()
        x = self.source[name]
        return slabs.values(x, torch.float32).mT.contiguous() if self._needs_turning(name) else x

    def plain(self, name: str) -> Tensor:
        """As a file that is not quantized holds it."""
        if name in self._pieces:
            return slabs.values(self.matrix(name), self.source.dtype).to(self.source.dtype)
        x = slabs.values(self.source[name], self.source.dtype)
        return x.mT if self._is_turned(name) else x

    def _is_turned(self, name: str) -> bool:
        return self.source.transposed(name, self._source_roles[name].transposed)

    def _needs_turning(self, name: str) -> bool:
        return self._is_turned(name) != self._source_roles[name].transposed
