"""What a scheme's names mean while quantizing."""

import math
from collections.abc import Collection, Sequence
from functools import partial
from itertools import pairwise

from qgen.dsl.errors import SpecError
from qgen.dsl.ir.expressions import Call, Expr, Name, head
from qgen.dsl.ir.formats import Cast
from qgen.dsl.ir.levels import ELEMENT, TENSOR, Level
from qgen.dsl.ir.model import Input, Let, Store, Variant
from qgen.dsl.ir.program import Program, Statistic
from qgen.dsl.lower.searches import Searcher
from qgen.dsl.parse import vocabulary
from qgen.dsl.sema.evaluate import Value, constant

_STATISTICS: dict[str, Statistic] = {
    "amax": "amax", "peak": "peak", "lo": "min", "min": "min", "hi": "max", "max": "max",
}  # fmt: skip


class Quantizer(Searcher):
    """`values` holds a field, and `code`, as the number before its cast: candidates join there."""

    def __init__(
        self, variant: Variant, casts: Sequence[Cast], levels: Sequence[Level], givable: Collection[str]
    ) -> None:
        super().__init__(variant, casts, levels)
        self.givable, self.streams = givable, dict[Expr, int]()
        self.x = Value(self.graph.add("x", level=ELEMENT), ELEMENT)

    def program(self) -> Program:
        graph = self.graph
        self.compute([*self.definitions, "code"])
        graph.at = (self.variant.encode or self.variant).at
        results = [self._codes()]
        for store in self.variant.stores:
            graph.at = store.at
            results.append(graph.encode(self.values[store.name].node, Cast.to(store.format)))
        if self.codebook:  # the runtime copies it, and this only keeps its place
            results.append(graph.encode(graph.const(0), Cast.to(self.codebook.format)))
        return graph.program(results)

    def _codes(self) -> int:
        encoded = self.values["code"].node
        if self.codebook:
            return self.graph.add("nearest", encoded, detail=self.codebook, level=ELEMENT)
        return self.for_dtype(partial(self.graph.encode, encoded)).node

    def define(self, name: str) -> Value:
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

    def noise(self, call: Call, value: Value) -> int:
        """Equal roundings share their random bits, as they share their value."""
        if value.level != ELEMENT:
            hint = "round the value that is encoded, as in e2m1(x / scale, stochastic)"
            raise SpecError("only a value of each element can be rounded stochastically", call.at, hint)
        return self.graph.add("noise", detail=self.streams.setdefault(call, len(self.streams)), level=ELEMENT)

    def read(self, name: Name) -> Value:
        graph, text = self.graph, name.text
        if text == "x":
            return self.x
        if text in vocabulary.FACTS:
            return self.fact(name)
        if text == "index" and text not in self.definitions:
            return self.place_in_block(name)
        if text in vocabulary.STATISTICS:
            self._check_reduces(name)
        if text == "count":
            return self._sum(Value(graph.const(1), ELEMENT))
        if text in vocabulary.STATISTICS:
            node, level = graph.reduce(_STATISTICS[text], self.x.node, ELEMENT, self.level), self.level
        elif text == "code" and self.codebook:
            node, level = graph.add("entry", self._codes(), detail=self.codebook), ELEMENT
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
        self._check_reduces(call)
        value = value if value.level in self.levels else value._replace(level=ELEMENT)
        if self.level.within(value.level):
            what = "constant" if value.level == TENSOR != self.level else f"one value per {self.level}"
            hint = "reduce a finer value, or give the statement a coarser level with per"
            raise SpecError(f"{name} has nothing to reduce: this is already {what}", call.args[0].at, hint)
        if name == "sum":
            return self._sum(value)
        if name == "mean":
            return self.apply("div", self._sum(value), self._sum(Value(self.graph.const(1), value.level)))
        return Value(self.graph.reduce(_STATISTICS[name], value.node, value.level, self.level), self.level)

    def _check_reduces(self, expr: Expr) -> None:
        if self.level not in self.levels:
            message = f"{head(expr)} cannot be per column beside a granularity of {self.variant.block}"
            raise SpecError(message, expr.at, "pass the statistic as an input per column")

    def _sum(self, value: Value) -> Value:
        node, first, last = value.node, self.levels.index(value.level), self.levels.index(self.level)
        for over, level in pairwise(self.levels[first : last + 1]):
            node = self.graph.reduce("sum", node, over, level)
        return Value(node, self.level)
