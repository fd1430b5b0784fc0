"""What a scheme's names mean while quantizing and while dequantizing."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import TypeVar

from qgen.dsl import limits
from qgen.dsl.errors import SpecError, beyond_limit
from qgen.dsl.ir.expressions import Call, Expr, Name, head
from qgen.dsl.ir.formats import Cast
from qgen.dsl.ir.levels import ELEMENT, TENSOR, Level
from qgen.dsl.ir.model import Choice, Input, Let, Store, Variant
from qgen.dsl.ir.program import Program, Statistic
from qgen.dsl.lower import elements
from qgen.dsl.parse import vocabulary
from qgen.dsl.passes import fold
from qgen.dsl.passes.graph import Graph, finest
from qgen.dsl.passes.rounding import round_to
from qgen.dsl.sema.dependencies import Dependencies
from qgen.dsl.sema.evaluate import Evaluator, Value, constant
from qgen.dsl.sema.printer import f32_text

T = TypeVar("T")

_STATISTICS: dict[str, Statistic] = {
    "amax": "amax", "peak": "peak", "lo": "min", "min": "min", "hi": "max", "max": "max",
}  # fmt: skip


class _Coder(Evaluator):
    """What both directions share: lets, levels, and formats that a choice picks."""

    def __init__(self, variant: Variant, casts: Sequence[Cast]) -> None:
        super().__init__(Graph(variant.at))
        self.variant, self.casts = variant, casts
        self.dependencies = Dependencies(variant)
        self.definitions = self.dependencies.definitions
        self.values: dict[str, Value] = {}
        self.level = variant.block
        """That of the statement at hand."""

    def pick(self, choice: Name, options: Sequence[T], make: Callable[[T], int]) -> Value:
        """The node for whichever option has the chosen index."""
        graph, index = self.graph, self.read(choice)
        if (known := graph.constant(index.node)) is not None:
            return Value(make(options[int(known)]), index.level)
        node = make(options[0])
        for position, option in enumerate(options[1:], 1):
            node = graph.where(graph.apply("eq", index.node, graph.const(position)), make(option), node)
        return Value(node, index.level)

    def for_dtype(self, make: Callable[[Cast], int]) -> Value:
        dtype = self.variant.dtype
        return self.pick(dtype, self.casts, make) if isinstance(dtype, Name) else Value(make(self.casts[0]))

    def fact(self, name: Name) -> Value:
        return self.for_dtype(lambda cast: self.graph.const(elements.fact(name, cast)))

    def call(self, call: Call) -> Value:
        choice = self.definitions.get(head(call))
        if not isinstance(choice, Choice) or not choice.formats:
            raise SpecError("this is not a function", call.function.at, "write * to multiply")
        value, mode = self.rounding_arguments(call)
        name = Name(choice.name, at=call.function.at)
        picked = self.pick(name, choice.formats, partial(round_to, self.graph, value.node, mode=mode))
        return Value(picked.node, finest((picked.level, value.level)))

    def let(self, let: Let) -> Value:
        self.level = let.level or self.variant.block
        value = self.value(let.value)
        self.graph.name(value.node, let.name)
        return value if let.level is None else self.fitted(value, let.value, let.name)

    def fitted(self, value: Value, expr: Expr, what: str) -> Value:
        """`value` as one for each cell of the statement's level."""
        if not self.level.within(value.level):
            finer = "element" if value.level == ELEMENT else value.level
            message = f"{what} has one value per {self.level}, but this has one per {finer}"
            raise SpecError(message, expr.at, "reduce it with amax(v), max(v), min(v), sum(v) or mean(v)")
        return value._replace(level=self.level)


