"""Checking and timing one case."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

import qgen
from qgen.bench import peers, serving, timing
from qgen.bench.cases import Case
from qgen.bench.limit import limit
from qgen.bench.serving import Call
from qgen.dsl.ir.levels import ALL
from qgen.runtime.core.archs import arch_of, dependent_launch
from qgen.runtime.jit import backends
from qgen.runtime.kernels.convert.cuda import shapes
from qgen.runtime.kernels.convert.kernel import Emit
from qgen.runtime.kernels.convert.schedule import schedule
from qgen.runtime.ops import calls

UNCHAINED = "cuda, ordinary launch"


class WrongResult(ValueError):
    pass


@dataclass(frozen=True)
class Result:
    case: str
    op: str
    shape: tuple[int, int]
    moved_bytes: int
    limit: float | None
    microseconds: dict[str, float]
    """By backend or peer."""
    errors: dict[str, float] = field(default_factory=dict)
    """Likewise, of a matmul: relative to a float64 product."""
    default: str | None = None
    """The backend that runs when none is named, if that depends on the case."""
    temporary_bytes: dict[str, int] = field(default_factory=dict)


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found - expected).norm() / expected.norm())


def check_errors(label: str, errors: dict[str, float], tolerance: float, **others: float) -> None:
    """`others` has the tolerance of each contender that needs its own."""
    for name, error in errors.items():
        if not error <= others.get(name, tolerance):
            raise WrongResult(f"{label}: {name}'s relative error is {error:.2g}")


def measure(case: Case, device: torch.device, with_peers: bool = True) -> Result:
    if case.op not in ("quantize", "dequantize"):
        return _measure_serving(case, device, with_peers)
    given = case.given_on(device)
    x = torch.randn(case.shape, dtype=torch.bfloat16, device=device)
    q = _quantized(case, x, given)
    call: Call
    expected: torch.Tensor | qgen.QuantizedTensor
    if case.op == "quantize":
        inputs: list[Any] = [x, *(torch.randn_like(x) for _ in range(timing.set_count(x.nbytes) - 1))]
        call = functools.partial(qgen.quantize, scheme=case.scheme, scale_layout=case.scale_layout, **given)
        moved, expected = x.nbytes * _reads(case, x, given) + q.nbytes, q
    else:
        inputs = [_copy(q) for _ in range(timing.set_count(q.nbytes))]
        call = functools.partial(qgen.dequantize, dtype=x.dtype)
        moved, expected = x.nbytes + q.nbytes, call(q, backend="torch")

    def check(backend: str, run: Call) -> None:
        if not all(map(torch.equal, _bytes(run(inputs[0])), _bytes(expected))):
            raise WrongResult(f"{case.label}: the {backend} backend does not {case.op} as the reference does")

    times = _backend_times(call, check, inputs, moved, device)
    # The peers take only whole groups.
    ragged = any(field.level.columns and case.shape[1] % field.level.columns for field in q.variant.fields)
    compared = with_peers and case.op == "quantize" and not ragged
    for name, peer in peers.installed(case.label).items() if compared else ():
        theirs = qgen.QuantizedTensor(case.scheme, case.shape, **peer(x, **given))  # type: ignore[arg-type]
        if not _error(theirs, x) <= 1.5 * _error(q, x):
            raise WrongResult(f"{case.label}: {name}'s result is not a quantization of its input")
        times[name] = timing.device_time(functools.partial(peer, **given), inputs, moved)
    return Result(case.label, case.op, case.shape, moved, limit(moved, device), times)


def _measure_serving(case: Case, device: torch.device, with_peers: bool) -> Result:
    """Producers differ in their last bits, and peers in where they round, so close results will do."""
    setup = serving.setup(case, device)
    inputs, moved = [setup.make() for _ in range(timing.set_count(setup.read_bytes))], setup.moved_bytes

    def values(run: Call) -> list[torch.Tensor]:
        with torch.random.fork_rng([device]):  # every check has fresh buffers and the same numbers
            fresh = setup.make()
        return setup.values(fresh, run(fresh))

    def check(name: str, run: Call, tolerance: float) -> None:
        for found, wanted in zip(values(run), expected, strict=True):
            if not (found - wanted).norm() <= tolerance * wanted.norm():
                raise WrongResult(f"{case.op}, {case.label}: {name} does not agree with the reference")

    expected = values(functools.partial(setup.call, backend="torch"))
    times = _backend_times(setup.call, functools.partial(check, tolerance=0.002), inputs, moved, device)
    for name, peer in setup.peers.items() if with_peers else ():
        check(name, peer, 0.03)
        times[name] = timing.device_time(peer, inputs, moved)
    return Result(case.label, case.op, case.shape, moved, limit(moved, device), times)


def _backend_times(
    call: Call, check: Callable[[str, Call], None], inputs: list[Any], moved: int, device: torch.device
) -> dict[str, float]:
    times = {}
    for backend in ("cuda", "triton"):
        if backends.BACKENDS[backend].unavailable(device) is None:
            check(backend, run := functools.partial(call, backend=backend))
            times[backend] = timing.device_time(run, inputs, moved)
            if backend == "cuda" and dependent_launch(arch_of(device)):
                with timing.environment(QGEN_DEPENDENT_LAUNCH="0"):
                    times[UNCHAINED] = timing.device_time(run, inputs, moved)
    return times


def _quantized(case: Case, x: torch.Tensor, given: dict[str, Any]) -> qgen.QuantizedTensor:
    if case.scheme.variants[0].quantizer:
        return qgen.quantize(x, case.scheme, scale_layout=case.scale_layout, backend="torch", **given)
    q = qgen.empty(case.scheme, case.shape, scale_layout=case.scale_layout, device=x.device)
    for part in q.parts.values():  # random bytes, kept low so that a float among them is finite
        torch.empty(0, dtype=torch.uint8, device=x.device).set_(part.untyped_storage()).random_(64)
    return q


def _copy(q: qgen.QuantizedTensor) -> qgen.QuantizedTensor:
    copy = qgen.empty(q.scheme, q.shape, scale_layout=q.scale_layout, device=q.device)
    for name, part in copy.parts.items():
        part.copy_(q.parts[name])
    return copy


def _reads(case: Case, x: torch.Tensor, given: dict[str, Any]) -> int:
    """A statistic over a whole tensor or column counts the input again. A pass for a long row does not."""
    problem = calls.quantizing(x, case.scheme, x.dtype, case.scale_layout, given=given).problem
    statistics = problem.variants[0].quantizer.statistics if problem.variants[0].quantizer else ()
    spanning = [ALL in (reduce.level.matrices, reduce.level.rows) for reduce in statistics]
    passes = [zip(each.kernel.statistics, spanning, strict=True) for each in schedule(problem, shapes).passes]
    return 1 + sum(any(isinstance(use, Emit) and spans for use, spans in uses) for uses in passes)


def _bytes(result: torch.Tensor | qgen.QuantizedTensor) -> list[torch.Tensor]:
    parts = [result] if isinstance(result, torch.Tensor) else result.parts.values()
    return [part.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8) for part in parts]


def _error(q: qgen.QuantizedTensor, x: torch.Tensor) -> float:
    return float((qgen.dequantize(q) - x).norm())
