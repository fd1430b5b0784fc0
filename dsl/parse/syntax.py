"""What a file declares, before any name is looked up. Both front ends produce this."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from qgen.dsl.errors import Location, SpecError
from qgen.dsl.ir.expressions import Expr, Located, Name


@dataclass(frozen=True)
class Setting(Located):
    """`dtype = ...` and the like, under the setting's main spelling."""

    name: str
    value: Expr


@dataclass(frozen=True)
class InlineRule(Located):
    """`scale_rule { ... }`"""

    body: tuple["Statement", ...]
    name: str = "scale_rule"


Kind = Literal["let", "store", "input", "codebook", "choose", "carry"]


@dataclass(frozen=True)
class Definition(Located):
    kind: Kind
    name: str
    format: Expr | None = None
    level: Expr | None = None
    value: Expr | None = None
    """An input's default, what a choice minimises, or what a turn leaves in a carry."""
    candidates: Expr | None = None
    """Or a carry's first value."""
    repeat: tuple[Expr, str] | None = None
    """A carry's number of turns, and the first carry that shares them."""


@dataclass(frozen=True)
class RecordStatement(Located):
    level: Expr | None
    items: tuple[Expr, ...]
    name: str = "record"


@dataclass(frozen=True)
class On(Located):
    archs: tuple[Name, ...]
    condition: Expr | None
    body: tuple["Statement", ...]


Named = Setting | InlineRule | Definition | RecordStatement
Statement = Named | On


def repeated(times: Expr, body: Sequence[Statement], at: Location) -> list[Statement]:
    """The statements of a repeat. Its lets are like any others, and its carries remember it."""
    own, hint = list[Definition](), "it holds lets, and at least one `carry NAME = FIRST then NEXT`"
    for each in body:
        if not isinstance(each, Definition) or each.kind not in ("let", "carry") or each.repeat:
            raise SpecError("this statement does not belong in a repeat", each.at, hint)
        own.append(each)
    if not (carried := [each.name for each in own if each.kind == "carry"]):
        raise SpecError("this repeat carries nothing", at, hint)
    return [replace(each, repeat=(times, min(carried))) if each.name in carried else each for each in own]


@dataclass(frozen=True)
class Parameter(Located):
    name: str
    default: Expr | None


@dataclass(frozen=True)
class FormatDeclaration(Located):
    name: str
    value: Expr


@dataclass(frozen=True)
class RuleDeclaration(Located):
    name: str
    parameters: tuple[Parameter, ...]
    body: Expr | tuple[Statement, ...]


@dataclass(frozen=True)
class SchemeDeclaration(Located):
    name: str
    parameters: tuple[Parameter, ...]
    parent: Expr | None
    description: str
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class ProducerDeclaration(Located):
    name: str
    description: str
    body: tuple[Statement, ...]


Declaration = FormatDeclaration | RuleDeclaration | SchemeDeclaration | ProducerDeclaration