class Dequantizer(_Coder):
    def program(self) -> Program:
        # Fields, choices and codes are read back, so what they were computed from does not matter.
        lets = {name: let for name, let in self.definitions.items() if isinstance(let, Let)}
        reads = {name: names if name in lets else [] for name, names in self.dependencies.reads.items()}
        wanted = self.dependencies.reads["error"] if self.variant.encode else lets
        for name in self.dependencies.closure(wanted, reads):
            if name in lets:
                self.values[name] = self.let(lets[name])
        return self.graph.program([self.number(self.variant.decode).node])

    def read(self, name: Name) -> Value:
        graph, definition = self.graph, self.definitions.get(name.text)
        if name.text == "code":
            codes = graph.add("codes", level=ELEMENT)
            node = self.for_dtype(lambda cast: graph.add("decode", codes, detail=cast.format)).node
            return Value(graph.name(node, "code"), ELEMENT)
        if name.text in vocabulary.FACTS:
            return self.fact(name)
        if isinstance(definition, Choice):
            definition = self._keeper(definition, name)
        if isinstance(definition, Store):
            bits = graph.add("field", detail=definition.name, level=definition.level)
            node = graph.add("decode", bits, detail=definition.format)
            return Value(graph.name(node, definition.name), definition.level)
        if isinstance(definition, Let):
            return self.values[name.text]
        raise self._unavailable(name)

    def call(self, call: Call) -> Value:
        if head(call) in vocabulary.FUNCTIONS:
            raise self._unavailable(call)
        return super().call(call)

    def _unavailable(self, expr: Expr) -> SpecError:
        hint = "decode sees only code, stored fields, constants and lets made from those"
        return SpecError(f"decode cannot use {head(expr)}", expr.at, hint)

    def _keeper(self, choice: Choice, use: Name) -> Store:
        """The field that remembers a choice."""
        store = next((store for store in self.variant.stores if store.value == use), None)
        if store is None:
            hint = f"add a field such as `store picked: uint8 = {choice.name}`"
            raise SpecError(f"decode needs the choice {choice.name}, which is not stored", use.at, hint)
        for index, candidate in enumerate(choice.candidates):
            try:
                number = float(index) if choice.formats else constant(candidate)
            except SpecError:
                message = f"decode cannot use {choice.name}, whose candidates are not plain numbers"
                raise SpecError(message, use.at, f"read the field {store.name}") from None
            if not fold.holds(store.format, number):
                message = f"{store.format.name} cannot hold {f32_text(number)}, which {choice.name} may be"
                raise SpecError(message, store.at, "use a wider format")
        return store


