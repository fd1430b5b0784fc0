"""Facts about a program that let every target take a faster way to the same bits."""

from collections.abc import Callable
from functools import cached_property

from qgen.dsl.ir.formats import Cast, FloatFormat, IntFormat, TableFormat
from qgen.dsl.ir.levels import ELEMENT
from qgen.dsl.ir.program import Node, Program, Reduction

Test = Callable[[Node, int], bool]
"""Takes a node and the position of one of its operands."""

WHOLE = ("round_even", "round_away", "trunc")
NEAR, FAR = 2.0**-38, 2.0**38
"""A fast quotient is exact between these, with room for the operations that it passes through."""


class Analysis:
    def __init__(self, program: Program) -> None:
        self.nodes, self.results = program.nodes, program.results
        self.users: list[list[int]] = [[] for _ in self.nodes]
        for index, node in enumerate(self.nodes):
            for argument in node.args:
                self.users[argument].append(index)

    @cached_property
    def shared_divisions(self) -> set[int]:
        """Those of elements by a value that many of them share."""
        return {
            index
            for index, node in enumerate(self.nodes)
            if node.op == "div"
            and self.nodes[node.args[0]].level == ELEMENT != self.nodes[node.args[1]].level
        }

    @cached_property
    def quotients(self) -> set[int]:
        """Shared divisions where nothing can tell how tiny or huge a result is."""
        return self.shared_divisions & (self._blind(only_integers=False) | self._blind(only_integers=True))

    @cached_property
    def by_powers(self) -> set[int]:
        """Quotients by a power of two, or else by zero, infinity or NaN."""
        return {index for index in self.quotients if _is_power_of_two(self.nodes[self.nodes[index].args[1]])}

    @cached_property
    def scaled_codes(self) -> dict[int, tuple[float, float, list[int]]]:
        """Exact shared divisions of a narrow code times shared factors, whose range those factors tell.

        Each has the least and the largest magnitude of such a code, zero apart, and the factors in order.
        """
        found = {}
        for index in self.shared_divisions - self.quotients:
            node, factors = self.nodes[self.nodes[index].args[0]], list[int]()
            while node.op == "mul" and sum(self.nodes[each].level == ELEMENT for each in node.args) == 1:
                factor, inner = sorted(node.args, key=lambda each: self.nodes[each].level == ELEMENT)
                node, factors = self.nodes[inner], [factor, *factors]
            if node.op in ("decode", "round") and (format := node.format) and format.bits <= 8:
                sizes = [size for code in range(1 << format.bits) if (size := abs(format.value(code))) > 0]
                if sizes and max(sizes) < float("inf"):
                    found[index] = float(min(sizes)), float(max(sizes)), factors
        return found

    @cached_property
    def work(self) -> int:
        """The operations on each element. A division that must be exact everywhere counts as four."""
        return sum(
            4 if node.op == "div" and index not in self.quotients else 1
            for index, node in enumerate(self.nodes)
            if node.level == ELEMENT and node.op != "x"
        )

    @cached_property
    def unused_codes(self) -> tuple[int, ...]:
        """Those of a quantizer's numbers that lie beyond the bounds of some cast to its codes."""
        found, waiting = set[int](), [self.nodes[self.results[0]]]
        for node in waiting:
            if node.op == "where":
                waiting += (self.nodes[each] for each in node.args[1:])
            elif isinstance(cast := node.detail, Cast):
                values = enumerate(map(cast.format.value, range(1 << cast.format.bits)))
                found |= {code for code, value in values if value < cast.low or value > cast.high}
        return tuple(sorted(found))

    def _blind(self, only_integers: bool) -> set[int]:
        return self._seen_only_by(
            lambda user, _: _is_narrow_cast(user, only_integers),
            lambda user, operand: self._keeps_scale(user, operand, only_integers),
        )

    def _keeps_scale(self, node: Node, operand: int, only_integers: bool) -> bool:
        """Whether a tiny or huge `operand` gives a result that is the same, or as tiny or huge."""
        others = [self.nodes[argument] for argument in node.args if argument != operand]
        if node.op in ("neg", "abs", "round_input", "where", *WHOLE):
            return True
        if node.op == "round":
            return isinstance(node.detail, Cast) and node.detail.high == float("inf")
        if node.op == "dither":  # no noise comes within 2^-16 steps of a tie
            return isinstance(node.format, FloatFormat) and _least_step(node.format) * 2.0**-17 > NEAR
        moderate = len(others) == 1 and _is_moderate(others[0])
        # A sum may turn -0 into +0, which only an integer format cannot show.
        return moderate and (node.op in ("min", "max") or (only_integers and node.op in ("add", "sub")))

    @cached_property
    def nan_is_zero(self) -> set[int]:
        """Values whose NaN would only be cast to what +0 is cast to."""
        return self._seen_only_by(
            lambda user, operand: _has_no_nan(user), lambda user, _: self._keeps_zero(user)
        )

    def _keeps_zero(self, node: Node) -> bool:
        """Whether +0 gives +0, and only NaN gives NaN."""
        adds_zero = node.op == "add" and any(self.nodes[argument].detail == 0 for argument in node.args)
        return adds_zero or node.op in ("where", "dither", *WHOLE)

    @cached_property
    def products(self) -> set[int]:
        """Products of the input and a shared value, for which zero can stand in for NaN."""
        return {
            index
            for index in self.nan_is_zero
            if self.nodes[index].op == "mul"
            and self.nodes[self.nodes[index].args[0]].op == "x"
            and self.nodes[self.nodes[index].args[1]].level != ELEMENT
        }

    @cached_property
    def never_nan(self) -> set[int]:
        """Values that are not NaN, given that quotients and products in `nan_is_zero` return zero for it."""
        found = self.quotients & self.nan_is_zero | self.products
        for index, node in enumerate(self.nodes):
            numbers = node.args[1:] if node.op == "where" else node.args
            if (
                (node.op == "const" and node.detail == node.detail)
                or node.op == "noise"
                or (self._keeps_zero(node) and found.issuperset(numbers))
                or (node.op == "round" and _has_no_nan(node))
            ):
                found.add(index)
        return found

    @cached_property
    def any_zero(self) -> set[int]:
        """Values whose -0 nothing can tell from +0."""

        def hides(user: Node, operand: int) -> bool:
            magnitude = isinstance(user.detail, Reduction) and user.detail.statistic == "amax"
            return magnitude or user.op == "abs" or (user.op == "mul" and user.args == (operand, operand))

        def passes(user: Node, operand: int) -> bool:
            return user.op in ("add", "sub", "mul", "neg") or (user.op == "div" and user.args[1] != operand)

        return self._seen_only_by(hides, passes)

    def _seen_only_by(self, ends: Test, passes: Test) -> set[int]:
        """The values whose every use either `ends`, or `passes` them on to another such value."""
        found: set[int] = set()
        for index in reversed(range(len(self.nodes))):
            if index not in self.results and all(
                ends(self.nodes[user], index) or (user in found and passes(self.nodes[user], index))
                for user in self.users[index]
            ):
                found.add(index)
        return found


