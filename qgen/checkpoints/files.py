"""Finding a model's files, here or on the hub, and reading its tensors singly. Nothing is unpickled."""

import json
import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open

Result = TypeVar("Result")

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_FILE_NAME = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|gguf|onnx)")


class CheckpointError(ValueError):
    pass


@dataclass(frozen=True)
class Weight:
    """A tensor that has not been read yet."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    """As safetensors spells it, such as "BF16"."""
    file: Path
    key: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self) -> torch.Tensor:
        with _opened(self.file) as tensors:
            tensor: torch.Tensor = tensors.get_tensor(self.key)
        return tensor


@dataclass(frozen=True)
class Source:
    """Where a model lies."""

    name: str
    files: dict[str, Path]
    """Those with its tensors, by their names in its folder."""
    folder: Path | None
    """None on the hub."""

    def find(self, name: str) -> Path | None:
        """Another of its files, if it has one of this name."""
        if self.folder is None:
            return _from_hub(self.name, lambda: _hub_file(self.name, name))
        path = self.folder / name
        if path.is_symlink() and not path.exists():
            raise CheckpointError(f"{path} is a link to {path.readlink()}, which is not there")
        return path if path.is_file() else None

    def settings(self, name: str) -> dict[str, Any]:
        """One of its JSON files, or nothing."""
        try:
            found = json.loads(path.read_bytes()) if (path := self.find(name)) else {}
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
            raise CheckpointError(f"{path} is not JSON ({error})") from None
        if not isinstance(found, dict):
            raise CheckpointError(f"{path} must hold a JSON object")
        return found

    def listing(self) -> list[str]:
        """Its files, those in subfolders too, by their paths within it."""
        if self.folder is not None:
            return sorted(
                p.relative_to(self.folder).as_posix() for p in self.folder.rglob("*") if not p.is_dir()
            )
        import huggingface_hub as hub

        return sorted(_from_hub(self.name, lambda: hub.list_repo_files(self.name)))


def locate(model: str | os.PathLike[str]) -> Source:
    """A file, a model's folder, or a name on the Hugging Face hub, which may end in that of a GGUF file."""
    model = os.fspath(model)
    path = Path(model).expanduser()
    if model and path.is_dir():
        return Source(model, _files_in(path), path)
    if model and path.exists():
        return Source(model, {name: path.parent / name for name in _with_its_parts(path.name)}, path.parent)
    if (named := re.fullmatch(r"([^/]+/[^/]+)/(.+\.gguf)", model)) and _HUB_NAME.fullmatch(named[1]):
        return Source(
            named[1], _from_hub(named[1], lambda: _hub_files(named[1], _with_its_parts(named[2]))), None
        )
    if _HUB_NAME.fullmatch(model) and not _FILE_NAME.fullmatch(model):
        return Source(model, _from_hub(model, lambda: _fetch(model)), None)
    raise CheckpointError(f"there is no file or folder {model!r}")


def weights_of(model: str | Source) -> list[Weight]:
    """The tensors of safetensors files. A name that a second file has too is prefixed with that file's."""
    found: dict[str, Weight] = {}
    for label, file in (model if isinstance(model, Source) else locate(model)).files.items():
        with _opened(file) as tensors:
            for key in tensors.keys():  # noqa: SIM118
                header, name = tensors.get_slice(key), f"{label}:{key}" if key in found else key
                found[name] = Weight(name, tuple(header.get_shape()), header.get_dtype(), file, key)
    return list(found.values())


def metadata_of(file: Path) -> dict[str, str]:
    with _opened(file) as tensors:
        return dict(tensors.metadata() or {})


def indexed(source: Source) -> list[str]:
    """The tensors that a sharded model's index promises."""
    is_sharded = SINGLE not in source.files and (
        source.folder is None or Path(source.name).expanduser().is_dir()
    )
    return list(source.settings(INDEX).get("weight_map", ())) if is_sharded else []


def _with_its_parts(name: str) -> list[str]:
    if not (match := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", name)):
        return [name]
    return [f"{match[1]}-{part:05}-of-{match[2]}.gguf" for part in range(1, max(1, int(match[2])) + 1)]


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    file.open("rb").close()  # safetensors' own errors name neither the file nor the true cause
    try:
        with safe_open(file, framework="pt") as tensors:
            yield tensors
    except (SafetensorError, OSError) as error:
        raise CheckpointError(
            f"{file} is not a whole safetensors file{_where_cut(file)} ({error})"
        ) from error


def _where_cut(file: Path) -> str:
    with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError), file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        room, header = file.stat().st_size - 8 - length, json.loads(stream.read(min(length, 100 << 20)))
        ends = ((entry["data_offsets"][1], name) for name, entry in header.items() if name != "__metadata__")
        return f": it is cut off within {min(each for each in ends if each[0] > room)[1]}"
    return ""


def _files_in(folder: Path) -> dict[str, Path]:
    if (folder / SINGLE).exists():
        names = [SINGLE]
    elif (folder / INDEX).exists():
        names = _shards(folder / INDEX)
    else:
        found = (path for kind in ("safetensors", "gguf") for path in folder.rglob(f"*.{kind}"))
        names = _outermost([path.relative_to(folder).as_posix() for path in found], folder)
    return {name: folder / name for name in names}


def _shards(index: Path) -> list[str]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        inside = all(not Path(name).is_absolute() and ".." not in Path(name).parts for name in names)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"{index} is not an index: it needs a weight_map from tensors to files"
        ) from error
    if not inside:
        raise CheckpointError(f"{index} names a file outside its folder")
    return names


def _outermost(names: list[str], model: object) -> list[str]:
    """Subfolders often hold copies of the model, so they count only where the top has no weights."""
    tensors, ggufs = ([name for name in names if name.endswith(kind)] for kind in (".safetensors", ".gguf"))
    if tensors:
        return sorted([name for name in tensors if "/" not in name] or tensors)
    if not ggufs:
        raise CheckpointError(f"{model} has no .safetensors or .gguf file, and qgen reads no other kind")
    if set(ggufs) - set(parts := _with_its_parts(ggufs[0])):
        raise CheckpointError(f"{model} has several GGUF models: name one, as in {model}/{min(ggufs)}")
    return parts


def _from_hub(model: str, get: Callable[[], Result]) -> Result:
    try:
        return get()
    except CheckpointError:
        raise
    except Exception as error:  # each version of the client has an HTTP library with errors of its own
        lines = [line for line in str(error).splitlines() if line.strip()]
        reason = " ".join(lines[:2]) or type(error).__name__
        raise CheckpointError(
            f"{model!r} is not a file or folder, and the hub did not give it: {reason}"
        ) from error


def _hub_file(model: str, name: str) -> Path | None:
    from huggingface_hub.errors import EntryNotFoundError

    with suppress(EntryNotFoundError):
        return _hub_files(model, [name])[name]
    return None


def _hub_files(model: str, names: list[str]) -> dict[str, Path]:
    import huggingface_hub as hub

    return {name: Path(hub.hf_hub_download(model, name)) for name in names}


def _fetch(model: str) -> dict[str, Path]:
    """The usual names come before a listing, so that a model in the hub's cache needs no network."""
    import huggingface_hub as hub

    if single := _hub_file(model, SINGLE):
        return {SINGLE: single}
    index = _hub_file(model, INDEX)
    return _hub_files(model, _shards(index) if index else _outermost(hub.list_repo_files(model), model))
