"""Telling what qgen wrote, which alone it may overwrite."""

import filecmp
import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from qgen.checkpoints import files
from qgen.checkpoints.errors import CheckpointError
from qgen.checkpoints.formats import native
from qgen.checkpoints.stored import metadata_of

MANIFEST = ".qgen-files.json"
HASHED_BYTES = 1 << 24
OWN_SETTINGS = {
    "quant_method", "version", "format", "quantization_status", "config_groups", "ignore", "kv_cache_scheme",
}  # fmt: skip
"""The keys of a compressed-tensors config from qgen. The library itself always writes more."""


def write_manifest(folder: Path) -> None:
    listed = {name: _fingerprint(folder / name) for name in _contents(folder)}
    (folder / MANIFEST).write_text(json.dumps(listed, indent=2) + "\n", encoding="utf-8")


def check_free(path: Path, overwrite: bool, copies: Mapping[str, Path] | None = None) -> None:
    """`copies` are the files that will be copied there, so that their equals are no loss."""
    if not os.path.lexists(path) or (path.is_dir() and not any(path.iterdir())):
        return
    if not overwrite:
        raise FileExistsError(f"{path} exists: choose another place, or ask to overwrite it")
    if not path.is_dir():
        if not _is_native(path):
            raise FileExistsError(f"{path} is a file that qgen did not write, so it is never overwritten")
        return
    if not (own := _written(path)):
        raise FileExistsError(
            f"{path} is a folder with no checkpoint in it that qgen wrote, so it is never overwritten"
        )
    for name in _contents(path):
        copy = (copies or {}).get(name)
        if name not in own and not (
            copy and (path / name).is_file() and filecmp.cmp(copy, path / name, False)
        ):
            raise FileExistsError(
                f"{path / name} is not as qgen wrote it, so {path} is not overwritten: "
                "move that file away, or choose another place"
            )


def _contents(folder: Path) -> list[str]:
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in found)


def _fingerprint(file: Path) -> str:
    """Its size and a hash of its start, which is all of any file that people edit."""
    with file.open("rb") as stream:
        return f"{file.stat().st_size}:{hashlib.sha256(stream.read(HASHED_BYTES)).hexdigest()}"


def _json(file: Path) -> dict[str, Any]:
    with suppress(OSError, CheckpointError):
        return files.read_json(file)
    return {}


def _is_native(file: Path) -> bool:
    with suppress(OSError, CheckpointError):
        return file.is_file() and native.KEY in metadata_of(file)
    return False


def _written(folder: Path) -> set[str]:
    """The files that qgen wrote there, and that have not changed."""
    present = {name for name in _contents(folder) if (folder / name).is_file()}
    if listed := _json(folder / MANIFEST):
        return {
            MANIFEST,
            *(name for name in present & listed.keys() if listed[name] == _fingerprint(folder / name)),
        }
    settings = _json(folder / "config.json").get("quantization_config")
    if not isinstance(settings, dict):
        return set()
    is_native = settings.get("quant_method") == native.KEY
    if not is_native and settings.keys() - {"source_dtype"} != OWN_SETTINGS:
        return set()
    places = _json(folder / files.INDEX).get("weight_map")
    shards = {files.INDEX, *map(str, places.values())} if isinstance(places, dict) else {files.SINGLE}
    return {"config.json"} | {
        name for name in present & shards if name == files.INDEX or _is_native(folder / name) == is_native
    }
