"""Which statistics each part of a quantizer needs, so the runtime can skip those a given field spares."""

from dataclasses import dataclass

from qgen.dsl.ir.program import Program, Reduction
from qgen.dsl.passes.loops import enclosing

Needs = tuple[int | str, ...]


@dataclass(frozen=True)
class Dependencies:
    statistics: list[tuple[object, ...]]
    """The arguments of the runtime's `Reduce`."""
    givable: dict[str, Needs]
    results: Needs


def dependencies(program: Program, is_rotated: bool = False) -> Dependencies:
    loops = enclosing(program)
    numbers = {index: number for number, index in enumerate(statistics(program))}
    shown: list[frozenset[int | str]] = []
    reduces: list[tuple[object, ...]] = []
    givable: dict[str, frozenset[int | str]] = {}
    for index, node in enumerate(program.nodes):
        behind = frozenset[int | str]().union(*(shown[argument] for argument in node.args))
        if isinstance(node.detail, Reduction):
            of_input = program.nodes[node.args[0]].op == "x" and not is_rotated
            own = node.detail.statistic, node.detail.over, node.level, _ordered(behind), of_input
            reduces.append(own if loops[index] is None else (*own, True))
            behind = frozenset({numbers[index]})
        elif node.op == "given":  # once for each candidate of a choice
            name = str(node.detail)
            givable[name] = givable.get(name, frozenset()) | behind
            behind = frozenset({name})
        shown.append(behind)
    results = frozenset[int | str]().union(*(shown[index] for index in program.results))
    return Dependencies(
        reduces, {name: _ordered(needs) for name, needs in givable.items()}, _ordered(results)
    )


def _ordered(needs: frozenset[int | str]) -> Needs:
    return tuple(sorted(needs, key=lambda need: (isinstance(need, str), need)))


def statistics(program: Program) -> list[int]:
    """The nodes that reduce. A statistic's number is its place here."""
    return [index for index, node in enumerate(program.nodes) if node.op == "reduce"]
