"""The plans of calls that were seen before.

Checking and planning a call takes far longer than launching it, so each kind of call is planned once. The
key of a plan holds everything about the arguments that the plan depends on.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from qgen.runtime import backends
from qgen.runtime.job import Job, Run
from qgen.runtime.reference import backend as reference
from qgen.runtime.tensor import QuantizedTensor

MAX_PLANS = 8192

_plans: dict[Hashable, Callable[..., Any]] = {}


def find(key: Hashable) -> Callable[..., Any] | None:
    try:
        return _plans.get(key)
    except TypeError:  # an unhashable argument is a wrong one, and planning will say which
        return None


def keep(key: Hashable, plan: Callable[..., Any]) -> Callable[..., Any]:
    if len(_plans) >= MAX_PLANS:
        forget()
    _plans[key] = plan
    return plan


def forget() -> None:
    """Plan every call afresh, as after a change of settings. Kernels stay compiled."""
    _plans.clear()


def prepare(job: Job, backend: str | None) -> Run:
    chosen = backends.choose(backend, job.device)
    backends.report(str(job), backend, job.device)
    return reference.prepare_empty(job) if 0 in job.size else chosen.prepare(job)


def describe_quantized(q: QuantizedTensor, argument: str) -> Hashable:
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"{argument} must be a QuantizedTensor, not {type(q).__name__}")
    placed = [(type(part), part.stride(), part.data_ptr() & 15) for part in q._parts]
    return (q._key, q.shape, q.scale_layout, q._parts[0].device, *placed)


def describe(value: object) -> Hashable:
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return type(value), value.shape, value.stride(), value.dtype, value.device, value.data_ptr() & 15
    return describe_quantized(value, "") if isinstance(value, QuantizedTensor) else id(type(value))
