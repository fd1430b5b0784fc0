"""The tensors of a safetensors file, read singly."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from qgen.checkpoints.errors import CheckpointError

DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz, "C64": torch.complex64,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "BOOL": torch.bool,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8,
}  # fmt: skip
HEADER_LIMIT = 100_000_000
"""The format's own, in bytes."""


@dataclass(frozen=True)
class Span:
    """Bytes of a file, as it was when its header was read."""

    file: Path
    start: int
    size: int
    status: os.stat_result

    def read(self) -> torch.Tensor:
        raw = torch.empty(self.size, dtype=torch.uint8, device="cpu")
        with self.file.open("rb") as stream:
            now = os.fstat(stream.fileno())
            stream.seek(self.start)
            same = (now.st_size, now.st_mtime_ns) == (self.status.st_size, self.status.st_mtime_ns)
            if not same or stream.readinto(raw.numpy().data) != self.size:
                raise CheckpointError(f"{self.file} has changed since it was opened: load it again")
        return raw


@dataclass(frozen=True)
class Weight:
    """A tensor that has not been read yet."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    """As safetensors spells it, such as "BF16"."""
    key: str
    span: Span

    def read(self) -> torch.Tensor:
        if 0 in self.shape:  # torch cannot view no bytes as a wider type
            return torch.empty(self.shape, dtype=DTYPES[self.dtype], device="cpu")
        return self.span.read().view(DTYPES[self.dtype]).view(self.shape)


def weights_in(file: Path) -> list[Weight]:
    """The library checks the header, but gives no offsets.

    To read through it would parse the header for each tensor, or keep every page that was read in memory.
    """
    with _opened(file):
        status, (start, header) = file.stat(), _header(file)
    found, place = [], file.absolute()
    for key, entry in header.items():
        begin, end = entry["data_offsets"]
        span = Span(place, start + begin, end - begin, status)
        found.append(Weight(key, tuple(entry["shape"]), entry["dtype"], key, span))
    return found


def metadata_of(file: Path) -> dict[str, str]:
    with _opened(file) as tensors:
        return dict(tensors.metadata() or {})


def _header(file: Path) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and each tensor's entry."""
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(min(length, HEADER_LIMIT)))
    return 8 + length, {key: entry for key, entry in header.items() if key != "__metadata__"}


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
    with suppress(ValueError, KeyError, IndexError, TypeError, AttributeError, RecursionError):
        start, header = _header(file)
        room = file.stat().st_size - start
        ends = ((entry["data_offsets"][1], name) for name, entry in header.items())
        return f": it is cut off within {min(each for each in ends if each[0] > room)[1]}"
    return ""
