"""A scheme by its name and file. Unlike a built scheme, that leads to its lines and can cross processes."""

import os
import re
from collections.abc import Iterable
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
        from qgen.compiler.build import build_scheme

        return build_scheme(self.lowered())

    def lowered(self) -> Lowered:
        from qgen.dsl import library
        from qgen.dsl.lower.scheme import lower

        found = library.builtins() if self.file is None else library.load(self.file)
        return lower(found.scheme(self.reference))


def schemes_from(words: Iterable[str]) -> list[Scheme]:
    """The schemes that the words name, built, in order and without repeats."""
    return list(dict.fromkeys(named.scheme() for named in named_by(words)))


def one_scheme(word: str) -> Scheme:
    [named, *others] = named_by([word])
    if others:
        raise ValueError(f"{word} has several schemes: name one, as in {word}:{named.scheme()}")
    return named.scheme()


def named_by(words: Iterable[str]) -> list[Named]:
    return list(dict.fromkeys(named for word in words for named in _named_by(word)))


def _named_by(word: str) -> list[Named]:
    if word in catalog.schemes():
        return [Named(word)]
    if match := IN_FILE.fullmatch(word):
        return [Named(match["name"], match["file"])] if match["name"] else named_in(match["file"])
    # The loader says what is wrong with a path that is not a spec's.
    return named_in(word) if os.path.isfile(word) or "/" in word.partition("(")[0] else [Named(word)]


def named_in(file: str) -> list[Named]:
    names = list(catalog.load_spec(file))
    if not names:
        raise ValueError(
            f"{file} has no scheme that runs without arguments; name one as FILE:NAME(ARGUMENTS)"
        )
    return [Named(name, file) for name in names]


def producer_from(word: str) -> Producer:
    """A built-in name, or FILE:NAME."""
    if not (match := IN_FILE.fullmatch(word)):
        return catalog.producer(word)
    found = catalog.load_spec(match["file"]).producers
    if match["name"] not in found:
        raise ValueError(f"name a producer as {match['file']}:NAME; it has {', '.join(found) or 'none'}")
    return found[match["name"]]
