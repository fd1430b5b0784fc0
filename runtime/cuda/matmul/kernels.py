"""Which kernel a product and a tile shape take, and loading it."""

import functools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import torch

from qgen.runtime.cuda import driver, source
from qgen.runtime.cuda.matmul import direct, lookup, narrow
from qgen.runtime.cuda.matmul.skeleton import Matmul, Skeleton, describe, text_of
from qgen.runtime.job import Plain
from qgen.runtime.matmul.product import Product
from qgen.runtime.matmul.tiles import Tiles


def skeletons_of(product: Product) -> list[Skeleton]:
    """They refuse alike."""
    return cast(list[Skeleton], [lookup] if isinstance(product.a.source, Plain) else [direct, narrow])


def skeleton_of(product: Product, tiles: Tiles) -> Skeleton:
    return skeletons_of(product)[-1 if tiles.swapped else 0]


def kernels_of(product: Product, table: Iterable[Tiles]) -> dict[Tiles, tuple[Skeleton, Matmul]]:
    return {tiles: (skeleton_of(product, tiles), describe(product, tiles)) for tiles in table}


@functools.cache
def function_of(skeleton: Skeleton, matmul: Matmul, device: torch.device) -> Any:
    text, room = text_of(skeleton, matmul), skeleton.shared_bytes(matmul)
    return driver.load_hopper(source.header("hardware"), text, "qgen_matmul", device, room)


@functools.cache
def load_all(kernels: frozenset[tuple[Skeleton, Matmul]], device: torch.device) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda each: function_of(*each, device), kernels))


@functools.cache
def resident_clusters(skeleton: Skeleton, matmul: Matmul, cluster: int, device: torch.device) -> int:
    size = 32 * matmul.tiles.warps + 128, skeleton.shared_bytes(matmul)
    return driver.resident_clusters(function_of(skeleton, matmul, device), *size, cluster, device.index)
