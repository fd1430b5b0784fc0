"""Gathers a scheme's statements from its parents and its scale rule, each with its own scope."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from qgen.dsl import limits
from qgen.dsl.errors import SpecError, beyond_limit, unknown
from qgen.dsl.ir.expressions import Expr, Name, arguments, head, names_in
from qgen.dsl.parse import syntax
from qgen.dsl.sema.expand import Bound, Expander, Scope, bind, refuse_split_numbers, used_rule
from qgen.dsl.sema.namespace import Namespace


class Ancestor(NamedTuple):
    declaration: syntax.SchemeDeclaration
    namespace: Namespace


class Entry(NamedTuple):
    statement: syntax.Setting | syntax.Definition | syntax.RecordStatement
    scope: Scope
    from_rule: bool = False


@dataclass
class Gathered:
    entries: dict[str, Entry] = field(default_factory=dict)
    branches: dict[str, tuple[syntax.On, Scope]] = field(default_factory=dict)
    """By architecture."""
    parameters: dict[str, Bound] = field(default_factory=dict)


def lineage(use: Expr, namespace: Namespace) -> list[Ancestor]:
    """The scheme that `use` names, then its parent, and so on."""
    found = [_find(use, list(namespace.chain()))]
    while (parent := found[-1].declaration.parent) is not None:
        spaces = list(found[-1].namespace.chain())
        # A scheme may extend the built-in that it shadows.
        if head(parent) == found[-1].declaration.name and any(head(parent) in s.schemes for s in spaces[1:]):
            del spaces[0]
        ancestor = _find(parent, spaces)
        if any(ancestor.declaration is earlier.declaration for earlier in found):
            raise SpecError(f"{head(parent)} extends itself", parent.at, "extend another scheme")
        if len(found) > limits.ANCESTRY:
            raise beyond_limit("too many parents", limits.ANCESTRY, parent.at, "extend an earlier one")
        found.append(ancestor)
    return found


def _find(use: Expr, spaces: list[Namespace]) -> Ancestor:
    name = head(use)
    if not name:
        raise SpecError("expected a scheme's name", use.at, "write name or name(parameter=value)")
    for namespace in spaces:
        if name in namespace.schemes:
            return Ancestor(namespace.schemes[name], namespace)
    known = (name for namespace in spaces for name in namespace.schemes)
    raise unknown("scheme", name, use.at, known, "`qgen list` shows the built-in schemes")


def parameter_names(ancestors: list[Ancestor]) -> tuple[str, ...]:
    """A scheme takes its own parameters, then its parents'."""
    return tuple(dict.fromkeys(p.name for ancestor in ancestors for p in ancestor.declaration.parameters))


def needs_arguments(ancestors: list[Ancestor]) -> bool:
    supplied: set[str] = set()
    for position, (declaration, _) in enumerate(ancestors):
        if any(p.default is None and p.name not in supplied for p in declaration.parameters):
            return True
        supplied.update(parameter.name for parameter in declaration.parameters)
        if declaration.parent is not None:
            supplied.update(arguments(declaration.parent, parameter_names(ancestors[position + 1 :])))
    return False


def parameter_scopes(ancestors: list[Ancestor], given: dict[str, Bound], use: Expr) -> list[Scope]:
    """Each ancestor's own parameters. The arguments of `extends` act as new defaults."""
    scopes = []
    passed: dict[str, Bound] = {}
    for position, (declaration, namespace) in enumerate(ancestors):
        if position:
            refuse_split_numbers(ancestors[position - 1].declaration.parent, declaration)
        scope = bind(declaration, namespace, passed | given, use)
        scopes.append(scope)
        given = {name: value for name, value in given.items() if name not in scope.parameters}
        if declaration.parent is not None:
            written = arguments(declaration.parent, parameter_names(ancestors[position + 1 :]))
            inherited = {name: value for name, value in passed.items() if name not in scope.parameters}
            passed = {name: Bound(arg, scope) for name, arg in written.items()}
            passed = {**scope.parameters, **passed, **inherited}
    return scopes


