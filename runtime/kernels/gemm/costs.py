"""Estimating a config's time. `tools/fit_costs.py` fits the constants; these are an H100's."""

import math
from typing import NamedTuple

from qgen.runtime.kernels.gemm.problem import GemmConfig, GemmProblem

BYTES_A_MICROSECOND, HALF_ROUND, SHARPNESS = 3.1e6, 0.6, 4
"""The constants are fitted with this bandwidth. An H200's own in its place picks slower tiles there."""
READ_AGAIN = 0.3
"""The share of a group's weights that its next block of rows does not find in the L2 cache."""


class Grid(NamedTuple):
    """The clusters' tiles, and how many clusters go through them."""

    down: int
    across: int
    clusters: int
    halved: int = 0
    """So many of the last tiles are cut in two, to fill the last round."""


class Times(NamedTuple):
    """In microseconds."""

    launch: float
    step: float
    """That a block waits for, however idle its multiprocessor."""
    shared_step: float
    """More for each block on the multiprocessor."""
    ends: float
    """Of a tile."""
    split: float = 0
    """More for each doubling of the splits of K."""
    memory: float = 1
    """A factor of the time to move the bytes. It is not fitted."""


def estimate(
    problem: GemmProblem, config: GemmConfig, times: Times, grid: Grid, resident: int, processors: int
) -> float:
    """The larger of the time to move the weights and the result, and the busiest multiprocessor's."""
    matrices, blocks = _expected_blocks(problem, config.block_m) if problem.grouping else (1.0, grid.down)
    count, steps = blocks * grid.across, -(-problem.k // (config.block_k * config.split_k))
    rounds = _turns(problem, count / resident) - (1 - HALF_ROUND) * bool(grid.halved)
    load = _turns(problem, count * config.split_k / processors)
    rows = problem.m
    filled = 1.0 if config.swap_ab else min(1, (rows / blocks + 32) / config.block_m)
    step = rounds * times.step + (load if config.swap_ab else rounds * filled) * times.shared_step
    busy = steps * step + rounds * (times.ends * filled + times.split * math.log2(config.split_k))
    reads = matrices + READ_AGAIN * (blocks - matrices) * bool(problem.grouping)
    moving = problem.n * (reads * problem.b.row_bytes(problem.k) + 2 * rows) / BYTES_A_MICROSECOND
    return float(times.launch + (busy**SHARPNESS + (times.memory * moving) ** SHARPNESS) ** (1 / SHARPNESS))


def _expected_blocks(problem: GemmProblem, height: int) -> tuple[float, float]:
    """The groups that have rows, and their blocks, where each row picks its group at random."""
    groups, mean = problem.b_size[0], problem.m / problem.b_size[0]
    met = groups * (1 - (1 - 1 / groups) ** problem.m)
    if mean > 8 * height:
        return met, groups * (mean / height + 0.5)
    beyond = (math.erfc((n * height + 0.5 - mean) / math.sqrt(2 * mean)) / 2 for n in range(1, 12))
    return met, met + groups * sum(beyond)


def _turns(problem: GemmProblem, share: float) -> float:
    """The number of a grouped product's tiles is only known roughly."""
    return share + 0.5 if problem.grouping and share > 2 else math.ceil(share)
