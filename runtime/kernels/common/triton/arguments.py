"""What a launch tells a tile reader. The host and the device share these tuples."""

from typing import Any, NamedTuple


class Divisor(NamedTuple):
    """Of numerators below 2^31."""

    number: Any
    multiplier: Any
    shift: Any


class Strides(NamedTuple):
    """In items."""

    matrix: Any
    row: Any
    column: Any
    outer: Any


class Pages(NamedTuple):
    heads: Any
    block_size: Any
    length: Any
    blocks: Any


class Paged(NamedTuple):
    """One sequence: its row of the block table, its first token that counts, and the cache's blocks."""

    table: Any
    start: Any
    blocks: Any


class Listed(NamedTuple):
    """A list of inputs: the matrices of each, and where its arrays lie from the first one's."""

    matrices: Any
    offsets: Any


class Gathered(NamedTuple):
    sources: Any
    end: Any


class Tile(NamedTuple):
    """Where a program's elements lie. `routing` is one of the four tuples above, if it needs any."""

    arrays: Any
    strides: Any
    matrix: Any
    first_row: Any
    first_column: Any
    rows: Any
    columns: Any
    routing: Any
    member: Any
