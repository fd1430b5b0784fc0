"""Constexpr configs."""

import hashlib
from types import SimpleNamespace
from typing import Any

import triton.language as tl


class Constants(SimpleNamespace):
    def __repr__(self) -> str:
        """Short, since Triton builds function names and cache keys from it."""
        if "digest" not in vars(self):
            self.digest = hashlib.sha256(repr(vars(self)).encode()).hexdigest()[:24]
        return f"config_{self.digest}"

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(self))


class Config(tl.constexpr):
    """A constexpr whose attributes the interpreter can read too."""

    def __init__(self, **constants: Any) -> None:
        super().__init__(Constants(**constants))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "value":
            raise AttributeError(name)
        return getattr(self.value, name)

    def but(self, **constants: Any) -> "Config":
        """A copy with these constants changed."""
        return Config(
            **{name: constant for name, constant in vars(self.value).items() if name != "digest"} | constants
        )