def gather(ancestors: list[Ancestor], scopes: list[Scope]) -> Gathered:
    found = Gathered()
    for (declaration, namespace), own in zip(reversed(ancestors), reversed(scopes), strict=True):
        found.parameters = {**found.parameters, **own.parameters}
        scope = Scope(namespace, found.parameters)
        layer = entries(declaration.body, scope)
        # A new scale rule takes away all that the old one brought.
        if any(_is_scale_rule(statement) for statement in declaration.body):
            kept = [name for name, old in found.entries.items() if name in layer or not old.from_rule]
            found.entries = {name: found.entries[name] for name in kept}
        found.entries = overlay(found.entries, layer)
        for statement in declaration.body:
            if isinstance(statement, syntax.On):
                found.branches |= {arch.text: (statement, scope) for arch in statement.archs}
    return found


def overlay(old: dict[str, Entry], new: dict[str, Entry]) -> dict[str, Entry]:
    """Statements replace those of the same name, in place."""
    merged = old | new
    # An inherited scale_format outlives a new scale_rule, but not a `store scale` that names its own.
    if "scale" in new and not new["scale"].from_rule and "scale_format" not in new:
        merged.pop("scale_format", None)
    return merged


def in_effect(gathered: dict[str, Entry]) -> dict[str, Entry]:
    """Without what a built-in rule brings and nothing reads, which may not suit the scheme's statements."""
    brought = {
        name for name, entry in gathered.items() if entry.from_rule and entry.statement.at.source.builtin
    }
    if not brought:
        return gathered
    found, own = (
        dict(gathered),
        {n: s for n, (s, _, _) in gathered.items() if isinstance(s, syntax.Definition)},
    )
    stores = {name: statement for name, statement in own.items() if statement.kind == "store"}
    if any(store.value is None for store in stores.values()):  # it is decode-only
        found |= {
            n: found[n]._replace(statement=replace(stores[n], value=None)) for n in brought & set(stores)
        }
        if "encode" in brought:
            del found["encode"]
    unread = (brought & set(own)) - set(stores) - {"scale"}
    expander = Expander(own, [name for name, statement in own.items() if statement.kind == "choose"])
    waiting = [name for name in found if name not in unread]
    while unread and waiting:
        statement, scope, _ = found[waiting.pop()]
        for expr in filter(None, (getattr(statement, part, None) for part in ("value", "candidates"))):
            read = unread & {name.text for name, _ in names_in(expander.expr(expr, scope))}
            unread, waiting = unread - read, [*waiting, *sorted(read)]
    return {name: entry for name, entry in found.items() if name not in unread}


def entries(body: Iterable[syntax.Statement], scope: Scope, depth: int = 0) -> dict[str, Entry]:
    """One body's statements by name. They win over those that its scale rule brings."""
    own = {statement.name: statement for statement in body if not isinstance(statement, syntax.On)}
    found: dict[str, Entry] = {}
    for name, statement in own.items():
        if isinstance(statement, syntax.InlineRule):
            brought = entries(statement.body, scope, depth + 1)
        elif isinstance(statement, syntax.Setting) and name == "scale_rule":
            brought = _brought(statement, scope, own, depth)
        else:
            found[name] = Entry(statement, scope)
            continue
        if "scale" in own and list(brought) == ["scale"]:
            hint = "keep one; scale_format sets the format of a rule's scale"
            raise SpecError("scale_rule and this statement both define scale", own["scale"].at, hint)
        found |= {key: entry._replace(from_rule=True) for key, entry in brought.items() if key not in own}
    return found


def _is_scale_rule(statement: syntax.Statement) -> bool:
    return not isinstance(statement, syntax.On) and statement.name == "scale_rule"


def _brought(setting: syntax.Setting, scope: Scope, own: Collection[str], depth: int) -> dict[str, Entry]:
    """The statements of the rule that `scale_rule` names, or else a `store scale` of its value."""
    expr, inner = Bound(setting.value, scope).followed()
    while not (isinstance(expr, Name) and expr.text in own) and (used := used_rule(expr, inner)):
        depth += 1
        if depth > limits.ANCESTRY:
            hint = "check that no rule uses itself"
            raise beyond_limit("too many rules within rules", limits.ANCESTRY, expr.at, hint)
        rule, inner = used
        if isinstance(rule.body, tuple):
            return entries(rule.body, inner, depth)
        expr, inner = Bound(rule.body, inner).followed()
    return {"scale": Entry(syntax.Definition("store", "scale", value=setting.value, at=setting.at), scope)}
