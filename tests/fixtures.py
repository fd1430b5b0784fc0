"""A fixture that gives each of some backends, and skips those that cannot run."""

import shutil

import pytest

from tests.support import HAS_GPU


def backends(*names):
    @pytest.fixture(params=names)
    def each(request):
        if request.param == "cpu":
            request.getfixturevalue("cpu")
        if request.param == "triton":
            pytest.importorskip("triton")
        if request.param == "cuda" and not HAS_GPU and shutil.which("g++") is None:
            pytest.skip("needs a GPU, or g++ to run CUDA kernels on the host")
        return request.param

    return each
