"""What a generated reference works with. A value of a level is a [matrices, rows, columns] array of cells."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qgen.dsl.ir.formats import BF16, F16, F32, Cast, Format
from qgen.dsl.ir.levels import ALL, Level
from qgen.dsl.ir.program import SEED, Statistic
from qgen.runtime.core import arithmetic, casts, randomness
from qgen.runtime.core.shapes import Triple

HALVES: dict[Format, torch.dtype] = {BF16: torch.bfloat16, F16: torch.float16}


@dataclass(frozen=True)
class Grid:
    size: Triple
    device: torch.device
    input_format: Format = F32
    values: Mapping[str, Tensor] = field(default_factory=dict)
    """What the caller gave."""

    def constant(self, value: float) -> Tensor:
        """A tensor, since torch divides by a Python number through its reciprocal."""
        return torch.full((1, 1, 1), value, dtype=torch.float32, device=self.device)

    def turn(self, i: int, start: float, step: float) -> Tensor:
        return self.constant(start + i * step)

    def index(self, rows: int, columns: int) -> Tensor:
        row, column = (torch.arange(count, device=self.device) for count in self.size[1:])
        return (row[:, None] % rows * columns + column % columns)[None].float()

    def noise(self, stream: int) -> Tensor:
        return randomness.noise(self.values[SEED], stream, self.size)

    def given(self, name: str, otherwise: Tensor) -> Tensor:
        return self.values.get(name, otherwise)

    def round_input(self, v: Tensor) -> Tensor:
        return casts.round_to(v, Cast.to(self.input_format))

    def narrow(self, v: Tensor) -> Tensor:
        """Unlike `round_input`, this overflows to infinity."""
        return v if self.input_format == F32 else v.to(HALVES[self.input_format]).float()

    def spread(self, v: Tensor, coarse: Level, fine: Level) -> Tensor:
        """Repeat each cell's value for the finer cells within it. Broadcasting does where there is one."""
        for axis, count in enumerate(fine.cells(*self.size)):
            if v.shape[axis] not in (1, count):
                v = v.repeat_interleave(coarse.extents[axis] // fine.extents[axis], axis).narrow(
                    axis, 0, count
                )
        return v

    def reduce(self, statistic: Statistic, v: Tensor, over: Level, level: Level) -> Tensor:
        """Fold along each row, then over the rows, then over the matrices."""
        v = v.expand(over.cells(*self.size))
        for axis in (2, 1, 0):
            count, extent = v.shape[axis], level.extents[axis]
            together = count if extent == ALL else min(count, extent // over.extents[axis])
            v = v.movedim(axis, -1)
            if short := -count % together:
                v = torch.nn.functional.pad(v, (0, short), value=arithmetic.IDENTITY[statistic])
            v = arithmetic.fold(statistic, v.unflatten(-1, (-1, together))).movedim(-1, axis)
        return v
