"""What a scheme's names mean both while quantizing and while dequantizing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from qgen.dsl.errors import SpecError
from qgen.dsl.ir.expressions import Call, Expr, Name, head
from qgen.dsl.ir.formats import Cast
from qgen.dsl.ir.levels import ALL, ELEMENT
from qgen.dsl.ir.model import Choice, Let, Variant
from qgen.dsl.lower import elements
from qgen.dsl.passes.graph import Graph, finest
from qgen.dsl.sema.dependencies import Dependencies
from qgen.dsl.sema.evaluate import Evaluator, Value

T = TypeVar("T")


class Coder(Evaluator):
    def __init__(self, variant: Variant, casts: Sequence[Cast]) -> None:
        super().__init__(Graph(variant.at))
        self.variant, self.casts = variant, casts
        self.dependencies = Dependencies(variant)
        self.definitions = self.dependencies.definitions
        self.choices = {name for name, each in self.definitions.items() if isinstance(each, Choice)}
        self.values: dict[str, Value] = {}
        self.level = variant.block
        """That of the statement at hand."""
        self.codebook = elements.codebook(variant, casts)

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

    def place_in_block(self, name: Name) -> Value:
        if ALL in (block := self.variant.block).extents:
            hint = "use it with a granularity of group(n) or block(rows, columns)"
            raise SpecError(f"index counts within a group or a block, not a {block}", name.at, hint)
        return Value(self.graph.name(self.graph.add("index", detail=block, level=ELEMENT), "index"), ELEMENT)

    def fact(self, name: Name) -> Value:
        if self.codebook:
            hint = "its entries are known only at run time; write the number that you mean"
            raise SpecError(f"a scheme with a codebook has no {name.text}", name.at, hint)
        return self.for_dtype(lambda cast: self.graph.const(elements.fact(name, cast)))

    def call(self, call: Call) -> Value:
        choice = self.definitions.get(head(call))
        if not isinstance(choice, Choice) or not choice.formats:
            raise SpecError("this is not a function", call.function.at, "write * to multiply")
        value, name = self.number(call.args[0]), Name(choice.name, at=call.function.at)
        picked = self.pick(name, choice.formats, partial(self.rounded, call, value))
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