class Quantizer(_Coder):
    """`values` holds a field, and `code`, as the number before its cast: candidates join there."""

    def __init__(
        self, variant: Variant, casts: Sequence[Cast], levels: Sequence[Level], givable: Collection[str]
    ) -> None:
        super().__init__(variant, casts)
        self.levels, self.givable = (ELEMENT, *levels), givable
        self.x = Value(self.graph.add("x", level=ELEMENT), ELEMENT)
        # Coarser choices are made first, and try the finer ones afresh for each of their candidates.
        choices = [definition for definition in variant.definitions if isinstance(definition, Choice)]
        self.choices = sorted(choices, key=lambda choice: -self.levels.index(choice.level))
        self._check_choices()
        self.criteria = {choice.name: self.dependencies.of(choice.criterion) for choice in choices}

    def _check_choices(self) -> None:
        trials = 1
        for position, choice in enumerate(self.choices):
            trials *= len(choice.candidates)
            if trials > limits.TRIALS:
                raise beyond_limit("too many combinations to try", limits.TRIALS, choice.at, "list fewer")
            needed = self.dependencies.closure([choice.name])
            for later in self.choices[position + 1 :]:
                if later.name in needed:
                    message = f"the candidates of {choice.name} depend on the finer choice {later.name}"
                    raise SpecError(message, choice.at, "make both choices at one level")

    def program(self) -> Program:
        graph = self.graph
        self.compute([*self.definitions, "code"])
        graph.at = (self.variant.encode or self.variant).at
        encoded = self.values["code"].node
        results = [self.for_dtype(lambda cast: graph.add("encode", encoded, detail=cast)).node]
        for store in self.variant.stores:
            graph.at = store.at
            results.append(graph.add("encode", self.values[store.name].node, detail=Cast.to(store.format)))
        return graph.program(results)

    def compute(self, wanted: Iterable[str]) -> None:
        needed = self.dependencies.closure(wanted)
        # Deciding one choice takes the others that its criterion sees.
        for _ in self.choices:
            undecided = [name for name in needed if name in self.criteria and name not in self.values]
            seen = [read for name in undecided for read in self.criteria[name]]
            involved = self.dependencies.closure([*needed, *seen])
            if involved == needed:
                break
            needed = involved
        for choice in self.choices:
            if choice.name in needed and choice.name not in self.values:
                self._define_all(self.dependencies.closure(self.dependencies.reads[choice.name]))
                self._decide(choice)
        self._define_all(self.dependencies.closure(wanted))

    def _define_all(self, names: Iterable[str]) -> None:
        for name in names:
            self.graph.spend()
            if name not in self.values:
                self.values[name] = self._define(name)

    def _define(self, name: str) -> Value:
        graph, definition = self.graph, self.definitions.get(name)
        if isinstance(definition, Let):
            return self.let(definition)
        if isinstance(definition, Input):
            graph.at = definition.at
            default = graph.const(math.nan if definition.default is None else constant(definition.default))
            node = graph.add("input", default, detail=name, level=definition.level)
            return Value(graph.name(node, name), definition.level)
        if isinstance(definition, Store) and definition.value is not None:
            self.level, graph.at = definition.level, definition.at
            value = self.fitted(self.number(definition.value), definition.value, name)
            if name not in self.givable:
                return value
            return Value(graph.add("given", value.node, detail=name, level=value.level), value.level)
        self.level = self.variant.block
        encode = self.variant.encode
        return self.number(encode if encode and name == "code" else self.variant.decode)

    def _decide(self, choice: Choice) -> None:
        """Works out all that the criterion reads for each candidate, and keeps the winner's values."""
        before, trials = self.values, []
        for index, candidate in enumerate(choice.candidates):
            self.values, self.level = dict(before), choice.level
            value = Value(self.graph.const(index)) if choice.formats else self.number(candidate)
            self.values[choice.name] = self.fitted(value, candidate, choice.name)
            self.compute(self.criteria[choice.name])
            self.level = choice.level
            cost = self.fitted(self.number(choice.criterion), choice.criterion, f"the choice {choice.name}")
            trials.append((cost, self.values))
        self.graph.at = choice.at
        least, best = trials[0]
        for cost, values in trials[1:]:
            wins = self.apply("lt", cost, least, truth=True)
            least = self.where(wins, cost, least)
            for name in [name for name in best if best[name].node != values[name].node]:
                self._check_follows(name, best[name].level, choice)
                best[name] = self.where(wins, values[name], best[name])
        self.graph.name(best[choice.name].node, choice.name)
        self.values = best

    def _check_follows(self, name: str, level: Level, choice: Choice) -> None:
        if not level.within(choice.level):
            message = f"{name} is per {level}, but judges a choice that it follows, made per {choice.level}"
            raise SpecError(message, choice.at, f"choose per {level}, or keep {name} out of the criterion")

    def read(self, name: Name) -> Value:
        graph, text = self.graph, name.text
        if text == "x":
            return self.x
        if text in vocabulary.FACTS:
            return self.fact(name)
        if text == "count":
            return self._sum(Value(graph.const(1), ELEMENT))
        if text in vocabulary.STATISTICS:
            node, level = graph.reduce(_STATISTICS[text], self.x.node, ELEMENT, self.level), self.level
        elif text == "code":
            node, level = self.for_dtype(partial(graph.round, self.values[text].node)).node, ELEMENT
        elif text == "error":
            node, level = graph.apply("sub", self.values[text].node, self.x.node), ELEMENT
        elif isinstance(store := self.definitions[text], Store):
            graph.at = store.at
            node, level = graph.stored(self.values[text].node, store.format), store.level
        else:
            return self.values[text]
        return Value(graph.name(node, text), level)

    def call(self, call: Call) -> Value:
        name = head(call)
        if name not in vocabulary.FUNCTIONS:
            return super().call(call)
        value = self.number(call.args[0])
        if name == "input_dtype":
            return value._replace(node=self.graph.add("round_input", value.node))
        if self.level.within(value.level):
            what = "constant" if value.level == TENSOR != self.level else f"one value per {self.level}"
            hint = "reduce a finer value, or give the statement a coarser level with per"
            raise SpecError(f"{name} has nothing to reduce: this is already {what}", call.args[0].at, hint)
        if name == "sum":
            return self._sum(value)
        if name == "mean":
            return self.apply("div", self._sum(value), self._sum(Value(self.graph.const(1), value.level)))
        return Value(self.graph.reduce(_STATISTICS[name], value.node, value.level, self.level), self.level)

    def _sum(self, value: Value) -> Value:
        node, first, last = value.node, self.levels.index(value.level), self.levels.index(self.level)
        for over, level in pairwise(self.levels[first : last + 1]):
            node = self.graph.reduce("sum", node, over, level)
        return Value(node, self.level)
