"""Expressions to nodes: operators and functions. Subclasses say what a scheme's names mean."""

import math
from collections.abc import Collection, Iterable
from functools import reduce
from typing import NamedTuple

from qgen.dsl import commas
from qgen.dsl.errors import SpecError, unknown
from qgen.dsl.ir.expressions import Call, Expr, FormatValue, Name, Number, Operation, head
from qgen.dsl.ir.formats import Format
from qgen.dsl.ir.levels import TENSOR, Level
from qgen.dsl.ir.program import Op
from qgen.dsl.parse import vocabulary
from qgen.dsl.passes import powers
from qgen.dsl.passes.graph import Graph, finest
from qgen.dsl.passes.rounding import round_randomly, round_to

_ARITHMETIC: dict[str, Op] = {"+": "add", "-": "sub", "*": "mul", "/": "div"}
_COMPARISONS: dict[str, Op] = {"<": "lt", "<=": "le", ">": "lt", ">=": "le", "==": "eq", "!=": "ne"}
_LOGIC: dict[str, Op] = {"and": "and", "or": "or", "not": "not"}
_UNARY: dict[str, Op] = {
    "abs": "abs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "trunc": "trunc",
    "round": "round_even", "round_away": "round_away",
    "exponent": "exponent", "pow2": "pow2", "pow2_floor": "pow2_floor", "pow2_ceil": "pow2_ceil",
}  # fmt: skip
_SIGNATURES = {"clamp": ("v", "low", "high"), "where": ("condition", "a", "b"), "pow": ("v", "power")}


class Value(NamedTuple):
    node: int
    level: Level = TENSOR
    """As the spec has it. The node's own level may turn out coarser."""
    truth: bool = False


def constant(expr: Expr) -> float:
    return Evaluator(Graph(expr.at)).constant(expr)


