"""Where a program's elements lie, and arrays with a value for each cell of a level."""

import triton
import triton.language as tl

from qgen.runtime.kernels.common.triton.routing import if_written, row_address, row_at


@triton.jit
def skip_gaps(slot: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """The place of each slot, and whether it has one."""
    place = tl.zeros_like(slot)
    real = tl.full(slot.shape, True, tl.int1)
    for i in tl.static_range(len(AXIS.gaps)):  # the innermost first
        place += ((slot % AXIS.gaps[i].slots) >> AXIS.gaps[i].inner_bits) * AXIS.gaps[i].inner_extent
        real &= place < AXIS.gaps[i].extent
    return place + (slot >> AXIS.inner_bits) * AXIS.inner_extent, real


@triton.jit
def slot_of(place: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The inverse of skip_gaps."""
    slot = place // AXIS.inner_extent << AXIS.inner_bits
    for i in tl.static_range(len(AXIS.gaps)):
        slot += place % AXIS.gaps[i].extent // AXIS.gaps[i].inner_extent << AXIS.gaps[i].inner_bits
    return slot


@triton.jit
def place_in_tile(
    tile: tl.tuple, row: tl.tensor, chunk: tl.tensor, element: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    row, real_row = skip_gaps(row, CONFIG.down)
    chunk, real_chunk = skip_gaps(chunk, CONFIG.across)
    return (
        row_at(tile, row, CONFIG),
        tile.first_column + chunk * CONFIG.chunk + element,
        real_row & real_chunk,
    )


@triton.jit
def place_of(tile: tl.tuple, index: tl.tensor, RUN: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """Where runs of `RUN` slots start, by their numbers along the tile's rows."""
    chunk, element = index // (CONFIG.chunk // RUN), index % (CONFIG.chunk // RUN) * RUN
    return place_in_tile(
        tile, chunk // CONFIG.element.shape[1], chunk % CONFIG.element.shape[1], element, CONFIG
    )


@triton.jit
def places(tile: tl.tuple, LEVEL: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """The rows and columns at which a value of `LEVEL` is held, and which of them are not in a gap."""
    if LEVEL.run:
        return place_of(tile, tl.arange(0, CONFIG.slots // LEVEL.run)[:, None, None], LEVEL.run, CONFIG)
    else:
        row, chunk = tl.arange(0, LEVEL.shape[0])[:, None, None], tl.arange(0, LEVEL.shape[1])[None, :, None]
        return place_in_tile(tile, row, chunk, tl.arange(0, LEVEL.shape[2])[None, None, :], CONFIG)


@triton.jit
def as_elements(runs: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return tl.reshape(runs, (CONFIG.element.shape[0], CONFIG.element.shape[1], CONFIG.chunk))


@triton.jit
def as_runs(elements: tl.tensor, LAST: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    return tl.reshape(elements, (CONFIG.slots // CONFIG.runs.run, CONFIG.runs.run // LAST, LAST))


@triton.jit
def at_places(v: tl.tensor, LEVEL: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """A value of `LEVEL`, lined up with its places."""
    if LEVEL.run:
        v = tl.broadcast_to(v, (CONFIG.element.shape[0], CONFIG.element.shape[1], CONFIG.chunk // LEVEL.run))
        v = tl.reshape(v, (v.numel, 1, 1))
    return v


@triton.jit
def from_places(v: tl.tensor, LEVEL: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    if LEVEL.run:
        v = as_elements(tl.broadcast_to(v, (v.shape[0], LEVEL.run, 1)), CONFIG)
    return v


@triton.jit
def cell_of(place: tl.tensor, EXTENT: tl.constexpr) -> tl.tensor:
    if EXTENT == 0:
        return place * 0
    else:
        return place // EXTENT


@triton.jit
def cells(tile: tl.tuple, LEVEL: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """The cell at each place, whether it exists, and whether the place is its first."""
    row, column, real = places(tile, LEVEL, CONFIG)
    matrix, down, across = (
        cell_of(tile.matrix, LEVEL.matrices),
        cell_of(row, LEVEL.rows),
        cell_of(column, LEVEL.columns),
    )
    exists = (down * LEVEL.rows < tile.rows) & (across * LEVEL.columns < tile.columns)
    leads = real
    if LEVEL.matrices != 1:
        leads &= tile.matrix == 0
    if LEVEL.rows != 1:
        leads &= row == down * LEVEL.rows
    if LEVEL.columns != 1:
        leads &= column == across * LEVEL.columns
    return matrix, down, across, exists, leads


@triton.jit
def index_in(tile: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Each element's place in its block."""
    row, column, _ = places(tile, CONFIG.element, CONFIG)
    index = column % COLUMNS
    if ROWS > 1:
        index += row % ROWS * COLUMNS
    return index.to(tl.float32)


@triton.jit
def carried(v: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """What a loop carries has the shape of its level, whatever its value varies with."""
    DOWN: tl.constexpr = CONFIG.element.shape[0] if ROWS % CONFIG.rows else 1
    ACROSS: tl.constexpr = CONFIG.element.shape[1] if COLUMNS % CONFIG.columns else 1
    LAST: tl.constexpr = CONFIG.chunk if COLUMNS == 1 else 1
    return tl.broadcast_to(v, (DOWN, ACROSS, LAST))


@triton.jit
def row_width(tile: tl.tuple) -> tl.tensor:
    return (tl.zeros((1, 1, 1), tl.int32) + tile.columns).to(tl.float32)


@triton.jit
def address(
    tile: tl.tuple,
    ARRAY: tl.constexpr,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    CONTIGUOUS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    if CONTIGUOUS:
        return row_address(tile, ARRAY, matrix, row, CONFIG) + column
    else:
        return (
            row_address(tile, ARRAY, matrix, row, CONFIG) + column.to(tl.int64) * tile.strides[ARRAY].column
        )


@triton.jit
def cell_address(
    tile: tl.tuple,
    CELLS: tl.constexpr,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    inner = 0
    for i in tl.static_range(len(CELLS.row_digits)):
        inner += row % CELLS.row_digits[i][0] * CELLS.row_digits[i][1]
        row //= CELLS.row_digits[i][0]
    for i in tl.static_range(len(CELLS.column_digits)):
        inner += column % CELLS.column_digits[i][0] * CELLS.column_digits[i][1]
        column //= CELLS.column_digits[i][0]
    return address(tile, CELLS.array, matrix, row, column, CELLS.packed, CONFIG) + inner


@triton.jit
def load_cells(tile: tl.tuple, CELLS: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    matrix, row, column, exists, _ = cells(tile, CELLS.level, CONFIG)
    bits = tl.load(cell_address(tile, CELLS, matrix, row, column, CONFIG), exists, 0).to(tl.int32)
    if CELLS.bits < 32:
        bits &= (1 << CELLS.bits) - 1
    return from_places(bits, CELLS.level, CONFIG)


@triton.jit
def load_columns(tile: tl.tuple, ARRAY: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """A column's word for each element. Loaded once a column, it would pull the tile into its own layout."""
    row, column, _ = places(tile, CONFIG.runs, CONFIG)
    column += tl.arange(0, CONFIG.runs.run)[None, :, None]
    found = address(tile, ARRAY, tile.matrix, row * 0, column, False, CONFIG)
    return as_elements(tl.load(found, column < tile.columns, 0).to(tl.int32), CONFIG)


@triton.jit
def store_cells(tile: tl.tuple, CELLS: tl.constexpr, bits: tl.tensor, CONFIG: tl.constexpr) -> None:
    """Also zeroes the padding that completes the layout's digits."""
    LEVEL: tl.constexpr = CELLS.level
    matrix, row, column, exists, leads = cells(tile, LEVEL, CONFIG)
    bits = at_places(bits, LEVEL, CONFIG)
    if LEVEL.columns == 1 and LEVEL.shape[0] == 1:  # what comes of load_columns has every row
        row += tl.zeros((bits.shape[0], 1, 1), tl.int32)
        leads &= tl.arange(0, bits.shape[0])[:, None, None] == 0
    if CELLS.extends_sign:
        bits = bits << (32 - CELLS.bits) >> (32 - CELLS.bits)
    wanted = (
        leads
        & (row // CELLS.down * CELLS.down * LEVEL.rows < tile.rows)
        & (column * LEVEL.columns < tile.columns)
    )
    if LEVEL.matrices != 0 and LEVEL.rows != 0:
        wanted = if_written(wanted, tile, row * LEVEL.rows, CONFIG)
    if CELLS.down > 1:
        bits = tl.where(exists, bits, 0)
    tl.store(cell_address(tile, CELLS, matrix, row, column, CONFIG), bits, wanted)
    if LEVEL.columns != 0:
        wanted &= (column + 1) * LEVEL.columns >= tile.columns
    for step in tl.static_range(1, tl.constexpr(CELLS.across)):
        padding = wanted & (column % CELLS.across + step < CELLS.across)
        tl.store(cell_address(tile, CELLS, matrix, row, column + step, CONFIG), 0, padding)
