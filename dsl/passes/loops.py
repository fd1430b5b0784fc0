"""Loops in a program: which nodes they repeat, and the same program with every turn written out."""

from collections.abc import Sequence
from dataclasses import replace

from qgen.dsl.ir.program import Node, Program, Turns

Loops = frozenset[int]
"""Each is known by its `turn` node. Of nested ones, the inner has the later node."""


def loops_of(node: Node, position: int, earlier: Sequence[Loops]) -> Loops:
    """Those whose turns can change the node. Any other node is worked out before the loop."""
    if node.op == "turn":
        return frozenset({position})
    if node.op == "final":
        return earlier[node.args[0]]
    found = Loops().union(*(earlier[argument] for argument in node.args))
    return found - {node.args[0]} if node.op == "loop" else found


def enclosing(program: Program) -> list[int | None]:
    """The innermost loop of each node."""
    found: list[Loops] = []
    for position, node in enumerate(program.nodes):
        found.append(loops_of(node, position, found))
    return [max(loops, default=None) for loops in found]


def unrolled(program: Program) -> Program:
    nodes, moved, within = list[Node](), dict[int, int](), enclosing(program)

    def add(position: int, node: Node) -> None:
        moved[position] = len(nodes)
        nodes.append(node)

    def write(loop: int | None) -> None:
        for position, node in enumerate(program.nodes):
            if within[position] != loop or node.op in ("turn", "carried"):
                continue
            if node.op == "loop":
                repeat(*node.args)
            elif node.op == "final":
                moved[position] = moved[node.args[1]]
            else:
                add(position, replace(node, args=tuple(moved[argument] for argument in node.args)))

    def repeat(turn: int, *pairs: int) -> None:
        counter = program.nodes[turn]
        assert isinstance(counter.detail, Turns)
        moved.update({carried: moved[program.nodes[carried].args[0]] for carried in pairs[::2]})
        for value in counter.detail.values:
            add(turn, replace(counter, op="const", detail=value))
            write(turn)
            moved.update(
                {carried: moved[then] for carried, then in zip(pairs[::2], pairs[1::2], strict=True)}
            )

    write(None)
    return Program(tuple(nodes), tuple(moved[result] for result in program.results))
