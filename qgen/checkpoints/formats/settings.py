"""Reading a config's values, which may be anything."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from qgen.compiler.catalog import scheme
from qgen.dsl.ir.levels import Level
from qgen.runtime.core.dtypes import VALUE_FORMATS
from qgen.runtime.core.scheme import Scheme

FLOATS = tuple(VALUE_FORMATS)

_PLAIN_NAMES = {
    "ct_fp8(level=tensor, precision=bf16)": "ct_fp8_tensor",
    "ct_fp8(level=row, precision=bf16)": "ct_fp8_channel",
    "ct_fp8(level=block(128, 128), precision=bf16)": "ct_fp8_block128",
    "ct(level=row, format=int8, divisor=127.5, precision=bf16)": "ct_int8_channel",
    "ct_packed(level=group(128), format=uint4, precision=bf16)": "ct_int4_g128_sym",
    "ct_asym(level=group(128), format=uint4, precision=bf16)": "ct_int4_g128_asym",
    **{f"{kind}(level={level})": f"{kind}_{name}" for kind in ("fp8", "int8") for level, name in (
        ("tensor", "tensor"), ("row", "token"), ("group(128)", "group128"), ("block(128, 128)", "block128"),
    )},
}  # fmt: skip


@functools.cache
def family(name: str, level: Level, **arguments: object) -> Scheme:
    """A member of a family of built-in schemes, under its plain name if it has one."""
    listed = ", ".join(f"{key}={value}" for key, value in {"level": level, **arguments}.items())
    return scheme(_PLAIN_NAMES.get(f"{name}({listed})", f"{name}({listed})"))


def setting(settings: Any, key: str, kind: Any, default: Any = ...) -> Any:
    """Without a default it is required. A null counts as absent."""
    if not isinstance(settings, Mapping):
        raise ValueError(f"the config has {settings!r} where an object with {key} belongs")
    if (value := settings.get(key)) is None:
        if default is ...:
            raise ValueError(f"the config lacks {key}")
        return default
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise ValueError(f"the config's {key} cannot be {value!r}")
    return value


def block_level(sizes: Any, key: str) -> Level:
    if not (isinstance(sizes, list) and len(sizes) == 2 and all(type(n) is int and n > 0 for n in sizes)):
        raise ValueError(f"the config's {key} must be two positive integers, not {sizes!r}")
    return Level(1, *sizes)


def group_level(size: int) -> Level:
    """-1 means a whole row."""
    if size < 2 and size != -1:
        raise ValueError(f"the config's group size cannot be {size}")
    return Level(1, 1, max(size, 0))


@functools.cache
def compiled(pattern: str) -> re.Pattern[str]:
    """A config may have more patterns than `re` keeps."""
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"the config's pattern {pattern!r} is not a regular expression: {error}") from None
