"""YAML nodes to syntax."""

from collections.abc import Iterator
from typing import Any

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from qgen.dsl import commas
from qgen.dsl.errors import Location, Source, SpecError, repeated, unknown
from qgen.dsl.ir.expressions import Call, Expr, Items, Name
from qgen.dsl.parse import syntax, vocabulary
from qgen.dsl.parse.parser import Heading, listed, parse_part
from qgen.dsl.parse.yaml_nodes import compose, unfolded

_Entries = dict[str, tuple[ScalarNode, Node]]

_SECTIONS: dict[str, syntax.Kind] = {
    "let": "let", "store": "store", "input": "input", "choose": "choose", "codebook": "codebook",
    "carry": "carry", "lets": "let", "stores": "store", "inputs": "input",
}  # fmt: skip
# The keys of a definition written as a mapping: those it must have, then those it may have.
_KEYS = {
    "let": (("value",), ("per",)),
    "store": (("format",), ("per", "value")),
    "input": ((), ("format", "per", "default")),
    "choose": (("in", "by"), ("per",)),
    "codebook": (("format",), ("per",)),
    "carry": (("first", "then"), ("per",)),
}
_OTHER_KEYS = (
    "description",
    "extends",
    "parameters",
    "let",
    "store",
    "input",
    "choose",
    "repeat",
    "record",
    "on",
)


def parse_yaml(source: Source) -> tuple[syntax.Declaration, ...]:
    reader = _Reader(source)
    return tuple(found for document in compose(source) for found in reader.declarations(document))


def _is_null(node: Node) -> bool:
    return isinstance(node, ScalarNode) and not node.style and node.value in ("", "~", "null")


