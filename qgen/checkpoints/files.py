"""Finding a model's files, here or on the hub. Nothing is unpickled."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qgen.checkpoints import hub
from qgen.checkpoints.errors import CheckpointError
from qgen.checkpoints.stored import Weight, weights_in

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_FILE_NAME = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|gguf|onnx)")
_SHARD = re.compile(r"(.*?)(\d+)([-_]of[-_](\d+)(?:\.\w+)?\.safetensors)")


@dataclass(frozen=True)
class Source:
    """Where a model lies."""

    name: str
    files: dict[str, Path]
    """Those with its tensors, by their names in its folder."""
    folder: Path | None
    """None on the hub."""
    index: Path | None = None
    """The index that named those files, if one did."""

    def find(self, name: str) -> Path | None:
        """Another of its files, if it has one of this name. A broken link or a hub's failure is an error."""
        if self.folder is None:
            return hub.find(self.name, name, self._snapshot)
        return _file(self.folder / name)

    def settings(self, name: str) -> dict[str, Any]:
        """One of its JSON files, or nothing."""
        return read_json(path) if (path := self.find(name)) else {}

    def listing(self) -> list[str]:
        """Its files, those in subfolders too, by their paths within it. Hidden subfolders are left out."""
        return hub.listing(self.name, self._snapshot) if self.folder is None else sorted(_walk(self.folder))

    @property
    def _snapshot(self) -> Path:
        name, file = next(iter(self.files.items()))
        return file.parents[name.count("/")]


def locate(model: str | os.PathLike[str]) -> Source:
    """A file, a model's folder, or a name on the Hugging Face hub, which may end in that of a GGUF file."""
    model = os.fspath(model)
    path = Path(model).expanduser()
    if model and path.is_dir():
        return _in_folder(model, path)
    if model and (_file(path) or path.exists()):
        _check_not_a_shard(path)
        return Source(model, {name: path.parent / name for name in _with_its_parts(path.name)}, path.parent)
    if (named := re.fullmatch(r"([^/]+/[^/]+)/(.+\.gguf)", model)) and _HUB_NAME.fullmatch(named[1]):
        return _downloaded(named[1], _with_its_parts(named[2]))
    if _HUB_NAME.fullmatch(model) and not _FILE_NAME.fullmatch(model):
        return _on_hub(model)
    raise CheckpointError(f"there is no file or folder {model!r}")


def weights_of(source: Source) -> dict[str, Weight]:
    """The tensors of safetensors files. A name that a second file has too is prefixed with that file's."""
    found: dict[str, Weight] = {}
    for label, file in source.files.items():
        for weight in weights_in(file):
            name = f"{label}:{weight.key}" if weight.key in found else weight.key
            found[name] = replace(weight, name=name)
    for name in _weight_map(source.index) if source.index else ():
        if name not in found:
            raise CheckpointError(f"{name} is in the index of {source.name}, but in none of its files")
    return found


def _file(path: Path) -> Path | None:
    if path.is_symlink() and not path.exists():
        raise CheckpointError(f"{path} is a link to {path.readlink()}, which is not there")
    return path if path.is_file() else None


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not JSON ({error})") from None
    if not isinstance(found, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return found


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Links to folders are followed, unless they lead back up."""
    above = (*above, folder.resolve())
    for path in folder.iterdir():
        if not path.is_dir():
            yield path.name
        elif not re.match(r"\.|lost\+found$", path.name) and not any(
            each.is_relative_to(path.resolve()) for each in above
        ):
            yield from (f"{path.name}/{name}" for name in _walk(path, above))


def _in_folder(model: str, folder: Path) -> Source:
    single, index = _file(folder / SINGLE), _file(folder / INDEX)
    names = _shards(index) if index else []
    if single and SINGLE not in names:  # the index is left from an earlier save
        names, index = [SINGLE], None
    names = names or _outermost(sorted(_walk(folder)), folder)
    return Source(model, {name: folder / name for name in names}, folder, index)


def _on_hub(model: str) -> Source:
    """The usual names come before a listing, so that a model in the hub's cache needs no network."""
    index = hub.find(model, INDEX) if hub.cached(model, INDEX) and not hub.cached(model, SINGLE) else None
    if not index and (single := hub.find(model, SINGLE)):
        return Source(model, {SINGLE: single}, None)
    index = index or hub.find(model, INDEX)
    return _downloaded(model, _shards(index) if index else _outermost(hub.listing(model), model), index)


def _downloaded(model: str, names: list[str], index: Path | None = None) -> Source:
    return Source(model, {name: hub.download(model, name) for name in names}, None, index)


def _weight_map(index: Path) -> dict[str, str]:
    try:
        found = read_json(index).get("weight_map")
    except CheckpointError:
        found = None
    if not found or not isinstance(found, dict) or not all(isinstance(each, str) for each in found.values()):
        raise CheckpointError(f"{index} is not an index: it needs a weight_map from tensors to files")
    return found


def _shards(index: Path) -> list[str]:
    names = sorted(set(_weight_map(index).values()))
    if any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
        raise CheckpointError(f"{index} names a file outside its folder")
    return names


def _check_not_a_shard(path: Path) -> None:
    numbered = _SHARD.fullmatch(path.name)
    indexed = (_shards(index) for index in path.parent.glob("*.safetensors.index.json") if index.is_file())
    if (numbered and int(numbered[4]) > 1) or any(path.name in each and len(each) > 1 for each in indexed):
        raise CheckpointError(f"{path} is only one shard of a model: name the folder that has them all")


def _check_all_shards(names: list[str], model: object) -> None:
    """Without an index, their names say how many there are. Some count from 0."""
    present = set(names)
    for match in {(m[1], m[3]): m for m in map(_SHARD.fullmatch, sorted(names, reverse=True)) if m}.values():
        first = min(int(match[2]), 1)
        width = len(match[2]) if match[2].startswith("0") else 1
        for number in range(first, first + int(match[4])):
            if (name := f"{match[1]}{number:0{width}}{match[3]}") not in present:
                raise CheckpointError(f"the shard {name} is missing from {model}")


def _with_its_parts(name: str) -> list[str]:
    if not (match := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", name)):
        return [name]
    return [f"{match[1]}-{part:05}-of-{match[2]}.gguf" for part in range(1, max(1, int(match[2])) + 1)]


def _outermost(names: list[str], model: object) -> list[str]:
    """Subfolders often hold copies of the model, so they count only where the top has no weights."""
    tensors, ggufs = ([name for name in names if name.endswith(kind)] for kind in (".safetensors", ".gguf"))
    if tensors:
        _check_all_shards(tensors := sorted([name for name in tensors if "/" not in name] or tensors), model)
        return tensors
    if not ggufs:
        raise CheckpointError(f"{model} has no .safetensors or .gguf file, and qgen reads no other kind")
    if set(ggufs) - set(parts := _with_its_parts(ggufs[0])):
        raise CheckpointError(f"{model} has several GGUF models: name one, as in {model}/{min(ggufs)}")
    return parts
