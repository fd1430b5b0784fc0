"""Reading GGUF files. Tensors keep their names there."""

import functools
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from qgen.catalog import schemes
from qgen.checkpoints.checkpoint import DTYPES, Entry, Parts
from qgen.checkpoints.files import CheckpointError
from qgen.runtime.matmul.product import Matrix
from qgen.runtime.tensor import QuantizedTensor


class _Reader(gguf.GGUFReader):
    """The library maps every tensor as it opens a file, and does not say which one is cut off."""

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            _, _, _, shape, [kind], [offset] = field.parts
            span, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(kind)]
            if start_offs + int(offset) + int(np.prod(shape)) * size // span > len(self.data):
                raise ValueError(f"it is cut off within {field.name}")
        super()._build_tensors(start_offs, fields)


def entries(file: Path) -> dict[str, Entry]:
    file.open("rb").close()
    try:
        reader = _Reader(file)
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise CheckpointError(f"{file} is not a whole GGUF file: {error}") from None
    if reader.byte_order != "I":
        raise CheckpointError(f"{file} has the other byte order")
    return {
        each.name: Entry(
            functools.partial(
                _read,
                file,
                each.tensor_type.name,
                each.shape.tolist()[::-1],
                int(each.data_offset),
                int(each.n_bytes),
            )
        )
        for each in reader.tensors
    }


def _read(file: Path, kind: str, shape: list[int], offset: int, size: int, parts: Parts) -> Matrix:
    """A type without a spec fails only when it is asked for, which leaves the others in reach."""
    name = f"gguf_{kind.lower()}"
    if kind not in DTYPES and name not in schemes():
        if parts.dry:
            return torch.empty(shape, device="meta")
        known = ", ".join(each[5:].upper() for each in schemes() if each.startswith("gguf_"))
        raise ValueError(f"its type, {kind}, has no spec; those that do are {known}")
    raw: Any = torch.empty(size, dtype=torch.uint8, device="meta" if parts.dry else "cpu")
    if not parts.dry:
        with file.open("rb") as stream:
            stream.seek(offset)
            if stream.readinto(raw.numpy()) != size:
                raise ValueError(f"{file} is cut off within it")
    if kind in DTYPES:
        return raw.view(DTYPES[kind]).view(shape)  # type: ignore[no-any-return]
    return QuantizedTensor(name, shape, codes=raw.view(*shape[:-1], -1))
