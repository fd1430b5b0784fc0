"""Matmuls, dense and grouped. An implementation also has `configs` to tune, and says which it `takes`."""

from qgen.runtime.jit.dispatch import Impl

IMPLS = (
    Impl("cuda", f"{__name__}.prepared.impl:impl"),
    Impl("cuda", f"{__name__}.cuda.w8a8:impl"),
    Impl("cuda", f"{__name__}.cuda.mixed_input:impl"),
    Impl("triton", f"{__name__}.triton.impl"),
    Impl("cpu", f"{__name__}.cpu.impl"),
    Impl("torch", f"{__name__}.reference"),
)
