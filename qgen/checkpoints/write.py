"""Writing safetensors files."""

import os
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from qgen.checkpoints.formats import native
from qgen.checkpoints.ownership import check_free
from qgen.checkpoints.staging import Ranks, staged
from qgen.runtime.core.operand import Matrix


def save(tensors: Mapping[str, Matrix], path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write plain and quantized tensors to one safetensors file, which holds their schemes' specs too.

    `overwrite` replaces only a file that qgen wrote.
    """
    if (place := Path(path)).is_dir():
        raise IsADirectoryError(f"{path} is a folder: name a .safetensors file")
    flat, metadata = native.flatten(tensors, {})
    with staged(place, lambda: check_free(place, overwrite), Ranks()) as draft:
        write_file(flat, metadata, draft)


def write_file(tensors: Mapping[str, Tensor], metadata: dict[str, str], path: Path) -> None:
    apart, seen = {}, set()
    for name, tensor in tensors.items():  # safetensors refuses tensors that share memory
        tensor = tensor.detach().cpu().contiguous()
        apart[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in seen else tensor
        seen.add(tensor.untyped_storage().data_ptr())
    path.touch()
    mode = path.stat().st_mode  # safetensors would leave it readable by its owner alone
    try:
        save_file(apart, path, metadata)
    except SafetensorError as error:
        raise OSError(f"cannot write {path.name}: {error}") from error
    path.chmod(mode)
    with path.open("rb+") as written:
        os.fsync(written.fileno())
