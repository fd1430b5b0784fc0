"""The words that the language keeps for itself, and which names a spec may declare."""

import keyword
import re

from qgen.dsl import limits
from qgen.dsl.errors import Location, SpecError, beyond_limit, check_decoded, unknown

SETTINGS = ("dtype", "granularity", "qmax", "qmin", "scale_rule", "scale_format", "encode", "decode")
UNRESERVED_SETTINGS = ("transform",)
SPELLINGS = {"fp8_max": "qmax", "fp8_min": "qmin", "scale_dtype": "scale_format"}

TENSORS = ("x", "gate", "up", "residual")
"""What a producer reads without declaring it."""
RESULTS = ("value", "new_residual")
"""A producer's settings."""

STATISTICS = ("amax", "lo", "hi", "peak", "count")
FACTS = ("qmax", "qmin", "emax", "mantissa_bits")
CONSTANTS = ("inf", "nan", "true", "false")
VALUES = ("x", "code", "error", *STATISTICS, *FACTS, *CONSTANTS)

REDUCTIONS = ("sum", "mean", "min", "max", "amax")
FUNCTIONS = (
    *REDUCTIONS, "abs", "clamp", "where", "sqrt", "floor", "ceil", "trunc", "round", "round_away",
    "exponent", "pow2", "pow2_floor", "pow2_ceil", "isnan", "isfinite", "input_dtype",
)  # fmt: skip
UNRESERVED_VALUES, UNRESERVED_FUNCTIONS = ("index",), ("log2", "pow")
"""A spec's own names hide these, so that a new word changes no spec."""
FORMAT_KINDS = ("float", "int", "table")
MODES = ("nearest_even", "nearest_away", "toward_zero", "up", "down", "stochastic")

# Schemes, fields and inputs become keyword arguments and attributes, beside these.
OPTIONS = (
    "x", "scheme", "scale_layout", "backend", "arch", "out", "dtype", "codes", "shape",
    "device", "nbytes", "parts", "self", "to", "variant", "with_layout", "valid_rows",
)  # fmt: skip

_DEFINITIONS = ("let", "store", "input", "codebook", "choose", "carry")


def setting(name: str, at: Location, others: tuple[str, ...] = ()) -> str:
    """The main spelling of a setting. `others` are further words worth suggesting."""
    others = (*UNRESERVED_SETTINGS, *others)
    if name not in (*SETTINGS, *SPELLINGS, *UNRESERVED_SETTINGS):
        known = (*SETTINGS, *SPELLINGS, *others)
        raise unknown(
            "key", name, at, known, f"use one of {', '.join((*SETTINGS, *others))}; let names a value"
        )
    return SPELLINGS.get(name, name)


def check_name(kind: str, name: str, at: Location) -> str:
    """`name`, if a spec may declare a `kind` under it."""
    if len(name) > limits.NAME_LENGTH:
        raise beyond_limit("too many characters in a name", limits.NAME_LENGTH, at, "shorten it")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        check_decoded(at)
        hint = "a name starts with a letter, and has only ASCII letters, digits and _"
        raise SpecError(f"{name!r} cannot be a name", at, hint)
    if keyword.iskeyword(name):
        reason = "a Python keyword"
    elif kind in ("scheme", "producer", "store", "input", "codebook") and name in OPTIONS:
        reason = "an option of qgen.quantize or an attribute of its result"
    elif kind not in ("scheme", "producer") and name in VALUES:
        reason = "a built-in value"
    elif kind in _DEFINITIONS and name in (*SETTINGS, *SPELLINGS, "record", "pad"):
        reason = "a word of the language"
    elif kind in ("format", "function", "choose") and name in (*FUNCTIONS, *FORMAT_KINDS):
        reason = "a built-in function"
    else:
        return name
    raise SpecError(f"the name {name!r} is reserved: it is {reason}", at, "pick another name")


def check_arch(name: str, at: Location) -> str:
    if not re.fullmatch(r"sm[0-9]{2,3}|gfx[0-9]{2,3}[0-9a-f]", name):
        raise SpecError(f"{name!r} is not an architecture", at, "write it like sm90 or gfx942")
    return name


def check_description(text: str, at: Location) -> str:
    check_decoded(at)
    if re.search("[\ud800-\udfff]", text):
        raise SpecError("this description holds half of a surrogate pair", at, "write the character itself")
    return text.strip()
