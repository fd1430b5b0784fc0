"""Syntax to model."""

from dataclasses import replace

from qgen.dsl import limits
from qgen.dsl.errors import Location, SpecError, beyond_limit, unknown
from qgen.dsl.ir import model
from qgen.dsl.ir.expressions import (
    Call,
    Expr,
    FormatValue,
    Items,
    Name,
    Number,
    Operation,
    arguments,
    head,
    names_in,
)
from qgen.dsl.ir.formats import BF16, F16, F32
from qgen.dsl.ir.levels import ELEMENT, MATRIX, ROW, TENSOR, Level
from qgen.dsl.ir.program import Turns
from qgen.dsl.ir.rotation import Rotation
from qgen.dsl.parse import syntax, vocabulary
from qgen.dsl.sema import inherit, terms
from qgen.dsl.sema.dependencies import Dependencies
from qgen.dsl.sema.expand import Bound, Expander, Scope
from qgen.dsl.sema.inherit import Entry
from qgen.dsl.sema.integers import integer_in
from qgen.dsl.sema.namespace import Namespace
from qgen.dsl.sema.printer import expression_text

_VALUES = (*vocabulary.VALUES, *vocabulary.UNRESERVED_VALUES)
_FUNCTIONS = (*vocabulary.FUNCTIONS, *vocabulary.UNRESERVED_FUNCTIONS)


def resolve(use: Expr, namespace: Namespace) -> model.Scheme:
    """The scheme that `name` or `name(...)` denotes."""
    ancestors = inherit.lineage(use, namespace)
    declaration = ancestors[0].declaration
    names = inherit.parameter_names(ancestors)
    given = {name: Bound(arg, Scope(namespace)) for name, arg in arguments(use, names).items()}
    gathered = inherit.gather(ancestors, inherit.parameter_scopes(ancestors, given, use))
    for name, entry in inherit.in_effect(gathered.entries).items():
        if name in names and isinstance(entry.statement, syntax.Definition):
            raise SpecError(f"{name} is already a parameter", entry.statement.at, "pick another name")
    default = _Resolver(gathered.entries, declaration.at).variant()
    variants = (default, *_branches(gathered, default))
    changed = [name for name in names if name in given and not _is_default(name, given, ancestors, use)]
    spelled = tuple(f"{name}={_spelling(given[name])}" for name in changed)
    return model.Scheme(declaration.name, declaration.description, variants, spelled, at=declaration.at)


def _is_default(name: str, given: dict[str, Bound], ancestors: list[inherit.Ancestor], use: Expr) -> bool:
    others = {other: value for other, value in given.items() if other != name}
    try:
        scopes = inherit.parameter_scopes(ancestors, others, use)
    except SpecError:  # It has no default.
        return False
    default = next(scope.parameters[name] for scope in scopes if name in scope.parameters)
    return _spelling(default) == _spelling(given[name])


def _spelling(argument: Bound) -> str:
    """The same text for `64` and `64.0`, `e4m3` and `e4m3fn`, or `token` and `row`."""
    expr, scope = argument.followed()
    if isinstance(expr, Name) and expr.text in terms.LEVELS and expr.text != "element":
        return str(terms.LEVELS[expr.text])
    if isinstance(expr, Name) and (format := Expander().format_named(expr, scope)):
        return format.format.name
    return expression_text(expr)


def _branches(gathered: inherit.Gathered, default: model.Variant) -> list[model.Variant]:
    if len(gathered.branches) > limits.ARCHITECTURES:
        raise beyond_limit("too many architectures", limits.ARCHITECTURES, default.at, "drop some")
    in_order = {definition.name: gathered.entries[definition.name] for definition in default.definitions}
    archs: dict[model.Variant, list[str]] = {}
    for arch, (on, scope) in sorted(gathered.branches.items()):
        if on.condition is None or _holds(on.condition, scope, default):
            entries = inherit.overlay(in_order | gathered.entries, inherit.entries(on.body, scope))
            variant = _Resolver(entries, on.at).variant()
            if _interface(variant) != _interface(default):
                hint = "on may change a field or an input, but cannot add one"
                raise SpecError(f"the fields or inputs on {arch} differ from the default's", on.at, hint)
            if variant.rotation != default.rotation:
                raise SpecError(f"the transform on {arch} differs from the default's", on.at, "leave it out")
            archs.setdefault(variant, []).append(arch)
    return [replace(variant, archs=tuple(names)) for variant, names in archs.items() if variant != default]


def _interface(variant: model.Variant) -> object:
    named = (*variant.definitions, variant.codebook)
    outward = (d for d in named if isinstance(d, model.Store | model.Input | model.Codebook))
    return variant.encode is None, {definition.name: type(definition) for definition in outward}


