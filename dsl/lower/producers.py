"""A producer's declaration to its program: the values that a fused op computes and then quantizes."""

import math
from graphlib import CycleError, TopologicalSorter

from qgen.dsl.errors import SpecError, listing, unknown
from qgen.dsl.ir.expressions import Call, Expr, Name, head, names_in
from qgen.dsl.ir.formats import F32
from qgen.dsl.ir.levels import COLUMN, ELEMENT, ROW, TENSOR
from qgen.dsl.ir.program import APPROXIMATE, Input, LoweredProducer, Op, Statistic
from qgen.dsl.parse import syntax, vocabulary
from qgen.dsl.passes.graph import Graph
from qgen.dsl.sema.evaluate import Evaluator, Value, constant
from qgen.dsl.sema.expand import Expander, Scope
from qgen.dsl.sema.namespace import Namespace
from qgen.dsl.sema.printer import producer_text

_APPROXIMATE: dict[str, Op] = {op: op for op in APPROXIMATE}
_STATISTICS: dict[str, Statistic] = {"sum": "sum", "mean": "sum", "amax": "amax", "min": "min", "max": "max"}


def lower_producer(declaration: syntax.ProducerDeclaration, namespace: Namespace) -> LoweredProducer:
    return _Lowering(declaration, Scope(namespace)).producer()


class _Lowering(Evaluator):
    def __init__(self, declaration: syntax.ProducerDeclaration, scope: Scope) -> None:
        super().__init__(Graph(declaration.at))
        self.declaration, self.scope = declaration, scope
        self.definitions = {s.name: s for s in declaration.body if isinstance(s, syntax.Definition)}
        self.expander = Expander([*self.definitions, *vocabulary.TENSORS])
        self.expressions = {
            s.name: self.expander.expr(s.value, scope)
            for s in declaration.body
            if isinstance(s, syntax.Definition | syntax.Setting) and s.value is not None
        }
        self.inputs: dict[str, Input] = {}
        self.values: dict[str, Value] = {}

    def producer(self) -> LoweredProducer:
        declaration = self.declaration
        if "value" not in self.expressions:
            raise SpecError(
                "this producer has no value", declaration.at, "add one, such as value = max(x, 0)"
            )
        inputs = [Input(name, ELEMENT, None) for name in vocabulary.TENSORS]
        inputs += [self._input(each) for each in self.definitions.values() if each.kind == "input"]
        self.inputs = {declared.name: declared for declared in inputs}
        # These loads start before anything waits. A column's is a cache hit, and waits to spare registers.
        for declared in inputs:
            if declared.level != COLUMN:
                self._load(declared)
        for let in self._ordered_lets():
            self.values[let] = value = self.value(self.expressions[let])
            self.graph.name(value.node, let)
        results = [self.expressions[name] for name in vocabulary.RESULTS if name in self.expressions]
        program = self.graph.program([self.number(expr).node for expr in results])
        read = {node.detail for node in program.nodes if node.op == "input"}
        if len(results) > 1:
            read.add("residual")
        if ("x" in read) == bool(read & {"gate", "up"}):
            hint = "read x, the whole input; or gate and up, its two halves"
            raise SpecError("a producer must read its input in one way", results[0].at, hint)
        if "x" not in read:
            read |= {"gate", "up"}
        used = tuple(declared for declared in inputs if declared.name in read)
        heading = declaration.name, declaration.description
        text = producer_text(*heading, inputs[len(vocabulary.TENSORS) :], self.expressions)
        return LoweredProducer(*heading, text, used, program)

    def _load(self, declared: Input) -> Value:
        default = self.graph.const(math.nan if declared.default is None else declared.default)
        level = ELEMENT if declared.level == COLUMN else declared.level
        node = self.graph.add("input", default, detail=declared.name, level=level)
        return Value(self.graph.name(node, declared.name), level)

    def _input(self, definition: syntax.Definition) -> Input:
        if definition.format is not None and self.expander.format(definition.format, self.scope) != F32:
            raise SpecError("an input is always f32", definition.format.at, "round it where it is used")
        level = TENSOR if definition.level is None else self.expander.level(definition.level, self.scope)
        if level not in (ELEMENT, COLUMN, ROW, TENSOR):
            hint = "use per element, per column, per row or per tensor"
            raise SpecError(f"a producer's input cannot be per {level}", definition.at, hint)
        default = self.expressions.get(definition.name)
        return Input(definition.name, level, None if default is None else constant(default))

    def _ordered_lets(self) -> list[str]:
        lets = [name for name, definition in self.definitions.items() if definition.kind == "let"]
        reads = {let: [n.text for n, called in names_in(self.expressions[let]) if not called] for let in lets}
        order = TopologicalSorter({let: [n for n in names if n in reads] for let, names in reads.items()})
        try:
            return list(order.static_order())
        except CycleError as error:
            circle = error.args[1][::-1]
            message = f"{circle[0]} depends on itself: {' -> '.join(circle)}"
            raise SpecError(message, self.definitions[circle[0]].at, "break the circle") from None

    def apply(self, op: Op, *args: Value, truth: bool = False) -> Value:
        if op == "mul" and any(arg.level == ELEMENT for arg in args):
            return Value(self.graph.add("product", *(arg.node for arg in args)), ELEMENT)
        return super().apply(op, *args, truth=truth)

    def read(self, name: Name) -> Value:
        if name.text in self.values:
            return self.values[name.text]
        if name.text in self.inputs:
            return self._load(self.inputs[name.text])
        if name.text == "count":
            return Value(self.graph.add("count"))
        hint = f"a producer sees {listing([*vocabulary.TENSORS, 'count'], 'and')}, and its inputs and lets"
        raise unknown("name", name.text, name.at, [*self.definitions, *vocabulary.TENSORS], hint)

    def call(self, call: Call) -> Value:
        name = head(call)
        if name not in (*_APPROXIMATE, *_STATISTICS, "input_dtype"):
            raise self.unknown_function(call, _APPROXIMATE)
        if call.keywords or len(call.args) != 1:
            raise SpecError(f"wrong arguments for {name}", call.at, f"write {name}(v)")
        value = self.number(call.args[0])
        if name not in _STATISTICS:
            return value._replace(node=self.graph.add(_APPROXIMATE.get(name, "narrow"), value.node))
        return self._reduce(name, value, call.args[0])

    def _reduce(self, name: str, value: Value, expr: Expr) -> Value:
        if value.level != ELEMENT:
            hint = "a producer reduces values of each element, along a row"
            raise SpecError(f"{name} has nothing to reduce", expr.at, hint)
        total = Value(self.graph.reduce(_STATISTICS[name], value.node, ELEMENT, ROW), ROW)
        return self.apply("div", total, Value(self.graph.add("count"))) if name == "mean" else total
