"""Files and strings, however they were saved, as plain text with one kind of line end."""

import codecs
from pathlib import Path

from qgen.dsl import limits
from qgen.dsl.errors import Location, Source, SpecError, beyond_limit

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def from_text(text: str, file: str, builtin: bool = False) -> Source:
    if len(text) > limits.CHARACTERS:
        raise _too_long(file)
    return Source(file, text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), builtin)


def from_file(path: Path) -> Source:
    file, most = str(path), 4 * limits.CHARACTERS
    try:
        with path.open("rb") as stream:
            data = stream.read(most + 1)
    except OSError as error:
        message = f"cannot read this file: {error.strerror}"
        raise SpecError(message, Location(Source(file, "")), "check the path") from None
    if len(data) > most:
        raise _too_long(file)
    encoding = _encoding(data)
    try:
        return from_text(data.decode(encoding), file)
    except UnicodeDecodeError as error:
        start = len(from_text(data[: error.start].decode(encoding), file).text)
        at = Location(from_text(data.decode(encoding, "replace"), file), start, start + 1)
        raise SpecError(f"this is not {encoding.upper()} text", at, "save the file as UTF-8") from None


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # A spec starts with an ASCII character, which in UTF-16 has a zero byte.
    return {0: "utf-16-be", 1: "utf-16-le"}.get(data[:2].find(0), "utf-8")


def _too_long(file: str) -> SpecError:
    at = Location(Source(file, ""))
    return beyond_limit("too many characters", limits.CHARACTERS, at, "split the file")
