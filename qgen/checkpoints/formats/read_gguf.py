"""Reading GGUF files. Tensors keep their names there.

The gguf package's reader trusts every count in a header, and refuses a whole file for one type that it
does not know. So the header is walked here, and the package gives only the types' sizes.
"""

import functools
import math
import mmap
import struct
from pathlib import Path
from typing import NamedTuple

import gguf
import torch

from qgen.checkpoints.checkpoint import Entry, Parts
from qgen.checkpoints.errors import CheckpointError
from qgen.checkpoints.stored import DTYPES, Span, Weight
from qgen.compiler.catalog import schemes
from qgen.runtime.core.operand import Matrix
from qgen.runtime.core.tensor import QuantizedTensor

UINT32, STRING, ARRAY = 4, 8, 9
VALUE_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, UINT32: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
TYPES = {kind.value: (kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
"""By number: its name, and a block's values and bytes."""

HEADER_LIMIT, STRINGS_LIMIT, NAME_LIMIT, RANK_LIMIT = 1 << 30, 1 << 22, 65535, 8
"""Far past any real file. They stop a wrong count from leading the walk through gigabytes of data."""


class _Described(NamedTuple):
    offset: int
    size: int | None
    """None for a type that is not known."""
    name: str
    kind: str
    shape: list[int]


class _Header:
    """A cursor that checks each count against the bytes that are left."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.at, self.end = data, 0, min(len(data), HEADER_LIMIT)

    def skip(self, size: int) -> int:
        if size > self.end - self.at:
            raise ValueError(f"its header is damaged or cut off: it has no {size} bytes at byte {self.at}")
        self.at += size
        return self.at - size

    def number(self, code: str) -> int:
        return int(struct.unpack_from(f"<{code}", self.data, self.skip(struct.calcsize(code)))[0])

    def count(self, code: str, limit: int, of: str) -> int:
        if (found := self.number(code)) > limit:
            raise ValueError(
                f"its header is damaged or cut off: it counts {found} {of} before byte {self.at}"
            )
        return found

    def name(self) -> str:
        start = self.skip(self.count("Q", NAME_LIMIT, "letters in a name"))
        if not (found := self.data[start : self.at].decode(errors="replace")) or not found.isprintable():
            raise ValueError(f"its header is damaged: there is no name at byte {start}")
        return found

    def skip_values(self, kind: int, count: int = 1, depth: int = 0) -> None:
        if kind in VALUE_SIZES:
            self.skip(count * VALUE_SIZES[kind])
        elif kind not in (STRING, ARRAY) or count > STRINGS_LIMIT or depth > RANK_LIMIT:
            raise ValueError(f"its header is damaged: it has {count} values of type {kind} at byte {self.at}")
        elif kind == STRING:
            for _ in range(count):
                self.skip(self.number("Q"))
        else:
            for _ in range(count):
                self.skip_values(self.number("I"), self.number("Q"), depth + 1)

    def tensor(self) -> _Described:
        name = self.name()
        shape = [self.number("Q") for _ in range(self.count("I", RANK_LIMIT, "dimensions"))][::-1]
        number, offset = self.number("I"), self.number("Q")
        kind, values, size = TYPES.get(number, (f"number {number}", 1, None))
        if math.prod(max(n, 1) for n in shape) >= 1 << 60 or (shape or [1])[-1] % values:
            raise ValueError(f"its header is damaged: {name}, of type {kind}, cannot have shape {shape}")
        return _Described(offset, size and math.prod(shape) // values * size, name, kind, shape)


def entries(file: Path) -> dict[str, Entry]:
    with file.open("rb") as stream:
        status = file.stat()
        try:
            with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
                start, tensors = _described(_Header(data))
        except ValueError as error:
            raise CheckpointError(f"{file} is not a whole GGUF file: {error}") from None
    spans = (Span(file.absolute(), start + each.offset, each.size or 0, status) for each in tensors)
    return {
        each.name: Entry(functools.partial(_read, each, span))
        for each, span in zip(tensors, spans, strict=True)
    }


def _described(header: _Header) -> tuple[int, list[_Described]]:
    """Where the data starts, and the tensors."""
    if header.number("I") != gguf.GGUF_MAGIC:
        raise ValueError("it does not start with GGUF")
    if (version := header.number("I")) not in (2, 3):
        swapped = version in (2 << 24, 3 << 24)
        raise ValueError("it has the other byte order" if swapped else f"its version, {version}, is unknown")
    count, keys = (header.count("Q", header.end // 13, of) for of in ("tensors", "keys"))
    alignment = gguf.GGUF_DEFAULT_ALIGNMENT
    for _ in range(keys):
        key, kind = header.name(), header.number("I")
        if key != "general.alignment":
            header.skip_values(kind)
        elif kind != UINT32 or (alignment := header.number("I")).bit_count() != 1:
            raise ValueError("its general.alignment is not a 32-bit power of two")
    tensors = [header.tensor() for _ in range(count)]
    if len({each.name for each in tensors}) < count:
        raise ValueError("two of its tensors have one name")
    start = header.at + -header.at % alignment
    if not _is_padding(header.data, header.at, start):
        raise ValueError("its header is damaged: it goes on after its last tensor")
    _check_places(tensors, alignment, header.data, start)
    return start, tensors


def _check_places(tensors: list[_Described], alignment: int, data: mmap.mmap, start: int) -> None:
    """Only padding lies between tensors, so a wrong shape, type or offset shows."""
    ordered, room = sorted(tensors, key=lambda each: (each.offset, each.size != 0)), len(data) - start
    for each in ordered:
        if each.offset + (each.size or 0) > room:
            raise ValueError(f"it is cut off within {each.name}")
    places = [*(each.offset for each in ordered), room]
    if ordered and not _is_padding(data, start, start + places[0]):
        raise ValueError(f"its header is damaged: no tensor has the data before {ordered[0].name}")
    for each, following in zip(ordered, places[1:], strict=True):
        end = following if each.size is None else each.offset + each.size
        fits = 0 <= following - end < alignment or _is_padding(data, start + end, start + following)
        if each.offset % alignment or not fits:
            raise ValueError(f"its header is damaged: the size of {each.name} does not fit its place")


def _is_padding(data: mmap.mmap, start: int, end: int) -> bool:
    """Judged by its first page."""
    return start <= end and not any(data[start : min(end, start + mmap.PAGESIZE)])


def _read(tensor: _Described, span: Span, parts: Parts) -> Matrix:
    """A type without a spec fails only when it is asked for, which leaves the others in reach."""
    kind, shape, name = tensor.kind, tensor.shape, f"gguf_{tensor.kind.lower()}"
    if kind in DTYPES:
        plain = Weight(tensor.name, tuple(shape), kind, tensor.name, span)
        return torch.empty(shape, dtype=DTYPES[kind], device="meta") if parts.dry else plain.read()
    if name not in schemes():
        if parts.dry:
            return torch.empty(shape, device="meta")
        known = ", ".join(each[5:].upper() for each in schemes() if each.startswith("gguf_"))
        raise ValueError(f"its type, {kind}, has no spec; those that do are {known}")
    raw = torch.empty(span.size, dtype=torch.uint8, device="meta") if parts.dry else span.read()
    return QuantizedTensor(
        name, shape, codes=raw.view(*shape[:-1], span.size // max(math.prod(shape[:-1]), 1))
    )
