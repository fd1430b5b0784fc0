"""Following a NaN or Inf back to the line that made it.

Going backwards passes over those that a spec makes on purpose and then guards against.
"""

from dataclasses import dataclass
from pathlib import PurePath

import torch

from qgen.dsl.ir.levels import ALL, Level
from qgen.dsl.ir.program import Node
from qgen.verify.findings import number
from qgen.verify.trace import Trace

Element = tuple[int, ...]

SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}


@dataclass(frozen=True)
class Blame:
    node: int
    """The one that turned sound values into NaN or Inf."""
    outcome: str
    reason: str


def place(node: Node, file: str | None) -> str:
    """`file` is the user's spec, whose lines need no file name."""
    own = file is not None and node.file == PurePath(file).name
    return f"line {node.line}" if own else f"line {node.line} of qgen's {node.file}"


def blame(trace: Trace, file: str | None) -> Blame | None:
    """None if the trace is sound."""
    for name, position in (("", trace.output), *trace.results.items()):
        values = trace.numbers(position)
        if found := (~values.isfinite()).nonzero()[:1].tolist():
            element = tuple(found[0])
            value = number(abs(values[element].item()))
            origin, element = _origin(trace, position, element)
            reason = f"{place(trace.nodes[origin], file)} {_deed(trace, origin, element)}"
            return Blame(origin, f"stores {value} in {name}" if name else f"gives {value}", reason)
    return None


def _origin(trace: Trace, position: int, element: Element) -> tuple[int, Element]:
    while True:
        node = trace.nodes[position]
        suspects = list(node.args)
        if node.op == "reduce":
            unsound = ~trace.numbers(node.args[0]).isfinite() & _cell(trace, node.level, element)
            element = tuple(unsound.nonzero()[0].tolist()) if unsound.any() else element
        elif node.op == "where":
            taken = node.args[1 if trace.numbers(node.args[0])[element] else 2]
            # A spec that picks NaN is usually passing on one that it tested for.
            suspects = _tested(trace, node.args[0]) if trace.nodes[taken].op == "const" else [taken]
        unsound_args = [
            a for a in suspects if trace.nodes[a].op != "const" and not trace.is_sound(a, element)
        ]
        if not unsound_args:
            return position, element
        position = unsound_args[0]


def _tested(trace: Trace, position: int) -> list[int]:
    if trace.values[position].dtype != torch.bool:
        return [position]
    return [found for arg in trace.nodes[position].args for found in _tested(trace, arg)]


def _cell(trace: Trace, level: Level, element: Element) -> torch.Tensor:
    mask = torch.zeros(trace.grid.size, dtype=torch.bool)
    mask[cell_around(level, element)] = True
    return mask


def cell_around(level: Level, element: Element) -> tuple[slice, ...]:
    return tuple(
        slice(None) if extent == ALL else slice(at - at % extent, at - at % extent + extent)
        for at, extent in zip(element, level.extents, strict=True)
    )


def _deed(trace: Trace, position: int, element: Element) -> str:
    node = trace.nodes[position]
    values = [trace.numbers(arg)[element].item() for arg in node.args]
    names = [_text(trace, arg) for arg in node.args]
    if node.op == "div":
        known = "" if trace.nodes[node.args[1]].op == "const" else f", which is {number(values[1])}"
        return f"divides by {names[1]}{known}{', and overflows' if values[1] else ''}"
    if node.op in SIGNS:
        sum_ = f" {SIGNS[node.op]} ".join(map(number, values))
        return f"overflows in {_text(trace, position, named=False)}, which is {sum_}"
    if node.op in ("sqrt", "exponent", "pow2", "pow2_ceil"):
        return f"takes {node.op} of {names[0]}, which is {number(values[0])}"
    if node.op == "reduce":
        return f"overflows in the sum of {names[0]}"
    return f"makes {node.name or 'a value'} {number(trace.numbers(position)[element].item())}"


def _text(trace: Trace, position: int, named: bool = True, depth: int = 0) -> str:
    """A value as the spec might say it, with what lies deep left out."""
    node = trace.nodes[position]
    if named and node.name:
        return node.name
    if isinstance(node.detail, float):
        return number(node.detail)
    if node.op == "x":
        return "x"
    if depth > 2:
        return "..."
    args = [_text(trace, arg, depth=depth + 1) for arg in node.args]
    if node.op in SIGNS:
        text = f" {SIGNS[node.op]} ".join(args)
        return f"({text})" if depth else text
    if node.op in ("given", "input", "encode", "decode", "codes", "field") and args:
        return args[0]
    function = getattr(node.detail, "statistic", node.op)
    return f"{function}({'...' if node.op == 'where' else ', '.join(args)})"
