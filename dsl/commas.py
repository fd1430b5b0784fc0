"""Commas that may be meant as part of a number, as in 0,001 and 1,000. They are refused, never guessed at."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from qgen.dsl.errors import Location, Source, SpecError

_LONGEST = 60
_BEFORE = re.compile(r"(?<![\w.])(?<![0-9.][eE][+-])([0-9]+|[0-9]{1,3}(\.[0-9]{3})+)\Z")
_AFTER = re.compile(r",[0-9]+([eE][+-]?[0-9]+)?(?![\w.])|,[0-9]{3}\.[0-9]*")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]*)?")


def refuse_at(source: Source, comma: int) -> None:
    """For a place where a separator is a mistake in any case."""
    if number := _number_around(source, comma):
        raise _error(number)


def refuse_any(items: Sequence[Location]) -> None:
    """For a list that is too long in any case. `block(1,128,2)` is simply that."""
    if runs := [run for run in _runs(items) if _is_one_number(run)]:
        raise _error(runs[-1])


def refuse_padded(items: Sequence[Location]) -> None:
    """For every list: 001 is no way to write an item, unless the first is written so too."""
    if items and not re.match("0[0-9]", _text(items[0])):
        for number in _numbers(items):
            if re.search(",0[0-9]", _text(number)):
                raise _error(number)


def refuse_ambiguous(items: Sequence[Location]) -> None:
    """For a list that could be an item shorter, where spaces follow all commas but those within numbers."""
    gaps = [left.source.text[left.end : right.start] for left, right in pairwise(items)]
    runs = _runs(items)
    joined = sum(_text(run).count(",") for run in runs)
    tight = sum(gap.endswith(",") for gap in gaps)
    if runs and joined == tight < len(gaps) and all(map(_is_one_number, runs)):
        raise _error(runs[0])


def refuse_thousands(items: Sequence[Location]) -> None:
    """For min and max, where a second constant is pointless: however the rest is spaced."""
    for run in _runs(items) if len(items) > 2 else ():
        if _THOUSANDS.fullmatch(_text(run)):
            raise _error(run)


def _is_one_number(run: Location) -> bool:
    return _text(run).count(",") == 1 or bool(_THOUSANDS.fullmatch(_text(run)))


def _numbers(items: Sequence[Location]) -> Iterator[Location]:
    for left, right in pairwise(items):
        if (
            left.source is right.source
            and left.end + 1 == right.start
            and (number := _number_around(left.source, left.end))
        ):
            yield number


def _runs(items: Sequence[Location]) -> list[Location]:
    """1,000,000 is one run."""
    runs: list[Location] = []
    for number in _numbers(items):
        runs.append(runs.pop().to(number) if runs and number.start < runs[-1].end else number)
    return runs


def _number_around(source: Source, comma: int) -> Location | None:
    after = _AFTER.match(source.text, comma, comma + _LONGEST)
    before = after and _BEFORE.search(source.text, max(0, comma - _LONGEST), comma)
    return Location(source, before.start(), after.end()) if before and after else None


def _text(at: Location) -> str:
    return at.source.text[at.start : min(at.end, at.start + 2 * _LONGEST)]


def _error(at: Location) -> SpecError:
    typed = _text(at)
    readings = [typed.replace(",", "")] if _THOUSANDS.fullmatch(typed) else []
    if typed.count(",") == 1 and "." not in typed.partition(",")[2]:
        readings.append(typed.replace(".", "").replace(",", "."))
    hint = f"write {' or '.join(readings) or 'no comma'} for one number, or a space after the comma for two"
    return SpecError(f"{typed} has a decimal comma or a thousands separator, which a number cannot", at, hint)
