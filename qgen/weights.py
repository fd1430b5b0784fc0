"""A model's tensors, read one at a time from safetensors files. Nothing is unpickled."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_FILE_NAME = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|gguf|onnx)")


class ModelError(ValueError):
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


def weights_of(model: str) -> list[Weight]:
    """The tensors of a safetensors file, of a model's folder, or of a model on the Hugging Face hub."""
    path = Path(model).expanduser()
    if model and path.exists():
        files = _files_in(path) if path.is_dir() else {path.name: path}
    elif _HUB_NAME.fullmatch(model) and not _FILE_NAME.fullmatch(model):
        files = _download(model)
    else:
        raise ModelError(f"there is no file or folder {model!r}")
    found: dict[str, Weight] = {}
    for label, file in files.items():
        with _opened(file) as tensors:
            for key in tensors.keys():  # noqa: SIM118
                header, name = tensors.get_slice(key), f"{label}:{key}" if key in found else key
                found[name] = Weight(name, tuple(header.get_shape()), header.get_dtype(), file, key)
    return list(found.values())


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    file.open("rb").close()  # safetensors' own errors name neither the file nor the true cause
    try:
        with safe_open(file, framework="pt") as tensors:
            yield tensors
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{file} is not a whole safetensors file ({error})") from error


def _files_in(folder: Path) -> dict[str, Path]:
    if (folder / SINGLE).exists():
        names = [SINGLE]
    elif (folder / INDEX).exists():
        names = _shards(folder / INDEX)
    else:
        names = _outermost([p.relative_to(folder).as_posix() for p in folder.rglob("*.safetensors")], folder)
    return {name: folder / name for name in names}


def _shards(index: Path) -> list[str]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        inside = all(not Path(name).is_absolute() and ".." not in Path(name).parts for name in names)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{index} is not an index: it needs a weight_map from tensors to files") from error
    if not inside:
        raise ModelError(f"{index} names a file outside its folder")
    return names


def _outermost(names: list[str], model: object) -> list[str]:
    """Subfolders often hold copies of the model, so they count only where the top has no weights."""
    if not names:
        raise ModelError(f"{model} has no .safetensors file, and qgen reads no other kind")
    return sorted([name for name in names if "/" not in name] or names)


def _download(model: str) -> dict[str, Path]:
    try:
        return _fetch(model)
    except ModelError:
        raise
    except Exception as error:  # each version of the client has an HTTP library with errors of its own
        lines = [line for line in str(error).splitlines() if line.strip()]
        reason = " ".join(lines[:2]) or type(error).__name__
        raise ModelError(
            f"{model!r} is not a file or folder, and the hub did not give it: {reason}"
        ) from error


def _fetch(model: str) -> dict[str, Path]:
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError

    def file(name: str) -> Path:
        return Path(hub.hf_hub_download(model, name))

    # The usual names come before a listing, so that a model in the hub's cache needs no network.
    try:
        return {SINGLE: file(SINGLE)}
    except EntryNotFoundError:
        try:
            names = _shards(file(INDEX))
        except EntryNotFoundError:
            names = _outermost([n for n in hub.list_repo_files(model) if n.endswith(".safetensors")], model)
    return {name: file(name) for name in names}
