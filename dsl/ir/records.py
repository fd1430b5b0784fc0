"""Records: codes and fields that share one run of bytes, repeated along each row."""

from dataclasses import dataclass

CODES = "codes"
TRITS_IN_A_BYTE = 5


@dataclass(frozen=True)
class Piece:
    """Bits `low..low + width` of each of the record's codes, or of each of its values of one field."""

    source: str
    """CODES or a field's name."""
    low: int
    width: int
    positions: tuple[int, ...]
    """Where each value's bits start, counted from the lowest bit of the record's first byte."""
    base: int = 2
    """In base 3 the positions count digits, highest first. A byte is its five's number times 256 / 243,
    rounded up, so that a multiplication brings any digit to the top."""

    @property
    def bytes(self) -> range:
        """From its first to its last."""
        unit, width = (TRITS_IN_A_BYTE, 1) if self.base == 3 else (8, self.width)
        return range(min(self.positions) // unit, (max(self.positions) + width - 1) // unit + 1)


@dataclass(frozen=True)
class Record:
    """`span` elements in `size` bytes. Pieces never overlap, and bits that none covers are zero."""

    span: int
    size: int
    pieces: tuple[Piece, ...]
    raw: int = 0
    """How many of the last bytes are the caller's to fill."""

    def pieces_of(self, source: str) -> tuple[Piece, ...]:
        return tuple(piece for piece in self.pieces if piece.source == source)
