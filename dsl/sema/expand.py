"""Writes parameters, rules and formats out in an expression, leaving only a scheme's own names."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from qgen.dsl import commas, limits
from qgen.dsl.errors import SpecError, beyond_limit, blaming, listing, unknown
from qgen.dsl.ir.expressions import Call, Expr, FormatValue, Items, Keyword, Name, Operation, arguments, head
from qgen.dsl.ir.formats import Format
from qgen.dsl.ir.levels import Level
from qgen.dsl.parse import syntax, vocabulary
from qgen.dsl.sema import terms
from qgen.dsl.sema.namespace import Namespace


class Bound(NamedTuple):
    """An argument, with the scope it was written in."""

    expr: Expr
    scope: "Scope"

    def followed(self) -> "Bound":
        """Through parameters that only pass another on."""
        bound = self
        while isinstance(bound.expr, Name) and bound.expr.text in bound.scope.parameters:
            bound = bound.scope.parameters[bound.expr.text]
        return bound


@dataclass(frozen=True)
class Scope:
    namespace: Namespace
    parameters: Mapping[str, Bound] = field(default_factory=dict)


def bind(
    declaration: syntax.RuleDeclaration | syntax.SchemeDeclaration,
    namespace: Namespace,
    given: Mapping[str, Bound],
    use: Expr,
) -> Scope:
    """The scope of a declaration's body. A default sees the parameters before it."""
    if head(use) == declaration.name:
        refuse_split_numbers(use, declaration)
    bound: dict[str, Bound] = {}
    for parameter in declaration.parameters:
        if parameter.name in given:
            bound[parameter.name] = given[parameter.name]
        elif parameter.default is not None:
            bound[parameter.name] = Bound(parameter.default, Scope(namespace, dict(bound)))
        else:
            hint = f"write {head(use)}({parameter.name}=...)"
            raise SpecError(f"{head(use)} needs the parameter {parameter.name}", use.at, hint)
    return Scope(namespace, bound)


def refuse_split_numbers(
    use: Expr | None, declaration: syntax.RuleDeclaration | syntax.SchemeDeclaration
) -> None:
    """`f(v, 0,5)` is ambiguous only if `f` would do with an argument fewer."""
    if isinstance(use, Call) and use.args:
        last = declaration.parameters[len(use.args) - 1 :]
        if not last or last[0].default is not None:
            commas.refuse_ambiguous([arg.at for arg in (*use.args, *use.keywords)])


def used_rule(expr: Expr, scope: Scope) -> tuple[syntax.RuleDeclaration, Scope] | None:
    """The rule that `name` or `name(...)` uses, and the scope of its body."""
    name = head(expr)
    # `floor` is a rule, but `floor(v)` is the function.
    if name in scope.parameters or (isinstance(expr, Call) and name in vocabulary.FUNCTIONS):
        return None
    namespace = scope.namespace.declaring(name)
    if namespace is None or not isinstance(rule := namespace.terms[name], syntax.RuleDeclaration):
        return None
    given = arguments(expr, tuple(parameter.name for parameter in rule.parameters))
    return rule, bind(rule, namespace, {name: Bound(arg, scope) for name, arg in given.items()}, expr)


