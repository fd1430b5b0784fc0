"""Calling a function in other processes, where Triton's interpreter is off and a compiler may crash.

multiprocessing would import the caller's script again in each, and lose its whole pool to one crash.
"""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

MOST_WORKERS = 16
"""Each imports torch, which takes some hundreds of megabytes."""


@dataclass(frozen=True)
class Crash:
    last_words: str


def each(
    function: Callable[[Task], Result], tasks: Sequence[Task], jobs: int | None = None
) -> Iterator[Result | Crash]:
    """`function(task)` for each task, in order. Both must be picklable."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = [_Worker() for _ in range(min(len(tasks), jobs or min(cores, MOST_WORKERS)))]
    idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def call(task: Task) -> Result | Crash:
        worker = idle.get()
        try:
            return worker.call(function, task)
        except (OSError, EOFError, pickle.UnpicklingError):
            crash, fresh = Crash(worker.stop()), _Worker()
            workers.append(worker := fresh)
            return crash
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(max(1, len(workers)))
    try:
        yield from threads.map(call, tasks)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in list(workers):
            worker.kill()
        threads.shutdown()
        for worker in workers:
            worker.stop()


class _Worker:
    def __init__(self) -> None:
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the parent, which then ends its workers
        )

    def call(self, function: Callable[[Task], Result], task: Task) -> Result:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(pickle.dumps((function, task)))
        self._process.stdin.flush()
        result: Result = pickle.load(self._process.stdout)
        return result

    def kill(self) -> None:
        self._process.kill()

    def stop(self) -> str:
        """Ends the process, and returns the last that it said."""
        if self._log.closed:
            return ""
        with contextlib.suppress(OSError), self._process:
            self.kill()
        with self._log:
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").strip().splitlines()
        return lines[-1] if lines else f"the process ended with status {self._process.wait()}"


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a compiler prints must not mix with the replies
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, task = pickle.load(sys.stdin.buffer)
        replies.write(pickle.dumps(function(task)))
        replies.flush()
