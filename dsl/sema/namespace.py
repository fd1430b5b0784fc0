"""The formats, rules, schemes and producers that one library declares, in front of those it may shadow."""

from collections.abc import Iterable, Iterator

from qgen.dsl.errors import Location, SpecError, repeated, unknown
from qgen.dsl.ir.formats import Format
from qgen.dsl.parse import syntax, vocabulary


class Namespace:
    def __init__(self, declarations: Iterable[syntax.Declaration], outer: "Namespace | None") -> None:
        self.outer = outer
        self.schemes: dict[str, syntax.SchemeDeclaration] = {}
        self.producers: dict[str, syntax.ProducerDeclaration] = {}
        self.terms: dict[str, syntax.FormatDeclaration | syntax.RuleDeclaration] = {}
        """Formats and rules both stand in expressions, so they share their names."""
        self.formats: dict[str, Format] = {}
        """Those resolved so far."""
        for declaration in declarations:
            _check(declaration)
            name = declaration.name
            first: syntax.Declaration
            # Schemes and producers both become packages, so they share their names too.
            if isinstance(declaration, syntax.SchemeDeclaration):
                first = self.producers.get(name) or self.schemes.setdefault(name, declaration)
            elif isinstance(declaration, syntax.ProducerDeclaration):
                first = self.schemes.get(name) or self.producers.setdefault(name, declaration)
            else:
                first = self.terms.setdefault(declaration.name, declaration)
            if first is not declaration:
                raise repeated(f"the name {declaration.name}", declaration.at, first.at)

    def chain(self) -> Iterator["Namespace"]:
        yield self
        if self.outer:
            yield from self.outer.chain()

    def declaring(self, term: str) -> "Namespace | None":
        return next((namespace for namespace in self.chain() if term in namespace.terms), None)

    def term_names(self, kind: type) -> list[str]:
        return [
            name for space in self.chain() for name, term in space.terms.items() if isinstance(term, kind)
        ]


def _check(declaration: syntax.Declaration) -> None:
    if isinstance(declaration, syntax.FormatDeclaration):
        vocabulary.check_name("format", declaration.name, declaration.at)
        return
    if isinstance(declaration, syntax.ProducerDeclaration):
        _check_producer(declaration)
        return
    is_scheme = isinstance(declaration, syntax.SchemeDeclaration)
    kind = "scheme" if is_scheme else "function" if declaration.parameters else "rule"
    vocabulary.check_name(kind, declaration.name, declaration.at)
    _distinct((vocabulary.check_name("parameter", p.name, p.at), p.at) for p in declaration.parameters)
    if isinstance(declaration.body, tuple):
        _check_body(declaration.body, may_branch=is_scheme)


def _check_producer(declaration: syntax.ProducerDeclaration) -> None:
    vocabulary.check_name("producer", declaration.name, declaration.at)
    names, hint = [], "a producer has inputs, lets, a value, and perhaps a new_residual"
    for statement in declaration.body:
        match statement:
            case syntax.Setting(name) if name not in vocabulary.RESULTS:
                raise unknown("key", name, statement.at, vocabulary.RESULTS, hint)
            case syntax.Definition("let" | "input" as kind, name):
                if name in (*vocabulary.TENSORS, *vocabulary.RESULTS, "producer"):
                    raise SpecError(f"the name {name!r} is reserved here", statement.at, "pick another name")
                if kind == "let" and statement.level is not None:
                    raise SpecError("a producer's let has no level", statement.at, "it reduces along rows")
                vocabulary.check_name(kind, name, statement.at)
            case syntax.Setting(name):
                pass
            case _:
                raise SpecError("this statement does not belong in a producer", statement.at, hint)
        names.append((name, statement.at))
    _distinct(names)


def _check_body(body: tuple[syntax.Statement, ...], may_branch: bool = False) -> None:
    names = []
    for statement in body:
        if isinstance(statement, syntax.On):
            if not may_branch:
                raise SpecError("on does not belong here", statement.at, "put it directly in a scheme")
            names += [
                (f"on {vocabulary.check_arch(arch.text, arch.at)}", arch.at) for arch in statement.archs
            ]
        else:
            names.append((statement.name, statement.at))
        if isinstance(statement, syntax.On | syntax.InlineRule):
            _check_body(statement.body)
        elif isinstance(statement, syntax.Definition):
            vocabulary.check_name(statement.kind, statement.name, statement.at)
            if statement.kind == "carry" and statement.repeat is None:
                raise SpecError("this carry has no repeat", statement.at, "put it in repeat TIMES { ... }")
        elif isinstance(statement, syntax.Setting):
            vocabulary.setting(statement.name, statement.at)
    _distinct(names)


def _distinct(names: Iterable[tuple[str, Location]]) -> None:
    seen: dict[str, Location] = {}
    for name, at in names:
        if name in seen:
            raise repeated(name, at, seen[name])
        seen[name] = at
