"""A conversion's Triton kernels as one file: the template, the generated functions, and each config."""

import ast
import inspect
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import triton.language as tl

from qgen.runtime.jit.triton_program import TritonProgram
from qgen.runtime.kernels.common.tiling import ceil_log2, divisor
from qgen.runtime.kernels.common.triton.constexpr import Config

TEMPLATE = {
    "common": "constexpr arguments arithmetic formats routing tile dense records reader codebook",
    "convert": "statistics given noise rotation kernel",
}


def text(programs: Sequence[TritonProgram]) -> str:
    imports: dict[str, None] = {}
    parts = [
        _body((Path(__file__).parents[2] / family / "triton" / f"{name}.py").read_text("utf-8"), imports, {})
        for family, names in TEMPLATE.items()
        for name in names.split()
    ]
    functions = [programs[0].constants[end] for end in ("INPUT", "QUANTIZE")]
    parts += [_generated(function, imports) for function in functions if function]
    parts += [inspect.getsource(helper).rstrip() for helper in (ceil_log2, divisor)]
    for number, program in enumerate(programs, 1):
        names = ", ".join(getattr(each, "__name__", "None") for each in functions)
        items = ", ".join(each.type for each in program.arguments["problem"].arrays)
        parts.append(
            f"CONFIG_{number} = {_literal(program.constants['CONFIG'])}\n\n\n"
            f"def launch_{number}(arrays, strides, matrices, rows, columns):\n"
            f'    """The arrays are {items}, with three strides each."""\n'
            f"    strides = tuple(Strides(*own, 0) for own in strides)\n"
            f"    tiles = -(-rows // CONFIG_{number}.rows), -(-columns // CONFIG_{number}.columns)\n"
            f"    divisors = (Divisor(*divisor(n)) for n in tiles)\n"
            f"    move_tile[(matrices * tiles[0] * tiles[1],)](\n"
            f"        Conversion(arrays, strides, rows, columns, *divisors, 0),\n"
            f"        {names}, CONFIG_{number},\n"
            f"        {', '.join(f'{name}={value}' for name, value in program.options.items())},\n"
            f"    )"
        )
    return "\n\n\n".join(["\n".join(imports), *parts]) + "\n"


def _generated(function: Any, imports: dict[str, None]) -> str:
    """The whole module of a generated function. A producer's configs must not take a scheme's names."""
    values = function.fn.__globals__
    text = _body(Path(values["__file__"]).read_text(encoding="utf-8"), imports, values)
    return text.replace("_CONFIG", "_PRODUCER_CONFIG") if "produce" in values else text


def _body(module: str, imports: dict[str, None], values: dict[str, object]) -> str:
    """A module's definitions. Its imports are collected and its configs spelled out, so it needs no qgen."""
    kept, lines = [], module.splitlines()
    for node in ast.parse(module).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            if not ast.unparse(node).startswith("from qgen."):
                imports[ast.unparse(node)] = None
        elif isinstance(node, ast.Assign):
            if isinstance(value := values.get(name := ast.unparse(node.targets[0])), Config):
                kept.append(f"{name} = {_literal(value)}")
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            kept.append(
                "\n".join(lines[min(n.lineno for n in (node, *node.decorator_list)) - 1 : node.end_lineno])
            )
    return "\n\n\n".join(kept)


def _literal(value: object, indent: str = "") -> str:
    if isinstance(value, Config):
        configs = vars(value.value).items()
        opening, items = (
            "Config(",
            [f"{k}={_literal(v, indent + '    ')}" for k, v in configs if k != "digest"],
        )
    elif isinstance(value, tuple):
        opening, items = "(", [_literal(item, indent + "    ") for item in value]
    elif isinstance(value, tl.dtype):
        return f"tl.{value.codegen_name()}"
    else:
        return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)
    line = opening + ", ".join(items) + ("," if opening == "(" and len(items) == 1 else "") + ")"
    if len(line) < 90 and "\n" not in line:
        return line
    return opening + "".join(f"\n{indent}    {item}," for item in items) + f"\n{indent})"
