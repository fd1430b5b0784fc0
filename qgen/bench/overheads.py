"""What a call costs beside its kernels: host time, the first compile, and temporary memory."""

import functools
import tempfile
import time
from dataclasses import dataclass

import torch

import qgen
from qgen.bench import peers, timing
from qgen.bench.cases import Case

HOST_ROWS = (1, 64)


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
