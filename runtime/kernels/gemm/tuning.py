"""The tables that `qgen tune` saves: one for each model of GPU, with the best config for each problem."""

import bisect
import functools
import itertools
import json
import math
import os
import re
import warnings
from dataclasses import asdict
from pathlib import Path

import torch

from qgen.runtime.jit import cache, dispatch
from qgen.runtime.jit.dispatch import Impl, Launcher
from qgen.runtime.kernels.gemm import IMPLS
from qgen.runtime.kernels.gemm.problem import GemmConfig, GemmProblem

FORMAT = 2
RENAMED_IN_2 = {
    "rows": "block_m",
    "columns": "block_n",
    "depth": "block_k",
    "swapped": "swap_ab",
    "splits": "split_k",
    "busy": "min_blocks",
}

Table = dict[str, dict[int, GemmConfig]]
"""By the product's key, then by the rows of a."""


class TableError(ValueError):
    pass


def path_of(device: torch.device) -> Path:
    model = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return cache.folder() / "tuning" / (re.sub(r"[^A-Za-z0-9]+", "_", model) + ".json")


def read(path: Path) -> Table:
    try:
        stored = json.loads(path.read_bytes())
        if (format := stored["format"]) not in (1, FORMAT):
            raise ValueError(f"its format is {format}, and this qgen reads up to {FORMAT}")
        names = RENAMED_IN_2 if format == 1 else {}
        return {
            key: {
                _positive(int(rows)): _checked(GemmConfig(**{names.get(n, n): v for n, v in config.items()}))
                for rows, config in entries.items()
            }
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


def _checked(config: GemmConfig) -> GemmConfig:
    if config.backend not in ("cuda", "triton"):
        raise ValueError(f"{config.backend!r} is not a backend")
    sizes = [_positive(n) for n in (config.block_m, config.block_n, config.block_k, config.warps)]
    uneven = config.backend == "triton" and any(n & (n - 1) for n in sizes)
    least = min(config.block_m if config.backend == "triton" else 16, config.block_n, config.block_k // 2)
    if uneven or max(sizes) > 1024 or least < 16:
        raise ValueError(f"{config} is not a launch shape")
    _positive(config.stages), _positive(config.split_k + 1), _positive(config.min_blocks + 1)
    return config


def save(path: Path, key: str, rows: int, config: GemmConfig) -> None:
    """Adds to the file, in turn with other writers. One that cannot be read is left as it is."""
    from filelock import FileLock  # slow to import, and only `qgen tune` saves

    path = Path(os.path.realpath(path))  # a link to a shared table stays one
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        table = read(path)
        table.setdefault(key, {})[rows] = config
        products = {name: {n: asdict(entries[n]) for n in sorted(entries)} for name, entries in table.items()}
        cache.write_atomically(path, json.dumps({"format": FORMAT, "products": products}, indent=1).encode())
    _loaded.cache_clear()


def bind(problem: GemmProblem, backend: str | None) -> Launcher:
    """Each call takes the tuned config whose rows are nearest its own by ratio, or else the default."""

    def bind_tuned(impl: Impl, problem: GemmProblem) -> Launcher:
        if not (found := tuned(problem, backend)):
            return impl.bind(problem)
        launchers = [own.bind(problem, config) for own, config in found.values()]
        bounds = [math.sqrt(low * high) for low, high in itertools.pairwise(found)]
        return lambda sizes: launchers[bisect.bisect_left(bounds, problem.rows_at(sizes.size))](sizes)

    return dispatch.bind(IMPLS, problem, backend, bind_tuned)


def tuned(problem: GemmProblem, backend: str | None = None) -> dict[int, tuple[Impl, GemmConfig]]:
    """The table's entries that can run, by rising rows."""
    entries = _loaded(path_of(problem.device)).get(problem.key, {})
    if not entries or problem.grouping or problem.batch_invariant:
        return {}
    impls = list(dispatch.select(IMPLS, problem, backend))
    return {
        rows: (impl, config)
        for rows, config in sorted(entries.items())
        for impl in reversed(impls)
        if impl.backend == config.backend and impl.code.takes(problem, config)
    }


@functools.cache
def _loaded(path: Path) -> Table:
    try:
        return read(path)
    except TableError as error:
        warnings.warn(f"{error}. qgen uses its default configs.", stacklevel=2)
        return {}
