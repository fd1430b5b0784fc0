"""The files of a model other than its weights and config, such as its tokenizer's."""

import json
import re
from pathlib import Path, PurePosixPath

from qgen.checkpoints.errors import CheckpointError
from qgen.checkpoints.files import Source
from qgen.checkpoints.ownership import MANIFEST
from qgen.checkpoints.read import OWN_CONFIGS

MOST_BYTES = 256 * 10**6
WEIGHTS = re.compile(
    r".*\.(safetensors|gguf|onnx|onnx[._]data|tflite|mlmodel|nemo|ckpt)"
    r"|(.*[._-])?(model|consolidated|weights?|optimizer)([._-].*)?\.(bin|pt|pth|h5|msgpack|ot|npz)"
    r"|.*\.(safetensors|bin|h5|msgpack)\.index(\..*)?\.json"
)


def find(source: Source, dest: Path) -> tuple[dict[str, Path], list[str]]:
    """Those to copy, by their paths within the model, and the names of those that are too large.

    Hidden files, other copies of the weights and the subfolders that hold such copies are no companions.
    """
    listed = [PurePosixPath(name) for name in source.listing()]
    modules = _modules(source)
    holders = {path.parent for path in listed if path.name == MANIFEST or WEIGHTS.fullmatch(path.name)}
    configured = {path.parent for path in listed if path.name == "config.json"}
    own = {PurePosixPath(name).parent for name in source.files}
    other_models = (holders & configured) - modules - own - {PurePosixPath()}
    found, large = {}, []
    for path in listed:
        name = str(path)
        if (
            name in ("config.json", *OWN_CONFIGS, *source.files)
            or any(part.startswith(".") or part == "__pycache__" for part in path.parts)
            or (WEIGHTS.fullmatch(path.name) and path.parent not in modules)
            or other_models.intersection(path.parents)
            or (source.folder and (source.folder.resolve() / path).is_relative_to(dest))
        ):
            continue
        if (file := source.find(name)) is None:
            raise CheckpointError(f"{name} of {source.name} is listed, but is no file that can be copied")
        if file.stat().st_size > MOST_BYTES and path.parent not in modules:
            large.append(name)
        else:
            found[name] = file
    return found, large


def _modules(source: Source) -> set[PurePosixPath]:
    """The subfolders of a sentence-transformers model, whose weights are further layers of it."""
    if (file := source.find("modules.json")) is None:
        return set()
    try:
        return {PurePosixPath(each["path"]) for each in json.loads(file.read_bytes())} - {PurePosixPath()}
    except (ValueError, TypeError, KeyError):  # another program's file of that name
        return set()
