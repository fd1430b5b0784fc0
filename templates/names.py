"""Identifiers and literals for generated code. Nothing that a spec says can become anything else."""

import dataclasses
import math
import re

from qgen.dsl.ir.formats import F32, Cast, Format, f32
from qgen.dsl.ir.levels import ELEMENT, NAMED, Level
from qgen.dsl.ir.program import Branch, Lowered, LoweredProducer

LEVELS = {level: name.upper() for name, level in (NAMED | {"element": ELEMENT}).items()}


class Namer:
    def __init__(self) -> None:
        self.taken: set[str] = set()

    def fresh(self, wish: str) -> str:
        """It ends in an underscore, as no keyword or kernel's name of any target does."""
        stem = re.sub(r"[^A-Za-z0-9]+", "_", wish).strip("_")[:40].rstrip("_")
        stem = stem if stem[:1].isalpha() else f"v{stem}"
        name, count = f"{stem}_", 1
        while name in self.taken:
            count += 1
            name = f"{stem}_{count}_"
        self.taken.add(name)
        return name


class Symbols:
    """The formats, casts and levels that one scheme's files define, in order of first use."""

    def __init__(self) -> None:
        self._namer = Namer()
        self._named: dict[str, tuple[str, Format | Cast | Level]] = {}
        self.imported: set[str] = set()

    def of(self, thing: Format | Cast | Level) -> str:
        if isinstance(thing, Level) and thing in LEVELS:
            self.imported.add(LEVELS[thing])
            return LEVELS[thing]
        if repr(thing) not in self._named:  # unlike ==, repr tells -0 from +0
            if isinstance(thing, Cast):
                wish = f"to_{self.of(thing.format)}"
            else:
                wish = str(thing) if isinstance(thing, Level) else thing.name
            self._named[repr(thing)] = self._namer.fresh(wish.upper()), thing
        return self._named[repr(thing)][0]

    @property
    def defined(self) -> list[tuple[str, Format | Cast | Level]]:
        return list(self._named.values())

    def python(self, value: object, define: bool = False) -> str:
        """A Python expression for `value`. With `define`, one that does not use its own symbol."""
        if isinstance(value, Format | Cast | Level) and not define:
            return self.of(value)
        if dataclasses.is_dataclass(value):
            self.imported.add(type(value).__name__)
            own = (f.name for f in dataclasses.fields(value) if getattr(value, f.name) != f.default)
            parts = (f"{name}={self.python(getattr(value, name))}" for name in own)
            return f"{type(value).__name__}({', '.join(parts)})"
        if isinstance(value, tuple):
            return f"({', '.join(map(self.python, value))}{',' if len(value) == 1 else ''})"
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        return string(value) if isinstance(value, str) else repr(value)


def shortest(value: float) -> str:
    """The fewest digits that read back as this finite fp32 value."""

    def reads_back(spelling: float) -> bool:
        # C++ rounds the digits once and Python twice, so they may part at a tie.
        # torch refuses a number past the largest fp32, even one that rounds to it.
        around = (math.nextafter(spelling, side) for side in (-math.inf, math.inf))
        return abs(spelling) <= F32.max and all(f32(each) == value for each in around)

    return repr(next(filter(reads_back, (float(f"{value:.{digits}g}") for digits in range(1, 18)))))


def string(text: str) -> str:
    return f'"{escaped(text)}"'


def escaped(text: str) -> str:
    """Safe between any Python quotes."""
    return text.encode("unicode_escape").decode("ascii").replace('"', '\\"')


def title(lowered: Lowered | LoweredProducer) -> str:
    """The scheme's name, safe in a comment."""
    return re.sub(r"[^\w(),=.+ -]", "_", lowered.name, flags=re.ASCII)


def suffix(branch: Branch) -> str:
    return f"_{branch.archs[0]}" if branch.archs else ""
