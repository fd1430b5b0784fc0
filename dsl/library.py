"""Libraries of schemes and producers: the built-in one, and those that users load."""

import os
from collections.abc import Iterable
from functools import cache, cached_property
from importlib import resources
from pathlib import Path

from qgen.dsl.errors import Location, Source, SpecError, blaming
from qgen.dsl.ir.expressions import Expr, Name
from qgen.dsl.ir.model import Scheme
from qgen.dsl.ir.program import LoweredProducer
from qgen.dsl.lower.producers import lower_producer
from qgen.dsl.lower.scheme import lower
from qgen.dsl.parse import sources, syntax
from qgen.dsl.parse.parser import parse, parse_part
from qgen.dsl.sema import inherit
from qgen.dsl.sema.expand import Expander, Scope
from qgen.dsl.sema.namespace import Namespace
from qgen.dsl.sema.resolve import resolve


class Library:
    def __init__(self, declarations: Iterable[syntax.Declaration], outer: "Library | None" = None) -> None:
        self._namespace: Namespace = Namespace(declarations, outer._namespace if outer else None)
        self._schemes: dict[str, Scheme] = {}

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The schemes declared here that need no arguments, in order."""
        return tuple(
            name
            for name, declaration in self._namespace.schemes.items()
            if not inherit.needs_arguments(inherit.lineage(Name(name, at=declaration.at), self._namespace))
        )

    def scheme(self, reference: str) -> Scheme:
        """The checked model of `name` or `name(size=64)`."""
        if reference not in self._schemes:
            source = sources.from_text(reference, "<scheme>")
            use = parse_part("expr", source.text, source, range(len(source.text) + 1))
            self._schemes[reference] = self._checked(use)
        return self._schemes[reference]

    @property
    def producer_names(self) -> tuple[str, ...]:
        return tuple(self._namespace.producers)

    def producer(self, name: str) -> LoweredProducer:
        declaration = self._namespace.producers[name]
        with blaming(declaration.at):
            return lower_producer(declaration, self._namespace)

    def _checked(self, use: Expr) -> Scheme:
        with blaming(use.at):
            scheme = resolve(use, self._namespace)
            lower(scheme)
        return scheme

    def _check(self) -> None:
        for name, term in self._namespace.terms.items():
            if isinstance(term, syntax.FormatDeclaration):
                Expander().format(Name(name, at=term.at), Scope(self._namespace))
        for name in self.names:
            self._schemes[name] = self._checked(Name(name, at=self._namespace.schemes[name].at))
        for name in self.producer_names:
            self.producer(name)


@cache
def builtins() -> Library:
    files = sorted(resources.files("qgen.dsl").joinpath("specs").iterdir(), key=lambda file: file.name)
    texts = (
        sources.from_text(f.read_text("utf-8"), f.name, builtin=True) for f in files if f.name.endswith(".qg")
    )
    return Library(declaration for source in texts for declaration in parse(source))


def load(path: str | os.PathLike[str]) -> Library:
    """Reads and checks a .qg, .yaml or .yml file."""
    path = Path(path)
    if path.suffix.lower() not in (".qg", ".yaml", ".yml"):
        at = Location(Source(str(path), ""))
        raise SpecError("cannot tell this file's language", at, "end its name in .qg, .yaml or .yml")
    return _library(sources.from_file(path), yaml=path.suffix.lower() != ".qg")


def loads(text: str, file: str = "<spec>", yaml: bool = False) -> Library:
    """Reads and checks spec text. `file` is what errors call it."""
    return _library(sources.from_text(text, file), yaml)


def _library(source: Source, yaml: bool) -> Library:
    if yaml:
        from qgen.dsl.parse.yaml_loader import (
            parse_yaml,  # PyYAML is slow to import, and built-ins do without.
        )

        declarations = parse_yaml(source)
    else:
        declarations = parse(source)
    if not declarations:
        raise SpecError("this spec is empty", Location(source), "declare a scheme")
    library = Library(declarations, builtins())
    library._check()
    return library
