"""Compiling and launching the grouped matmul, and the kernels that lay out its rows."""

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
from qgen.runtime.triton.small import Small, pointer

GATHERED_ROWS, GATHERED_WORDS = 16, 256
GATHERING = Small(
    kernels.gather_rows,
    (*["*i32"] * 3, "i32", "i32", "i64"),
    (("ROWS", GATHERED_ROWS), ("WORDS", GATHERED_WORDS)),
)


def prepare(product: Product) -> Callable[..., None]:
    runs_on, device = None if interpreting() else arch_of(product.a.device), product.a.device
    layout = matmul.lay_out(product, runs_on)
    table = layout.defaults(runs_on)
    if runs_on:
        matmul.load_all(layout, table.values())
    tiles = tilings.fitted(tilings.for_rows(table, product.group_rows), layout.method)
    programs = product.most_blocks(tiles.rows) * -(-product.n // tiles.columns)
    launch = matmul.launch_of(layout.matmul(tiles, "whole"), programs, device)
    list_blocks = block_lister(product, tiles.rows)

    def run(
        a: Matrix, b: Matrix, routes: Sequence[Tensor | None], out: Tensor, tables: dict[int, Tensor]
    ) -> None:
        blocks = list_blocks(routes[0], tables)
        rest = tuple(pointer(blocks if route is None else route) for route in (blocks, *routes[1:]))
        with matmul.on(device):
            launch(*layout.sides(a, b), layout.result(out), product.k, rest)

    return run


def block_lister(product: Product, height: int) -> Callable[[Any, dict[int, Tensor]], Tensor]:
    """From the groups' counts to the table of their blocks, unless that is among `tables`, by height."""
    blocks, launch = product.most_blocks(height), listing(product).launcher(1, product.a.device)
    sizes = product.b.size[0], product.grouped_rows, height, blocks

    def run(counts: Tensor, tables: dict[int, Tensor]) -> Tensor:
        if height not in tables:
            tables[height] = counts.new_empty((blocks + 1, 3), dtype=torch.int32)
            launch(pointer(counts), pointer(tables[height]), sizes)
        return tables[height]

    return run


def listing(product: Product) -> Small:
    assert product.grouping is not None
    groups = 1 << ceil_log2(product.b.size[0] + 1)
    signature = f"*i{8 * product.grouping.count_size}", "*i32", ("i32", "i32", "i32", "i64")
    constants = ("MASKED", product.grouping.masked), ("GROUPS", groups)
    return Small(kernels.list_blocks, signature, constants, min(groups, 256))


def gather(rows: Tensor, sources: Tensor) -> Tensor:
    """Those rows, whose bytes are a multiple of 16, as words."""
    pitch, width = (n * rows.element_size() for n in (rows.stride(0), rows.shape[1]))
    if rows.stride(1) != 1 or rows.data_ptr() % 16 or pitch % 16:
        rows, pitch = rows.new_empty(rows.shape).copy_(rows), width
    found = sources.new_empty((len(sources), width // 4))
    programs = -(-len(sources) // GATHERED_ROWS) * -(-found.shape[1] // GATHERED_WORDS)
    pointers = (pointer(each, torch.int32) for each in (rows, sources, found))
    GATHERING.launcher(programs, rows.device)(*pointers, len(sources), width // 16, pitch // 16)
    return found
