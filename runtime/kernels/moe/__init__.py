"""An expert layer's other steps: permuting assignments by expert, and combining their results."""

from qgen.runtime.jit.dispatch import Impl

IMPLS = (
    Impl("triton", f"{__name__}.triton.impl"),
    Impl("cpu", f"{__name__}.reference"),
    Impl("torch", f"{__name__}.reference"),
)
