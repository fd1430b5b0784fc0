"""Records of compile-time facts."""

import hashlib
from types import SimpleNamespace
from typing import Any

import triton.language as tl


class Facts(SimpleNamespace):
    def __repr__(self) -> str:
        """Short, since Triton builds function names and cache keys from it."""
        if "digest" not in vars(self):
            self.digest = hashlib.sha256(repr(vars(self)).encode()).hexdigest()[:24]
        return f"facts_{self.digest}"

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(self))


class Static(tl.constexpr):
    """A constexpr whose attributes the interpreter can read too."""

    def __init__(self, **facts: Any) -> None:
        super().__init__(Facts(**facts))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "value":
            raise AttributeError(name)
        return getattr(self.value, name)

    def but(self, **facts: Any) -> "Static":
        """A copy with these facts changed."""
        return Static(**{name: fact for name, fact in vars(self.value).items() if name != "digest"} | facts)
