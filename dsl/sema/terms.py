"""What `float(...)`, `int(...)`, `table(...)`, `group(...)` and the like denote, if they make sense."""

import hashlib
import math
import re
from typing import get_args

from qgen.dsl import limits
from qgen.dsl.errors import SpecError, beyond_limit, listing, unknown
from qgen.dsl.ir.expressions import Call, Expr, Items, Number, Operation, arguments, head
from qgen.dsl.ir.formats import F32, FloatFormat, Format, IntFormat, Specials, TableFormat
from qgen.dsl.ir.levels import ELEMENT, NAMED, ROW, Level
from qgen.dsl.ir.program import Turns
from qgen.dsl.ir.rotation import Rotation
from qgen.dsl.sema.evaluate import constant
from qgen.dsl.sema.integers import integer, integer_in

LEVELS = {**NAMED, "token": ROW, "channel": ROW, "element": ELEMENT}
_WIDTHS = "a format has at most 16 bits, apart from f32 and int32"


def level(expr: Expr) -> Level:
    name = head(expr).lower().removeprefix("per_")
    if name in LEVELS:
        arguments(expr, ())
        return LEVELS[name]
    if name in ("group", "block"):
        names = ("size",) if name == "group" else ("rows", "columns")
        given = arguments(expr, names, required=len(names))
        extents = [integer_in(given[axis], 1, limits.EXTENT, f"a {name}'s {axis}") for axis in names]
        return Level(1, extents[0] if name == "block" else 1, extents[-1])
    hint = f"use {listing([*NAMED, 'group(size)', 'block(rows, columns)'])}"
    if not name:
        raise SpecError("expected a level", expr.at, hint)
    raise unknown("level", head(expr), expr.at, (*LEVELS, "group", "block"), hint)


