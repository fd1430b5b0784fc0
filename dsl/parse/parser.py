"""Spec text to syntax."""

import json
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from lark import Lark, Token, Transformer_NonRecursive, Tree, v_args
from lark.exceptions import UnexpectedCharacters, UnexpectedToken, VisitError
from lark.lark import PostLex

from qgen.dsl import commas
from qgen.dsl.errors import Location, Source, SpecError, check_decoded, listing
from qgen.dsl.ir.expressions import Call, Expr, Items, Keyword, Name, Number, Operation, head
from qgen.dsl.ir.formats import f32
from qgen.dsl.parse import sizing, syntax, vocabulary

Typed = tuple[Expr, Expr | None, Expr | None]
"""`FORMAT per LEVEL = VALUE`, or `CANDIDATES per LEVEL by VALUE`."""
Heading = tuple[Name, tuple[syntax.Parameter, ...]]

_STARTS = ("file", "expr", "typed", "trial", "carried", "items", "archs", "heading")
_OPERATORS = {"DOTS", "OR", "AND", "COMPARE", "SIGN", "TIMES", "POWER"}
_DESCRIBED = {"_NL": "the end of the line", "$END": "the end", "NAME": "a name", "STRING": "a description"}


def parse(source: Source) -> tuple[syntax.Declaration, ...]:
    return tuple(_parse(source.text, "file", _Builder(source, range(len(source.text) + 1))))


def parse_part(part: str, text: str, source: Source, offsets: Sequence[int]) -> Any:
    """One rule of the grammar. `offsets` has the place in `source` of each character, and of the end."""
    bare = re.sub("#.*|\n", lambda skipped: " " * len(skipped[0]), text)
    return _parse(bare, part, _Builder(source, offsets))


def listed(items: tuple[Expr, ...], at: Location) -> Items:
    places = [item.at for item in items]
    commas.refuse_padded(places)
    commas.refuse_ambiguous(places)
    return Items(items, at=at)


class _LineJoiner(PostLex):
    # NAME is always on offer so that `order` is never read as `or` and `der`.
    always_accept = ("_NL", "NAME")

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        depth, previous = 0, ""
        for token in stream:
            depth += (token.type == "OPEN") - (token.type == "CLOSE")
            if token.type == "_NL" and (depth or previous == "COMMA"):
                continue
            previous = token.type
            yield token


@cache
def _lark() -> Lark:
    grammar = resources.files("qgen.dsl.parse").joinpath("grammar.lark").read_text("utf-8")
    return Lark(grammar, parser="lalr", start=list(_STARTS), postlex=_LineJoiner())


def _parse(text: str, start: str, builder: "_Builder") -> Any:
    sizing.Tally().read(text, builder.span, whole_file=start == "file")
    try:
        tree = _lark().parse(text, start)
    except UnexpectedCharacters as error:
        raise _stray(text[error.pos_in_stream or 0], builder.span(error.pos_in_stream or 0, 1)) from None
    except UnexpectedToken as error:
        raise _unexpected(error, text, builder) from None
    _check_nesting(tree, builder)
    try:
        return builder.transform(tree)
    except VisitError as error:
        raise error.orig_exc from None


def _stray(char: str, at: Location) -> SpecError:
    check_decoded(at)
    hints = {
        '"': "close the description on the same line",
        "'": "a description goes in double quotes",
        "^": "write a power as 2 ** 3",
        "[": "lists go in parentheses",
    }
    name = "" if char.isascii() else f" ({unicodedata.name(char, 'unnamed').lower()})"
    hint = hints.get(char, "remove it" if char.isascii() else "outside comments and descriptions, use ASCII")
    return SpecError(f"unexpected character {char!r}{name}", at, hint)


