"""What a file declares, before any name is looked up. Both front ends produce this."""

from dataclasses import dataclass
from typing import Literal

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


@dataclass(frozen=True)
class Definition(Located):
    kind: Literal["let", "store", "input", "choose"]
    name: str
    format: Expr | None = None
    level: Expr | None = None
    value: Expr | None = None
    """An input's default, or what a choice minimises."""
    candidates: Expr | None = None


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
