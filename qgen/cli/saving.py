"""Saving what `qgen show` prints, over nothing but its own unedited files."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from qgen.runtime.jit.cache import write_atomically


def signed(name: str, text: str) -> str:
    """With a last line that tells later whether the file was edited."""
    text = text.removesuffix("\n") + "\n"
    comment = "#" if name.endswith(".py") else "//"
    checksum = hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:16]
    return f"{text}{comment} Written by `qgen show`, with checksum {checksum}.\n"


def save(files: Mapping[str, str], folder: Path) -> None:
    """If one of the files is in the way, none is written."""
    for path in (folder / name for name in files):
        if os.path.lexists(path) and not _is_unedited(path):
            raise ValueError(
                f"{path} was not made by qgen show, or was edited since: move it, or choose another --out"
            )
    for name, text in files.items():
        write_atomically(folder / name, text.encode())


def _is_unedited(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    text = path.read_text(encoding="utf-8", errors="replace")
    return text == signed(path.name, text.removesuffix("\n").rpartition("\n")[0] + "\n")
