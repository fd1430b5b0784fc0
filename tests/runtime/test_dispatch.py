"""The choice among a family's implementations, and the structs that their arguments travel in."""

import ctypes
import warnings
from types import SimpleNamespace

import pytest
import torch

from qgen.runtime.jit import dispatch, headers, nvrtc
from qgen.runtime.jit.backends import BACKENDS


def impl(backend, reason=None, compiles=True):
    def bind(problem):
        if not compiles:
            raise nvrtc.CompileError("it is too large")
        return backend

    found = dispatch.Impl(backend, "own")
    vars(found)["code"] = SimpleNamespace(unsupported=lambda problem: reason, bind=bind)
    return found


@pytest.fixture
def bind(monkeypatch):
    """As on an sm90 that has every backend. It gives the chosen one, and the warnings of three calls."""
    monkeypatch.setattr(dispatch, "arch_of", lambda device: "sm90")
    for name, backend in BACKENDS.items():
        monkeypatch.setitem(BACKENDS, name, backend._replace(unavailable=lambda device: None))
    dispatch.warn_once.cache_clear()

    def run(impls, backend=None):
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            [chosen] = {
                dispatch.bind(impls, dispatch.Problem(device=torch.device("cpu"), arch=None), backend)
                for _ in range(3)
            }
        return chosen, [str(each.message) for each in seen]

    return run


def test_other_formats_pass_in_silence_and_avoidable_reasons_warn_once(bind):
    assert bind([impl("cuda", "other formats"), impl("triton")]) == ("triton", [])
    chosen, [said] = bind([impl("cuda", dispatch.Avoidable("odd strides")), impl("triton")])
    assert (chosen, said) == ("triton", "qgen uses its slower triton kernels on cpu (cuda: odd strides)")


def test_an_unavailable_backend_is_passed_over_unless_it_is_named(bind, monkeypatch):
    monkeypatch.setitem(BACKENDS, "cuda", BACKENDS["cuda"]._replace(unavailable=lambda device: "no NVRTC"))
    chosen, [said] = bind(impls := [impl("cuda"), impl("torch")])
    assert chosen == "torch" and "cuda: no NVRTC" in said
    with pytest.raises(ValueError, match="cannot run on cpu: no NVRTC"):
        bind(impls, "cuda")


def test_so_is_a_kernel_that_does_not_compile(bind):
    chosen, [said] = bind(impls := [impl("cuda", compiles=False), impl("torch")])
    assert chosen == "torch" and "too large" in said
    with pytest.raises(nvrtc.CompileError):
        bind(impls, "cuda")


def test_a_struct_is_read_from_its_header(tmp_path):
    (tmp_path / "inner.cuh").write_text("#pragma once\nstruct Inner { u32 a, b[2]; };  // a pair\n")
    (header := tmp_path / "outer.cuh").write_text(
        '#include "inner.cuh"\ntemplate <int N>\nstruct alignas(64) Outer {\n'
        "  Inner inner;\n  const u8* at[N];\n\n  u32 f();\n};\n"
    )
    outer = headers.struct(header, "Outer", 3)
    assert (outer.at.offset, outer.at.size, ctypes.sizeof(outer)) == (16, 24, 64)
    with pytest.raises(AttributeError):
        outer().inner.c = 1
