"""Short ways to make a scheme, and a slow interpreter that runs its programs on one row."""

from collections.abc import Sequence

import pytest

from qgen.dsl import fold
from qgen.dsl.errors import SpecError
from qgen.dsl.formats import f32
from qgen.dsl.library import builtins, loads
from qgen.dsl.lower import lower
from qgen.dsl.model import Scheme
from qgen.dsl.program import Branch, Program

Row = list[float]


def spec(body: str, dtype: str = "int8", granularity: str = "group(4)") -> str:
    """A scheme called `s`, with `body` from line 3 on."""
    return f"scheme s {{\ndtype = {dtype}; granularity = {granularity}\n{body}\n}}\n"


def model(text: str, reference: str = "s", yaml: bool = False) -> Scheme:
    return loads(text, yaml=yaml).scheme(reference)


def branch(text: str, reference: str = "s", yaml: bool = False) -> Branch:
    return lower(model(text, reference, yaml)).branches[0]


def builtin(reference: str) -> Branch:
    return lower(builtins().scheme(reference)).branches[0]


def refusal(text: str, yaml: bool = False) -> SpecError:
    with pytest.raises(SpecError) as caught:
        loads(text, "my.yaml" if yaml else "my.qg", yaml)
    return caught.value


def ops(program: Program) -> list[str]:
    return [node.op for node in program.nodes]


def quantize(scheme: Branch, x: Sequence[float], **given: float) -> dict[str, Row]:
    """The values of the codes and of each field, repeated for every element that shares them."""
    results = _run(scheme.quantize, len(x), {"x": [f32(value) for value in x]}, given)
    return dict(zip(["codes", *(field.name for field in scheme.fields)], results, strict=True))


def dequantize(scheme: Branch, stored: dict[str, Row]) -> Row:
    return _run(scheme.dequantize, len(stored["codes"]), stored, {})[0]


def read_back(scheme: Branch, x: Sequence[float], **given: float) -> Row:
    return dequantize(scheme, quantize(scheme, x, **given))


def _run(program: Program, width: int, sources: dict[str, Row], given: dict[str, float]) -> list[Row]:
    """Bits are held as the numbers that they mean."""
    rows: list[Row] = []
    for node in program.nodes:
        args = [rows[arg] for arg in node.args]
        match node.op:
            case "const":
                row = [node.detail] * width
            case "x" | "codes" | "field":
                row = sources[node.detail or node.op]
            case "input" | "given":
                row = [f32(given[node.detail])] * width if node.detail in given else args[0]
            case "encode" | "round":
                row = [fold.rounded(value, node.detail) for value in args[0]]
            case "decode" | "round_input":
                row = args[0]
            case "where":
                row = [a if truth else b for truth, a, b in zip(*args, strict=True)]
            case "reduce":
                size, step = node.level.columns or width, node.detail.over.columns or width
                cells = [args[0][start : start + size] for start in range(0, width, size)]
                row = [value for c in cells for value in [_reduce(node.detail.statistic, c[::step])] * len(c)]
            case op:
                row = [fold.apply(op, *values) for values in zip(*args, strict=True)]
        rows.append(row)
    return [rows[result] for result in program.results]


def _reduce(statistic: str, values: Row) -> float:
    if statistic == "peak":
        return max(values, key=abs)
    op = {"sum": "add", "amax": "max"}.get(statistic, statistic)
    values = [abs(value) for value in values] if statistic == "amax" else values
    while len(values) > 1:
        pairs = [values[start : start + 2] for start in range(0, len(values), 2)]
        values = [fold.apply(op, *pair) if len(pair) == 2 else pair[0] for pair in pairs]
    return values[0]
