"""A scheme by its name and file. Unlike a built scheme, that leads to its lines and can cross processes."""

from dataclasses import dataclass

from qgen import catalog
from qgen.dsl.program import Lowered
from qgen.runtime.scheme import Scheme


@dataclass(frozen=True)
class Named:
    reference: str
    """A name, with arguments if it takes any."""
    file: str | None = None
    """None for a built-in."""

    def scheme(self) -> Scheme:
        if self.file is None:
            return catalog.scheme(self.reference)
        from qgen.build import build_and_import

        built: Scheme = build_and_import(self.lowered()).SCHEME
        return built

    def lowered(self) -> Lowered:
        from qgen.dsl import library
        from qgen.dsl.lower import lower

        found = library.builtins() if self.file is None else library.load(self.file)
        return lower(found.scheme(self.reference))
