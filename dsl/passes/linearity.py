"""Whether decoding is `(code - offset) * scale`, so that a matmul can multiply codes and scale the sums."""

from qgen.dsl.ir.formats import Cast
from qgen.dsl.ir.levels import ELEMENT
from qgen.dsl.ir.program import Node, Program
from qgen.dsl.passes.analysis import Analysis


def linearity(program: Program) -> tuple[str | float, tuple[str, ...]] | None:
    """The arguments of the runtime's `Linear`, if the program has that form."""
    nodes, users = program.nodes, Analysis(program).users

    def sole_field(index: int) -> str | None:
        """The field that this node decodes, if nothing else reads it."""
        node = nodes[index]
        is_field = node.op == "decode" and nodes[node.args[0]].op == "field"
        return str(nodes[node.args[0]].detail) if is_field and len(users[index]) == 1 else None

    def factors(index: int) -> list[str]:
        node = nodes[index]
        if node.op in ("mul", "div") and len(users[index]) == 1:
            return [
                name for argument in node.args[: 2 if node.op == "mul" else 1] for name in factors(argument)
            ]
        return [name] if (name := sole_field(index)) else []

    node, found = unrounded(nodes[program.results[0]], nodes), []
    while node.op in ("mul", "div"):
        own, shared = (
            node.args if nodes[node.args[0]].level == ELEMENT or node.op == "div" else node.args[::-1]
        )
        if nodes[shared].level == ELEMENT:
            return None
        found += factors(shared) if node.op == "mul" else []
        node = nodes[own]
    offset: str | float | None = 0.0
    if node.op == "sub":
        node, subtracted = nodes[node.args[0]], node.args[1]
        offset = detail if isinstance(detail := nodes[subtracted].detail, float) else sole_field(subtracted)
    is_code = node.op == "decode" and nodes[node.args[0]].op == "codes"
    return (offset, tuple(found)) if is_code and offset is not None else None


def unrounded(node: Node, nodes: tuple[Node, ...]) -> Node:
    """A last rounding to the scale's own 16-bit format is left out, as tensor cores cannot do it."""
    if not isinstance(node.detail, Cast) or node.detail.format.bits < 16 or nodes[node.args[0]].op != "mul":
        return node
    product = nodes[node.args[0]]
    return product if any(nodes[each].detail == node.detail.format for each in product.args) else node
