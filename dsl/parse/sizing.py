"""A quick first look at a spec, which refuses a runaway before the slower parsers start on it."""

import re
from collections.abc import Callable

from qgen.dsl import limits
from qgen.dsl.errors import Location, SpecError, beyond_limit

DEEPEST = limits.NESTING + 10
"""A statement is itself a few rules deep. Resolving holds expressions to the exact limits."""

_PIECES = re.compile(
    r"""\#.* | "(?:[^"\\\n]|\\.)*"? | \b(?:let|store|input|choose|per|in|by|then)\b
    | (?P<word>[\w.]+) | (?P<operator>[-+*/%<>]+) | (?P<mark>[(){}\n;])""",
    re.VERBOSE,
)


class Tally:
    """Of the names and numbers in one declaration, and apart from them its operators."""

    def __init__(self) -> None:
        self.words = self.operators = 0

    def read(self, text: str, place: Callable[[int, int], Location], whole_file: bool = False) -> None:
        """`place` turns a start and a length into a location."""
        depth = blocks = 0
        for piece in _PIECES.finditer(text):
            if piece.lastgroup == "word":
                self.words += 1
            elif piece.lastgroup == "operator":
                self.operators += (len(piece[0]) + 1) // 2
            elif piece.lastgroup == "mark":
                depth += (piece[0] == "(") - (piece[0] == ")")
                blocks += (piece[0] == "{") - (piece[0] == "}")
                if whole_file and piece[0] in "\n;" and depth <= 0 and blocks <= 0:
                    self.words = self.operators = 0
            if max(depth, blocks) > DEEPEST:
                raise too_deep(place(piece.start(), 1))
            if max(self.words, self.operators) > limits.TERMS:
                at = place(piece.start(), 1)
                raise beyond_limit("too many terms", limits.TERMS, at, "move what repeats into a rule")


def too_deep(at: Location) -> SpecError:
    return beyond_limit("this nests too deeply", limits.NESTING, at, "name its parts with let")
