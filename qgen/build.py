"""Writing generated packages: the built-ins', a user's into a folder, and a user's into the cache."""

import importlib.util
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType

from qgen.dsl import library
from qgen.dsl.lower import lower
from qgen.dsl.program import Lowered
from qgen.runtime import cache
from qgen.templates.render import STAMP, Unit, render, render_index

BUILT_INS = (Path(__file__).parent / "generated").resolve()

Files = dict[Path, str]
"""Text by path within an output folder."""

_importing = threading.Lock()


class BuildError(ValueError):
    pass


def built_in_files() -> Files:
    found = library.builtins()
    return _files(_units(found)) | {Path("__init__.py"): render_index(found.names, found.producer_names)}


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
        if (folder / path).exists() and not _is_generated(folder / path):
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
        shutil.rmtree(folder / path.parent / "__pycache__", ignore_errors=True)
        if not any((folder / path.parent).iterdir()):
            (folder / path.parent).rmdir()
    return changed


def _left_over(files: Files, folder: Path) -> list[Path]:
    """Only a folder with an index belongs to one build; several specs may share any other."""
    if Path("__init__.py") not in files:
        return []
    present = (path.relative_to(folder) for path in sorted(folder.glob("*/*")) if path.is_file())
    return [path for path in present if path not in files and _is_generated(folder / path)]


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None


def _is_generated(path: Path) -> bool:
    text = _read(path)
    return text is not None and (not text or STAMP.encode() in text[:80])


def build_and_import(lowered: Unit) -> ModuleType:
    """The package is named by its contents, so that an edited spec or a newer qgen never meets an old one."""
    files = render(lowered)
    name = f"qgen_scheme_{cache.digest(*files.values())[:24]}"
    with _importing:
        if name not in sys.modules:
            try:
                folder = _fill(cache.folder() / "schemes" / name, files)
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
    shutil.rmtree(folder / "__pycache__", ignore_errors=True)  # Python would trust damaged bytecode
    return folder.resolve()
