"""Small aids for code that torch.compile traces."""

from collections.abc import Callable
from typing import Any, TypeVar

from qgen.runtime.scheme import Scheme

Function = TypeVar("Function", bound=Callable[..., Any])


def constant_when_traced(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def key_of(scheme: Scheme | str) -> str:
    """A string that `resolve` turns back into the scheme."""
    return scheme.key if isinstance(scheme, Scheme) else scheme
