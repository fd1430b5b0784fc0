"""A job's Triton kernels as one file: the skeleton, the generated functions, and each plan."""

import ast
import inspect
import math
from importlib import resources
from pathlib import Path
from typing import Any

import triton.language as tl

from qgen.runtime.devices import capability
from qgen.runtime.job import Job, Produced
from qgen.runtime.schedule import Schedule
from qgen.runtime.tiling import ceil_log2, divisor
from qgen.runtime.triton import compiler, shapes
from qgen.runtime.triton.device.static import Static
from qgen.runtime.triton.plan import plan

SKELETON = (
    "static",
    "arithmetic",
    "formats",
    "routing",
    "tile",
    "statistics",
    "dense",
    "given",
    "records",
    "kernel",
)


def text(job: Job, planned: Schedule) -> str:
    folder, arch = resources.files("qgen.runtime.triton.device"), str(job.arch)
    imports: dict[str, None] = {}
    parts = [_body((folder / f"{name}.py").read_text(encoding="utf-8"), imports, {}) for name in SKELETON]
    if isinstance(job.source, Produced):
        parts.append(_generated(job.source.producer.function("triton_kernels"), imports))
    parts += [
        _generated(variant.function("triton_kernels", "dequantize"), imports) for variant in job.variants
    ]
    parts += [inspect.getsource(helper).rstrip() for helper in (ceil_log2, divisor)]
    for number, each in enumerate(planned.passes, 1):
        kernel, overlap = each.kernel, capability(arch) >= 90
        generated = compiler.constants((kernel,), arch, overlap)
        functions = ", ".join(getattr(generated[end], "__name__", "None") for end in ("SOURCE", "QUANTIZE"))
        options = compiler.options_for(
            kernel, shapes.threads(job, kernel.tiling, kernel.gathers), arch, overlap
        )
        parts.append(
            f"PLAN_{number} = {_literal(plan(kernel, arch, overlap))}\n\n\n"
            f"def launch_{number}(operands, strides, matrices, rows, columns):\n"
            f'    """Operands are integers of {list(kernel.operands)} bytes, with three strides each."""\n'
            f"    strides = tuple((*own, 0) for own in strides)\n"
            f"    tiles = -(-rows // PLAN_{number}.rows), -(-columns // PLAN_{number}.columns)\n"
            f"    move_tile[(matrices * tiles[0] * tiles[1],)](\n"
            f"        (operands, strides, rows, columns, *map(divisor, tiles), 0),\n"
            f"        {functions}, PLAN_{number},\n"
            f"        {', '.join(f'{name}={value}' for name, value in options.items())},\n"
            f"    )"
        )
    return "\n\n\n".join(["\n".join(imports), *parts]) + "\n"


def _generated(function: Any, imports: dict[str, None]) -> str:
    """The whole module of a generated function. A producer's facts must not take a scheme's names."""
    values = function.fn.__globals__
    text = _body(Path(values["__file__"]).read_text(encoding="utf-8"), imports, values)
    return text.replace("_FACTS", "_PRODUCER_FACTS") if "produce" in values else text


def _body(module: str, imports: dict[str, None], values: dict[str, object]) -> str:
    """A module's definitions. Its imports are collected and its facts spelled out, so it needs no qgen."""
    kept, lines = [], module.splitlines()
    for node in ast.parse(module).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            if not ast.unparse(node).startswith("from qgen."):
                imports[ast.unparse(node)] = None
        elif isinstance(node, ast.Assign):
            if isinstance(value := values.get(name := ast.unparse(node.targets[0])), Static):
                kept.append(f"{name} = {_literal(value)}")
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            kept.append(
                "\n".join(lines[min(n.lineno for n in (node, *node.decorator_list)) - 1 : node.end_lineno])
            )
    return "\n\n\n".join(kept)


def _literal(value: object, indent: str = "") -> str:
    if isinstance(value, Static):
        facts = vars(value.value).items()
        opening, items = "Static(", [f"{k}={_literal(v, indent + '    ')}" for k, v in facts if k != "digest"]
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
