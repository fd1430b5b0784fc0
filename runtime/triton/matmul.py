"""Compiling and launching the matmul skeleton."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from triton.compiler import ASTSource

from qgen.runtime.devices import arch_of, capability, dependent_launch
from qgen.runtime.dtypes import SIGNED
from qgen.runtime.job import Operand
from qgen.runtime.kernel import Kernel, Routing, Storage
from qgen.runtime.matmul import method as methods
from qgen.runtime.matmul import tiles as tilings
from qgen.runtime.matmul import tuning
from qgen.runtime.matmul.product import Matrix, Product
from qgen.runtime.matmul.tiles import Tiles
from qgen.runtime.schedule import schedule
from qgen.runtime.triton import binaries, compiler, shapes
from qgen.runtime.triton.backend import interpreting
from qgen.runtime.triton.device.grouped import multiply_groups
from qgen.runtime.triton.device.matmul import multiply
from qgen.runtime.triton.matmul_plan import Matmul, is_direct, matmul_plan

Strides = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Layout:
    """A product as its kernels index it, before any tiles are chosen."""

    product: Product
    method: methods.Method
    kernels: tuple[Kernel, Kernel]
    strides: tuple[Strides, Strides]
    out_strides: tuple[int, int, int]
    matrices: int
    rows: int

    @property
    def kind(self) -> str:
        sides = zip(self.kernels, (self.method.a, self.method.b), strict=True)
        return tilings.kind_of(self.method, unpacks=not all(is_direct(*side) for side in sides))

    @property
    def can_split(self) -> bool:
        """Sums of codes that the kernel finds do not travel with the parts."""
        finds_sums = (self.method.a.corrects or self.method.b.corrects) and not self.product.sums
        whole = self.product.batch_invariant or self.product.grouping
        return not whole and (self.method.promotes or not finds_sums)

    def defaults(self, arch: str | None) -> dict[int, Tiles]:
        table = tilings.defaults(self.kind, arch)
        return tilings.for_groups(table) if self.product.grouping else table

    def sides(self, a: Matrix, b: Matrix) -> list[tuple[Any, ...]]:
        each = zip((a, b), self.kernels, self.strides, (self.rows, self.product.n), strict=True)
        return [
            (tuple(map(_pointer, [x] if isinstance(x, Tensor) else x._parts, kernel.operands)), strides, rows)
            for x, kernel, strides, rows in each
        ]

    def result(
        self, out: Tensor, bias: Tensor | None = None, sums: Tensor | None = None, parts: Tensor | None = None
    ) -> tuple[Any, ...]:
        product, present = self.product, (out if each is None else each for each in (out, bias, sums, parts))
        own = [_pointer(each, each.element_size()) for each in present]
        bias_stride = product.bias.values.strides[2] if product.bias else 0
        sums_stride = product.sums.strides[0] if product.sums else 0
        return own[0], self.out_strides, (own[1], bias_stride), (own[2], sums_stride), own[3]

    def matmul(self, tiles: Tiles, stage: str) -> Matmul:
        product, out = self.product, self.product.out.values
        steps = (stride * out.itemsize for stride in self.out_strides[:2])
        aligned = out.strides[2] == 1 and not any(n % 16 for n in (out.address, product.n, *steps))
        sums = product.sums.itemsize if product.sums and not self.method.promotes else 0
        return Matmul(
            *self.kernels,
            self.method,
            replace(tiles, splits=0, busy=0),
            stage,
            product.k % tiles.depth != 0,
            product.out.dtype,
            aligned,
            product.bias.dtype if product.bias else None,
            sums,
            product.grouping,
        )


def lay_out(product: Product, runs_on: str | None) -> Layout:
    """Against one matrix, all of a's matrices are one tall one where their strides allow."""
    plans = [schedule(job, shapes) for job in (product.a, product.b)]
    (matrices, rows, _), (matrix, row, column) = product.a.size, product.out.values.strides
    a, b = (_strides(job.source.operands) for job in (product.a, product.b))
    if product.b.size[0] == 1 and plans[0].size[0] < matrices and product.out_row_stride is not None:
        a = _strides(plans[0].operands[: len(a)])
        matrices, rows, matrix, row = 1, product.rows, 0, product.out_row_stride
    first, second = (_reader(planned.passes[0].kernel) for planned in plans)
    if product.grouping and product.grouping.gathers:
        first = replace(first, routing=Routing("gathered", ()))
    if max(rows, product.grouped_rows, product.n, product.k) >= 1 << 30:
        raise ValueError("matmul takes dimensions below 2^30")
    return Layout(
        product,
        methods.choose(product, runs_on),
        (first, second),
        (a, b),
        (matrix, row, column),
        matrices,
        rows,
    )


def _strides(operands: tuple[Operand | None, ...]) -> Strides:
    return tuple((*operand.strides, 0) for operand in operands if operand)


def _reader(kernel: Kernel) -> Kernel:
    """With the source's operands alone."""
    return replace(kernel, operands=kernel.operands[:-1])


def prepare(product: Product) -> Callable[..., None]:
    """The kernels for every number of rows are compiled at once, so that a new one causes no compile."""
    runs_on = None if interpreting() else arch_of(product.a.device)
    layout = lay_out(product, runs_on)
    table, tuned = layout.defaults(runs_on), tuning.tuned(product, "triton")
    if product.batch_invariant:
        return launcher(layout, tilings.for_rows(table, tilings.INVARIANT_ROWS))
    if runs_on:
        load_all(layout, (tuned or table).values())
    return launcher(
        layout, tuning.nearest(tuned, layout.rows) if tuned else tilings.for_rows(table, layout.rows)
    )


