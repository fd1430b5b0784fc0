"""With a GPU the kernels run on it. Without one, Triton's run in its interpreter and CUDA's on the host."""

import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

from qgen.runtime.jit import cxx
from qgen.runtime.ops import launchers
from tests.fixtures import backends
from tests.support import DEVICE, HAS_GPU

os.environ.setdefault("QGEN_CACHE_DIR", str(Path(tempfile.gettempdir(), f"qgen-tests-{os.getuid()}")))
os.environ["QGEN_CXX"] = "none"  # a call that names no backend is a test's oracle, and compiles nothing
gc.set_threshold(50_000)  # each full collection walks all of torch and transformers
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
if not HAS_GPU:
    from tests import host, interpreter

    interpreter.install()
    host.install()

OPTIMIZED = ("test_cpu.py", "test_features.py")
"""The others' CPU kernels compile in half the time without it. Setting CXX optimizes all."""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def cpu(request, monkeypatch):
    """Makes the compiled backend the CPU's default, as it is for users."""
    if HAS_GPU or shutil.which("g++") is None:
        pytest.skip("needs g++, and runs where the tests' tensors are on the CPU")
    if request.path.name not in OPTIMIZED and "CXX" not in os.environ:
        monkeypatch.setattr(cxx, "OPTIONS", (*cxx.OPTIONS, "-Og", "-fno-use-linker-plugin"))
    monkeypatch.setenv("QGEN_CXX", os.environ.get("CXX", "g++"))
    launchers.forget()  # they remember the default that they were bound under
    yield
    launchers.forget()


@pytest.fixture
def device():
    return DEVICE


backend = backends("torch", "cuda", "triton", "cpu")
kernels = backends("cuda", "triton", "cpu")
