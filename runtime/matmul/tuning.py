"""The tables that `qgen tune` saves: one file for each model of GPU, with the best tiles for each product."""

import functools
import json
import math
import os
import re
import warnings
from dataclasses import asdict
from pathlib import Path

import torch

from qgen.runtime import cache
from qgen.runtime.job import Job, Plain, Quantized
from qgen.runtime.matmul.product import Product
from qgen.runtime.matmul.tiles import Tiles

FORMAT = 1

Table = dict[str, dict[int, Tiles]]
"""By the product's key, then by the rows of a."""


class TableError(ValueError):
    pass


def key_of(product: Product) -> str:
    def name(job: Job) -> str:
        assert isinstance(job.source, Plain | Quantized)
        return job.source.variant.scheme.name if isinstance(job.source, Quantized) else str(job.source.dtype)

    return f"{name(product.a)} x {name(product.b)}, N={product.n}, K={product.k}"


def path_of(device: torch.device) -> Path:
    model = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return cache.folder() / "tuning" / (re.sub(r"[^A-Za-z0-9]+", "_", model) + ".json")


def read(path: Path) -> Table:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise ValueError(f"its format is {stored['format']}, and this qgen reads {FORMAT}")
        return {
            key: {_positive(int(rows)): _checked(Tiles(**tiles)) for rows, tiles in entries.items()}
            for key, entries in stored["products"].items()
        }
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise TableError(f"cannot read the tuning table {path} ({error}): mend it or remove it") from None


def _positive(n: int) -> int:
    if type(n) is not int or n < 1:
        raise ValueError(f"{n!r} is not a positive integer")
    return n


def _checked(tiles: Tiles) -> Tiles:
    if tiles.backend not in ("cuda", "triton"):
        raise ValueError(f"{tiles.backend!r} is not a backend")
    sizes = [_positive(n) for n in (tiles.rows, tiles.columns, tiles.depth, tiles.warps)]
    uneven = tiles.backend == "triton" and any(n & (n - 1) for n in sizes)
    if uneven or max(sizes) > 1024 or min(tiles.rows, tiles.columns, tiles.depth // 2) < 16:
        raise ValueError(f"{tiles} is not a launch shape")
    _positive(tiles.stages), _positive(tiles.splits + 1), _positive(tiles.busy + 1)
    return tiles


def save(path: Path, key: str, rows: int, tiles: Tiles) -> None:
    """Adds to the file, in turn with other writers. One that cannot be read is left as it is."""
    from filelock import FileLock  # slow to import, and only `qgen tune` saves

    path = Path(os.path.realpath(path))  # a link to a shared table stays one
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        table = read(path)
        table.setdefault(key, {})[rows] = tiles
        products = {name: {n: asdict(entries[n]) for n in sorted(entries)} for name, entries in table.items()}
        cache.write_atomically(path, json.dumps({"format": FORMAT, "products": products}, indent=1).encode())
    _loaded.cache_clear()


def tuned(product: Product, backend: str | None = None) -> dict[int, Tiles]:
    entries = _loaded(path_of(product.a.device)).get(key_of(product), {})
    return {rows: tiles for rows, tiles in entries.items() if backend in (None, tiles.backend)}


def nearest(entries: dict[int, Tiles], rows: int) -> Tiles:
    """By the ratio of the row counts."""
    return entries[min(entries, key=lambda measured: abs(math.log(measured / rows)))]


@functools.cache
def _loaded(path: Path) -> Table:
    try:
        return read(path)
    except TableError as error:
        warnings.warn(f"{error}. qgen uses its default tiles.", stacklevel=2)
        return {}
