"""A repair to Triton 3.6's interpreter, without which no loop to a run-time bound works with NumPy 2.4."""

import os
from typing import Any

import triton


def mend() -> None:
    """Its scalars are arrays of one element, which NumPy no longer turns into integers."""
    if os.environ.get("TRITON_INTERPRET") != "1" or not triton.__version__.startswith("3.6."):
        return
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index
