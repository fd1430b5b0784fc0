"""CUDA and C++ headers: joining them into one file, and reading the structs that the host fills."""

import ctypes
import functools
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from struct import Struct
from typing import Any

ROOT = Path(__file__).parents[1]
"""An include is relative to its file, or else to this folder."""

TensorMap = ctypes.c_uint64 * 16
SCALARS: dict[str, Any] = {
    "TensorMap": TensorMap,
    "u32": ctypes.c_uint32,
    "u64": ctypes.c_uint64,
    "i64": ctypes.c_int64,
    "float": ctypes.c_float,
    "Argument": ctypes.c_uint64,
}
_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


def joined(paths: Iterable[Path], seen: set[Path] | None = None) -> str:
    """Each header once, after those that it includes. The text then names no path, and so keys the cache."""
    seen, text = set() if seen is None else seen, ""
    for path in map(Path.resolve, paths):
        if path not in seen:
            seen.add(path)
            own = path.read_text(encoding="utf-8")
            names = _INCLUDE.findall(own)
            text += joined([path.parent / n if (path.parent / n).exists() else ROOT / n for n in names], seen)
            text += body(own)
    return text


def body(text: str) -> str:
    return re.sub(r"\n{3,}", "\n\n", _INCLUDE.sub("", text).replace("#pragma once\n", "")) + "\n"


@functools.cache
def struct(header: Path, name: str, *arguments: int) -> Any:
    """A ctypes twin of a struct, or of a template of integers. Its data must precede its first blank line."""
    return _twin(re.sub(r" *//.*", "", joined([header])), name, arguments)


def writer(twin: Any, *path: str, count: int) -> tuple[Callable[..., None], int]:
    """What sets so many 64-bit members from this one on, and its offset. It is faster than ctypes."""
    offset = 0
    for name in path:
        offset, twin = offset + getattr(twin, name).offset, dict(twin._fields_)[name]
    return Struct(f"={count}q").pack_into, offset


def _twin(text: str, name: str, arguments: tuple[int, ...]) -> Any:
    found = re.search(
        rf"(?:template <(.*)>\s+)?struct (?:alignas\((\d+)\) )?{name} {{(.*?(?:\n.+?)*?)\n?(?:}};|\n\n)", text
    )
    assert found, f"no struct {name}"
    known = dict(zip(re.findall(r"int (\w+)", found[1] or ""), arguments, strict=True))

    def number(word: str) -> int:
        return known[word.strip()] if word.strip() in known else int(word)

    fields = []
    for declaration in filter(str.strip, found[3].split(";")):
        parts = re.fullmatch(r"\s*(?:const )?(\w+)(?:<(.*)>)?(\*?) (.*)", declaration)
        assert parts, f"cannot read {declaration!r} of {name}"
        kind, passed, pointer, members = parts.groups()
        inner = tuple(map(number, passed.split(","))) if passed else ()
        ctype = ctypes.c_uint64 if pointer else SCALARS.get(kind) or _twin(text, kind, inner)
        for member, count in re.findall(r"(\w+)(?:\[(\w+)\])?", members):
            fields.append((member, ctype * number(count) if count else ctype))
    spare = -ctypes.sizeof(_structure(name, tuple(fields))) % int(found[2] or 1)
    return _structure(name, (*fields, ("_spare", ctypes.c_char * spare)) if spare else tuple(fields))


@functools.cache
def _structure(name: str, fields: tuple[tuple[str, Any], ...]) -> Any:
    """With no slots, a misspelt member is an error."""
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
