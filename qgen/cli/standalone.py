"""A scheme's PyTorch reference as one file, with the parts of qgen that it uses copied in."""

import ast
import importlib.util
import re
from pathlib import Path

from qgen.runtime.scheme import Scheme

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
    imports = "\n".join(sorted(bundle.imports, key=lambda line: (line.startswith("from"), line)))
    return "\n\n\n".join([f"{HEADING}\n\n{imports}", *bundle.parts]) + "\n"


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
    """Definitions in one namespace, each after those that it uses."""

    def __init__(self) -> None:
        self.imports: set[str] = set()
        self.parts: list[str] = []
        self._seen: set[tuple[Path, str]] = set()

    def add(self, module: _Module, name: str) -> None:
        if (module.path, name) in self._seen or name not in module.definitions:
            return
        self._seen.add((module.path, name))
        node = module.definitions[name]
        if source := _qgen_source(node):
            self.add(_load(source), name)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            self.imports.add(ast.unparse(node))
        else:
            self._define(module, node)

    def _define(self, module: _Module, node: ast.stmt) -> None:
        text = module.text(node)
        for inner in ast.walk(node):
            if isinstance(inner, ast.Name):
                self.add(module, inner.id)
            elif isinstance(inner, ast.Attribute) and isinstance(inner.value, ast.Name):
                owner = inner.value.id
                package = _qgen_source(module.definitions.get(owner))
                if package and _load(package).path.name == "__init__.py":  # `owner` is one of its modules
                    self.add(_load(f"{package}.{owner}"), inner.attr)
                    text = re.sub(rf"\b{owner}\.(?={inner.attr}\b)", "", text)
        self.parts.append(text)


def _qgen_source(node: ast.stmt | None) -> str | None:
    return node.module if isinstance(node, ast.ImportFrom) and str(node.module).startswith("qgen.") else None


def _load(name: str) -> _Module:
    spec = importlib.util.find_spec(name)
    assert spec is not None and spec.origin is not None
    return _Module(Path(spec.origin))
