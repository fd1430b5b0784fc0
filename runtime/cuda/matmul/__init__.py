"""Products on sm90, with TMA and wgmma: of 8-bit codes as they lie, and of 4-bit weights by a table."""

import functools
import math
import struct
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from qgen.runtime.cuda import backend, driver, source
from qgen.runtime.cuda.matmul import costs, direct, lookup, narrow
from qgen.runtime.cuda.matmul.rows import gathers_itself, pitch_of, pitches, width
from qgen.runtime.cuda.matmul.skeleton import Matmul, Skeleton, describe, part_of, text_of
from qgen.runtime.devices import arch_of
from qgen.runtime.job import Plain, Quantized
from qgen.runtime.matmul import tuning
from qgen.runtime.matmul.product import Matrix, Product
from qgen.runtime.matmul.tiles import Tiles
from qgen.runtime.tiling import ceil_log2, divisor

ARCH, TALLEST_BAND = "sm90", 8


def _skeletons(product: Product) -> list[Skeleton]:
    """They refuse alike."""
    return cast(list[Skeleton], [lookup] if isinstance(product.a.source, Plain) else [direct, narrow])


def _skeleton(product: Product, tiles: Tiles) -> Skeleton:
    return _skeletons(product)[-1 if tiles.swapped else 0]


def refusal(product: Product) -> str | None:
    """Why these kernels cannot run the product, if they cannot."""
    out, bias = product.out.values, product.bias
    if product.a.arch != ARCH or arch_of(product.a.device) not in (ARCH, None):
        return f"it needs {ARCH}"
    if product.batch_invariant:
        return "its tiles depend on the number of rows, so it is not batch-invariant"
    if reason := _skeletons(product)[0].refusal(product):
        return reason
    batched = product.grouping.masked if product.grouping else product.b.size[0] > 1
    if (
        batched
        or (isinstance(product.a.source, Quantized) and part_of(product.a).planned.size[0] > 1)
        or None in pitches(product)
    ):
        return "it needs each operand to be one matrix, whose rows are contiguous and aligned to 16 bytes"
    ragged = product.n % 8 or (product.out_row_stride or 1) % 8
    if out.itemsize != 2 or out.strides[2] != 1 or out.address or ragged:
        return "it needs a 16-bit result whose rows are whole, aligned vectors of 16 bytes"
    if max(product.rows, product.grouped_rows, product.b.size[0] * product.n, product.k) >= 1 << 30:
        return "it takes dimensions below 2^30"
    return "it needs a contiguous bias" if bias and bias.values.strides[2] != 1 else None


def suits(product: Product) -> bool:
    """Whether these kernels are the fastest for its schemes, however its tensors lie."""
    wanted = arch_of(product.a.device) == product.a.arch == ARCH and not product.batch_invariant
    alone = not product.grouping.masked if product.grouping else product.b.size[0] == 1
    return wanted and alone and not _skeletons(product)[0].refusal(product)


def candidates(product: Product) -> list[Tiles]:
    """What `qgen tune` tries."""
    return [tiles for skeleton in _skeletons(product) for tiles in skeleton.candidates(product)]


def _shapes(product: Product) -> list[Tiles]:
    return [tiles for skeleton in _skeletons(product) for tiles in skeleton.SHAPES]


def _kernels(product: Product, table: Iterable[Tiles]) -> dict[Tiles, tuple[Skeleton, Matmul]]:
    return {tiles: (_skeleton(product, tiles), describe(product, tiles)) for tiles in table}


def sources(product: Product, table: Iterable[Tiles] | None = None) -> list[str]:
    """The kernel of each tile shape, by default of those that need no tuning, as files that stand alone."""
    kernels = _kernels(product, table or _shapes(product)).values()
    return [source.header("hardware") + text_of(*each) for each in dict.fromkeys(kernels)]


@functools.cache
def _function(skeleton: Skeleton, matmul: Matmul, device: torch.device) -> Any:
    text, room = text_of(skeleton, matmul), skeleton.shared_bytes(matmul)
    return driver.load_hopper(source.header("hardware"), text, "qgen_matmul", device, room)


