"""Measuring schemes on a model's weights: their size, their error and their speed."""

import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from qgen.checkpoints.checkpoint import Checkpoint
from qgen.checkpoints.formats.settings import FLOATS
from qgen.checkpoints.stored import DTYPES
from qgen.runtime.core.scheme import Scheme
from qgen.runtime.core.tensor import QuantizedTensor
from qgen.runtime.ops.convert import dequantize, quantize

SCALE = re.compile(r"[._](scales?(_inv|_2)?|zero_point)$")
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

GPU_REPEATS = 10
"""One call on a GPU can take less time than waiting for it does."""

CHUNK = 1 << 16
"""Values whose error is summed at once. That is done in fp64, where no square overflows.
A CPU keeps so many in its cache, and a GPU takes 64 times as many."""


@dataclass(frozen=True)
class Measurement:
    """One tensor under one scheme, or the sum of several."""

    name: str
    values: int
    input_bytes: int
    stored_bytes: int
    signal: float
    noise: float
    seconds: float

    @property
    def bits_per_value(self) -> float:
        return 8 * self.stored_bytes / self.values

    @property
    def sqnr_db(self) -> float:
        """Infinite where nothing is lost, and NaN where a value reads back as NaN or Inf."""
        if not math.isfinite(self.noise):
            return math.nan
        if self.noise == 0 or self.signal == 0:
            return -math.inf if self.noise else math.inf
        return 10 * math.log10(self.signal / self.noise)

    @property
    def gigabytes_per_second(self) -> float:
        return (self.input_bytes + self.stored_bytes) / self.seconds / 1e9


@dataclass
class Score:
    scheme: Scheme
    tensors: list[Measurement] = field(default_factory=list)

    @property
    def total(self) -> Measurement:
        summed = ("values", "input_bytes", "stored_bytes", "signal", "noise", "seconds")
        return Measurement("", *(sum(getattr(each, name) for each in self.tensors) for name in summed))

    @property
    def worst(self) -> Measurement:
        return min(self.tensors, key=lambda each: (not math.isnan(each.sqnr_db), each.sqnr_db))


@dataclass
class Evaluation:
    scores: list[Score]
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason, by the tensor's name."""


def evaluate(
    schemes: Sequence[Scheme],
    checkpoint: Checkpoint,
    device: torch.device,
    backend: str | None = None,
    advance: Callable[[str, float], None] = lambda name, values: None,
) -> Evaluation:
    """Holds one weight at a time. `advance` is told each weight's name and size when it is done.

    A quantized weight is measured by the values that it stands for.
    """
    result = Evaluation([Score(scheme) for scheme in schemes])
    warm: set[tuple[torch.Size, torch.dtype]] = set()
    for name in checkpoint:
        x = _load(checkpoint, name, device)
        if isinstance(x, str):
            result.skipped[name] = x
        else:
            for score in result.scores:
                if (x.shape, x.dtype) not in warm:
                    quantize(x, score.scheme, backend=backend)
                score.tensors.append(_measure(name, x, score.scheme, backend))
            warm.add((x.shape, x.dtype))
        advance(name, checkpoint.meta(name).shape.numel())
    return result


def _load(checkpoint: Checkpoint, name: str, device: torch.device) -> torch.Tensor | str:
    """The values, or the reason to skip them."""
    described = checkpoint.meta(name)
    if isinstance(described, torch.Tensor) and described.dtype not in (*FLOATS, torch.float64):
        return f"dtype {DTYPE_NAMES[described.dtype]}"
    if len(described.shape) < 2:
        return "fewer than 2 dimensions"
    if described.shape.numel() == 0:
        return "no values"
    if isinstance(described, torch.Tensor) and SCALE.search(name) and (checkpoint.method or "weight" in name):
        return "scales, not weights"
    x = checkpoint[name].to(device)
    if isinstance(x, QuantizedTensor):
        x = dequantize(x)
    x = x.float() if x.dtype == torch.float64 else x
    return x if all(end.isfinite() for end in x.aminmax()) else "NaN or Inf among the values"


def _measure(name: str, x: torch.Tensor, scheme: Scheme, backend: str | None) -> Measurement:
    q, seconds = _timed(lambda: quantize(x, scheme, backend=backend), x.device)
    signal = noise = 0.0
    y = dequantize(q, backend=backend)
    chunk = CHUNK << 6 * x.is_cuda
    for before, after in zip(x.flatten().split(chunk), y.flatten().split(chunk), strict=True):
        exact = before.double()
        error = after.double().sub_(exact)
        signal += exact.dot(exact).item()
        noise += error.dot(error).item()
    return Measurement(name, x.numel(), x.nbytes, q.nbytes, signal, noise, seconds)


def _timed(call: Callable[[], QuantizedTensor], device: torch.device) -> tuple[QuantizedTensor, float]:
    if device.type != "cuda":
        start = time.perf_counter()
        return call(), time.perf_counter() - start
    q = call()
    call()  # leaves the allocator holding the blocks that the timed calls take
    torch.cuda.synchronize(device)
    start = time.perf_counter()
    for _ in range(GPU_REPEATS):
        call()
    torch.cuda.synchronize(device)
    return q, (time.perf_counter() - start) / GPU_REPEATS
