"""A scheme by its name and file. Unlike a built scheme, that leads to its lines and can cross processes."""

import re
from dataclasses import dataclass

from qgen.compiler import catalog
from qgen.dsl.ir.program import Lowered
from qgen.runtime.core.producer import Producer
from qgen.runtime.core.scheme import Scheme

IN_FILE = re.compile(r"(?P<file>.*\.(?:qg|ya?ml))(?::(?P<name>.*))?", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class Named:
    reference: str
    """A name, with arguments if it takes any."""
    file: str | None = None
    """None for a built-in."""

    def scheme(self) -> Scheme:
        if self.file is None:
            return catalog.scheme(self.reference)
        from qgen.compiler.build import build_and_import

        built: Scheme = build_and_import(self.lowered()).SCHEME
        return built

    def lowered(self) -> Lowered:
        from qgen.dsl import library
        from qgen.dsl.lower.scheme import lower

        found = library.builtins() if self.file is None else library.load(self.file)
        return lower(found.scheme(self.reference))


def producer_from(word: str) -> Producer:
    """A built-in name, or FILE:NAME."""
    if not (match := IN_FILE.fullmatch(word)):
        return catalog.producer(word)
    found = catalog.load_spec(match["file"]).producers
    if match["name"] not in found:
        raise ValueError(f"name a producer as {match['file']}:NAME; it has {', '.join(found) or 'none'}")
    return found[match["name"]]
