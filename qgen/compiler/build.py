"""Writing generated packages: the built-ins', a user's into a folder, and a user's into the cache."""

import contextlib
import importlib.util
import os
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType

from qgen.dsl import library
from qgen.dsl.ir.program import Lowered
from qgen.dsl.lower.scheme import lower
from qgen.runtime.core.scheme import Scheme
from qgen.runtime.jit import cache, eviction
from qgen.templates.render import STAMP, Unit, render, render_index

BUILT_INS = (Path(__file__).parents[1] / "generated").resolve()
INDEX = Path("__init__.py")

Files = dict[Path, str]
"""Text by path within an output folder."""

_importing = threading.Lock()


class BuildError(ValueError):
    pass


def built_in_files() -> Files:
    found = library.builtins()
    return _files(_units(found)) | {INDEX: render_index(found.names, found.producer_names)}


def spec_files(specs: Iterable[str | os.PathLike[str]]) -> Files:
    units: dict[str, tuple[str, Unit]] = {}
    for spec in specs:
        for lowered in _units(library.load(spec)):
            earlier, other = units.setdefault(lowered.name, (str(spec), lowered))
            if other != lowered:
                kind = "scheme" if isinstance(lowered, Lowered) else "producer"
                raise BuildError(f"{earlier} and {spec} both declare a {kind} named {lowered.name}")
    return _files(lowered for _, lowered in units.values())


def _units(found: library.Library) -> list[Unit]:
    return [*(lower(found.scheme(name)) for name in found.names), *map(found.producer, found.producer_names)]


def _files(units: Iterable[Unit]) -> Files:
    return {Path(lowered.name, name): text for lowered in units for name, text in render(lowered).items()}


def stale(files: Files, folder: Path) -> list[Path]:
    """The files that a build would write or remove."""
    differing = [path for path, text in files.items() if _read(folder / path) != text.encode()]
    return differing + _left_over(files, folder)


def write(files: Files, folder: Path) -> list[Path]:
    """Bring `folder` up to date, and return what changed. If a file cannot be written, none is replaced."""
    changed = stale(files, folder)
    for path in changed:
        if os.path.lexists(folder / path) and not _is_generated(folder / path):
            raise BuildError(f"{folder / path} was not made by qgen build: move it, or choose another --out")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".build") as scratch:
        drafts = {path: Path(scratch, str(n)) for n, path in enumerate(changed) if path in files}
        for path, draft in drafts.items():
            draft.write_bytes(files[path].encode())
            (folder / path).parent.mkdir(exist_ok=True)
        for path, draft in drafts.items():
            draft.replace(folder / path)
    for path in set(changed) - set(files):
        (folder / path).unlink()
        bytecode = folder / path.parent / "__pycache__"
        for compiled in bytecode.glob(f"{path.stem}.*.pyc"):
            compiled.unlink()
        for emptied in (bytecode, bytecode.parent):
            with contextlib.suppress(OSError):
                emptied.rmdir()
    return changed


def _left_over(files: Files, folder: Path) -> list[Path]:
    """Those of former built-ins that the folder's index lists. Other builds may share the folder."""
    if INDEX not in files or not _is_generated(folder / INDEX):
        return []
    listed = re.findall(r'^ +"(\w+)",$', (folder / INDEX).read_text("utf-8", "replace"), re.MULTILINE)
    names = sorted({path.name for path in files})
    paths = (Path(each, name) for each in listed if not (folder / each).is_symlink() for name in names)
    return [path for path in paths if path not in files and _is_generated(folder / path)]


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None


def _is_generated(path: Path) -> bool:
    stamps = tuple(f"{comment} {STAMP}".encode() for comment in ("#", "//"))
    return not path.is_symlink() and (_read(path) or b"").startswith(stamps)


def build_scheme(lowered: Lowered) -> Scheme:
    return build_and_import(lowered).SCHEME


def build_and_import(lowered: Unit) -> ModuleType:
    """The package is named by its contents, so that an edited spec or a newer qgen never meets an old one."""
    files = render(lowered)
    name = f"qgen_scheme_{cache.digest(*files.values())[:24]}"
    with _importing:
        if name not in sys.modules:
            try:
                eviction.hold(folder := cache.folder() / "schemes" / name)
                folder = _fill(folder, files)
            except OSError:
                folder = _fill(cache.scratch() / name, files)
            spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
            assert spec is not None and spec.loader is not None
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            sys.modules[name] = module
    return sys.modules[name]


def _fill(folder: Path, files: Mapping[str, str]) -> Path:
    for name, text in files.items():
        if _read(folder / name) != text.encode():
            cache.write_atomically(folder / name, text.encode())
            cache.grew(len(text))
    shutil.rmtree(folder / "__pycache__", ignore_errors=True)  # Python would trust damaged bytecode
    return folder.resolve()
