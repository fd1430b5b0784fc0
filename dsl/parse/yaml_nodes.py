"""YAML text to nodes, within the limits. They are never constructed, so each scalar stays as it was typed."""

import contextlib
import re
from typing import Any

import yaml
from yaml import Node, ScalarNode, SequenceNode

from qgen.dsl import limits
from qgen.dsl.errors import Location, Source, SpecError, beyond_limit, check_decoded
from qgen.dsl.parse import sizing

_COLLECTIONS = ("formats", "rules", "schemes", "producers")


def _spaced(text: str) -> str:
    """YAML forbids tabs, and what a code page leaves in a comment. Every column stays true."""
    return re.sub("[\x80-\x84\x86-\x9f\udc80-\udcff]", "\ufffd", re.sub("[\t\xa0]", " ", text))


def unfolded(node: ScalarNode, source: Source) -> ScalarNode:
    """The scalar with the line ends that close its comments, which YAML folds into spaces."""
    typed = _spaced(source.text[node.start_mark.index : node.end_mark.index])
    typed = re.sub(r"\A(?:[&!]\S*\s+|#.*\s+)*", "", typed)  # an anchor or a tag
    if node.style in ("|", ">"):
        typed = typed.partition("\n")[2]
    elif node.style:  # a blank line survives folding
        typed = yaml.load(re.sub("#.*", "\\g<0>\n", typed), yaml.BaseLoader)
    return ScalarNode(node.tag, typed, node.start_mark, node.end_mark, node.style)


def _refuse_runaways(source: Source) -> None:
    """With libyaml, which is many times faster. Any other fault is left for the composer to explain."""
    depth, top, last, tally = 0, "", "", sizing.Tally()

    def place(*_: int) -> Location:
        mark: Any = event.start_mark
        start = source.line_starts[min(mark.line, len(source.line_starts) - 1)] + mark.column
        return Location(source, start, start + 1)

    with contextlib.suppress(yaml.YAMLError, UnicodeError, OverflowError):
        for event in yaml.parse(_spaced(source.text), getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > limits.ANCESTRY:
                raise _too_deep(place())
            if isinstance(event, yaml.ScalarEvent):
                top = event.value if depth == 1 else top
                tally = sizing.Tally() if depth <= 1 + (top in _COLLECTIONS) else tally
                if last != "description":
                    tally.read(event.value or "null", place)
                last = event.value


def _too_deep(at: Location) -> SpecError:
    return beyond_limit("this nests too deeply", limits.ANCESTRY, at, "flatten it")


class _Composer(yaml.BaseLoader):
    """Measures each node as if its aliases were written out."""

    def __init__(self, source: Source) -> None:
        super().__init__(_spaced(source.text))
        self._source, self._depth, self._aliased = source, 0, 0
        self._measures: dict[Node, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        at = Location(self._source, event.start_mark.index, event.end_mark.index)
        self._depth += 1
        self._check_depth(self._depth, at)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not isinstance(event, yaml.AliasEvent):
            self._measures[node] = self._measure(node)
        elif node not in self._measures:
            raise SpecError("this alias is inside its own anchor", at, "use extends to build on a scheme")
        size, height = self._measures[node]
        self._check_depth(height, at)
        self._aliased += size if isinstance(event, yaml.AliasEvent) else 0
        if len(self._source.text) + self._aliased > limits.CHARACTERS:
            raise beyond_limit("aliases expand to too many characters", limits.CHARACTERS, at, "use extends")
        return node

    def _measure(self, node: Node) -> tuple[int, int]:
        if isinstance(node, ScalarNode):
            return len(node.value) + 1, 1
        children = node.value if isinstance(node, SequenceNode) else [n for pair in node.value for n in pair]
        measures = [self._measures[child] for child in children]
        return 1 + sum(size for size, _ in measures), 1 + max((height for _, height in measures), default=0)

    def _check_depth(self, depth: int, at: Location) -> None:
        if depth > limits.ANCESTRY:
            raise _too_deep(at)


def compose(source: Source) -> list[Node]:
    """Each document's root."""
    if len(source.text) > limits.TERMS:
        _refuse_runaways(source)
    try:
        composer = _Composer(source)
        documents: list[Any] = []
        while composer.check_node():
            documents.append(composer.get_node())
        return documents
    except yaml.MarkedYAMLError as error:
        start = error.problem_mark.index if error.problem_mark else 0
        hint = "check the indentation, and quote a value that holds ': ' or starts with a symbol"
        if re.search(r"^ *\t", source.text, re.MULTILINE) and re.search("^ ", source.text, re.MULTILINE):
            hint = "this file indents with both tabs and spaces; keep to one"
        at = Location(source, start, start + 1)
        raise SpecError(f"not valid YAML: {error.problem}", at, hint) from None
    except yaml.reader.ReaderError as error:
        at = Location(source, error.position, error.position + 1)
        check_decoded(at)
        raise SpecError(f"unexpected character {source.text[error.position]!r}", at, "remove it") from None
    except SpecError:
        raise
    except (ValueError, OverflowError):  # PyYAML lets these out for an escape such as \UFFFFFFFF.
        at = Location(source, composer.index, composer.index + 1)
        raise SpecError("not valid YAML: a number here is out of range", at, "remove it") from None
