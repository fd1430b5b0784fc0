"""Files and strings, however they were saved, as plain text with one kind of line end."""

from pathlib import Path

import webencodings

from qgen.dsl import limits
from qgen.dsl.errors import Location, Source, SpecError, beyond_limit, not_text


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
    try:
        # Bytes of another encoding stay as lone surrogates, which only a comment may hold.
        return from_text(webencodings.decode(data, "utf-8", errors="surrogateescape")[0], file)
    except UnicodeDecodeError:
        raise not_text(Location(Source(file, ""))) from None


def _too_long(file: str) -> SpecError:
    at = Location(Source(file, ""))
    return beyond_limit("too many characters", limits.CHARACTERS, at, "split the file")
