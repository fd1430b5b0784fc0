"""What a call costs beside its kernels: host time, the first compile, and temporary memory."""

import functools
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import qgen
from qgen.bench import peers, timing
from qgen.bench.cases import Case

HOST_ROWS = (1, 64)
NEW_ROWS = range(3, 1003)


@dataclass(frozen=True)
class Overheads:
    case: str
    first_call_seconds: float
    temporary_bytes: int
    host_microseconds: dict[str, float]


def overheads(case: Case, device: torch.device) -> Overheads:
    """Of the default backend. The first call counts a compile only if this process has not run the case."""
    given = case.given_on(device)
    x = torch.randn(case.shape, dtype=torch.bfloat16, device=device)
    name = case.scheme.name if case.scheme.name in qgen.schemes() else case.scheme

    def call(x: torch.Tensor) -> qgen.QuantizedTensor:
        return qgen.quantize(x, name, **given)

    torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as empty, timing.environment(QGEN_CACHE_DIR=empty):
        start = time.perf_counter()
        call(x)
        torch.cuda.synchronize()
        first = time.perf_counter() - start

    temporary = timing.temporary_bytes(functools.partial(call, x))

    eager = {
        library: peer
        for library, peer in peers.installed(case.label).items()
        if library in ("vLLM", "sglang")
    }
    times = {}
    for rows in HOST_ROWS:
        few = x[:rows].clone()
        times[f"qgen, M={rows}"] = timing.host_time(functools.partial(qgen.quantize, few, name, **given))
        for library, peer in eager.items():
            times[f"{library}, M={rows}"] = timing.host_time(functools.partial(peer, few, **given))
    return Overheads(case.label, first, temporary, times)


def new_row_counts(device: torch.device) -> dict[str, tuple[float, float]]:
    """Host microseconds of a call with a number of rows never seen before, and of its third time."""
    x, w = (torch.randn(rows, 1024, dtype=torch.bfloat16, device=device) for rows in (NEW_ROWS[-1], 1024))
    plain, int4, fp8 = [x[:m] for m in (2, *NEW_ROWS)], "int4_group128", "fp8_token"
    quantized = [qgen.quantize(each, fp8) for each in plain]
    return {
        "quantize, fp8_group128": _new_and_again(lambda a: qgen.quantize(a, "fp8_group128"), plain),
        f"matmul, bf16 x {int4}": _new_and_again(
            functools.partial(qgen.matmul, b=qgen.quantize(w, int4)), plain
        ),
        f"matmul, {fp8} x {fp8}": _new_and_again(
            functools.partial(qgen.matmul, b=qgen.quantize(w, fp8)), quantized
        ),
    }


def _new_and_again(call: Callable[[Any], object], inputs: list[Any]) -> tuple[float, float]:
    def each_once() -> float:
        left = iter(inputs[1:])
        return timing.host_time(lambda: call(next(left)), 50, len(NEW_ROWS) // 50)

    call(inputs[0])
    new, _, repeated = each_once(), each_once(), each_once()
    return new, repeated
