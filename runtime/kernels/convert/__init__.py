"""Conversions: each kernel moves a tile from an input to an output, of which either may be quantized."""

from qgen.runtime.jit.dispatch import Impl

IMPLS = (
    Impl("cuda", f"{__name__}.cuda.impl"),
    Impl("triton", f"{__name__}.triton.impl"),
    Impl("cpu", f"{__name__}.cpu.impl"),
    Impl("torch", f"{__name__}.reference.impl"),
)