def _unexpected(error: UnexpectedToken, text: str, builder: "_Builder") -> SpecError:
    token, expected = error.token, set(error.accepts or error.expected)
    start = len(text.rstrip()) if token.type == "$END" else token.start_pos or 0
    # After an unclosed bracket, the parser stumbles far from the fault.
    opening = _unclosed(text)
    if opening is not None and opening < start and (token.type == "$END" or text[opening] == "("):
        closing = ")" if text[opening] == "(" else "}"
        return SpecError(f"this {text[opening]} is never closed", builder.span(opening, 1), f"add {closing}")
    at = builder.span(start, len(token))
    commas.refuse_at(at.source, at.start - (token.type != "COMMA"))
    if "NUMBER" in expected:
        hint = "expected a value"
    else:
        if expected & _OPERATORS:
            expected -= {*_OPERATORS, "OPEN", "SEMICOLON"}
        words = {_DESCRIBED.get(name) or repr(_lark().get_terminal(name).pattern.value) for name in expected}
        hint = f"expected {listing(sorted(words) or ['the end'])}"
    found = {"_NL": "end of line", "$END": "end of text"}.get(token.type, repr(token.value[:40]))
    return SpecError(f"unexpected {found}", at, hint)


def _unclosed(text: str) -> int | None:
    """The position of the first ( that nothing closes, or else of the first such {."""
    waiting: dict[str, list[int]] = {")": [], "}": []}
    for match in re.finditer(r'#.*|"(?:[^"\\\n]|\\.)*"?|[(){}]', text):
        if match[0] in "({":
            waiting[")" if match[0] == "(" else "}"].append(match.start())
        elif waiting.get(match[0]):
            waiting[match[0]].pop()
    return next(iter(waiting[")"] + waiting["}"]), None)


def _check_nesting(tree: Tree[Token], builder: "_Builder") -> None:
    stack = [(tree, 0)]
    while stack:
        part, depth = stack.pop()
        tokens = [child for child in part.children if isinstance(child, Token)]
        if depth > sizing.DEEPEST and tokens:
            raise sizing.too_deep(builder.at(tokens[0]))
        inner = depth + (part.data != "parenthesized")
        stack += [(child, inner) for child in part.children if isinstance(child, Tree)]


class _Block(NamedTuple):
    description: Token | None
    body: tuple[syntax.Statement, ...]


