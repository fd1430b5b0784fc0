"""An implementation made of CUDA kernel templates, among whose configs an estimate of the time chooses."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from qgen.runtime.jit import backends, cuda_program, driver
from qgen.runtime.jit.cuda_program import CudaProgram
from qgen.runtime.jit.dispatch import Launcher, Program
from qgen.runtime.kernels.gemm import costs
from qgen.runtime.kernels.gemm.costs import Grid
from qgen.runtime.kernels.gemm.problem import GemmConfig, GemmProblem

LADDER = (
    1,
    2,
    4,
    *range(8, 64, 8),
    *range(64, 256, 32),
    *range(256, 4096, 64),
    *range(4096, 16384, 512),
    *(int(2 ** (n / 4)) for n in range(56, 69)),
)
"""The default config is found beforehand for these numbers of rows, and any other takes the next one's."""
INVARIANT_ROWS = (1, 16, 128, 1024, 4096)
"""A batch-invariant matmul splits K in the one way that loses least at any of these."""


class Template(ABC):
    """By default the weights are the tensor cores' left operand, and a cluster's blocks share out K."""

    times: Mapping[GemmConfig, tuple[float, ...]]
    """The configs among which the default is chosen, with their `costs.Times`."""
    only_tuned: tuple[GemmConfig, ...] = ()
    splits: tuple[int, ...] = (1, 2, 3, 4)

    @property
    def tunable(self) -> tuple[GemmConfig, ...]:
        return *self.times, *self.only_tuned

    def splits_for(self, problem: GemmProblem, config: GemmConfig) -> tuple[int, ...]:
        """Those with which a config is worth trying."""
        rows = min(128, max(16, problem.group_rows(problem.m)))
        if not rows // 2 <= config.block_m <= 2 * rows:
            return ()
        return self.splits if problem.m <= 512 or problem.batch_invariant else self.splits[:2]

    def weighted(self, config: GemmConfig, times: costs.Times) -> costs.Times:
        """For the formats at hand."""
        return times

    def spread(self, config: GemmConfig) -> GemmConfig:
        """With only those parts of K that go to different blocks."""
        return config

    def cluster(self, config: GemmConfig) -> int:
        """Its blocks, or 0 for a launch without clusters."""
        return config.split_k

    def grid(self, problem: GemmProblem, m: int, config: GemmConfig, resident: int) -> Grid:
        """Where so many clusters run at once. One that shares out K has one tile."""
        down, across = problem.row_blocks(m, config.block_m), -(-problem.n // config.block_n)
        return Grid(
            down, across, down * across if self.spread(config).split_k > 1 else min(down * across, resident)
        )

    @abstractmethod
    def program(self, problem: GemmProblem, config: GemmConfig) -> CudaProgram: ...

    @abstractmethod
    def launcher(self, problem: GemmProblem, config: GemmConfig) -> Launcher: ...


@dataclass(frozen=True)
class Templated:
    templates: Callable[[GemmProblem], tuple[Template, ...]]
    """For a batch-invariant problem, their configs sum in the same order wherever they split K alike."""
    unsupported: Callable[[GemmProblem], str | None]

    def takes(self, problem: GemmProblem, config: GemmConfig) -> bool:
        whole = replace(config, split_k=1)
        return any(whole in t.tunable and config.split_k in t.splits for t in self.templates(problem))

    def configs(self, problem: GemmProblem) -> list[GemmConfig]:
        """The default first."""
        tried = [
            replace(c, split_k=n)
            for t in self.templates(problem)
            for c in t.tunable
            for n in t.splits_for(problem, c)
        ]
        return list(dict.fromkeys([self.chooser(problem)(problem.m), *tried]))

    def programs(self, problem: GemmProblem, config: GemmConfig | None = None) -> list[Program]:
        configs = [config] if config else [each for own in self.templates(problem) for each in own.times]
        found: list[Program] = [self.template_of(problem, each).program(problem, each) for each in configs]
        if problem.grouping:
            from qgen.runtime.kernels.gemm.triton.groups import arranging

            found.append(arranging(problem))
        return found

    def bind(self, problem: GemmProblem, config: GemmConfig | None = None) -> Launcher:
        if config:
            return self.template_of(problem, config).launcher(problem, config)
        ladder = list(map(self.chooser(problem), LADDER))
        launchers = {each: self.bind(problem, each) for each in set(ladder)}
        rungs, last, rows_at = [launchers[each] for each in ladder], len(LADDER) - 1, problem.rows_at
        return lambda sizes: rungs[bisect.bisect_left(LADDER, rows_at(sizes.size), hi=last)](sizes)

    def template_of(self, problem: GemmProblem, config: GemmConfig) -> Template:
        return next(own for own in self.templates(problem) if replace(config, split_k=1) in own.tunable)

    def chooser(self, problem: GemmProblem) -> Callable[[int], GemmConfig]:
        """Of the fastest by estimate, for any number of rows. It loads them all."""
        listed = [(own, config) for own in self.templates(problem) for config in own.times]
        functions = cuda_program.load_all([own.program(problem, c) for own, c in listed], problem.device)
        split = {(c, n): replace(c, split_k=n) for own, c in listed for n in own.splits}
        times = {
            split[c, n]: own.weighted(split[c, n], costs.Times(*own.times[c]))
            for own, c in listed
            for n in own.splits
        }
        processors = driver.processors(problem.device)

        def estimates(m: int) -> Iterator[tuple[float, GemmConfig]]:
            sized = problem.with_rows(m)
            for (own, whole), function in zip(listed, functions, strict=True):
                for config in (split[whole, n] for n in own.splits_for(sized, whole)):
                    if resident := function.resident_clusters(own.cluster(config)):
                        facts = own.grid(sized, m, config, resident), resident, processors
                        yield costs.estimate(sized, own.spread(config), times[config], *facts), config

        def fastest(m: int, splits: int = 0) -> tuple[float, GemmConfig]:
            return min(
                (each for each in estimates(m) if splits in (0, each[1].split_k)), key=lambda each: each[0]
            )

        if not problem.batch_invariant:
            return lambda m: fastest(m)[1]
        everywhere = set.intersection(*({config.split_k for _, config in estimates(m)} for m in LADDER))
        fixed = min(
            sorted(everywhere), key=lambda n: max(fastest(m, n)[0] / fastest(m)[0] for m in INVARIANT_ROWS)
        )
        return lambda m: fastest(m, fixed)[1]


def unsupported_sizes(problem: GemmProblem) -> str | None:
    """By any template."""
    if (
        max(problem.m, problem.a_size[0] * problem.a_size[1], problem.b_size[0] * problem.n, problem.k)
        >= 1 << 30
    ):
        return "it takes dimensions below 2^30"
    runs_groups = problem.grouping and problem.device.type != "meta"
    if runs_groups and (reason := backends.BACKENDS["triton"].unavailable(problem.device)):
        return f"Triton lays out its groups, and {reason}"
    return "it needs a contiguous bias" if problem.bias and problem.bias.values.strides[2] != 1 else None
