"""Fresh Python processes."""

import gc
import importlib.util
import multiprocessing
import os
import subprocess
import sys
import textwrap
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import AbstractContextManager

import pytest

from qgen.runtime.jit import nvrtc

needs_compilers = pytest.mark.skipif(
    bool(nvrtc.unavailable()) or not importlib.util.find_spec("triton"), reason="needs NVRTC and Triton"
)


def python(code, **environment):
    """Starts a fresh process, in which Triton compiles rather than interprets."""
    kept = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.Popen(
        command, env=kept | environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def output(process):
    out, errors = process.communicate()
    assert process.returncode == 0, errors[-3000:]
    return out


class Compiling(AbstractContextManager):
    """A process like those of `python` that serves many calls, as starting one takes seconds."""

    def __init__(self):
        self._start()

    def _start(self):
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TRITON_INTERPRET", raising=False)
            self.pool.submit(gc.set_threshold, *gc.get_threshold()).result()

    def call(self, module, function, *arguments):
        try:
            return self.pool.submit(_call, module, function, arguments).result()
        except BrokenProcessPool:  # a compiler that crashes fails only its own test
            self._start()
            raise

    def __exit__(self, *_):
        self.pool.shutdown()


def _call(module, function, arguments):
    try:
        return getattr(importlib.import_module(module), function)(*arguments)
    except Exception as error:  # not every one can be pickled
        raise AssertionError(f"{function}{arguments} failed") from error