@functools.cache
def _load_all(kernels: frozenset[tuple[Skeleton, Matmul]], device: torch.device) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda each: _function(*each, device), kernels))


@functools.cache
def _resident(skeleton: Skeleton, matmul: Matmul, cluster: int, device: torch.device) -> int:
    size = 32 * matmul.tiles.warps + 128, skeleton.shared_bytes(matmul)
    return driver.resident_clusters(_function(skeleton, matmul, device), *size, cluster, device.index)


def default_tiles(product: Product) -> Tiles:
    """The fastest by estimate. All shapes are compiled, so that a new number of rows causes no compile."""
    kernels, device = _kernels(product, _shapes(product)), product.a.device
    _load_all(frozenset(kernels.values()), device)

    def cost(tiles: Tiles) -> float:
        skeleton, matmul = kernels[replace(tiles, splits=1)]
        resident = _resident(skeleton, matmul, skeleton.cluster(tiles), device)
        if not resident:
            return math.inf
        times, grid = skeleton.SHAPES[replace(tiles, splits=1)], skeleton.grid(product, tiles, resident)
        return costs.estimate(product, tiles, costs.Times(*times), grid, resident, driver.processors(device))

    return min((tiles for tiles in candidates(product) if replace(tiles, splits=1) in kernels), key=cost)


def prepare(product: Product) -> Callable[..., None]:
    known = {replace(t, splits=n) for each in _skeletons(product) for t in each.TUNABLE for n in each.SPLITS}
    if tuned := {rows: tiles for rows, tiles in tuning.tuned(product, "cuda").items() if tiles in known}:
        _load_all(frozenset(_kernels(product, tuned.values()).values()), product.a.device)
        return launcher(product, tuning.nearest(tuned, product.rows))
    return launcher(product, default_tiles(product))


def _order(product: Product, tiles: Tiles) -> tuple[int, bool]:
    """The rows of tiles in a band, and whether b is read about once."""
    if product.grouping:
        blocks = -(-product.group_rows // tiles.rows)
        if blocks == 1 and (tiles.swapped or gathers_itself(product, tiles)):
            return 1, True
        return min(max(2, 1 << ceil_log2(blocks)), TALLEST_BAND), False
    return TALLEST_BAND, product.rows <= tiles.rows


def launcher(product: Product, tiles: Tiles) -> Callable[..., None]:
    skeleton, matmul, device = _skeleton(product, tiles), describe(product, tiles), product.a.device
    jobs, cluster = (product.a, product.b), skeleton.cluster(tiles)
    down, across, clusters, halved = skeleton.grid(
        product, tiles, _resident(skeleton, matmul, cluster, device)
    )
    parts = [part_of(job) for job in jobs]
    if product.grouping:  # the kernel picks one of b's matrices, so they must not be merged
        parts[1] = parts[1]._replace(
            planned=replace(parts[1].planned, size=product.b.size, operands=product.b.operands)
        )
    changing = struct.Struct(f"=128s128s{6 + sum(len(part.planned.operands) for part in parts)}Q")
    fixed = b"".join(backend.sizes_of(part, part.each.blocks) for part in parts)
    heights = product.grouped_rows or product.rows, product.b.size[0] * product.n
    a_pitch = pitch_of(product.a) if matmul.gathers else 0
    band, streams = _order(product, tiles)
    sizes = a_pitch, heights[0], product.n, product.k, down, across, halved, band, streams
    divisors = (n for each in (tiles.splits, clusters, band * across) for n in divisor(each))
    fixed += struct.pack("=Q18I64x", 2 * (product.out_row_stride or 0), *sizes, *divisors)
    shape = clusters * cluster, 32 * tiles.warps + 128
    launch = driver.launcher(
        _function(skeleton, matmul, device),
        *shape,
        changing,
        fixed,
        device,
        skeleton.shared_bytes(matmul),
        cluster,
    )
    a_box, b_box = skeleton.boxes(tiles)
    boxes = (
        (min(a_box[0], heights[0]), a_box[1]) if tiles.swapped else a_box,
        b_box,
    )  # filling in zeros is slow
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
        launch(*maps, *result, *left, 0, *right, 0)

    return run