@v_args(inline=True)
class _Builder(Transformer_NonRecursive[Token, Any]):
    """One method for each rule of the grammar."""

    def __init__(self, source: Source, offsets: Sequence[int]) -> None:
        super().__init__(visit_tokens=False)
        self._source, self._offsets = source, offsets

    def span(self, start: int, length: int) -> Location:
        return Location(self._source, self._offsets[start], self._offsets[start + length])

    def at(self, token: Token) -> Location:
        return self.span(token.start_pos or 0, len(token))

    def _all(self, *children: Any) -> tuple[Any, ...]:
        return children

    def _only(self, child: Any) -> Any:
        return child

    file = typed = trial = carried = items = _all
    description = per = _only

    def heading(self, name: Token, *parameters: syntax.Parameter) -> Heading:
        return self.name(name), parameters

    def format(self, name: Token, value: Expr) -> syntax.FormatDeclaration:
        return syntax.FormatDeclaration(str(name), value, at=self.at(name))

    def rule(self, heading: Heading, body: Expr | _Block) -> syntax.RuleDeclaration:
        name, parameters = heading
        content = self._statements(body) if isinstance(body, _Block) else body
        return syntax.RuleDeclaration(name.text, parameters, content, at=name.at)

    def scheme(self, heading: Heading, parent: Expr | None, block: _Block) -> syntax.SchemeDeclaration:
        name, parameters = heading
        description = "" if block.description is None else self._string(block.description)
        return syntax.SchemeDeclaration(name.text, parameters, parent, description, block.body, at=name.at)

    def producer(self, name: Token, block: _Block) -> syntax.ProducerDeclaration:
        description = "" if block.description is None else self._string(block.description)
        return syntax.ProducerDeclaration(str(name), description, block.body, at=self.at(name))

    def _string(self, token: Token) -> str:
        try:
            return vocabulary.check_description(json.loads(token, strict=False), self.at(token))
        except json.JSONDecodeError:
            hint = r"write \\ for a backslash and \" for a quote"
            raise SpecError("this description has an unknown escape", self.at(token), hint) from None

    def parameter(self, name: Token, default: Expr | None) -> syntax.Parameter:
        return syntax.Parameter(str(name), default, at=self.at(name))

    def block(self, description: Token | None, *body: syntax.Statement | _Block) -> _Block:
        parts = (each.body if isinstance(each, _Block) else (each,) for each in body)
        return _Block(description, tuple(statement for part in parts for statement in part))

    def _statements(self, block: _Block) -> tuple[syntax.Statement, ...]:
        if block.description is not None:
            raise SpecError(
                "only a scheme or a producer has a description", self.at(block.description), "use a # comment"
            )
        return block.body

    def setting(self, name: Token, value: Expr) -> syntax.Setting:
        return syntax.Setting(vocabulary.SPELLINGS.get(name, str(name)), value, at=self.at(name))

    def inline_rule(self, name: Token, block: _Block) -> syntax.InlineRule:
        if name != "scale_rule":
            raise SpecError(f"{name} cannot hold statements", self.at(name), "only scale_rule and on can")
        return syntax.InlineRule(self._statements(block), at=self.at(name))

    def let(self, name: Token, level: Expr | None, value: Expr) -> syntax.Definition:
        return syntax.Definition("let", str(name), None, level, value, at=self.at(name))

    def store(self, name: Token, typed: Typed) -> syntax.Definition:
        return syntax.Definition("store", str(name), *typed, at=self.at(name))

    def input(self, name: Token, typed: Typed) -> syntax.Definition:
        return syntax.Definition("input", str(name), *typed, at=self.at(name))

    def choose(self, name: Token, trial: Typed) -> syntax.Definition:
        candidates, level, criterion = trial
        return syntax.Definition("choose", str(name), None, level, criterion, candidates, at=self.at(name))

    def codebook(self, name: Token, typed: Typed) -> syntax.Definition:
        return syntax.Definition("codebook", str(name), *typed, at=self.at(name))

    def repeat(self, times: Expr, block: _Block) -> _Block:
        return _Block(None, tuple(syntax.repeated(times, self._statements(block), times.at)))

    def carry(self, name: Token, level: Expr | None, values: tuple[Expr, Expr]) -> syntax.Definition:
        return syntax.Definition("carry", str(name), None, level, values[1], values[0], at=self.at(name))

    def record(self, word: Token, level: Expr | None, items: tuple[Expr, ...]) -> syntax.RecordStatement:
        return syntax.RecordStatement(level, items, at=self.at(word))

    def on(self, archs: tuple[Name, ...], condition: Expr | None, block: _Block) -> syntax.On:
        return syntax.On(archs, condition, self._statements(block), at=archs[0].at)

    def archs(self, *names: Token) -> tuple[Name, ...]:
        return tuple(self.name(name) for name in names)

    def binary(self, left: Expr, operator: Token, right: Expr) -> Expr:
        return Operation(str(operator), (left, right), at=left.at.to(right.at))

    def unary(self, operator: Token, operand: Expr) -> Expr:
        if operator == "+":
            return operand
        return Operation(str(operator), (operand,), at=self.at(operator).to(operand.at))

    def number(self, token: Token) -> Number:
        if math.isinf(f32(float(token))):
            raise SpecError("this number is beyond fp32", self.at(token), "write inf if you mean infinity")
        return Number(float(token), at=self.at(token))

    def name(self, token: Token) -> Name:
        return Name(str(token), at=self.at(token))

    def keyword(self, name: Token, value: Expr) -> Keyword:
        return Keyword(str(name), value, at=self.at(name))

    def call(self, function: Expr, *rest: Any) -> Call:
        *given, close = rest
        places = [arg.at.to(arg.value.at) if isinstance(arg, Keyword) else arg.at for arg in given]
        commas.refuse_padded(places)
        if head(function) in ("min", "max", "table"):
            commas.refuse_ambiguous(places)
        if head(function) in ("min", "max"):
            commas.refuse_thousands(places)
        args = tuple(arg for arg in given if not isinstance(arg, Keyword))
        keywords = tuple(given[len(args) :])
        for keyword in keywords:
            if not isinstance(keyword, Keyword):
                commas.refuse_at(self._source, keyword.at.start - 1)
                raise SpecError("an argument without a name follows a named one", keyword.at, "name it too")
        return Call(function, args, keywords, at=function.at.to(self.at(close)))

    def parenthesized(self, opening: Token, inner: Expr, close: Token) -> Expr:
        return replace(inner, at=self.at(opening).to(self.at(close)))

    def list(self, opening: Token, *rest: Any) -> Items:
        return listed(rest[:-1], self.at(opening).to(self.at(rest[-1])))