def _is_narrow_cast(node: Node, only_integers: bool) -> bool:
    if not isinstance(node.detail, Cast):
        return False
    format, bounded = node.detail.format, node.detail.low >= -FAR and node.detail.high <= FAR
    if isinstance(format, IntFormat) or only_integers:
        return isinstance(format, IntFormat)
    if isinstance(format, TableFormat):
        return bounded and all(abs(threshold) > NEAR for threshold in format.thresholds)
    return bounded and _least_step(format) / 2 > NEAR


def _least_step(format: FloatFormat) -> float:
    return 2.0 ** (format.min_exponent - format.mantissa)


def _is_power_of_two(node: Node) -> bool:
    without_mantissa = isinstance(node.format, FloatFormat) and node.format.mantissa == 0
    return node.op in ("pow2", "pow2_floor", "pow2_ceil") or (
        node.op in ("decode", "round") and without_mantissa
    )


def _is_moderate(node: Node) -> bool:
    if isinstance(node.detail, float):
        return node.detail == 0 or 2.0**-10 <= abs(node.detail) <= 2.0**31
    return node.op in ("decode", "round") and isinstance(node.format, IntFormat)


def _has_no_nan(node: Node) -> bool:
    """Whether this is a cast to a format without NaN."""
    if not isinstance(node.detail, Cast):
        return False
    return not isinstance(node.detail.format, FloatFormat) or node.detail.format.nan_code is None
