"""A model as spec text that stands alone."""

import json
from collections.abc import Callable, Iterable, Mapping
from itertools import count

from qgen.dsl.ir import model
from qgen.dsl.ir.expressions import Call, Expr, FormatValue, Items, Name, Number, Operation
from qgen.dsl.ir.formats import F32, Format, IntFormat, TableFormat, f32
from qgen.dsl.ir.levels import ELEMENT, Level
from qgen.dsl.ir.program import Input, Turns
from qgen.dsl.parse import vocabulary
from qgen.dsl.sema import terms

_BINARY = {
    "..": 0, "or": 1, "and": 2, "<": 4, "<=": 4, ">": 4, ">=": 4, "==": 4, "!=": 4,
    "+": 5, "-": 5, "*": 6, "/": 6, "//": 6, "%": 6, "**": 8,
}  # fmt: skip
_UNARY = {"not": 3, "-": 7}
_ATOM = 9


def to_text(scheme: model.Scheme) -> str:
    printer = _Printer({each.name for variant in scheme.variants for each in variant.definitions})
    default, *others = (printer.statements(variant) for variant in scheme.variants)
    lines = [json.dumps(scheme.description)] if scheme.description else []
    lines += default
    unchanged = set(default)
    for variant, statements in zip(scheme.variants[1:], others, strict=True):
        changed = [f"    {statement}" for statement in statements if statement not in unchanged]
        lines += [f"on {', '.join(variant.archs)} {{", *changed, "}"]
    return printer.block(f"scheme {scheme.name}", lines)


def producer_text(name: str, description: str, inputs: Iterable[Input], values: Mapping[str, Expr]) -> str:
    """`values` are its inputs' defaults, its lets and its results, with functions and constants expanded."""
    printer, levels = _Printer(set(values)), {each.name: each.level for each in inputs}
    lines = [json.dumps(description)] if description else []
    for own in {**levels, **values}:
        start = f"input {own}: {printer.format(F32)}{_per(levels[own])}" if own in levels else f"let {own}"
        start = own if own in vocabulary.RESULTS else start
        lines.append(f"{start} = {printer.expr(values[own])}" if own in values else start)
    return printer.block(f"producer {name}", lines)


def number_text(value: float) -> str:
    return repr(value).removesuffix(".0")


def f32_text(value: float) -> str:
    """The fewest digits that round to this fp32 value."""
    shortened = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return number_text(next((short for short in shortened if f32(short) == value), value))


def format_text(format: Format) -> str:
    if isinstance(format, TableFormat):
        return f"table({', '.join(map(f32_text, format.values))})"
    unsigned = "" if format.signed else ", signed=false"
    if isinstance(format, IntFormat):
        return f"int(bits={format.bits}{unsigned})"
    sizes = f"exponent={format.exponent}, mantissa={format.mantissa}"
    rest = f"specials={format.specials}, bias={format.bias}{unsigned}{'' if format.zero else ', zero=false'}"
    return f"float({sizes}, {rest})"


def expression_text(expr: Expr, spell: Callable[[Format], str] = format_text, binding: int = 0) -> str:
    """In parentheses if it binds more loosely than `binding`."""
    own = _ATOM
    match expr:
        case Number(value):
            text = number_text(value)
        case Name(name):
            text = name
        case FormatValue(format):
            text = spell(format)
        case Items(items):
            text = f"({', '.join([expression_text(item, spell) for item in items])})"
        case Call(function, args, keywords):
            parts = [expression_text(arg, spell) for arg in args]
            parts += [f"{keyword.name}={expression_text(keyword.value, spell)}" for keyword in keywords]
            text = f"{expression_text(function, spell, _ATOM)}({', '.join(parts)})"
        case Operation(operator, (operand,)):
            own = _UNARY[operator]
            text = f"{operator}{' ' * operator.isalpha()}{expression_text(operand, spell, own)}"
        case Operation(operator, operands):
            own = _BINARY[operator]
            chains = operator in ("or", "and", "+", "-", "*", "/", "//", "%")
            left = expression_text(operands[0], spell, own if chains else own + 1)
            right = expression_text(operands[1], spell, _UNARY["-"] if operator == "**" else own + 1)
            text = f"{left}..{right}" if operator == ".." else f"{left} {operator} {right}"
    return f"({text})" if own < binding else text