def load_all(layout: Layout, table: Iterable[Tiles]) -> None:
    for tiles in table:
        for stage in _stages(layout, tiles):
            _loaded(layout.matmul(tilings.fitted(tiles, layout.method), stage), layout.product.a.device)


def _stages(layout: Layout, tiles: Tiles) -> tuple[str, ...]:
    if not layout.can_split or tiles.splits == 1:
        return ("whole",)
    return ("whole", "split", "join")


def compile_for(product: Product, tiles: Tiles | None = None) -> list[Any]:
    """The kernels of `tiles`, or else the defaults, for the product's `arch`, which need not be present."""
    arch = str(product.a.arch)
    layout = lay_out(product, arch)
    return [
        _compiled(layout.matmul(tilings.fitted(each, layout.method), stage), arch, capability(arch) >= 90)
        for each in ([tiles] if tiles else layout.defaults(arch).values())
        for stage in _stages(layout, each)
    ]


def launcher(layout: Layout, tiles: Tiles) -> Callable[..., None]:
    product, tiles, device = layout.product, tilings.fitted(tiles, layout.method), layout.product.a.device
    blocks = layout.matrices * -(-layout.rows // tiles.rows) * -(-product.n // tiles.columns)
    splits = tilings.split_count(tiles, blocks, product.k) if layout.can_split else 1
    stages = [("whole", blocks)] if splits == 1 else [("split", blocks * splits), ("join", blocks)]
    launches = [launch_of(layout.matmul(tiles, stage), count, device) for stage, count in stages]
    room = blocks * splits * tiles.rows * tiles.columns

    def run(a: Matrix, b: Matrix, bias: Tensor | None, sums: Tensor | None, out: Tensor) -> None:
        parts = None if splits == 1 else torch.empty(room, dtype=torch.int32, device=device)
        pair, result = (
            layout.sides(a, b)[:: -1 if tiles.swapped else 1],
            layout.result(out, bias, sums, parts),
        )
        with on(device):
            for launch in launches:
                launch(*pair, result, product.k, splits)

    return run


def on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _pointer(tensor: Tensor, itemsize: int) -> Any:
    if tensor.is_cuda and not interpreting():
        return tensor.data_ptr()
    return tensor.detach().as_strided((1,), (1,)).view(SIGNED[itemsize])


def launch_of(matmul: Matmul, blocks: int, device: torch.device) -> Callable[..., None]:
    if interpreting():
        import numpy as np

        run = (multiply_groups if matmul.grouping else multiply)[(blocks,)]
        return np.errstate(all="ignore")(functools.partial(run, **_constants(matmul, None, False)))
    launch = _loaded(matmul, device)[blocks, 1, 1]
    return lambda *arguments: launch(*arguments, None, None, None)


def _loaded(matmul: Matmul, device: torch.device) -> Any:
    with torch.cuda.device(device):
        binary = _compiled(matmul, str(arch_of(device)), dependent_launch(device), device.index)
        binary[1, 1, 1]  # loads it on this device
    return binary


def _constants(matmul: Matmul, runs_on: str | None, overlaps: bool) -> dict[str, Any]:
    sources = (kernel.source for kernel in _left_then_right(matmul))
    left, right = (
        s.variant.function("triton_kernels", "dequantize") if isinstance(s, Storage) else None
        for s in sources
    )
    return {"LEFT": left, "RIGHT": right, "PLAN": matmul_plan(matmul, runs_on, overlaps)}


def _left_then_right(matmul: Matmul) -> tuple[Kernel, Kernel]:
    return (matmul.b, matmul.a) if matmul.tiles.swapped else (matmul.a, matmul.b)


@functools.cache
def _compiled(matmul: Matmul, arch: str, overlaps: bool, device_index: int | None = None) -> Any:
    fixed, tiles, size = _constants(matmul, arch, overlaps), matmul.tiles, matmul.out_dtype.itemsize
    signature: dict[str, Any] = {}
    multiples: dict[tuple[int, ...], int] = {(2, 4): 16}
    skeleton = multiply_groups if matmul.grouping else multiply
    kernels = (matmul.a, matmul.b) if matmul.grouping else _left_then_right(matmul)
    for place, (name, kernel) in enumerate(zip(skeleton.arg_names, kernels, strict=False)):
        signature[name] = (*compiler.signature_of(kernel)[:2], "i32")
        known = compiler.multiples_of(kernel)
        multiples |= {(place, *path): n for path, n in known.items() if len(path) > 1}
        multiples[3,] = max(known[3,], multiples.get((3,), 1))
    if matmul.out_aligned:
        multiples |= {
            (2, 0): 16,
            (2, 1, 0): 16 // size,
            (2, 1, 1): 16 // size,
            (0 if tiles.swapped and not matmul.grouping else 1, 2): 16,
        }
    bias = matmul.bias_dtype.itemsize if matmul.bias_dtype else 1
    vectors = [(f"*i{8 * (itemsize or 1)}", "i64") for itemsize in (bias, matmul.sums_size)]
    signature["result"] = f"*i{8 * size}", ("i64",) * 3, *vectors, "*i32"
    signature |= {"k": "i32"} | (
        {"routes": (*["*i32"] * 3, "*fp32")} if matmul.grouping else {"splits": "i32"}
    )
    signature |= dict.fromkeys(fixed, "constexpr")
    hints = {path: [["tt.divisibility", n]] for path, n in multiples.items() if n > 1}
    options = compiler.options(0, arch, overlaps) | {"num_warps": tiles.warps, "num_stages": tiles.stages}
    return binaries.binary(ASTSource(skeleton, signature, fixed, hints), arch, options, "qgen_matmul")
