"""A scheme's PyTorch reference as one file, with the parts of qgen that it uses copied in."""

import ast
import functools
import importlib
import inspect
import re
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

from qgen.runtime.core.scheme import Scheme

HEADING = '''"""A quantization scheme in plain PyTorch, written by `qgen show --target torch`.

    grid = Grid(x.shape, x.device)  # x is fp32, of shape [matrices, rows, columns]
    codes, *fields = quantize(grid, x)  # the bits of each, unpacked, in int32
    y = dequantize(grid, codes, *fields)

A function whose name ends in an architecture is that architecture's branch.
"""'''


def reference(scheme: Scheme) -> str:
    bundle = _Bundle()
    module = _Module(scheme.folder / "reference.py")
    for name, node in module.definitions.items():
        if isinstance(node, ast.FunctionDef):
            bundle.add(module, name)
    froms = (f"from {source} import {', '.join(sorted(names))}" for source, names in bundle.names.items())
    imports = "\n".join([*sorted(bundle.imports), *sorted(froms)])
    return "\n\n\n".join([f"{HEADING}\n\n{imports}", *bundle.parts()]) + "\n"


class _Module:
    def __init__(self, path: Path) -> None:
        text = path.read_text(encoding="utf-8")
        self.path, self.lines = path, text.split("\n")
        self.definitions: dict[str, ast.stmt] = {}
        for node in ast.parse(text).body:
            match node:
                case ast.Import(aliases) | ast.ImportFrom(_, aliases):
                    self.definitions |= {alias.asname or alias.name: node for alias in aliases}
                case ast.FunctionDef(name) | ast.ClassDef(name):
                    self.definitions[name] = node
                case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                    self.definitions[name] = node

    def text(self, node: ast.stmt) -> str:
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        return "\n".join(self.lines[first - 1 : node.end_lineno])


class _Bundle:
    """Definitions of several modules, in one namespace."""

    def __init__(self) -> None:
        self.imports: set[str] = set()
        self.names: dict[str, set[str]] = {}
        """What is imported from each module."""
        self._texts: dict[Path, dict[int, str]] = defaultdict(dict)
        self._order: TopologicalSorter[Path] = TopologicalSorter()
        self._seen: set[tuple[Path, str]] = set()

    def parts(self) -> list[str]:
        """In the order that Python would run them, as the definitions of a module may refer to each other."""
        return [text for path in self._order.static_order() for _, text in sorted(self._texts[path].items())]

    def add(self, module: _Module, name: str) -> None:
        if (module.path, name) in self._seen or name not in module.definitions:
            return
        self._seen.add((module.path, name))
        node = module.definitions[name]
        if _qgen_module(module, name):
            return
        if source := _qgen_source(node):
            self._borrow(module, source, name)
        elif isinstance(node, ast.ImportFrom):
            self.names.setdefault(str(node.module), set()).update(map(ast.unparse, node.names))
        elif isinstance(node, ast.Import):
            self.imports.add(ast.unparse(node))
        else:
            self._define(module, node)

    def _borrow(self, module: _Module, source: str, name: str) -> None:
        lender = _load(source)
        self._order.add(module.path, lender.path)
        self.add(lender, name)

    def _define(self, module: _Module, node: ast.stmt) -> None:
        text = module.text(node)
        for inner in ast.walk(node):
            if isinstance(inner, ast.Name):
                self.add(module, inner.id)
            elif isinstance(inner, ast.Attribute) and isinstance(inner.value, ast.Name):
                owner = inner.value.id
                if lender := _qgen_module(module, owner):
                    self._borrow(module, lender, inner.attr)
                    text = re.sub(rf"\b{owner}\.(?={inner.attr}\b)", "", text)
        self._order.add(module.path)
        self._texts[module.path][node.lineno] = text


def _qgen_module(module: _Module, name: str) -> str | None:
    """The module of qgen that a name stands for, if it is one."""
    if not (source := _qgen_source(module.definitions.get(name))):
        return None
    value = getattr(importlib.import_module(source), name)
    return value.__name__ if inspect.ismodule(value) else None


def _qgen_source(node: ast.stmt | None) -> str | None:
    return node.module if isinstance(node, ast.ImportFrom) and str(node.module).startswith("qgen.") else None


@functools.cache
def _load(name: str) -> _Module:
    return _Module(Path(inspect.getfile(importlib.import_module(name))))
