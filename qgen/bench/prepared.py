"""One matmul with prepared weights of many formats, beside bf16 and the installed peers."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import qgen
from qgen.bench import matmul_peers, peers, timing
from qgen.bench.limit import limit
from qgen.bench.matmuls import TOLERANCE, error_of, random_weights
from qgen.bench.measure import Result, check_errors
from qgen.runtime.core.operand import Matrix

N, K = 24576, 7168
ROWS = (1, 16, 128, 1024, 4096)
SPEC = """
scheme int3_g64 { dtype = int3; granularity = group(64); scale_rule = absmax; scale_format = f16 }
scheme int2_g64 { dtype = int2; granularity = group(64); scale_rule = absmax; scale_format = f16 }
scheme if4 {
    granularity = group(16); choose kind in (int4, e2m1) by sum(error * error); dtype = kind
    store picked: uint1 = kind; scale_rule = absmax; scale_format = bf16
}
"""
WEIGHTS: dict[str, dict[str, Any] | None] = {
    "int2_g64": {"dtype": "int2", "group_size": 64},
    "int3_g64": {"dtype": "int3", "group_size": 64},
    "int4_group128": {"dtype": "int4", "group_size": 128},
    "int4_group128_asym": {"dtype": "int4", "group_size": 128, "has_zero_point": True},
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "if4": None,
    "gguf_q4_0": None,
    "gguf_q4_k": None,
    "mxfp6_e2m3": {"dtype": "float6e2m3", "group_size": 32, "scale_dtype": "float8e8m0"},
    "gguf_q6_k": None,
    "fp8_token": {"dtype": "float8e4m3"},
    "fp8_block128": None,
    "int8_token": {"dtype": "int8"},
    "mxfp8": {"dtype": "float8e4m3", "group_size": 32, "scale_dtype": "float8e8m0"},
    "gguf_q8_0": None,
}
"""With Humming's settings for those that it has."""
PAIRS = (
    ("fp8_token", "int4_group128"),
    ("int8_token", "int4_group128"),
    ("mxfp8", "mxfp4"),
    ("mxfp8", "mxfp8"),
    ("nvfp4", "nvfp4"),
)
PEER_TOLERANCE = 0.8
"""Humming quantizes the weights again by its own rules, which for two bits are far from the spec's."""


@dataclass(frozen=True)
class Case:
    a: str | None
    b: str
    m: int

    @property
    def label(self) -> str:
        return f"{self.a} x {self.b}" if self.a else self.b


def cases() -> list[Case]:
    return [Case(a, b, m) for a, b in (*((None, name) for name in WEIGHTS), *PAIRS) for m in ROWS]


def _copies(make: Callable[[], Any], size: int) -> list[Any]:
    return [make() for _ in range(timing.set_count(size))]


@functools.lru_cache(maxsize=1)
def _weights(a: str | None, b: str, device: torch.device, with_peers: bool) -> dict[str, list[Any]]:
    """Each contender's, in enough copies that they come from memory."""
    q = random_weights(qgen.scheme(b) if b in qgen.schemes() else qgen.parse_spec(SPEC)[b], (N, K), device)
    w, values = qgen.prepare(q, a), qgen.dequantize(q, torch.bfloat16)
    found = {
        "stored": [q],
        "qgen": _copies(lambda: copy.deepcopy(w), q.nbytes),
        "bf16": _copies(values.clone, values.nbytes),
    }
    inputs = a and WEIGHTS.get(a)
    if with_peers and (own := WEIGHTS.get(b)) and (not a or "token" in a) and peers.optional("humming.layer"):
        found["Humming"] = _copies(lambda: matmul_peers.humming_layer(values, own, inputs or {}), q.nbytes)
    if with_peers and (a, b) == (None, "int4_group128") and peers.vllm():
        found["Machete"] = _copies(lambda: matmul_peers.machete_weights(q), q.nbytes)
    return found


def measure(case: Case, device: torch.device, with_peers: bool = True) -> Result:
    weights = dict(_weights(case.a, case.b, device, with_peers))
    [q], x = weights.pop("stored"), torch.randn(case.m, K, dtype=torch.bfloat16, device=device)
    a: Matrix = qgen.quantize(x, case.a) if case.a else x
    x = a if isinstance(a, Tensor) else qgen.dequantize(a, torch.bfloat16)
    runs: dict[str, Callable[[Any], Any]] = {"qgen": lambda w: qgen.matmul(a, w), "bf16": lambda w: x @ w.T}
    if "Humming" in weights:
        runs["Humming"] = matmul_peers.humming(x, weights["Humming"][0], bool(case.a))
    if "Machete" in weights:
        runs["Machete"] = functools.partial(matmul_peers.machete, x)
    error = error_of(a, q)
    errors = {name: error(run(weights[name][0])) for name, run in runs.items()}
    check_errors(case.label, errors, TOLERANCE, Humming=PEER_TOLERANCE)
    effort = max(2 * q.nbytes, case.m * N * K // 100)
    times = {name: timing.rested_time(run, weights[name], effort) for name, run in runs.items()}
    moved = a.nbytes + q.nbytes + 2 * case.m * N
    least = limit(moved, device) if case.m <= 16 else None
    return Result(case.label, "matmul", (case.m, K), moved, least, times, errors, "qgen")
