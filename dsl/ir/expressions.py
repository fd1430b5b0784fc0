"""Expressions, as they are written and as the model keeps them. Locations never compare."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from qgen.dsl import commas
from qgen.dsl.errors import Location, SpecError, listing, repeated, unknown
from qgen.dsl.ir.formats import Format


@dataclass(frozen=True)
class Located:
    at: Location = field(compare=False, repr=False, kw_only=True)


@dataclass(frozen=True)
class Number(Located):
    value: float
    """Finite and not negative: a minus sign is an Operation."""


@dataclass(frozen=True)
class Name(Located):
    text: str


@dataclass(frozen=True)
class FormatValue(Located):
    """What resolving makes of a format's name or definition."""

    format: Format


@dataclass(frozen=True)
class Operation(Located):
    operator: str
    operands: tuple["Expr", ...]


@dataclass(frozen=True)
class Items(Located):
    """A list in parentheses."""

    items: tuple["Expr", ...]


@dataclass(frozen=True)
class Keyword(Located):
    name: str
    value: "Expr"


@dataclass(frozen=True)
class Call(Located):
    function: "Expr"
    args: tuple["Expr", ...]
    keywords: tuple[Keyword, ...] = ()


Expr = Number | Name | FormatValue | Operation | Items | Call


def walk(expr: Expr) -> Iterator[Expr]:
    """`expr` and everything in it, from left to right."""
    stack = [expr]
    while stack:
        yield (part := stack.pop())
        match part:
            case Operation(_, parts) | Items(parts):
                stack += reversed(parts)
            case Call(function, args, keywords):
                stack += reversed([function, *args, *(keyword.value for keyword in keywords)])


def names_in(expr: Expr) -> Iterator[tuple[Name, bool]]:
    """Each name in a value, and whether it is called. A keyword there is only ever a rounding mode."""
    stack = [(expr, False)]
    while stack:
        match stack.pop():
            case Name() as name, called:
                yield name, called
            case Operation(_, parts) | Items(parts), _:
                stack += [(part, False) for part in reversed(parts)]
            case Call(function, args), _:
                stack += [*((arg, False) for arg in reversed(args)), (function, True)]


def head(expr: Expr) -> str:
    """The `name` of `name` or `name(...)`, and "" for anything else."""
    named = expr.function if isinstance(expr, Call) else expr
    return named.text if isinstance(named, Name) else ""


def arguments(expr: Expr, names: tuple[str, ...], required: int = 0) -> dict[str, Expr]:
    """The arguments of `name(...)` by name. A bare name has none."""
    args, keywords = (expr.args, expr.keywords) if isinstance(expr, Call) else ((), ())
    what = head(expr) or "rounding"
    takes = f"it takes {listing(names, 'and') if names else 'none'}"
    if len(args) > len(names):
        commas.refuse_any([arg.at for arg in args])
        raise SpecError(f"too many arguments for {what}", args[len(names)].at, takes)
    found = dict(zip(names, args, strict=False))
    for keyword in keywords:
        if keyword.name not in names:
            raise unknown(f"argument of {what}", keyword.name, keyword.at, names, takes)
        if keyword.name in found:
            raise repeated(keyword.name, keyword.at, found[keyword.name].at)
        found[keyword.name] = keyword.value
    if missing := [name for name in names[:required] if name not in found]:
        raise SpecError(f"{what} needs {listing(missing, 'and')}", expr.at, takes)
    return found
