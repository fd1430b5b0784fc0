"""Compiling and launching the grouped matmul, and the kernels that lay out its rows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qgen.runtime.devices import arch_of
from qgen.runtime.matmul import tiles as tilings
from qgen.runtime.matmul.product import Matrix, Product
from qgen.runtime.tiling import ceil_log2
from qgen.runtime.triton import matmul
from qgen.runtime.triton.backend import interpreting
from qgen.runtime.triton.device import grouped as kernels
from qgen.runtime.triton.device.static import Static
from qgen.runtime.triton.small import Small, pointer

GATHERED_ROWS, GATHERED_WORDS = 16, 256


def prepare(product: Product) -> Callable[..., None]:
    runs_on, device = None if interpreting() else arch_of(product.a.device), product.a.device
    layout = matmul.lay_out(product, runs_on)
    table = layout.defaults(runs_on)
    if runs_on:
        matmul.load_all(layout, table.values())
    tiles = tilings.fitted(tilings.for_rows(table, product.group_rows), layout.method)
    programs = product.most_blocks(tiles.rows) * -(-product.n // tiles.columns)
    launch = matmul.launch_of(layout.matmul(tiles, "whole"), programs, device)
    arrange = arranger(product, tiles.rows)

    def run(
        a: Matrix, b: Matrix, routes: Sequence[Tensor | None], out: Tensor, tables: dict[int, Tensor]
    ) -> None:
        blocks, _ = arrange(routes, tables, None)
        rest = tuple(pointer(blocks if route is None else route) for route in (blocks, *routes[1:]))
        with matmul.on(device):
            launch(*layout.sides(a, b), layout.result(out), product.k, rest)

    return run


def arranger(product: Product, height: int) -> Callable[..., tuple[Tensor, Tensor | None]]:
    """Gives the table of the groups' blocks, which `tables` keeps by height; and any `rows`, gathered."""
    count, blocks, device = product.grouped_rows, product.most_blocks(height), product.a.device
    launch, sizes = arranging(product).launcher(device), (product.b.size[0], count, height, blocks)

    def run(routes: Any, tables: dict[int, Tensor], rows: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if rows is None and height in tables:
            return tables[height], None
        table = tables[height] = torch.empty((blocks + 1, 3), dtype=torch.int32, device=device)
        listed = pointer(routes[0]), pointer(table), sizes
        if rows is None:
            launch(1, *listed, *[pointer(table)] * 3, (0, 0))
            return table, None
        pitch, width = (n * rows.element_size() for n in (rows.stride(0), rows.shape[1]))
        if rows.stride(1) != 1 or rows.data_ptr() % 16 or pitch % 16:
            rows, pitch = rows.new_empty(rows.shape).copy_(rows), width
        found = table.new_empty((count, width // 4))
        tiles = -(-count // GATHERED_ROWS) * -(-found.shape[1] // GATHERED_WORDS)
        moved = (pointer(each, torch.int32) for each in (rows, routes[1], found))
        launch(1 + tiles, *listed, *moved, (width // 16, pitch // 16))
        return table, found

    return run


def arranging(product: Product) -> Small:
    assert product.grouping is not None
    return _arranging(product.grouping.count_size, product.grouping.masked, ceil_log2(product.b.size[0] + 1))


@functools.cache
def _arranging(count_size: int, masked: bool, group_bits: int) -> Small:
    signature = f"*i{8 * count_size}", "*i32", ("i32", "i32", "i32", "i64"), *["*i32"] * 3, ("i32", "i64")
    tile = Static(rows=GATHERED_ROWS, words=GATHERED_WORDS)
    return Small(
        kernels.lay_out_groups, signature, (("MASKED", masked), ("GROUPS", 1 << group_bits), ("TILE", tile))
    )
