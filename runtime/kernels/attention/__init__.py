"""Attention over a paged cache, whose keys and values are decoded on the chip."""

from qgen.runtime.jit.dispatch import Impl

IMPLS = (
    Impl("cuda", f"{__name__}.cuda.impl"),
    Impl("triton", f"{__name__}.triton.impl"),
    Impl("torch", f"{__name__}.reference"),
)
