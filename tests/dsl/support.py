"""Short ways to make a scheme, and a slow interpreter that runs its programs on one row."""

from collections.abc import Sequence

import pytest

from qgen.dsl.errors import SpecError
from qgen.dsl.ir.formats import f32
from qgen.dsl.ir.model import Scheme
from qgen.dsl.ir.program import Branch, Program
from qgen.dsl.library import builtins, loads
from qgen.dsl.lower.scheme import lower
from qgen.dsl.passes import fold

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


RULE = "scale_rule = absmax\n"


EVERYTHING = """
format fp5  = float(exponent=2, mantissa=2, specials=none)
format lut5 = table(-4, -3, -2, -1.5, -1, -0.5, -1 / 3, -0.1, -0.0, 0.1, 1 / 3, 0.5, 1, 1.5, 2, 3, 4)

rule floored(v, least = 1e-10) = max(v, least)
rule nested {
    store outer: f16 per group(64) = floored(amax) / 16
    store scale: uint4 = ceil(amax / qmax / outer)
}

scheme base(size = 16, level) {
    granularity = group(size)
    input bias: f32 per level = 0
}

scheme s(gain = 2) extends base(size=32, level=row) {
    "Größe: a \\"quoted\\" word"    # a comment
    choose kind in (fp5, lut5) by sum(abs(error))
    dtype = kind
    scale_rule = nested
    let step = scale * outer
    let shifted = (x - bias) * gain
    store picked: uint4 = kind
    encode = shifted / step
    decode = code * step / gain
    record per group(64) = outer, scale, picked,
        codes(bits=0..3, order=halves(32)), pad(1), codes(bits=4, at=296 + i)
    on gfx942, gfx950 { let step = scale * outer * 2 }
}
"""
EVERYTHING_IN_YAML = """
formats:
  fp5: float(exponent=2, mantissa=2, specials=none)
  lut5: [-4, -3, -2, -1.5, -1, -0.5, -1 / 3, -0.1, -0.0, 0.1, 1 / 3, 0.5, 1, 1.5, 2, 3, 4]
rules:
  floored(v, least = 1e-10): max(v, least)
  nested:
    store:
      outer: {format: f16, per: group(64), value: floored(amax) / 16}
      scale: uint4 = ceil(amax / qmax / outer)
schemes:
  base:
    parameters: {size: 16, level: }
    granularity: group(size)
    input:
      bias: {per: level, default: 0}
s:
  description: 'Größe: a "quoted" word'
  parameters: {gain: 2.0}
  extends: base(size=32, level=per_token)
  dtype: kind
  let:
    shifted: (x - bias) * gain
    step: scale * outer
  choose:
    kind: {in: [fp5, lut5], by: sum(abs(error))}
  scale_rule: nested
  store: {picked: uint4 = kind}
  encode: shifted / step
  decode: |
    code * step  # a comment
      / gain
  record:
    per: group(64)
    items:
      - outer, scale, picked
      - codes(bits=0..3, order=halves(32))
      - pad(1)
      - codes(bits=4, at=296 + i)
  on:
    gfx950, gfx942:
      let: {step: scale * outer * 2}
"""
SHORT_IN_YAML = "s:\n  granularity: group(64)\n  dtype: e4m3fn\n  fp8_max: 448.0\n  scale_rule: absmax\n"
