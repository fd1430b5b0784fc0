"""Exact integer expressions: sizes, bit counts and record positions."""

import operator
from collections.abc import Callable

from qgen.dsl.errors import SpecError
from qgen.dsl.ir.expressions import Call, Expr, Name, Number, Operation

_LARGEST = 1 << 53

_BINARY: dict[str, Callable[[int, int], int]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul,
    "/": operator.floordiv, "//": operator.floordiv, "%": operator.mod,
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
    "==": operator.eq, "!=": operator.ne,
    "and": lambda a, b: bool(a and b), "or": lambda a, b: bool(a or b),
}  # fmt: skip


def integer(expr: Expr, index: int | None = None) -> int:
    """The value of `expr`, in which `i` means `index`."""
    match expr:
        case Number(value) if value.is_integer() and value < _LARGEST:
            return int(value)
        case Name("i") if index is not None:
            return index
        case Operation("-", (operand,)):
            return -integer(operand, index)
        case Operation("not", (operand,)):
            return int(not integer(operand, index))
        case Operation(symbol, (left, right)) if symbol != "..":
            return _binary(expr, symbol, integer(left, index), integer(right, index))
        case Call(Name("where"), (condition, a, b), ()):
            return integer(a if integer(condition, index) else b, index)
    names = "parameters" if index is None else "parameters, the index i"
    raise SpecError("expected a whole number", expr.at, f"use integers, {names}, + - * // % and where")


def integer_in(expr: Expr, low: int, high: int, what: str) -> int:
    value = integer(expr)
    if not low <= value <= high:
        raise SpecError(f"{what} cannot be {value}", expr.at, f"use {low} to {high}")
    return value


def _binary(expr: Expr, symbol: str, a: int, b: int) -> int:
    if b == 0 and symbol in ("/", "//", "%"):
        raise SpecError("this divides by zero", expr.at, "check the divisor")
    if (symbol == "/" and a % b) or (symbol == "**" and b < 0):
        raise SpecError(f"{a} {symbol} {b} is not a whole number", expr.at, "// rounds down")
    # Past 64, a power of anything but 0, 1 and -1 is too large anyway, and those need only its parity.
    value = a ** min(b, 64 + b % 2) if symbol == "**" else _BINARY[symbol](a, b)
    if abs(value) >= _LARGEST:
        raise SpecError("this number is too large", expr.at, "sizes and positions stay below 2 ** 53")
    return int(value)
