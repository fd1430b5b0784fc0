"""Compiling and launching the grouped matmul, and the kernels that lay out its rows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from triton.compiler import ASTSource

from qgen.runtime.devices import arch_of, capability, dependent_launch
from qgen.runtime.matmul import tiles as tilings
from qgen.runtime.matmul.product import Matrix, Product
from qgen.runtime.matmul.sorting import Sort
from qgen.runtime.tiling import ceil_log2
from qgen.runtime.triton import binaries, compiler, matmul
from qgen.runtime.triton.backend import interpreting
from qgen.runtime.triton.device import grouped as kernels

SORT_BLOCK, GATHERED_WORDS = 1024, 2048
Frozen = tuple[tuple[str, Any], ...]
_GATHERING = ("*i32", "*i32", "*i32", ("i32", "i32", "i64")), (("BLOCK", GATHERED_WORDS),)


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

    def run(a: Matrix, b: Matrix, routes: Sequence[Tensor | None], out: Tensor) -> None:
        blocks = list_blocks(routes[0])
        rest = tuple(_pointer(blocks if route is None else route) for route in (blocks, *routes[1:]))
        with matmul.on(device):
            launch(*layout.sides(a, b), layout.result(out), product.k, rest)

    return run


def block_lister(product: Product, height: int) -> Callable[[Any], Tensor]:
    """From the groups' counts to the table of their blocks."""
    blocks, sizes = product.most_blocks(height), (product.b.size[0], product.grouped_rows, height)
    launch = _launch(kernels.list_blocks, *_listing(product), blocks, product.a.device)

    def run(counts: Tensor) -> Tensor:
        table = counts.new_empty((blocks + 1, 3), dtype=torch.int32)
        launch(_pointer(counts), _pointer(table), sizes)
        return table

    return run


def _listing(product: Product) -> tuple[tuple[Any, ...], Frozen]:
    """The signature and the constants of that kernel."""
    assert product.grouping is not None
    constants = ("MASKED", product.grouping.masked), ("GROUPS", 1 << ceil_log2(product.b.size[0] + 1))
    return (f"*i{8 * product.grouping.count_size}", "*i32", ("i32",) * 3), constants


def _sorting(sort: Sort) -> tuple[tuple[Any, ...], Frozen]:
    ids, mapping = (f"*i{8 * (size or sort.id_size)}" for size in (sort.id_size, sort.map_size))
    signature = ids, "*fp32", mapping, (*["*i32"] * 3, "*fp32"), ("i32",) * 4
    return signature, (("MAPPED", sort.map_size > 0), ("BLOCK", SORT_BLOCK))


def sort(
    kind: Sort, ids: Tensor, weights: Tensor, expert_map: Tensor | None, found: Sequence[Tensor], choices: int
) -> None:
    form, experts = _sorting(kind), len(found[0])
    mapped = ids if expert_map is None else expert_map
    launch = _launch(kernels.sort_pairs, *form, experts + 1, ids.device)
    launch(
        *map(_pointer, (ids, weights, mapped)),
        tuple(map(_pointer, found)),
        (len(ids), experts, len(mapped), choices),
    )


def gather(rows: Tensor, sources: Tensor) -> Tensor:
    """Those rows, whose bytes are a multiple of 16, as words."""
    pitch, width = (n * rows.element_size() for n in (rows.stride(0), rows.shape[1]))
    if rows.stride(1) != 1 or rows.data_ptr() % 16 or pitch % 16:
        rows, pitch = rows.new_empty(rows.shape).copy_(rows), width
    found = sources.new_empty((len(sources), width // 4))
    programs = -(-found.numel() // GATHERED_WORDS)
    _launch(kernels.gather_rows, *_GATHERING, programs, rows.device)(
        _pointer(rows.view(torch.int32) if interpreting() else rows),
        *map(_pointer, (sources, found)),
        (len(sources), width // 16, pitch // 16),
    )
    return found


def _pointer(tensor: Tensor) -> Any:
    return tensor.detach() if interpreting() else tensor.data_ptr()


def _launch(
    kernel: Any, signature: tuple[Any, ...], constants: Frozen, programs: int, device: torch.device
) -> Callable[..., None]:
    if interpreting():
        return functools.partial(kernel[(programs,)], **dict(constants), OVERLAPS=False)
    binary = compiled(
        kernel, signature, constants, str(arch_of(device)), dependent_launch(device), device.index
    )

    def launch(*arguments: Any) -> None:
        with matmul.on(device):
            binary[programs, 1, 1](*arguments, *[None] * (len(constants) + 1))

    return launch


@functools.cache
def compiled(
    kernel: Any,
    signature: tuple[Any, ...],
    constants: Frozen,
    arch: str,
    overlaps: bool,
    index: int | None = None,
) -> Any:
    fixed = dict(constants) | {"OVERLAPS": overlaps}
    types = dict(zip(kernel.arg_names, (*signature, *["constexpr"] * len(fixed)), strict=True))
    hints = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(types) if name.startswith("aligned")}
    return binaries.binary(
        ASTSource(kernel, types, fixed, hints), arch, compiler.options(256, arch, overlaps), kernel.__name__
    )


def compile_sort(sort: Sort, arch: str) -> Any:
    """For a GPU that need not be present, as are the next."""
    return compiled(kernels.sort_pairs, *_sorting(sort), arch, capability(arch) >= 90)


def compile_listing(product: Product, arch: str) -> Any:
    return compiled(kernels.list_blocks, *_listing(product), arch, capability(arch) >= 90)


def compile_gathering(arch: str) -> Any:
    return compiled(kernels.gather_rows, *_GATHERING, arch, capability(arch) >= 90)