class Evaluator:
    """On its own, evaluates constants."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.choices: Collection[str] = ()
        """They hide functions of the same name."""

    def read(self, name: Name) -> Value:
        if name.text in vocabulary.VALUES:
            raise self._not_constant(name)
        raise unknown("constant", name.text, name.at, (), "only numbers and parameters can be used here")

    def call(self, call: Call) -> Value:
        """A call that needs the scheme: a reduction, `input_dtype` or a chosen format."""
        if head(call) in vocabulary.FUNCTIONS:
            raise self._not_constant(call)
        raise self.unknown_function(call)

    def unknown_function(self, call: Call, formats: Iterable[str] = ()) -> SpecError:
        if not head(call):
            return SpecError("this is not a function", call.function.at, "write * to multiply")
        return unknown("function", head(call), call.function.at, (*vocabulary.FUNCTIONS, *formats))

    def constant(self, expr: Expr) -> float:
        value = self.graph.constant(self.number(expr).node)
        if value is None:
            raise self._not_constant(expr)
        return value

    def _not_constant(self, expr: Expr) -> SpecError:
        return SpecError("this must be a constant", expr.at, "only numbers and parameters can be used here")

    def number(self, expr: Expr) -> Value:
        value = self.value(expr)
        if value.truth:
            raise SpecError("this is true or false, not a number", expr.at, "use where(condition, 1, 0)")
        return value

    def truth(self, expr: Expr) -> Value:
        value = self.value(expr)
        if not value.truth:
            raise SpecError("this is a number, not a condition", expr.at, "compare it, as in v != 0")
        return value

    def value(self, expr: Expr) -> Value:
        self.graph.spend()
        outer, self.graph.at = self.graph.at, expr.at
        match expr:
            case Number(number):
                value = Value(self.graph.const(number))
            case Name("inf" | "nan" as text):
                value = Value(self.graph.const(float(text)))
            case Name("true" | "false" as text):
                value = Value(self.graph.const(text == "true"), truth=True)
            case Name():
                value = self.read(expr)
            case Operation():
                value = self._operation(expr)
            case Call():
                value = self._call(expr)
            case FormatValue(format):
                hint = f"{format.name}(v) rounds to it"
                raise SpecError(f"{format.name} is a format, not a number", expr.at, hint)
            case _:
                raise SpecError("this is a list, not a number", expr.at, "choose picks one of several values")
        self.graph.at = outer
        return value

    def apply(self, op: Op, *args: Value, truth: bool = False) -> Value:
        node = self.graph.apply(op, *(arg.node for arg in args))
        return Value(node, finest(arg.level for arg in args), truth)

    def where(self, condition: Value, a: Value, b: Value) -> Value:
        level = finest((condition.level, a.level, b.level))
        if a.truth and a.node != b.node:
            taken = self.apply("and", condition, a), self.apply("and", self.apply("not", condition), b)
            return self.apply("or", *taken, truth=True)
        return Value(self.graph.where(condition.node, a.node, b.node), level, a.truth)

    def _operation(self, expr: Operation) -> Value:
        operator = expr.operator
        if operator in _LOGIC:
            return self.apply(_LOGIC[operator], *map(self.truth, expr.operands), truth=True)
        operands = [self.number(operand) for operand in expr.operands]
        if len(operands) == 1:
            return self.apply("neg", *operands)
        if operator in _ARITHMETIC:
            return self.apply(_ARITHMETIC[operator], *operands)
        if operator in _COMPARISONS:
            return self.apply(_COMPARISONS[operator], *operands[:: -1 if ">" in operator else 1], truth=True)
        if operator == "**":
            return self._power(expr, *(self.graph.constant(operand.node) for operand in operands))
        hint = "use clamp(v, low, high)" if operator == ".." else "build it from floor(a / b)"
        raise SpecError(f"{operator} is only for sizes and record positions", expr.at, hint)

    def _power(self, expr: Expr, base: float | None, power: float | None) -> Value:
        if base is None or power is None:
            raise SpecError(
                "** takes only constants", expr.at, "write v * v, sqrt(v), pow2(v) or pow(v, power)"
            )
        try:
            return Value(self.graph.const(math.pow(base, power)))
        except (ValueError, OverflowError):
            raise SpecError(
                "this power has no finite value", expr.at, "write inf or nan if you mean it"
            ) from None

    def _call(self, call: Call) -> Value:
        if isinstance(call.function, FormatValue):
            value = self.number(call.args[0])
            return Value(self.rounded(call, value, call.function.format), value.level)
        name, args = head(call), call.args
        if name in self.choices or name not in (*vocabulary.FUNCTIONS, *vocabulary.UNRESERVED_FUNCTIONS):
            return self.call(call)
        if name in ("min", "max") and len(args) > 1 and not call.keywords:
            op: Op = "min" if name == "min" else "max"
            return reduce(lambda a, b: self.apply(op, a, b), [self.number(arg) for arg in args])
        signature = _SIGNATURES.get(name, ("v",))
        if call.keywords or len(args) != len(signature):
            if len(args) > len(signature):
                commas.refuse_any([arg.at for arg in args])
            raise SpecError(f"wrong arguments for {name}", call.at, f"write {name}({', '.join(signature)})")
        if name == "where":
            condition, a = self.truth(args[0]), self.value(args[1])
            return self.where(condition, a, self.truth(args[2]) if a.truth else self.number(args[2]))
        if name in (*vocabulary.REDUCTIONS, "input_dtype"):
            return self.call(call)
        value, *bounds = [self.number(arg) for arg in args]
        if name == "clamp":
            return self.apply("min", self.apply("max", value, bounds[0]), bounds[1])
        if name == "log2":
            return value._replace(node=powers.log2(self.graph, value.node))
        if name == "pow":
            level = finest((value.level, bounds[0].level))
            return Value(powers.power(self.graph, value.node, bounds[0].node), level)
        if name == "isnan":
            return self.apply("ne", value, value, truth=True)
        if name == "isfinite":
            return self.apply("lt", self.apply("abs", value), Value(self.graph.const(math.inf)), truth=True)
        return self.apply(_UNARY[name], value)

    def rounded(self, call: Call, value: Value, format: Format) -> int:
        """For `format(v)` or `format(v, mode=...)`, the two forms that resolving leaves."""
        mode = head(call.keywords[0].value) if call.keywords else "nearest_even"
        if mode == "stochastic":
            return round_randomly(self.graph, value.node, format, self.noise(call, value))
        return round_to(self.graph, value.node, format, mode)

    def noise(self, call: Call, value: Value) -> int:
        raise SpecError("only quantizing can round stochastically", call.at, "use it in a scheme's encode")
