"""Checking and timing an expert layer beside sglang's, with the working memory of each."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import qgen
from qgen.bench import peers, timing
from qgen.bench.cases import normal
from qgen.bench.limit import limit
from qgen.bench.measure import Result, check_errors, relative_error
from qgen.runtime.core.slicing import matrix_of
from qgen.runtime.core.tensor import QuantizedTensor

LAYERS = (
    (256, 7168, 128, 8, "fp8_block128", "fp8_group128"),
    (64, 4096, 1024, 8, "fp8_block128", "fp8_group128"),
    (8, 4096, 7168, 2, "fp8_expert", "fp8_tensor"),
)
TOKENS = (1, 64, 1024, 8192)
OPERATIONS_A_MICROSECOND = 1400e6
"""Of FP8 on an H100, as its fastest dense kernels reach."""
TOLERANCE, CHECKED_TOKENS = 0.06, 64
"""Rounding both products' inputs to FP8 gives a relative error of about 0.045."""

Inputs = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class Case:
    experts: int
    hidden: int
    inner: int
    choices: int
    scheme: str
    input_scheme: str | None
    tokens: int

    @property
    def label(self) -> str:
        return f"{self.experts} experts of {self.inner}, top {self.choices}, {self.scheme}"

    def weights(self, device: torch.device) -> list[QuantizedTensor]:
        shapes = (self.experts, 2 * self.inner, self.hidden), (self.experts, self.hidden, self.inner)
        return [qgen.quantize(normal(device, *shape).mul_(shape[2] ** -0.5), self.scheme) for shape in shapes]

    def inputs(self, device: torch.device) -> Inputs:
        factors, ids = torch.rand(self.tokens, self.experts, device=device).topk(self.choices)
        return normal(device, self.tokens, self.hidden), factors, ids.int()


def cases() -> list[Case]:
    found = [Case(*layer, tokens) for layer in LAYERS for tokens in TOKENS]
    return found + [
        Case(*layer[:4], name, None, 64) for name in ("int4_group128", "nvfp4", "mxfp4") for layer in LAYERS
    ]


def runners(
    case: Case, w13: QuantizedTensor, w2: QuantizedTensor, with_peers: bool
) -> dict[str, Callable[[Inputs], Any]]:
    pair = [qgen.prepare(q, case.input_scheme) for q in (w13, w2)]
    found = {
        "qgen": lambda each: qgen.moe(each[0], pair[0], pair[1], *each[1:], input_scheme=case.input_scheme)
    }
    if with_peers and case.input_scheme and (theirs := peers.sglang_experts()):
        blocks = "block" in case.scheme
        first, second = (q.scale if blocks else q.scale.flatten() for q in (w13, w2))
        options = {"w1_scale": first, "w2_scale": second, "block_shape": [128, 128] if blocks else None}
        found["sglang"] = lambda each: theirs(
            each[0], w13.codes, w2.codes, *each[1:], use_fp8_w8a8=True, **options
        )
    return found


def exact(inputs: Inputs, w13: QuantizedTensor, w2: QuantizedTensor) -> Tensor:
    """The first tokens' results, by a float64 loop over the experts."""
    x, factors, ids = (each[:CHECKED_TOKENS] for each in inputs)
    total = torch.zeros_like(x, dtype=torch.float64)
    for expert in ids.unique().tolist():
        tokens, choice = (ids == expert).nonzero().T
        first, second = (qgen.dequantize(matrix_of(q, expert)).double() for q in (w13, w2))
        gate, up = (x[tokens].double() @ first.T).chunk(2, 1)
        total[tokens] += (F.silu(gate) * up) @ second.T * factors[tokens, choice, None]
    return total


def measure(case: Case, device: torch.device, with_peers: bool = True) -> Result:
    """The limit is the larger of the times to read the chosen experts and to do the arithmetic."""
    w13, w2 = case.weights(device)
    each_expert, pairs = (w13.nbytes + w2.nbytes) // case.experts, case.tokens * case.choices
    sets = [case.inputs(device) for _ in range(timing.set_count(each_expert * min(pairs, case.experts)))]
    moved = each_expert * sum(len(ids.unique()) for _, _, ids in sets) // len(sets)
    arithmetic = 6 * pairs * case.hidden * case.inner / OPERATIONS_A_MICROSECOND
    runs, expected = runners(case, w13, w2, with_peers), exact(sets[0], w13, w2)
    errors = {name: relative_error(run(sets[0])[:CHECKED_TOKENS], expected) for name, run in runs.items()}
    check_errors(case.label, errors, TOLERANCE)
    memory = {name: timing.temporary_bytes(functools.partial(run, sets[0])) for name, run in runs.items()}
    times = {name: timing.rested_time(run, sets, moved) for name, run in runs.items()}
    least = max(limit(moved, device) or 0, arithmetic)
    return Result(case.label, "moe", (case.tokens, case.hidden), moved, least, times, errors, "qgen", memory)
