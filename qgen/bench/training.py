"""A tensor cast both ways, and a layer's forward and backward beside bf16 and torchao's compiled float8."""

import copy
import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import qgen
from qgen.bench import timing
from qgen.bench.cases import LARGE, WIDTH, normal
from qgen.bench.limit import limit
from qgen.bench.measure import Result, WrongResult, check_errors, relative_error

TOKENS = 8192
TOLERANCE = 0.06
"""Of a product of two FP8 operands, against bf16's."""


@dataclass(frozen=True)
class Case:
    label: str
    """A scheme, or a recipe."""
    op: str
    tokens: int


def cases() -> list[Case]:
    casts = [
        Case(name, "both ways", rows) for name in ("fp8_group128", "fp8_block128", "mxfp8") for rows in LARGE
    ]
    return [*casts, Case("deepseek", "step", TOKENS)]


def measure(case: Case, device: torch.device, with_peers: bool = True) -> Result:
    return _step(case, device, with_peers) if case.op == "step" else _both_ways(case, device)


def _both_ways(case: Case, device: torch.device) -> Result:
    x = normal(device, case.tokens, WIDTH)
    inputs = [x, *(torch.randn_like(x) for _ in range(timing.set_count(x.nbytes) - 1))]
    expected = [qgen.dequantize(qgen.quantize(each.contiguous(), case.label)) for each in (x, x.T)]
    moved, times = x.nbytes + 2 * qgen.quantize(x, case.label).nbytes, {}
    for backend in ("cuda", "triton"):
        call = functools.partial(
            qgen.quantize_with_transpose, scheme=case.label, scale_layout="column_major", backend=backend
        )
        if not all(map(torch.equal, map(qgen.dequantize, call(x)), expected)):
            raise WrongResult(f"{case.label}: the {backend} backend differs from two casts")
        times[backend] = timing.device_time(call, inputs, moved)
    return Result(case.label, case.op, (case.tokens, WIDTH), moved, limit(moved, device), times)


def _step(case: Case, device: torch.device, with_peers: bool) -> Result:
    plain = nn.Linear(WIDTH, WIDTH, bias=False, device=device, dtype=torch.bfloat16)
    layers: dict[str, nn.Module] = {
        "bf16": plain,
        "qgen": qgen.TrainingLinear.from_linear(plain, recipe=case.label),
    }
    if with_peers and importlib.util.find_spec("torchao"):
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        for recipe in ("tensorwise", "rowwise"):
            theirs = convert_to_float8_training(
                copy.deepcopy(plain), config=Float8LinearConfig.from_recipe_name(recipe)
            )
            theirs.compile()
            layers[f"torchao {recipe}"] = theirs
    x, gradient = normal(device, case.tokens, WIDTH).requires_grad_(), normal(device, case.tokens, WIDTH)

    def stepper(layer: nn.Module) -> Callable[[Tensor], tuple[Tensor, ...]]:
        return lambda x: (y := layer(x), *torch.autograd.grad(y, (x, *layer.parameters()), gradient))

    steps = {name: stepper(layer) for name, layer in layers.items()}
    expected = [each.detach().float() for each in steps["bf16"](x)]
    errors = {
        name: max(map(relative_error, map(Tensor.detach, step(x)), expected)) for name, step in steps.items()
    }
    check_errors(case.label, errors, TOLERANCE)
    times = {name: timing.eager_time(functools.partial(step, x)) for name, step in steps.items()}
    return Result(case.label, case.op, (case.tokens, WIDTH), 0, None, times, errors, "qgen")