class Expander:
    """For one scheme, whose own `names` hide the library's. `choices` are those that can be called."""

    def __init__(self, names: Collection[str] = (), choices: Collection[str] = ()) -> None:
        self._names, self._choices = names, choices
        self._terms = 0

    def expr(self, expr: Expr, scope: Scope, depth: int = 0) -> Expr:
        self._terms += 1
        if self._terms > limits.TERMS:
            raise beyond_limit("too many terms", limits.TERMS, expr.at, "name what repeats with let")
        if depth > limits.NESTING:
            hint = "name its parts with let, and check that no rule or format uses itself"
            raise beyond_limit("this nests too deeply", limits.NESTING, expr.at, hint)
        expr, scope = Bound(expr, scope).followed()
        match expr:
            case Operation(_, operands):
                return replace(expr, operands=self._each(operands, scope, depth))
            case Items(items):
                return replace(expr, items=self._each(items, scope, depth))
            case Name(text) if text not in self._names:
                return self._rule(expr, scope, depth) or self.format_named(expr, scope, depth) or expr
            case Call():
                return self._call(expr, scope, depth)
        return expr

    def format(self, expr: Expr, scope: Scope, depth: int = 0) -> Format:
        found = self.expr(expr, scope, depth)
        if isinstance(found, FormatValue):
            return found.format
        hint = "name one, such as e4m3fn or int4, or write float(...), int(...) or table(...)"
        if isinstance(found, Name) and found.text not in self._names:
            known = [*scope.namespace.term_names(syntax.FormatDeclaration), "int4", "int8", "uint4", "uint8"]
            raise unknown("format", found.text, found.at, known, hint)
        raise SpecError("expected a format", found.at, hint)

    def level(self, expr: Expr, scope: Scope) -> Level:
        expr, scope = Bound(expr, scope).followed()
        return terms.level(self.arguments(expr, scope) if isinstance(expr, Call) else expr)

    def arguments(self, call: Call, scope: Scope, depth: int = 0) -> Call:
        keywords = [replace(word, value=self.expr(word.value, scope, depth + 2)) for word in call.keywords]
        return replace(call, args=self._each(call.args, scope, depth), keywords=tuple(keywords))

    def _each(self, parts: tuple[Expr, ...], scope: Scope, depth: int) -> tuple[Expr, ...]:
        return tuple([self.expr(part, scope, depth + 1) for part in parts])

    def _rule(self, expr: Expr, scope: Scope, depth: int) -> Expr | None:
        used = used_rule(expr, scope)
        if used is None:
            return None
        rule, inner = used
        if isinstance(rule.body, tuple):
            hint = "it can only be the whole of a scale_rule"
            raise SpecError(f"the rule {rule.name} holds statements, so it has no value", expr.at, hint)
        with blaming(expr.at):
            return self.expr(rule.body, inner, depth + 1)

    def format_named(self, name: Name, scope: Scope, depth: int = 0) -> FormatValue | None:
        for spelling in (name.text, terms.plain_spelling(name.text)):
            namespace = scope.namespace.declaring(spelling)
            if namespace and isinstance(declared := namespace.terms[spelling], syntax.FormatDeclaration):
                if spelling not in namespace.formats:
                    format = Expander().format(declared.value, Scope(namespace), depth + 1)
                    is_alias = isinstance(declared.value, Name)
                    namespace.formats[spelling] = format if is_alias else replace(format, name=spelling)
                return FormatValue(namespace.formats[spelling], at=name.at)
            if integer := terms.named_integer(spelling):
                return FormatValue(integer, at=name.at)
        return None

    def _call(self, call: Call, scope: Scope, depth: int) -> Expr:
        name = head(call) if isinstance(call.function, Name) else ""
        if name in vocabulary.FORMAT_KINDS:
            return FormatValue(terms.format_of(self.arguments(call, scope, depth)), at=call.at)
        if name in vocabulary.FUNCTIONS:
            return self.arguments(call, scope, depth)
        if name not in self._choices and (expanded := self._rule(call, scope, depth)):
            return expanded
        function = self.expr(call.function, scope, depth + 1)
        if not isinstance(function, FormatValue) and head(function) not in self._choices:
            return replace(self.arguments(call, scope, depth), function=function)
        given = arguments(call, ("value", "mode"), required=1)
        value = self.expr(given["value"], scope, depth + 1)
        return Call(function, (value,), _mode(given["mode"], scope) if "mode" in given else (), at=call.at)


def _mode(expr: Expr, scope: Scope) -> tuple[Keyword, ...]:
    mode = Bound(expr, scope).followed().expr
    if not isinstance(mode, Name):
        raise SpecError("expected a rounding mode", mode.at, f"use {listing(vocabulary.MODES)}")
    if mode.text not in vocabulary.MODES:
        raise unknown("rounding mode", mode.text, mode.at, vocabulary.MODES)
    return () if mode.text == "nearest_even" else (Keyword("mode", mode, at=mode.at),)
