"""Which of a scheme's values read which. `code` stands for encode here, and `error` for decode."""

from collections.abc import Iterable, Mapping

from qgen.dsl.errors import SpecError
from qgen.dsl.ir.expressions import Expr, Name, names_in
from qgen.dsl.ir.model import Carry, Choice, Definition, Input, Let, Store, Variant
from qgen.dsl.parse import vocabulary

_SPOKEN = {"code": "encode", "error": "decode"}


class Dependencies:
    def __init__(self, variant: Variant) -> None:
        self.definitions = {definition.name: definition for definition in variant.definitions}
        self._dtype = [variant.dtype.text] if isinstance(variant.dtype, Name) else []
        self._places = {name: definition.at for name, definition in self.definitions.items()}
        self._places |= {"code": (variant.encode or variant).at, "error": variant.decode.at}
        self.reads = {
            name: self.of(*self._sources(definition)) for name, definition in self.definitions.items()
        }
        """What must be known first. Not so a criterion or a next value, which is worked out each time."""
        self.reads["code"] = self._dtype + (self.of(variant.encode) if variant.encode else [])
        self.reads["error"] = self.of(variant.decode)

    def of(self, *exprs: Expr) -> list[str]:
        found = []
        for name, called in (use for expr in exprs for use in names_in(expr)):
            if name.text in vocabulary.FACTS:
                found += self._dtype
            # A field may be called `min`, and `min(a, b)` is still the function.
            elif name.text in self._places and (
                not called or isinstance(self.definitions.get(name.text), Choice)
            ):
                found.append(name.text)
        return list(dict.fromkeys(found))

    def closure(self, roots: Iterable[str], reads: Mapping[str, list[str]] | None = None) -> list[str]:
        """`roots` and all that they read, each after what it reads."""
        reads = reads or self.reads
        done: dict[str, None] = {}
        path: dict[str, None] = {}
        stack = [iter(roots)]
        while stack:
            name = next(stack[-1], None)
            if name is None:
                stack.pop()
                if path:
                    done[path.popitem()[0]] = None
            elif name in path:
                raise self._cycle([*list(path)[list(path).index(name) :], name])
            elif name not in done:
                path[name] = None
                stack.append(iter(reads[name]))
        return list(done)

    def ordered(self) -> tuple[Definition, ...]:
        """An order that depends on where the lets were written no more than the meaning does."""
        definitions = list(self.definitions.values())
        lets = sorted(definition.name for definition in definitions if isinstance(definition, Let))
        # The first pass settles the order of the roots, so that ordering the result again changes nothing.
        for _ in range(2):
            roots = [
                d.name for kind in (Input, Choice | Carry, Store) for d in definitions if isinstance(d, kind)
            ]
            names = self.closure([*roots, "code", "error", *lets])
            definitions = [self.definitions[name] for name in names if name in self.definitions]
        return tuple(definitions)

    def _cycle(self, names: list[str]) -> SpecError:
        spoken = [_SPOKEN.get(name, name) for name in names]
        hint = (
            "only a choice may look at its own outcome" if set(names) & set(_SPOKEN) else "break the circle"
        )
        return SpecError(
            f"{spoken[0]} depends on itself: {' -> '.join(spoken)}", self._places[names[0]], hint
        )

    def _sources(self, own: Definition) -> tuple[Expr, ...]:
        if isinstance(own, Choice):
            return own.candidates
        if isinstance(own, Carry):
            return tuple(
                c.start for c in self.definitions.values() if isinstance(c, Carry) and c.turns == own.turns
            )
        return () if isinstance(own, Input) or own.value is None else (own.value,)
