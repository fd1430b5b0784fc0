"""Launch shapes of the matmul, as measured on an H100."""

import itertools
from dataclasses import dataclass, replace

from qgen.dsl.formats import F32
from qgen.runtime.devices import capability
from qgen.runtime.matmul.method import INT8, Method


@dataclass(frozen=True)
class Tiles:
    rows: int
    """Of a."""
    columns: int
    """Of the result, which are rows of b."""
    depth: int
    """Along K, in one step."""
    warps: int
    stages: int
    swapped: bool
    """b is the left operand. Tensor cores want 64 rows of that one, and can take it from registers."""
    splits: int = 1
    """Into how many parts K is cut, each for a block of its own. 0 leaves it to `busy`."""
    busy: int = 0
    """K is cut until there are about so many blocks."""
    backend: str = "triton"


_FEW_8_BIT, _SOME_8_BIT = Tiles(16, 64, 256, 4, 4, True, 0, 132), Tiles(64, 64, 128, 4, 5, False, 0, 132)
_FEW_UNPACKED, _SOME_UNPACKED = (
    Tiles(16, 64, 128, 4, 4, True, 0, 600),
    Tiles(128, 128, 128, 8, 3, True, 0, 132),
)
DEFAULTS = {
    "fp8": {16: _FEW_8_BIT, 256: _SOME_8_BIT, 0: Tiles(128, 128, 128, 8, 4, False)},
    "int8": {16: _FEW_8_BIT, 256: _SOME_8_BIT, 0: Tiles(128, 128, 128, 4, 3, False)},
    "grouped": {
        16: Tiles(16, 64, 128, 4, 5, True, 0, 220),
        256: _SOME_8_BIT,
        0: Tiles(128, 128, 128, 8, 4, False),
    },
    "16-bit": {
        16: replace(_FEW_8_BIT, depth=128),
        256: replace(_SOME_8_BIT, depth=64),
        0: Tiles(128, 128, 64, 8, 4, False),
    },
    "unpacked": {16: _FEW_UNPACKED, 0: _SOME_UNPACKED},
    "block scaled": {0: Tiles(128, 128, 128, 4, 3, False)},
    "fp32": {0: Tiles(64, 64, 32, 4, 2, False)},
}
"""By the kind of method, then by the most rows of a that each serves; 0 serves any."""
SMALL_SHARED_MEMORY = {16: Tiles(16, 64, 128, 4, 2, True, 0, 220), 0: Tiles(64, 128, 64, 4, 2, True)}
"""For other GPUs than sm90 and sm100, which have less of it."""
INVARIANT_ROWS = 256
"""A batch-invariant product takes this many rows' tiles, whatever it has."""
LEAST_STEPS = 4


def kind_of(method: Method, unpacks: bool) -> str:
    if method.a.mode == "block scaled":
        return "block scaled"
    if method.a.format == F32:
        return "fp32"
    if unpacks:
        return "unpacked"
    if method.a.format.bits == 16:
        return "16-bit"
    if method.longest_step:
        return "grouped"
    return "int8" if method.a.format == INT8 and not method.promotes else "fp8"


def defaults(kind: str, arch: str | None) -> dict[int, Tiles]:
    roomy = capability(arch) in (0, 90, 100) and not (arch or "").startswith("gfx")
    return DEFAULTS[kind] if roomy or len(DEFAULTS[kind]) == 1 else SMALL_SHARED_MEMORY


def for_groups(table: dict[int, Tiles]) -> dict[int, Tiles]:
    """By the mean rows of a group. Many groups fill the GPU without narrow tiles or a split of K."""
    large = table[0]
    middle = replace(large, rows=64, warps=large.warps if large.swapped else 4)
    return {16: table[16], 96: middle, 0: large} if 16 in table else table


def for_rows(table: dict[int, Tiles], rows: int) -> Tiles:
    return next(tiles for most, tiles in table.items() if rows <= most or not most)


def fitted(tiles: Tiles, method: Method) -> Tiles:
    """A step crosses no group's boundary."""
    return replace(tiles, depth=min(tiles.depth, method.longest_step or tiles.depth))


def split_count(tiles: Tiles, blocks: int, k: int) -> int:
    """Few tiles leave multiprocessors idle, unless they share out K."""
    steps = -(-k // tiles.depth)
    wanted = tiles.splits or min(tiles.busy // blocks, steps // LEAST_STEPS)
    return -(-steps // -(-steps // max(1, wanted)))  # with none left empty


def candidates(kind: str, rows: int) -> list[Tiles]:
    """What `qgen tune` tries."""
    if len(DEFAULTS[kind]) == 1:
        return list(DEFAULTS[kind].values())
    unpacks = kind == "unpacked"
    if rows <= 32:
        shapes = [
            (16, 64, 128, 4, 4),
            (16, 64, 128, 4, 8),
            (16, 64, 256, 4, 4),
            (16, 128, 128, 8, 4),
            (16, 32, 256, 2, 4),
        ]
    elif rows <= 512:
        shapes = [
            (64, 64, 128, 4, 6),
            (128, 64, 128, 4, 4),
            (64, 128, 128, 4, 4),
            (128, 128, 128, 8, 4),
            (32, 64, 128, 4, 6),
        ]
    else:
        shapes = [(128, 128, 128, 8, 4), (64, 128, 128, 4, 4), (128, 64, 128, 4, 4), (128, 128, 128, 4, 3)]
        shapes += [(256, 128, 64, 8, 3)] if unpacks else [(256, 128, 128, 8, 3), (128, 256, 128, 8, 3)]
    splits = (1, 2, 4, 8) if rows <= 512 else (1,)
    return [
        Tiles(*shape, unpacks or shape[0] < 64, count) for shape, count in itertools.product(shapes, splits)
    ]
