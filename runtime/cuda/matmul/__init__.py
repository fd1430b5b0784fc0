"""Products on sm90, with TMA and wgmma: of 8-bit codes as they lie, and of 4-bit weights by a table."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from qgen.runtime.cuda import driver, source
from qgen.runtime.cuda.matmul import costs
from qgen.runtime.cuda.matmul.kernels import kernels_of, load_all, resident_clusters, skeletons_of
from qgen.runtime.cuda.matmul.launch import launcher
from qgen.runtime.cuda.matmul.rows import pitches
from qgen.runtime.cuda.matmul.skeleton import part_of, text_of
from qgen.runtime.devices import arch_of
from qgen.runtime.job import Quantized
from qgen.runtime.matmul import tuning
from qgen.runtime.matmul.product import Product
from qgen.runtime.matmul.tiles import Tiles

ARCH = "sm90"


def refusal(product: Product) -> str | None:
    """Why these kernels cannot run the product, if they cannot."""
    out, bias = product.out.values, product.bias
    if product.a.arch != ARCH or arch_of(product.a.device) not in (ARCH, None):
        return f"it needs {ARCH}"
    if product.batch_invariant:
        return "its tiles depend on the number of rows, so it is not batch-invariant"
    if reason := skeletons_of(product)[0].refusal(product):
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
    return wanted and alone and not skeletons_of(product)[0].refusal(product)


def candidates(product: Product) -> list[Tiles]:
    """What `qgen tune` tries."""
    return [tiles for skeleton in skeletons_of(product) for tiles in skeleton.candidates(product)]


def _shapes(product: Product) -> list[Tiles]:
    return [tiles for skeleton in skeletons_of(product) for tiles in skeleton.SHAPES]


def sources(product: Product, table: Iterable[Tiles] | None = None) -> list[str]:
    """The kernel of each tile shape, by default of those that need no tuning, as files that stand alone."""
    kernels = kernels_of(product, table or _shapes(product)).values()
    return [source.header("hardware") + text_of(*each) for each in dict.fromkeys(kernels)]


def default_tiles(product: Product) -> Tiles:
    """The fastest by estimate. All shapes are compiled, so that a new number of rows causes no compile."""
    kernels, device = kernels_of(product, _shapes(product)), product.a.device
    load_all(frozenset(kernels.values()), device)

    def cost(tiles: Tiles) -> float:
        skeleton, matmul = kernels[replace(tiles, splits=1)]
        resident = resident_clusters(skeleton, matmul, skeleton.cluster(tiles), device)
        if not resident:
            return math.inf
        times, grid = skeleton.SHAPES[replace(tiles, splits=1)], skeleton.grid(product, tiles, resident)
        return costs.estimate(product, tiles, costs.Times(*times), grid, resident, driver.processors(device))

    return min((tiles for tiles in candidates(product) if replace(tiles, splits=1) in kernels), key=cost)


def prepare(product: Product) -> Callable[..., None]:
    known = {
        replace(t, splits=n) for each in skeletons_of(product) for t in each.TUNABLE for n in each.SPLITS
    }
    if tuned := {rows: tiles for rows, tiles in tuning.tuned(product, "cuda").items() if tiles in known}:
        load_all(frozenset(kernels_of(product, tuned.values()).values()), product.a.device)
        return launcher(product, tuning.nearest(tuned, product.rows))
    return launcher(product, default_tiles(product))