def _holds(condition: Expr, scope: Scope, default: model.Variant) -> bool:
    match condition:
        case Operation("==", (Name("dtype"), format)):
            return default.dtype == FormatValue(Expander().format(format, scope), at=format.at)
    raise SpecError("on can only test the dtype", condition.at, "write `if dtype == e4m3fn`")


class _Resolver:
    """Makes one variant of the statements that hold for it."""

    def __init__(self, entries: dict[str, Entry], at: Location) -> None:
        self.entries, self.at = inherit.in_effect(entries), at
        written = {name: s for name, (s, _, _) in self.entries.items() if isinstance(s, syntax.Definition)}
        self.codebooks = [statement for statement in written.values() if statement.kind == "codebook"]
        self.written = {
            name: statement for name, statement in written.items() if statement.kind != "codebook"
        }
        self.choices = {name for name, statement in self.written.items() if statement.kind == "choose"}
        self.expander = Expander(self.written, self.choices)

    def variant(self) -> model.Variant:
        granularity = self.required("granularity", "granularity = group(128)")
        block = self.expander.level(*granularity)
        if block == ELEMENT:
            raise SpecError("a block cannot be a single element", granularity.expr.at, "use a larger group")
        definitions = tuple(self.definition(statement, block) for statement in self.written.values())
        scale_format, scale = self.setting("scale_format"), self.written.get("scale")
        if scale_format and not (scale and scale.kind == "store"):
            raise SpecError(
                "there is no stored scale to give a format", scale_format.expr.at, "add a scale_rule"
            )
        dtype, qmin, qmax = self.dtype(), self.optional("qmin"), self.optional("qmax")
        encode, decode = self.coding(definitions)
        rest = self.record(), self.codebook(), self.rotation()
        variant = model.Variant((), dtype, block, qmin, qmax, definitions, encode, decode, *rest, at=self.at)
        return replace(variant, definitions=Dependencies(variant).ordered())

    def setting(self, name: str) -> Bound | None:
        entry = self.entries.get(name)
        if entry is None or not isinstance(entry.statement, syntax.Setting):
            return None
        return Bound(entry.statement.value, entry.scope)

    def required(self, name: str, example: str) -> Bound:
        setting = self.setting(name)
        if setting is None:
            raise SpecError(f"this scheme has no {name}", self.at, f"add one, such as {example}")
        return setting

    def optional(self, name: str) -> Expr | None:
        setting = self.setting(name)
        return None if setting is None else self.value(*setting)

    def value(self, expr: Expr, scope: Scope) -> Expr:
        """Expanded, with every name known. Only here can a misspelt rule or parameter be suggested."""
        return self.checked(self.expander.expr(expr, scope), scope)

    def checked(self, expanded: Expr, scope: Scope) -> Expr:
        for name, called in names_in(expanded):
            if called and name.text not in _FUNCTIONS and name.text not in self.choices:
                known = [*_FUNCTIONS, *scope.namespace.term_names(object)]
                hint = f"use a format, a rule or one of {', '.join(_FUNCTIONS)}"
                raise unknown("function", name.text, name.at, known, hint)
            if not called and name.text not in _VALUES and name.text not in self.written:
                rules = scope.namespace.term_names(syntax.RuleDeclaration)
                known = [*self.written, *scope.parameters, *_VALUES, *rules]
                raise unknown("name", name.text, name.at, known, "define it with let, store or input")
        return expanded

    def rotation(self) -> Rotation | None:
        if (setting := self.setting("transform")) is None:
            return None
        expr, scope = setting.followed()
        return terms.rotation(self.expander.arguments(expr, scope) if isinstance(expr, Call) else expr)

    def codebook(self) -> model.Codebook | None:
        if not self.codebooks:
            return None
        book, *others = self.codebooks
        if others or book.value is not None:
            hint = "a scheme has one codebook, whose entries the caller passes"
            raise SpecError("this cannot be part of a codebook", (book.value or others[0]).at, hint)
        scope = self.entries[book.name].scope
        level = TENSOR if book.level is None else self.expander.level(book.level, scope)
        format = F32 if book.format is None else self.expander.format(book.format, scope)
        if level not in (TENSOR, MATRIX, ROW) or format not in (F32, F16, BF16):
            hint = "use f32, f16 or bf16, per tensor, matrix or row"
            raise SpecError(f"a codebook cannot be {format.name} per {level}", book.at, hint)
        return model.Codebook(book.name, level, format, at=book.at)

    def dtype(self) -> FormatValue | Name:
        expr, scope = self.required("dtype", "dtype = e4m3fn").followed()
        if isinstance(expr, Name) and expr.text in self.choices:
            return expr
        return FormatValue(self.expander.format(expr, scope), at=expr.at)

    def definition(self, statement: syntax.Definition, block: Level) -> model.Definition:
        name, at, scope = statement.name, statement.at, self.entries[statement.name].scope
        level = None if statement.level is None else self.expander.level(statement.level, scope)
        format = F32 if statement.format is None else self.expander.format(statement.format, scope)
        value = None if statement.value is None else self.value(statement.value, scope)
        if statement.kind == "let" and value is not None:
            return model.Let(name, None if level == ELEMENT else level, value, at=at)
        if statement.repeat and statement.candidates is not None and value is not None:
            times = integer_in(self.expander.expr(statement.repeat[0], scope), 1, limits.TURNS, "a repeat")
            first, turns = self.value(statement.candidates, scope), Turns(times, name=statement.repeat[1])
            return model.Carry(name, level or block, first, value, turns, at=at)
        if level == ELEMENT:
            raise SpecError(
                f"{name} cannot be per element", at, "only a let can; use the block or a coarser level"
            )
        if statement.candidates is not None and value is not None:
            candidates, range_ = self.candidates(statement.candidates, scope)
            return model.Choice(name, level or block, candidates, value, range_, at=at)
        if statement.kind == "input":
            if format != F32:
                raise SpecError(
                    "an input is always f32", (statement.format or statement).at, "round it where it is used"
                )
            return model.Input(name, level or block, value, at=at)
        if name == "scale" and (scale_format := self.setting("scale_format")):
            format = self.expander.format(*scale_format)
        return model.Store(name, level or block, format, value, at=at)

    def candidates(self, expr: Expr, scope: Scope) -> tuple[tuple[Expr, ...], Turns | None]:
        listed, turns = self.expander.expr(expr, scope), None
        if isinstance(listed, Call) and head(listed) == "range" and "range" not in self.choices:
            turns = terms.turns_of_range(listed)
            listed = Items(tuple(_literal(value, listed.at) for value in turns.values), at=listed.at)
        self.checked(listed, scope)
        if not isinstance(listed, Items) or len(listed.items) < 2:
            raise SpecError("a choice needs at least two candidates", listed.at, "list them, as in (6, 4)")
        if len({isinstance(candidate, FormatValue) for candidate in listed.items}) > 1:
            raise SpecError("these candidates mix formats and numbers", listed.at, "make two choices")
        return listed.items, turns

    def coding(self, definitions: tuple[model.Definition, ...]) -> tuple[Expr | None, Expr]:
        encode, decode = self.optional("encode"), self.optional("decode")
        stores = {d.name: d for d in definitions if isinstance(d, model.Store)}
        bare = next((store for store in stores.values() if store.value is None), None)
        computes = any(store.value for store in stores.values())
        if bare and (
            encode
            or computes
            or any(isinstance(d, model.Input | model.Choice | model.Carry) for d in definitions)
        ):
            hint = "give it one; a decode-only scheme has no encode, input, choice or computed field"
            raise SpecError(f"{bare.name} has no value", bare.at, hint)
        if decode and (encode or bare):
            return encode, decode
        if "scale" not in self.written:
            hint = "add one, such as scale_rule = absmax, or write both encode and decode"
            raise SpecError("this scheme has no scale_rule", self.at, hint)
        usual = _usual_coding("zero_point" in stores, self.written["scale"].at)
        return None if bare else encode or usual[0], decode or usual[1]

    def record(self) -> model.Layout | None:
        entry = self.entries.get("record")
        if entry is None or not isinstance(statement := entry.statement, syntax.RecordStatement):
            return None
        span = None if statement.level is None else self.expander.level(statement.level, entry.scope)
        items = (
            self.expander.arguments(i, entry.scope) if isinstance(i, Call) else i for i in statement.items
        )
        return model.Layout(span, tuple(items), at=statement.at)


def _literal(value: float, at: Location) -> Expr:
    return Operation("-", (Number(-value, at=at),), at=at) if value < 0 else Number(abs(value), at=at)


def _usual_coding(has_zero_point: bool, at: Location) -> tuple[Expr, Expr]:
    x, code, scale, zero_point, rounded = (
        Name(n, at=at) for n in ("x", "code", "scale", "zero_point", "round")
    )
    scaled = Operation("/", (x, scale), at=at)
    if not has_zero_point:
        return scaled, Operation("*", (code, scale), at=at)
    encode = Operation("+", (Call(rounded, (scaled,), at=at), zero_point), at=at)
    return encode, Operation("*", (Operation("-", (code, zero_point), at=at), scale), at=at)
