"""The CPU backend beside the reference, `torch.compile` of the same arithmetic, PyTorch's linear and ggml."""

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

import qgen
from qgen.bench import ggml
from qgen.bench.measure import Result, WrongResult, check_errors, relative_error

SIZE, WEIGHTS, CALLS = (4096, 4096), (14336, 4096), 7
OWN = """scheme own_fp5 {
    dtype = float(exponent=2, mantissa=2); granularity = group(64); scale_rule = absmax; scale_format = bf16
}"""


@dataclass(frozen=True)
class Case:
    scheme: qgen.Scheme
    rows: int = 0
    """Those of a matmul's activations."""
    activations: str | None = None

    @property
    def label(self) -> str:
        return f"{self.activations or 'bf16'} x {self.scheme}" if self.rows else self.scheme.name


def cases() -> list[Case]:
    names = "fp8_group128", "int8_token", "mxfp4", "nvfp4", "nf4", "gguf_q8_0", "gguf_q4_0"
    found = [*(Case(qgen.scheme(name)) for name in names), Case(qgen.parse_spec(OWN)["own_fp5"])]
    weights = "int4_group128", "mxfp4", "nvfp4", "nf4", "gguf_q4_k", "mxfp6_e2m3", "gguf_q6_k", "fp8_token"
    found += [Case(qgen.scheme(name), 1) for name in (*weights, "int8_token")]
    return [*found, Case(qgen.scheme("gguf_q4_0"), 1, "gguf_q8_0"), Case(qgen.scheme("int4_group128"), 512)]


def measure(case: Case, device: torch.device, with_peers: bool = True) -> Result:
    return (_product if case.rows else _quantizer)(case, with_peers)


def _times(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Microseconds: each one's median, of fewer calls if they are slow."""

    def median(call: Callable[[], Any]) -> float:
        times: list[float] = []
        while len(times) < 3 or (len(times) < CALLS and sum(times) < 1):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return 1e6 * statistics.median(times)

    return {name: median(call) for name, call in calls.items()}


def _fp8_in_groups(x: Tensor) -> tuple[Tensor, Tensor]:
    groups = x.float().unflatten(1, (-1, 128))
    scale = groups.abs().amax(2, keepdim=True).clamp(min=1e-10) / 448
    return (groups / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def _int8_by_token(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.float().abs().amax(1, keepdim=True).clamp(min=1e-10) / 127
    return (x / scale).round().clamp(-127, 127).to(torch.int8), scale


WRITTEN = {"fp8_group128": _fp8_in_groups, "int8_token": _int8_by_token}


def _quantizer(case: Case, with_peers: bool) -> Result:
    is_gguf = case.label.startswith("gguf_")
    x = torch.randn(SIZE, dtype=torch.float32 if is_gguf else torch.bfloat16)
    calls: dict[str, Callable[[], Any]] = {
        name: functools.partial(qgen.quantize, x, case.scheme, backend=backend)
        for name, backend in (("qgen", "cpu"), ("reference", "torch"))
    }
    found, expected = (call() for call in calls.values())
    if not torch.equal(qgen.dequantize(found), qgen.dequantize(expected)):
        raise WrongResult(f"{case.label}: the cpu backend differs from the reference")
    if with_peers and case.label in WRITTEN:
        calls["torch.compile"] = functools.partial(torch.compile(WRITTEN[case.label]), x)
    if with_peers and is_gguf and ggml.library():
        calls["ggml"] = ggml.quantizer(x, case.label)
    return Result(case.label, "quantize", SIZE, x.nbytes + found.nbytes, None, _times(calls), default="qgen")


def _product(case: Case, with_peers: bool) -> Result:
    q = qgen.quantize(torch.randn(WEIGHTS), case.scheme)
    x, weights = torch.randn(case.rows, WEIGHTS[1]).bfloat16(), qgen.dequantize(q)
    calls: dict[str, Callable[[], Any]] = {
        "qgen": lambda: qgen.matmul(
            qgen.quantize(x, case.activations) if case.activations else x, q, backend="cpu"
        ),
        "fp32": functools.partial(linear, x.float(), weights),
    }
    if with_peers:  # where the CPU has no bf16 instructions, many rows take seconds
        calls["bf16"] = functools.partial(linear, x, weights.bfloat16())
    if with_peers and case.activations and ggml.library():
        calls["ggml"] = ggml.product(x.float(), q)
    errors = {name: relative_error(call(), calls["fp32"]()) for name, call in calls.items()}
    check_errors(case.label, errors, 0.01)
    return Result(
        case.label, "matmul", (case.rows, WEIGHTS[1]), q.nbytes, None, _times(calls), errors, "qgen"
    )
