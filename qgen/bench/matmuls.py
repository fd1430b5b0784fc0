"""Checking and timing a product beside the installed peers, and searching for its best tiles."""

import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

import qgen
from qgen.bench import matmul_peers, timing
from qgen.bench.measure import Result, check_errors, relative_error
from qgen.dsl.ir.formats import Cast
from qgen.dsl.ir.records import CODES
from qgen.runtime.core import casts
from qgen.runtime.core.operand import Matrix, Sizes
from qgen.runtime.core.tensor import QuantizedTensor
from qgen.runtime.jit import dispatch
from qgen.runtime.jit.dispatch import Run
from qgen.runtime.kernels import gemm
from qgen.runtime.kernels.gemm.problem import GemmConfig, GemmProblem
from qgen.runtime.ops.prepare import adapter
from qgen.runtime.ops.products import describe
from qgen.verify.samples import filled

Runner = tuple[Callable[..., Tensor], list[Any]]
"""A product, and its inputs."""

WEIGHTS = ((4608, 7168), (7168, 2048), (24576, 7168))
ROWS = (1, 16, 128, 1024, 4096)
PAIRS = (
    ("fp8_group128", "fp8_block128"),
    ("fp8_token", "fp8_token"),
    ("int8_token", "int8_token"),
    (None, "int4_group128"),
    (None, "nvfp4"),
    (None, "mxfp4"),
    (None, "nf4"),
    ("fp8_group128", "int4_group128"),
)
OWN_TABLE = """
format own = table(
    -1, -0.7, -0.5, -0.36, -0.25, -0.16, -0.09, -0.03, 0.03, 0.09, 0.16, 0.25, 0.36, 0.5, 0.7, 1
)
scheme own_table { dtype = own; granularity = group(32); scale_rule = absmax; scale_format = f16 }
"""
TOLERANCE = 0.004
"""Of the relative error. Rounding a code, a scale, their product and the result to bf16 gives 0.0033."""


@dataclass(frozen=True)
class Case:
    a: qgen.Scheme | torch.dtype
    b: qgen.Scheme
    m: int
    n: int
    k: int
    quantizes: bool = False
    """The time includes quantizing bf16 activations."""
    prepares: bool = True

    @property
    def pair(self) -> str:
        return f"{'bf16' if self.a == torch.bfloat16 else self.a} x {self.b}"

    @property
    def label(self) -> str:
        return f"{'quantize, then ' * self.quantizes}{self.pair}, N={self.n}"

    def operands(self, device: torch.device) -> tuple[Matrix, list[QuantizedTensor]]:
        """The activations, and enough weights that they come from memory."""
        x = torch.randn(self.m, self.k, dtype=torch.bfloat16, device=device)
        a = x.to(self.a) if isinstance(self.a, torch.dtype) else qgen.quantize(x, self.a)
        if self.quantizes and isinstance(a, QuantizedTensor):  # values that quantize to themselves again
            a = qgen.quantize(qgen.dequantize(a, torch.bfloat16), a.scheme)
        b = random_weights(self.b, (self.n, self.k), device)
        return a, [copy.deepcopy(b) for _ in range(timing.set_count(b.nbytes))]

    def as_multiplied(self, device: torch.device) -> tuple[Matrix, list[QuantizedTensor]]:
        """The operands that reach a kernel."""
        a, weights = self.operands(device)
        weights = list(map(self.prepared, weights))
        if isinstance(first := weights[0], qgen.PreparedTensor) and (
            adapt := adapter(problem_of(a, first)[0], None)
        ):
            a = adapt(a, first)[0]
        return a, weights

    def prepared(self, b: QuantizedTensor) -> QuantizedTensor:
        return qgen.prepare(b, None if isinstance(self.a, torch.dtype) else self.a) if self.prepares else b


def random_weights(scheme: qgen.Scheme, shape: tuple[int, int], device: torch.device) -> QuantizedTensor:
    """A decode-only scheme gets random bits, but for its wide floats, which are small."""
    q = qgen.empty(scheme, shape, device=device)
    variant, size = q.variant, (1, *shape)
    if variant.quantizer:
        return qgen.quantize(torch.randn(shape, dtype=torch.bfloat16, device=device), scheme, out=q)
    bits = {CODES: torch.randint(1 << variant.bits, size, dtype=torch.int32, device=device)}
    for field in variant.fields:
        uniform, format = torch.rand(field.level.cells(*size), device=device), field.format
        values = (
            uniform / 500 if format.bits > 8 else format.min + uniform * (min(format.max, 255) - format.min)
        )
        bits[field.name] = casts.encode(values, Cast.to(format))
    return filled(q, bits)