class _Printer:
    def __init__(self, values: set[str]) -> None:
        self.declared: dict[Format, str] = {}
        self._values = values
        self._taken = {"f32", *self._values, *vocabulary.UNRESERVED_VALUES, *vocabulary.UNRESERVED_FUNCTIONS}
        self._suffixes = count(2)

    def format(self, format: Format) -> str:
        """Declares the format, so that the text depends on no library, under a name that nothing hides."""
        plain = "f32" if format == F32 else format.name
        if plain not in self._values and format in (F32, terms.named_integer(plain)):
            return plain
        if format not in self.declared:
            name = format.name
            while name in self._taken or terms.named_integer(name):
                name = f"{format.name[:56]}_{next(self._suffixes)}"
            self._taken.add(name)
            self.declared[format] = name
        return self.declared[format]

    def block(self, heading: str, lines: list[str]) -> str:
        """After the formats that the lines name."""
        formats = "".join(
            f"format {name} = {format_text(format)}\n" for format, name in self.declared.items()
        )
        body = "".join(f"    {line}\n" for line in lines)
        return f"{formats}\n{heading} {{\n{body}}}\n".lstrip()

    def expr(self, expr: Expr) -> str:
        return expression_text(expr, self.format)

    def statements(self, variant: model.Variant) -> list[str]:
        def settings(**values: Expr | None) -> list[str]:
            return [f"{name} = {self.expr(value)}" for name, value in values.items() if value is not None]

        lines = [*settings(dtype=variant.dtype), f"granularity = {variant.block}"]
        lines += settings(qmin=variant.qmin, qmax=variant.qmax)
        lines += [f"transform = {variant.rotation}"] if variant.rotation else []
        if book := variant.codebook:
            lines.append(f"codebook {book.name}: {self.format(book.format)} per {book.level}")
        carries = [each for each in variant.definitions if isinstance(each, model.Carry)]
        for definition in variant.definitions:
            if not isinstance(definition, model.Carry):
                lines.append(self.definition(definition, variant.block))
            elif definition is (own := [c for c in carries if c.turns == definition.turns])[0]:
                body = "; ".join(self.definition(each, variant.block) for each in own)
                lines.append(f"repeat {definition.turns.count} {{ {body} }}")
        lines += settings(encode=variant.encode, decode=variant.decode)
        if record := variant.record:
            lines.append(f"record{_per(record.span)} = {', '.join(map(self.expr, record.items))}")
        return lines

    def definition(self, definition: model.Definition, block: Level) -> str:
        name, per = definition.name, _per(None if definition.level == block else definition.level)
        match definition:
            case model.Let(_, level, value):
                return f"let {name}{_per(level)} = {self.expr(value)}"
            case model.Choice(_, _, candidates, criterion, turns):
                listed = _range_text(turns) if turns else f"({', '.join(map(self.expr, candidates))})"
                return f"choose {name} in {listed}{per} by {self.expr(criterion)}"
            case model.Carry(_, _, first, then):
                return f"carry {name}{per} = {self.expr(first)} then {self.expr(then)}"
            case model.Store(_, _, format, optional):
                start = f"store {name}: {self.format(format)}{per}"
            case model.Input(_, _, optional):
                start = f"input {name}: {self.format(F32)}{per}"
        return start if optional is None else f"{start} = {self.expr(optional)}"


def _range_text(turns: Turns) -> str:
    end = float(f"{turns.start + turns.count * turns.step:.12g}")
    return f"range({', '.join(map(number_text, (turns.start, end, turns.step)))})"


def _per(level: Level | None) -> str:
    return "" if level is None else f" per {'element' if level == ELEMENT else level}"
