"""The Hadamard rotation that a scheme may apply before it quantizes."""

import math
from dataclasses import dataclass

from qgen.dsl.ir.formats import f32


@dataclass(frozen=True)
class Rotation:
    """Of each run along a row: the signs, `factor`, then butterflies from the nearest neighbours out."""

    size: int
    flips: int = 0
    """Bit `i` negates value `i` of a run."""

    @property
    def factor(self) -> float:
        return f32(self.size**-0.5)

    @property
    def signs(self) -> tuple[int, ...]:
        return tuple(-1 if self.flips >> i & 1 else 1 for i in range(self.size))

    def within(self, columns: int) -> "Rotation | None":
        """For rows of this length, which its runs must divide."""
        size = math.gcd(self.size, columns)
        return Rotation(size, self.flips % (1 << size)) if size > 1 else None

    def __str__(self) -> str:
        signs = f", signs=({', '.join(map(str, self.signs))})" if self.flips else ""
        return f"hadamard({self.size}{signs})"
