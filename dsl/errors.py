"""The one error that a bad spec raises, and the place in the text that it points at."""

import difflib
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

_SHOWN = 120
"""Characters of a source line that an error quotes."""
_UNDECODED = re.compile("[\0\udc80-\udcff]")


@dataclass(frozen=True)
class Source:
    file: str
    text: str = field(repr=False)
    builtin: bool = False

    @cached_property
    def line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.text))]


@dataclass(frozen=True)
class Location:
    """Characters `start` up to `end` of a source. Lines and columns count from 1."""

    source: Source
    start: int = 0
    end: int = 0

    @cached_property
    def line(self) -> int:
        return bisect_right(self.source.line_starts, self.start)

    @property
    def column(self) -> int:
        return self.start - self.source.line_starts[self.line - 1] + 1

    def to(self, last: "Location") -> "Location":
        return Location(self.source, self.start, last.end)

    def __str__(self) -> str:
        return f"{self.source.file}:{self.line}:{self.column}"


class SpecError(ValueError):
    """A spec that cannot be read or cannot be honoured."""

    def __init__(self, message: str, at: Location, hint: str = "") -> None:
        super().__init__(message, at, hint)
        self.message, self.at, self.hint = message, at, hint
        self.file, self.line, self.column = at.source.file, at.line, at.column

    def __str__(self) -> str:
        first = max(self.at.start - self.column + 1, self.at.start - _SHOWN // 2)
        quoted = self.at.source.text[first : first + _SHOWN].partition("\n")[0]
        quoted = "".join(char if char.isprintable() else " " for char in quoted)
        indent = self.at.start - first
        carets = "^" * max(1, min(self.at.end - self.at.start, len(quoted) - indent))
        pointer = f"{quoted}\n    {' ' * indent}{carets} " if quoted.strip() else ""
        return f"{self.at}: {self.message}\n    {pointer}{self.hint}".rstrip()


@contextmanager
def blaming(use: Location) -> Iterator[None]:
    """A fault that shows in a built-in rule or parent is reported where the user's own text uses it."""
    try:
        yield
    except SpecError as error:
        if use.source.builtin or not error.at.source.builtin:
            raise
        raise SpecError(f"{error.message} (in {error.at})", use, error.hint) from None


def listing(names: Iterable[str], last: str = "or") -> str:
    *rest, final = names
    return f"{', '.join(rest)} {last} {final}" if rest else final


def unknown(kind: str, name: str, at: Location, known: Iterable[str], hint: str = "") -> SpecError:
    """Suggests the nearest known name; failing that gives `hint`, or the known names."""
    names = list(dict.fromkeys(known))
    if close := difflib.get_close_matches(name[:_SHOWN].lower(), names, n=1):
        hint = f"did you mean {close[0]}?"
    elif not hint:
        hint = f"use {listing(names)}" if names else "there are none here"
    return SpecError(f"unknown {kind} {name[:_SHOWN]!r}", at, hint)


def repeated(what: str, at: Location, first: Location) -> SpecError:
    return SpecError(f"{what} is given twice", at, f"the first is on line {first.line}; keep one")


def beyond_limit(what: str, limit: int, at: Location, hint: str) -> SpecError:
    return SpecError(f"{what}: the limit is {limit:,}", at, hint)


def not_text(at: Location) -> SpecError:
    return SpecError("this is not UTF-8 text, or UTF-16 with a byte-order mark", at, "save the file as UTF-8")


def check_decoded(at: Location) -> None:
    """Refuses what a file in another encoding turns into."""
    if found := _UNDECODED.search(at.source.text, at.start, at.end):
        raise not_text(Location(at.source, *found.span()))
