"""What built schemes and producers share: their identity, and finding one again by its name, key or text."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

Kind = TypeVar("Kind", bound="Built")


class Registry(Generic[Kind]):
    """Traced graphs can hold only strings, so all of one kind can be found again by key."""

    def __init__(self, kind: type[Kind], noun: str, origin: str) -> None:
        self.kind, self.noun, self.origin = kind, noun, origin
        self.known: dict[str, Kind] = {}
        """By key, and built-in ones by name too."""

    def find_with(self, by_name: Callable[[str], Kind], by_text: Callable[[str, str], Kind]) -> None:
        """The runtime knows none by name and compiles no spec; the front door tells it where to look."""
        self._by_name, self._by_text = by_name, by_text

    def restore(self, name: str, text: str) -> Kind:
        """The one that had this name and text, perhaps in another process."""
        same = (each for each in list(self.known.values()) if (each.name, each.text) == (name, text))
        return next(same, None) or self._by_text(name, text)

    def resolve(self, value: Kind | str) -> Kind:
        if isinstance(value, self.kind):
            return value
        if not isinstance(value, str):
            wanted = f"a name or a {self.noun} from {self.origin}"
            raise TypeError(f"{self.noun} must be {wanted}, not {type(value).__name__}")
        return self.known.get(value) or self.known.setdefault(value, self._by_name(value))


@dataclass(eq=False, repr=False)
class Built:
    _registry: ClassVar[Registry[Any]]
    name: str
    description: str
    text: str
    """A spec that stands alone and rebuilds it."""
    digest: str
    package: str
    key: str = field(init=False)

    def __post_init__(self) -> None:
        self.key = f"{self.name}@{self.digest}"
        self._registry.known[self.key] = self

    @property
    def folder(self) -> Path:
        return Path(str(sys.modules[self.package].__file__)).parent

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<{self._registry.noun} {self.name}>"

    def __eq__(self, other: object) -> bool:
        return self.key == other.key if isinstance(other, type(self)) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.key)

    def __getstate__(self) -> tuple[str, str]:
        return self.name, self.text

    def __setstate__(self, state: tuple[str, str]) -> None:
        vars(self).update(vars(self._registry.restore(*state)))
