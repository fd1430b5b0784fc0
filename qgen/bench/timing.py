"""How long a call takes on the GPU, and on the host."""

import collections
import contextlib
import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from qgen.runtime.ops import launchers

Input = TypeVar("Input")

ROTATED_BYTES = 200_000_000
MAX_SETS = 64
REPLAYS = 11
REST_SECONDS = 0.03


def set_count(input_bytes: int) -> int:
    """Enough inputs that large ones come from memory rather than from the L2 cache."""
    return max(2, min(MAX_SETS, -(-ROTATED_BYTES // input_bytes)))


def device_time(call: Callable[[Input], Any], inputs: Sequence[Input], moved_bytes: int) -> float:
    """Microseconds a call: the median over replays of a CUDA graph of calls on each input in turn."""
    rounds = max(1, min(MAX_SETS, 3_000_000_000 // moved_bytes) // len(inputs))
    call(inputs[0])
    graph, pool = torch.cuda.CUDAGraph(), _pool().pool()
    # Outputs rotate too. One that was freed at once would be overwritten while still in the cache.
    outputs: collections.deque[Any] = collections.deque(maxlen=len(inputs))
    torch.cuda.synchronize()
    with torch.cuda.stream(_side_stream()):
        graph.capture_begin(pool=pool)
        try:
            outputs.extend(call(each) for _ in range(rounds) for each in inputs)
        finally:
            graph.capture_end()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    graph.replay()
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    milliseconds = statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(marks))
    return float(1000 * milliseconds / (rounds * len(inputs)))


def rested_time(call: Callable[[Input], Any], inputs: Sequence[Input], moved_bytes: int) -> float:
    """Likewise after a pause. Busy tensor cores lower the clock, which would slow whatever is next."""
    torch.cuda.synchronize()
    time.sleep(REST_SECONDS)
    return device_time(call, inputs, moved_bytes)


def eager_time(call: Callable[[], Any]) -> float:
    """Microseconds a call, with no graph: the median of calls that follow each other after a pause."""
    call()
    torch.cuda.synchronize()
    time.sleep(10 * REST_SECONDS)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(2 * REPLAYS)]
    for mark in marks:
        call()
        mark.record()
    torch.cuda.synchronize()
    return float(
        1000 * statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(marks))
    )


@functools.cache
def _pool() -> torch.cuda.CUDAGraph:
    """A graph that keeps one memory pool alive for all. Memory that is freed slows the next milliseconds."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.zeros(1, device="cuda")
    return graph


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def temporary_bytes(call: Callable[[], Any]) -> int:
    """The most that a call holds beside its result."""
    torch.cuda.reset_peak_memory_stats()
    _kept = call()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def host_time(call: Callable[[], Any], calls: int = 200, batches: int = 25) -> float:
    """Microseconds that an eager call keeps the CPU: the median over batches too short to fill the queue."""
    times = []
    for _ in range(batches):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - start) / calls)
    return 1e6 * statistics.median(times)


@contextlib.contextmanager
def environment(**settings: str) -> Iterator[None]:
    """Launchers remember the settings that they were bound under, so they are dropped before and after."""
    before = dict(os.environ)
    os.environ.update(settings)
    launchers.forget()
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
        launchers.forget()
