"""Small aids for code that torch.compile and torch.export trace."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from qgen.runtime.core.built import Built
from qgen.runtime.core.scheme import Scheme

Function = TypeVar("Function", bound=Callable[..., Any])

_modes = torch._C._len_torch_dispatch_stack


def is_tracing() -> bool:
    """Whether this thread's calls are being recorded. `is_compiling()` would answer for the whole process."""
    return is_dynamo_compiling() or _modes() > 0


def constant_when_traced(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def key_of(value: Built | str, kind: type[Built] = Scheme) -> str:
    """A string that the kind's registry turns back into it."""
    return value.key if isinstance(value, kind) else value  # type: ignore[return-value]


def reinterpreted(part: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A part for an op to write. A graph would copy the whole of such a view, so there the op takes it."""
    return part if is_dynamo_compiling() else part.view(dtype)