class _Reader:
    def __init__(self, source: Source) -> None:
        self.source = source

    def declarations(self, document: Node) -> Iterator[syntax.Declaration]:
        for name, (key, node) in self.entries(document, "a spec").items():
            if name == "formats":
                yield from (self.format(*entry) for entry in self.entries(node, name).values())
            elif name == "rules":
                yield from (self.rule(*entry) for entry in self.entries(node, name).values())
            elif name == "schemes":
                yield from (self.scheme(*entry) for entry in self.entries(node, name).values())
            elif name == "producers":
                yield from (self.producer(*entry) for entry in self.entries(node, name).values())
            elif isinstance(node, MappingNode):
                yield self.scheme(key, node)
            else:
                hint = "write the scheme's name, and indent its keys under it"
                raise SpecError(f"{name!r} is not a scheme: it holds no keys", self.at(key), hint)

    def format(self, key: ScalarNode, node: Node) -> syntax.FormatDeclaration:
        value = self.expr(node)
        if isinstance(value, Items):
            value = Call(Name("table", at=value.at), value.items, at=value.at)
        return syntax.FormatDeclaration(key.value, value, at=self.at(key))

    def rule(self, key: ScalarNode, node: Node) -> syntax.RuleDeclaration:
        name, parameters = self.heading(key)
        if not isinstance(node, MappingNode):
            return syntax.RuleDeclaration(name.text, parameters, self.expr(node), at=name.at)
        entries = self.entries(node, name.text)
        parameters += self.parameters(entries)
        return syntax.RuleDeclaration(name.text, parameters, self.statements(entries), at=name.at)

    def scheme(self, key: ScalarNode, node: Node) -> syntax.SchemeDeclaration:
        name, parameters = self.heading(key)
        entries = self.entries(node, name.text)
        parameters += self.parameters(entries)
        parent = self.expr(entries.pop("extends")[1]) if "extends" in entries else None
        description, body = self.description(entries), self.statements(entries)
        return syntax.SchemeDeclaration(name.text, parameters, parent, description, body, at=name.at)

    def producer(self, key: ScalarNode, node: Node) -> syntax.ProducerDeclaration:
        entries = self.entries(node, key.value)
        description = self.description(entries)
        results = tuple(
            syntax.Setting(name, self.expr(value), at=self.at(inner))
            for name, (inner, value) in entries.items()
            if name not in _SECTIONS
        )
        sections = self.statements({name: entry for name, entry in entries.items() if name in _SECTIONS})
        return syntax.ProducerDeclaration(key.value, description, sections + results, at=self.at(key))

    def description(self, entries: _Entries) -> str:
        if "description" not in entries:
            return ""
        text = self.scalar(entries.pop("description")[1])
        return vocabulary.check_description(text.value, self.at(text))

    def heading(self, key: ScalarNode) -> Heading:
        return self.parse("heading", key) if "(" in key.value else (Name(key.value, at=self.at(key)), ())

    def parameters(self, entries: _Entries) -> tuple[syntax.Parameter, ...]:
        declared = self.entries(entries.pop("parameters")[1], "parameters") if "parameters" in entries else {}
        return tuple(
            syntax.Parameter(name, None if _is_null(node) else self.expr(node), at=self.at(key))
            for name, (key, node) in declared.items()
        )

    def statements(self, entries: _Entries) -> tuple[syntax.Statement, ...]:
        found: list[syntax.Statement] = []
        for name, (key, node) in entries.items():
            at = self.at(key)
            if name in _SECTIONS:
                section = self.entries(node, name).values()
                found += [self.definition(_SECTIONS[name], *entry) for entry in section]
            elif name == "on":
                found += [self.on(*entry) for entry in self.entries(node, name).values()]
            elif name == "repeat":
                for each in node.value if isinstance(node, SequenceNode) else [node]:
                    found += self.repeat(each, at)
            elif name == "record":
                found.append(self.record(key, node))
            elif name == "scale_rule" and isinstance(node, MappingNode):
                found.append(syntax.InlineRule(self.statements(self.entries(node, name)), at=at))
            elif name in _OTHER_KEYS:
                raise SpecError(f"{name} does not belong here", at, "put it directly under the scheme's name")
            else:
                setting = vocabulary.setting(name, at, _OTHER_KEYS)
                found.append(syntax.Setting(setting, self.expr(node), at=at))
        return tuple(found)

    def definition(self, kind: syntax.Kind, key: ScalarNode, node: Node) -> syntax.Definition:
        name, at = key.value, self.at(key)
        if isinstance(node, MappingNode):
            parts = {part: self.expr(value) for part, value in self.keyed(key, node, *_KEYS[kind]).items()}
            value = parts.get("value") or parts.get("default") or parts.get("by") or parts.get("then")
            format, level, candidates = (
                parts.get("format"),
                parts.get("per"),
                parts.get("in") or parts.get("first"),
            )
            return syntax.Definition(kind, name, format, level, value, candidates, at=at)
        if kind == "let":
            return syntax.Definition(kind, name, value=self.expr(node), at=at)
        if kind == "choose":
            candidates, level, criterion = self.parse("trial", node)
            return syntax.Definition(kind, name, None, level, criterion, candidates, at=at)
        if kind == "carry":
            first, then = self.parse("carried", node)
            return syntax.Definition(kind, name, value=then, candidates=first, at=at)
        return syntax.Definition(kind, name, *self.parse("typed", node), at=at)

    def repeat(self, node: Node, at: Location) -> list[syntax.Statement]:
        if "times" not in (entries := self.entries(node, "a repeat")):
            raise SpecError("this repeat lacks the key 'times'", at, "add `times: ...`")
        return syntax.repeated(self.expr(entries.pop("times")[1]), self.statements(entries), at)

    def on(self, key: ScalarNode, node: Node) -> syntax.On:
        entries = self.entries(node, key.value)
        condition = self.expr(entries.pop("if")[1]) if "if" in entries else None
        return syntax.On(self.parse("archs", key), condition, self.statements(entries), at=self.at(key))

    def record(self, key: ScalarNode, node: Node) -> syntax.RecordStatement:
        parts = {"items": node}
        if isinstance(node, MappingNode):
            parts = self.keyed(key, node, ("items",), ("per",))
        nodes = parts["items"].value if isinstance(parts["items"], SequenceNode) else [parts["items"]]
        items = tuple(item for entry in nodes for item in self.parse("items", entry))
        level = self.expr(parts["per"]) if "per" in parts else None
        return syntax.RecordStatement(level, items, at=self.at(key))

    def keyed(
        self, key: ScalarNode, node: Node, needed: tuple[str, ...], more: tuple[str, ...]
    ) -> dict[str, Node]:
        entries = self.entries(node, key.value)
        for name, (inner, _) in entries.items():
            if name not in needed + more:
                raise unknown("key", name, self.at(inner), needed + more)
        for name in needed:
            if name not in entries:
                raise SpecError(f"{key.value!r} lacks the key {name!r}", self.at(key), f"add `{name}: ...`")
        return {name: value for name, (_, value) in entries.items()}

    def entries(self, node: Node, what: str) -> _Entries:
        if _is_null(node):
            return {}
        if not isinstance(node, MappingNode):
            raise SpecError(f"{what} must be a mapping", self.at(node), "write `key: value`, one to a line")
        found: _Entries = {}
        for key, value in node.value:
            name = self.scalar(key).value
            if _is_null(value):  # YAML reads {a: 0,5} as two keys
                commas.refuse_at(self.source, key.start_mark.index - 1)
            if name in found:
                raise repeated(f"the key {name!r}", self.at(key), self.at(found[name][0]))
            found[name] = key, value
        if "<<" not in found:
            return found
        merged = found.pop("<<")[1]
        inherited: _Entries = {}
        for part in reversed(merged.value if isinstance(merged, SequenceNode) else [merged]):
            inherited |= self.entries(part, "a merge")
        return inherited | found

    def expr(self, node: Node) -> Expr:
        if isinstance(node, SequenceNode):
            if len(node.value) < 2:
                raise SpecError("a list needs at least two values", self.at(node), "drop the brackets")
            return listed(tuple(self.parse("expr", item) for item in node.value), self.at(node))
        return self.parse("expr", node)

    def scalar(self, node: Node) -> ScalarNode:
        if not isinstance(node, ScalarNode):
            raise SpecError("expected a single value", self.at(node), "write it as text, after the key")
        return node

    def parse(self, part: str, node: Node) -> Any:
        scalar = self.scalar(node)
        if _is_null(scalar):
            raise SpecError("a value is missing", self.at(node), "give one, or remove the key")
        if "#" in scalar.value:
            scalar = unfolded(scalar, self.source)
        return parse_part(part, scalar.value, self.source, self.offsets(scalar))

    def offsets(self, node: ScalarNode) -> list[int]:
        """Where each character of a scalar was typed, through quotes, indentation and folded lines."""
        text, at = self.source.text, self.at(node)
        place = max(at.start, text.find("\n", at.start, at.end)) if node.style in ("|", ">") else at.start
        found = []
        for char in node.value:
            typed = -1 if char.isspace() else text.find(char, place, min(at.end, place + 1000))
            found.append(max(typed, place))
            place = max(typed + 1, place)
        return [*found, place]

    def at(self, node: Node) -> Location:
        return Location(self.source, node.start_mark.index, node.end_mark.index)
