"""What each matmul skeleton tells the launcher, and the source text that they share."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch

from qgen.runtime.cuda import shapes, source
from qgen.runtime.cuda.matmul.rows import gathers_itself
from qgen.runtime.job import Job
from qgen.runtime.kernel import Kernel
from qgen.runtime.matmul import method as methods
from qgen.runtime.matmul.product import Product
from qgen.runtime.matmul.tiles import Tiles
from qgen.runtime.passes import Part
from qgen.runtime.schedule import schedule
from qgen.runtime.tiling import Axis, Tiling

MOST_SHARED_BYTES = 227 << 10
Box = tuple[int, int]


@dataclass(frozen=True)
class Matmul:
    """All that is fixed at compile time. Each operand is its dequantizer, with tiles of one element."""

    a: Kernel
    b: Kernel
    method: methods.Method
    out_dtype: torch.dtype
    bias_dtype: torch.dtype | None
    grouped: bool
    gathers: bool
    tiles: Tiles
    """Their warps multiply, and four more load."""

    @property
    def result_formats(self) -> str:
        bias = source.FORMATS[self.bias_dtype] if self.bias_dtype else "NoBias"
        return f"{source.FORMATS[self.out_dtype]}, {bias}"


class Grid(NamedTuple):
    """The clusters' tiles, and how many clusters go through them."""

    down: int
    across: int
    clusters: int
    halved: int = 0
    """So many of the last tiles are cut in two, to fill the last round."""


class Skeleton(Protocol):
    HEADERS: Collection[str]
    SHAPES: Mapping[Tiles, tuple[float, ...]]
    """Those among which the default is chosen, with their `costs.Times`."""
    TUNABLE: Collection[Tiles]
    SPLITS: Collection[int]

    def __hash__(self) -> int: ...

    def refusal(self, product: Product) -> str | None: ...

    def candidates(self, product: Product) -> list[Tiles]: ...

    def cluster(self, tiles: Tiles) -> int:
        """Its blocks."""

    def grid(self, product: Product, tiles: Tiles, resident: int) -> Grid:
        """Where so many clusters run at once."""

    def boxes(self, tiles: Tiles) -> tuple[Box, Box]:
        """What TMA copies of each operand at once, in rows and bytes."""

    def shared_bytes(self, matmul: Matmul) -> int: ...

    def chosen(self, matmul: Matmul) -> tuple[str, str]:
        """The text that declares the type `Chosen`, and its members between the maps and the result."""


def row_blocks(product: Product, tiles: Tiles) -> int:
    return product.most_blocks(tiles.rows) if product.grouping else -(-product.rows // tiles.rows)


def part_of(job: Job) -> Part:
    planned = schedule(job, shapes)
    return Part(job, planned, planned.passes[0])


def describe(product: Product, tiles: Tiles) -> Matmul:
    point = Tiling(Axis(0), Axis(0), 1)
    a, b = (replace(part_of(job).each.kernel, tiling=point, aligned=False) for job in (product.a, product.b))
    bias, method = product.bias.dtype if product.bias else None, methods.choose(product, product.a.arch)
    grouping = bool(product.grouping), gathers_itself(product, tiles)
    return Matmul(a, b, method, product.out.dtype, bias, *grouping, replace(tiles, splits=1))


def text_of(skeleton: Skeleton, matmul: Matmul) -> str:
    a, b = (len(kernel.operands) for kernel in (matmul.a, matmul.b))
    declarations, members = skeleton.chosen(matmul)
    threads = 32 * matmul.tiles.warps + 128
    headers = "hopper", "product", "pipeline", "staging", *skeleton.HEADERS
    resident = max(1, min(MOST_SHARED_BYTES // (skeleton.shared_bytes(matmul) + 1024), 768 // threads))
    included = "\n".join(map(source.header, headers))
    return f"""{source.definitions((matmul.a, 1), (matmul.b, 1))}
{included}
namespace qg {{

{declarations}

struct Launch {{
  hopper::TensorMap a_map, b_map;
  Result result;
  Argument a[{a}], b[{b}];
  Sizes<{a}> a_sizes;
  Sizes<{b}> b_sizes;
  ProductSizes sizes;
}};

}}  // namespace qg

extern "C" __global__ void __launch_bounds__({threads}, {resident})
qgen_matmul(const __grid_constant__ qg::Launch launch) {{
  const auto& [a_map, b_map, result, a, b, a_sizes, b_sizes, sizes] = launch;
  qg::Chosen{{a_map, b_map, {members}, result, sizes}}.run();
}}
"""
