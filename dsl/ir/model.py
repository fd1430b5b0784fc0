"""A scheme with its rules, parents and parameters resolved. Equal specs give equal models."""

from dataclasses import dataclass, field

from qgen.dsl.ir.expressions import Expr, FormatValue, Located, Name
from qgen.dsl.ir.formats import Format
from qgen.dsl.ir.levels import Level
from qgen.dsl.ir.program import Turns
from qgen.dsl.ir.rotation import Rotation


@dataclass(frozen=True)
class Let(Located):
    name: str
    level: Level | None
    """None where the statistics are the block's and the value may be as fine as an element."""
    value: Expr


@dataclass(frozen=True)
class Store(Located):
    name: str
    level: Level
    format: Format
    value: Expr | None
    """None in a decode-only scheme."""


@dataclass(frozen=True)
class Input(Located):
    name: str
    level: Level
    default: Expr | None


@dataclass(frozen=True)
class Choice(Located):
    name: str
    level: Level
    candidates: tuple[Expr, ...]
    criterion: Expr
    turns: Turns | None = None
    """Where the candidates are a range."""

    @property
    def formats(self) -> tuple[Format, ...]:
        """Empty for a choice among numbers."""
        return tuple(candidate.format for candidate in self.candidates if isinstance(candidate, FormatValue))


@dataclass(frozen=True)
class Carry(Located):
    """Those of one repeat have equal `turns`."""

    name: str
    level: Level
    start: Expr
    then: Expr
    turns: Turns


@dataclass(frozen=True)
class Codebook(Located):
    name: str
    level: Level
    format: Format


Definition = Let | Store | Input | Choice | Carry


@dataclass(frozen=True)
class Layout(Located):
    """A record's items, not yet placed."""

    span: Level | None
    items: tuple[Expr, ...]


@dataclass(frozen=True)
class Variant(Located):
    """All that a scheme says for some architectures."""

    archs: tuple[str, ...]
    """Empty for the default."""
    dtype: FormatValue | Name
    """A name is that of a choice among formats."""
    block: Level
    qmin: Expr | None
    qmax: Expr | None
    definitions: tuple[Definition, ...]
    """Each comes after those it reads."""
    encode: Expr | None
    """None in a decode-only scheme."""
    decode: Expr
    record: Layout | None
    codebook: Codebook | None = None
    rotation: Rotation | None = None

    @property
    def stores(self) -> tuple[Store, ...]:
        return tuple(definition for definition in self.definitions if isinstance(definition, Store))


@dataclass(frozen=True)
class Scheme(Located):
    name: str
    description: str
    variants: tuple[Variant, ...]
    """The default comes first."""
    arguments: tuple[str, ...] = field(default=(), compare=False)
    """`size=64`, for each parameter that differs from its default. The variants already reflect them."""

    @property
    def reference(self) -> str:
        return f"{self.name}({', '.join(self.arguments)})" if self.arguments else self.name
