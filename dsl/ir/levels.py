"""Levels: which elements of a tensor, seen as [matrices, rows, columns], share one value."""

from dataclasses import dataclass

ALL = 0
"""The extent of a level that spans a whole axis."""


@dataclass(frozen=True)
class Level:
    """The extents of one cell. The last cell along an axis may be short."""

    matrices: int
    rows: int
    columns: int
    entries: int = 1
    """How many values each cell has. A codebook's take the place of the columns, which its cells span."""

    @property
    def extents(self) -> tuple[int, int, int]:
        return self.matrices, self.rows, self.columns

    def within(self, other: "Level") -> bool:
        """Whether every cell lies inside one cell of `other`."""
        return all(
            outer == ALL or (inner != ALL and outer % inner == 0)
            for inner, outer in zip(self.extents, other.extents, strict=True)
        )

    def cells(self, matrices: int, rows: int, columns: int) -> tuple[int, int, int]:
        """How many cells a tensor has along each axis."""
        across = _count(columns, self.columns) * self.entries
        return _count(matrices, self.matrices), _count(rows, self.rows), across

    def __str__(self) -> str:
        for name, level in NAMED.items():
            if level.extents == self.extents:
                return name
        return f"group({self.columns})" if self.rows == 1 else f"block({self.rows}, {self.columns})"


def _count(size: int, extent: int) -> int:
    return 1 if extent == ALL else (size + extent - 1) // extent


ELEMENT = Level(1, 1, 1)
ROW = Level(1, 1, ALL)
COLUMN = Level(1, ALL, 1)
MATRIX = Level(1, ALL, ALL)
HEAD = Level(ALL, 1, ALL)
TENSOR = Level(ALL, ALL, ALL)
NAMED = {"tensor": TENSOR, "matrix": MATRIX, "head": HEAD, "row": ROW, "column": COLUMN}
