"""Fresh Python processes."""

import importlib.util
import os
import subprocess
import sys
import textwrap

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
