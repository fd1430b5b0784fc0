"""How the operands' rows lie in memory, and whether the kernels can step through them."""

from qgen.runtime.job import Job, Quantized
from qgen.runtime.matmul.product import Product
from qgen.runtime.matmul.tiles import Tiles
from qgen.runtime.shapes import round_up

MOST_GATHERING_COLUMNS = 512
"""Wider products read each row so often that a sorted copy pays."""


def width(job: Job) -> int:
    """Of a row of codes or values, in bytes."""
    return job.source.variant.row_bytes(job.size[2]) if isinstance(job.source, Quantized) else 2 * job.size[2]


def pitches(product: Product) -> list[int | None]:
    """Of a and b. Rows that are gathered first are dense."""
    size, gathers = width(product.a), product.grouping and product.grouping.gathers
    return [(None if size % 16 else size) if gathers else pitch_of(product.a), pitch_of(product.b)]


def pitch_of(job: Job) -> int | None:
    """The bytes from one row to the next, if TMA can step through those of all matrices."""
    [first, *_], (matrices, rows, _) = job.source.operands, job.size
    assert first is not None
    matrix, row = (stride * first.itemsize for stride in first.strides[:2])
    pitch = row if rows > 1 else matrix if matrices > 1 else round_up(width(job), 16)
    if first.strides[2] != 1 or first.address or (matrices > 1 and matrix != rows * pitch):
        return None
    return pitch if pitch % 16 == 0 and pitch >= width(job) else None


def gathers_itself(product: Product, tiles: Tiles) -> bool:
    """Whether the kernel fetches a's rows from where they lie. Otherwise it is given them in order."""
    wanted = product.grouping and product.grouping.gathers and product.n <= MOST_GATHERING_COLUMNS
    pitch = pitch_of(product.a)
    return bool(wanted and not tiles.swapped and pitch and pitch * product.rows < 1 << 32)
