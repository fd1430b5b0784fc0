"""Packing a matmul kernel's argument, and launching it."""

import struct
from collections.abc import Callable, Iterable
from dataclasses import replace

from torch import Tensor

from qgen.runtime.cuda import backend, driver
from qgen.runtime.cuda.matmul.kernels import function_of, resident_clusters, skeleton_of
from qgen.runtime.cuda.matmul.rows import pitch_of, pitches, width
from qgen.runtime.cuda.matmul.skeleton import Matmul, describe, part_of
from qgen.runtime.matmul.product import Matrix, Product
from qgen.runtime.matmul.tiles import Tiles
from qgen.runtime.tiling import ceil_log2, divisor

TALLEST_BAND = 8


def _order(product: Product, matmul: Matmul) -> tuple[int, bool]:
    """The rows of tiles in a band, and whether b is read about once."""
    tiles = matmul.tiles
    if product.grouping:
        blocks = -(-product.group_rows // tiles.rows)
        if blocks == 1 and (tiles.swapped or matmul.gathers):
            return 1, True
        return min(max(2, 1 << ceil_log2(blocks)), TALLEST_BAND), False
    return TALLEST_BAND, product.rows <= tiles.rows


def launcher(product: Product, tiles: Tiles) -> Callable[..., None]:
    skeleton, matmul, device = skeleton_of(product, tiles), describe(product, tiles), product.a.device
    jobs, cluster = (product.a, product.b), skeleton.cluster(tiles)
    down, across, clusters, halved = skeleton.grid(
        product, tiles, resident_clusters(skeleton, matmul, cluster, device)
    )
    parts = [part_of(job) for job in jobs]
    if product.grouping:  # the kernel picks one of b's matrices, so they must not be merged
        parts[1] = parts[1]._replace(
            planned=replace(parts[1].planned, size=product.b.size, operands=product.b.operands)
        )
    changing = struct.Struct(f"=128s128s{8 + sum(len(part.planned.operands) for part in parts)}Q")
    fixed = b"".join(backend.sizes_of(part, part.each.blocks) for part in parts)
    heights = product.grouped_rows or product.rows, product.b.size[0] * product.n
    a_pitch = pitch_of(product.a) if matmul.gathers else 0
    band, streams = _order(product, matmul)
    sizes = a_pitch, heights[0], product.n, product.k, down, across, halved, band, streams
    divisors = (n for each in (tiles.splits, clusters, band * across) for n in divisor(each))
    fixed += struct.pack("=Q18I128x", 2 * (product.out_row_stride or 0), *sizes, *divisors)
    shape = clusters * cluster, 32 * tiles.warps + 128
    launch = driver.launcher(
        function_of(skeleton, matmul, device),
        *shape,
        changing,
        fixed,
        device,
        skeleton.shared_bytes(matmul),
        cluster,
    )
    boxes = skeleton.boxes(tiles)
    if tiles.swapped:  # TMA is slow to fill in rows that do not exist
        boxes = (min(boxes[0][0], heights[0]), boxes[0][1]), boxes[1]
    a_map, b_map = (
        (rows, width(job), pitch, box, device.index)
        for job, rows, pitch, box in zip(jobs, heights, pitches(product), boxes, strict=True)
    )

    def run(
        a: Matrix,
        b: Matrix,
        bias: Tensor | None,
        sums: None,
        out: Tensor,
        routes: Iterable[Tensor | None] = (None,) * 4,
        gathered: Tensor | None = None,
    ) -> None:
        """`routes` are the table of blocks, and the rows' sources, targets and factors."""
        left, right = (
            [part.data_ptr() for part in ([x] if isinstance(x, Tensor) else x._parts)] for x in (a, b)
        )
        rows = left[0] if gathered is None else gathered.data_ptr()
        maps = driver.tensor_map(rows, *a_map), driver.tensor_map(right[0], *b_map)
        result = [0 if each is None else each.data_ptr() for each in (out, bias, *routes)]
        launch(*maps, *result, rows, a_map[2], *left, 0, *right, 0)

    return run
