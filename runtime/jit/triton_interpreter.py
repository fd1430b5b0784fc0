"""Setting up Triton's interpreter."""

from typing import Any

import triton

from qgen.runtime.jit import backends


def mend() -> None:
    """Its overflow checks take half of its time, and compiled kernels have none.

    In 3.6 its scalars are arrays of one element, which NumPy 2.4 no longer turns into a loop's bounds.
    """
    if not backends.interpreting():
        return
    from triton.runtime import interpreter

    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    if not triton.__version__.startswith("3.6."):
        return
    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index