def cases() -> list[Case]:
    pairs = [(qgen.scheme(a) if a else torch.bfloat16, qgen.scheme(b)) for a, b in PAIRS]
    pairs.append((torch.bfloat16, qgen.parse_spec(OWN_TABLE)["own_table"]))
    found = [Case(a, b, m, n, k) for a, b in pairs for n, k in WEIGHTS for m in ROWS]
    return found + [replace(case, quantizes=True) for case in found if (case.a, case.b) == pairs[0]]


def problem_of(a: Matrix, b: QuantizedTensor) -> tuple[GemmProblem, Tensor]:
    """And a bf16 tensor for its result."""
    out = torch.empty(a.shape[0], b.shape[0], dtype=torch.bfloat16, device=a.device)
    return describe(a, b, None, None, out, None, False), out


def error_of(a: Matrix, b: QuantizedTensor) -> Callable[[Tensor], float]:
    """A result's relative error against float64, on the first rows."""
    rows = (a if isinstance(a, Tensor) else qgen.dequantize(a))[:256]
    exact = rows.double() @ qgen.dequantize(b).double().T
    return lambda found: relative_error(found[:256], exact)


def runners(case: Case, a: Matrix, weights: list[QuantizedTensor], with_peers: bool) -> dict[str, Runner]:
    usable = dispatch.select(gemm.IMPLS, problem_of(a, weights[0])[0])
    backends = dict.fromkeys(impl.backend for impl in usable if impl.backend != "torch")
    x = qgen.dequantize(a, torch.bfloat16) if case.quantizes and isinstance(a, QuantizedTensor) else None

    def ours(backend: str, b: QuantizedTensor) -> Tensor:
        return qgen.matmul(
            a if x is None else qgen.quantize(x, cast(qgen.Scheme, case.a)), b, backend=backend
        )

    found: dict[str, Runner] = {backend: (functools.partial(ours, backend), weights) for backend in backends}
    if case.prepared(weights[0]) is not weights[0]:
        found["qgen, prepared"] = functools.partial(ours, "cuda"), list(map(case.prepared, weights))
    if with_peers:
        peers = matmul_peers.installed(case.pair, a) if x is None else matmul_peers.quantizing(x)
        found |= {name: (run, list(map(prepare, weights))) for name, (prepare, run) in peers.items()}
    return found


def measure(case: Case, device: torch.device, with_peers: bool = True) -> Result:
    a, weights = case.operands(device)
    error, effort = error_of(a, weights[0]), _effort(case, weights[0])
    runs, problem = runners(case, a, weights, with_peers), problem_of(a, weights[0])[0]
    errors = {name: error(run(inputs[0])) for name, (run, inputs) in runs.items()}
    check_errors(case.label, errors, TOLERANCE)
    times = {name: timing.rested_time(run, inputs, effort) for name, (run, inputs) in runs.items()}
    moved = a.nbytes + weights[0].nbytes + 2 * case.m * case.n
    default = (
        "qgen, prepared" if "qgen, prepared" in runs else next(dispatch.select(gemm.IMPLS, problem)).backend
    )
    return Result(case.label, "matmul", (case.m, case.k), moved, None, times, errors, default)


def _effort(case: Case, b: QuantizedTensor) -> int:
    """As the bytes that would take as long to move."""
    return max(b.nbytes, case.m * case.n * case.k // 100)


def search(case: Case, device: torch.device) -> Iterator[tuple[GemmConfig, float]]:
    """The microseconds of each launch shape that fits this GPU and is right, the default first."""
    from triton.runtime.errors import OutOfResources

    a, weights = case.as_multiplied(device)
    (problem, out), error = problem_of(a, weights[0]), error_of(a, weights[0])
    for impl in dispatch.select(gemm.IMPLS, problem):
        for config in impl.code.configs(problem):
            try:
                launch = impl.bind(problem, config)(Sizes(problem.a_size))
            except OutOfResources:
                continue

            def run(b: QuantizedTensor, launch: Run = launch) -> None:
                launch(a, b, out, None, None, None)

            out.zero_(), run(weights[0])  # type: ignore[func-returns-value]
            if error(out) <= TOLERANCE:
                yield config, timing.rested_time(run, weights, _effort(case, weights[0]))
