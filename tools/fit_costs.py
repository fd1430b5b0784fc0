"""Fit the constants from which the CUDA matmuls choose their default configs. It needs an sm90 GPU.

Every config is timed on random dense and grouped cases. Its `costs.Times` are fitted by least squares on the
logarithm of the time, and printed for its template's `times`, with how much the picks lose to the best ones.
"""

import argparse
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import torch

import qgen
from qgen.bench import timing
from qgen.runtime.core.operand import Sizes
from qgen.runtime.jit import cuda_program, driver
from qgen.runtime.kernels.gemm import costs
from qgen.runtime.kernels.gemm.cuda import mixed_input, w8a8
from qgen.runtime.kernels.gemm.prepared import impl as prepared
from qgen.runtime.kernels.gemm.problem import GemmConfig, Routes
from qgen.runtime.kernels.gemm.templated import Templated
from qgen.runtime.ops import grouped, products

PAIRS = {
    "w8a8": (w8a8.impl, "fp8_group128", ["fp8_block128"]),
    "mixed_input": (mixed_input.impl, None, ["int4_group128"]),
    "prepared": (prepared.impl, None, ["int4_group128", "nvfp4", "fp8_token"]),
    "prepared_8_bit": (prepared.impl, "fp8_token", ["int4_group128"]),
}
WEIGHTS = ((4608, 7168), (7168, 2048), (24576, 7168), (4096, 4096), (6144, 4096), (4096, 14336))
EXPERTS = ((256, 256, 7168), (256, 7168, 128), (64, 2048, 4096), (64, 4096, 1024), (8, 14336, 4096))


class Sample(NamedTuple):
    case: int
    time: float
    estimate: Callable[[costs.Times], float]


def samples(impl: Templated, a: str | None, b: str, case: int) -> Iterator[tuple[GemmConfig, Sample]]:
    chance, device = random.Random(case), torch.device("cuda", torch.cuda.current_device())
    shape, m = chance.choice(EXPERTS if case % 2 else WEIGHTS), round(2 ** chance.uniform(0, 13))
    x, w = (torch.randn(each, dtype=torch.bfloat16, device=device) for each in ((m, shape[-1]), shape))
    rows, out, routes = qgen.quantize(x, a) if a else x, x.new_empty(m, shape[-2]), None
    weights = [qgen.quantize(w, b) for _ in range(timing.set_count(w.numel()))]
    weights = list(map(qgen.prepare, weights)) if impl is prepared.impl else weights
    if len(shape) == 3:
        routes = Routes(torch.randint(shape[0], (m,), device=device).bincount(minlength=shape[0]), {})
        problem = grouped.describe(rows, weights[0], routes, out, None)
    else:
        problem = products.describe(rows, weights[0], None, None, out, None, False)
    for config in impl.configs(problem):
        own, launch = impl.template_of(problem, config), impl.bind(problem, config)(Sizes(problem.a_size))
        function = cuda_program.load(own.program(problem, config), device)
        resident = function.resident_clusters(own.cluster(config))
        facts = own.grid(problem, m, config, resident), resident, driver.processors(device)
        time = timing.device_time(
            lambda q, run=launch: run(rows, q, out, None, None, routes), weights, w.numel()
        )
        yield (
            config,
            Sample(
                case,
                time,
                lambda t, o=own, c=config, f=facts: costs.estimate(problem, c, o.weighted(c, t), *f),
            ),
        )


def fitted(own: list[Sample]) -> costs.Times:
    """By coordinate descent, with no constant below zero."""

    def loss(times: costs.Times) -> float:
        return fmean(math.log(each.estimate(times) / each.time) ** 2 for each in own)

    best, step = costs.Times(1.5, 0.2, 0.2, 1.0, 1.0), 0.32
    while step >= 0.01:
        moves = (
            {name: round(max(0, value + d), 2)}
            for name, value in best._asdict().items()
            if name != "memory"
            for d in (step, -step)
        )
        nearest = min((best._replace(**move) for move in moves), key=loss)
        best, step = (nearest, step) if loss(nearest) < loss(best) else (best, step / 2)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=150, help="for each pair of schemes")
    parser.add_argument("--kernels", nargs="+", choices=PAIRS, default=PAIRS)
    parser.add_argument("--bandwidth", type=float, default=costs.BYTES_A_MICROSECOND / 1e6, help="in TB/s")
    arguments = parser.parse_args()
    cases, costs.BYTES_A_MICROSECOND = arguments.cases, arguments.bandwidth * 1e6
    for name in arguments.kernels:
        impl, a, weights = PAIRS[name]
        by_config, picks = defaultdict(list), defaultdict(list)
        for config, sample in (
            each for case in range(cases) for each in samples(impl, a, weights[case % len(weights)], case)
        ):
            by_config[replace(config, split_k=1)].append(sample)
        for config, own in by_config.items():
            print(f"{config}: {(times := fitted(own))[:-1]}")
            for each in own:
                picks[each.case].append((each.estimate(times), each.time))
        losses = [min(own)[1] / min(time for _, time in own) - 1 for own in picks.values()]
        print(f"{name}: the pick loses {fmean(losses):.1%} on average, and {max(losses):.1%} at worst\n")


if __name__ == "__main__":
    main()
