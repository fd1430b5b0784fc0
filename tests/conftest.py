"""With a GPU the kernels run on it. Without one, Triton's run in its interpreter and CUDA's on the host."""

import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

from tests.support import DEVICE, HAS_GPU

os.environ.setdefault("QGEN_CACHE_DIR", str(Path(tempfile.gettempdir(), f"qgen-tests-{os.getuid()}")))
gc.set_threshold(50_000)  # each full collection walks all of torch and transformers
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
if not HAS_GPU:
    from tests import host, interpreter

    interpreter.install()
    host.install()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


def _present(name):
    if name == "triton":
        pytest.importorskip("triton")
    if name == "cuda" and not HAS_GPU and shutil.which("g++") is None:
        pytest.skip("needs a GPU, or g++ to run CUDA kernels on the host")
    return name


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture(params=["torch", "cuda", "triton"])
def backend(request):
    return _present(request.param)


@pytest.fixture(params=["cuda", "triton"])
def kernels(request):
    """A backend other than the reference."""
    return _present(request.param)