def rotation(expr: Expr) -> Rotation | None:
    if head(expr) == "none":
        return None
    if head(expr) != "hadamard":
        raise SpecError("expected a transform", expr.at, "write hadamard(32), or none")
    given = arguments(expr, ("size", "signs"), required=1)
    if (size := integer_in(given["size"], 16, 256, "a transform's size")).bit_count() != 1:
        raise SpecError(f"there is no Sylvester matrix of {size}", given["size"].at, "use a power of two")
    if (signs := given.get("signs")) is None:
        return Rotation(size)
    if not isinstance(signs, Items):
        drawn = hashlib.sha256(str(integer(signs)).encode()).digest()
        return Rotation(size, int.from_bytes(drawn[: size // 8], "little"))
    values = [integer(each) for each in signs.items]
    if len(values) != size or not set(values) <= {1, -1}:
        raise SpecError(f"expected {size} signs", signs.at, "list 1 or -1 for each, or give a whole number")
    return Rotation(size, sum(1 << i for i, value in enumerate(values) if value < 0))


def turns_of_range(call: Expr) -> Turns:
    given = arguments(call, ("start", "end", "step"), required=2)
    start, end, step = (
        _unrounded(given[name]) if name in given else 1.0 for name in ("start", "end", "step")
    )
    if not (step and all(map(math.isfinite, (start, end, step)))):
        raise SpecError("this range never ends", call.at, "use finite numbers, and a step that is not 0")
    # A candidate that only rounding keeps from the end is the end.
    count = math.ceil(min(max((end - start) / step - 1e-3, 0), limits.TURNS + 1))
    if count > limits.TURNS:
        raise beyond_limit("too many candidates", limits.TURNS, call.at, "use a larger step")
    return Turns(count, start, step)


def _unrounded(expr: Expr) -> float:
    """A literal keeps its digits, so that a range has the numbers that a list would."""
    match expr:
        case Number(value):
            return value
        case Operation("-", (operand,)):
            return -_unrounded(operand)
    return constant(expr)


def plain_spelling(name: str) -> str:
    """A format's name without the dress that libraries give it, as in `torch.float8_e4m3fn`."""
    return re.sub(r"^(\w+\.)*((float|fp|f)[468]_?(?=e))?", "", name.lower())


def named_integer(name: str) -> IntFormat | None:
    """`intN` or `uintN`."""
    match = re.fullmatch(r"(u?)int([1-9]|1[0-6])|int(32)", name)
    return IntFormat(name, int(match[2] or match[3]), not match[1]) if match else None


def format_of(call: Call) -> Format:
    return {"float": _float, "int": _int, "table": _table}[head(call)](call)


def _word(expr: Expr, what: str, words: tuple[str, ...]) -> str:
    word = "" if isinstance(expr, Call) else head(expr).lower()
    if word not in words:
        raise SpecError(f"{what} cannot be this", expr.at, f"use {listing(words)}")
    return word


def _flag(given: dict[str, Expr], name: str) -> bool:
    return name not in given or _word(given[name], name, ("true", "false")) == "true"


def _int(call: Call) -> Format:
    given = arguments(call, ("bits", "signed"), required=1)
    name = f"{'' if _flag(given, 'signed') else 'u'}int{integer_in(given['bits'], 1, 32, 'bits')}"
    format = named_integer(name)
    if format is None:
        raise SpecError(f"{name} is too wide", call.at, _WIDTHS)
    return format


def _table(call: Call) -> Format:
    if call.keywords:
        raise SpecError("a table's entries have no names", call.keywords[0].at, "write table(-1, 0, 1)")
    if len(call.args) > limits.TABLE_ENTRIES:
        raise beyond_limit("too many entries", limits.TABLE_ENTRIES, call.at, "a code has at most 8 bits")
    values = tuple(constant(arg) for arg in call.args)
    for value, arg in zip(values, call.args, strict=True):
        if not math.isfinite(value):
            raise SpecError(f"a table cannot hold {value}", arg.at, "its entries are finite")
    if len(set(values)) < 2:
        raise SpecError("a table needs two different entries", call.at, "write table(-1, 0, 1)")
    return TableFormat(f"table{len(values)}", values)


def _float(call: Call) -> Format:
    given = arguments(call, ("exponent", "mantissa", "specials", "bias", "signed", "zero"), required=2)
    exponent = integer_in(given["exponent"], 1, 8, "exponent")
    mantissa = integer_in(given["mantissa"], 0, 23, "mantissa")
    kinds: tuple[Specials, ...] = get_args(Specials)
    specials = (
        kinds[kinds.index(_word(given["specials"], "specials", kinds))] if "specials" in given else "none"
    )
    usual_bias = (1 << (exponent - 1)) - (specials != "fnuz")
    bias = integer_in(given["bias"], -127, 255, "bias") if "bias" in given else usual_bias
    signed, zero = _flag(given, "signed"), _flag(given, "zero")
    format = FloatFormat(f"float_e{exponent}m{mantissa}", exponent, mantissa, bias, specials, signed, zero)
    if fault := _fault(format):
        raise SpecError(fault[0], call.at, fault[1])
    return format


def _fault(format: FloatFormat) -> tuple[str, str] | None:
    """Why a float makes no sense, and what to do about it."""
    if format.bits > 16 and format != F32:
        return f"this float has {format.bits} bits", _WIDTHS
    if not format.zero and format.mantissa:
        return "a float without zero cannot have a mantissa", "use mantissa=0 or zero=true"
    if format.specials == "ieee" and (format.mantissa < 1 or format.exponent < 2):
        return "specials=ieee needs 2 exponent bits and 1 mantissa bit", "use specials=nan or specials=none"
    if format.specials == "fnuz" and not (format.signed and format.zero):
        return "specials=fnuz makes -0 the NaN, and this float has no -0", "use specials=nan"
    if format.max_code < 1:
        return "NaN leaves this float a single magnitude", "add a bit, or use specials=none"
    if format.min_exponent < -127 + format.zero:
        return f"this float's exponents reach {format.min_exponent}, below fp32's", "lower its bias"
    if format.max > F32.max:
        return f"this float reaches {format.max:.3g}, beyond fp32", "raise its bias, or give it specials"
    return None
