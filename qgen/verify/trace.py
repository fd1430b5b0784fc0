"""A scheme's programs evaluated node by node, so that every value on the way can be looked at."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from qgen.dsl.ir.formats import Cast, FloatFormat, IntFormat, TableFormat
from qgen.dsl.ir.levels import ALL, ELEMENT, Level
from qgen.dsl.ir.program import SEED, Branch, Field, Node, Reduction
from qgen.dsl.ir.records import CODES
from qgen.dsl.passes.loops import unrolled
from qgen.runtime.core import arithmetic, casts
from qgen.runtime.core.dtypes import VALUE_FORMATS
from qgen.runtime.core.grid import Grid
from qgen.runtime.core.shapes import matrices_of
from qgen.verify.samples import stand_in

OWN = ("sqrt", "round_away", "exponent", "pow2", "pow2_floor", "pow2_ceil")
TORCH = ("neg", "abs", "add", "sub", "mul", "div", "floor", "ceil", "trunc", "lt", "le", "eq", "ne", "where")
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(arithmetic, name) for name in OWN},
    **{name: getattr(torch, name) for name in TORCH},
    **{name: getattr(torch, f"logical_{name}") for name in ("and", "or", "not")},
    "min": arithmetic.minimum,
    "max": arithmetic.maximum,
    "round_even": torch.round,
}

_unrolled = functools.lru_cache(maxsize=4)(unrolled)


class Trace:
    """Quantizing `x` and dequantizing the result, as one list of nodes with a value each.

    Under a transform, `x` stands for the rotated values.

    Args:
        cases: `x` is this many tensors, joined along the matrices, which share nothing.
        stored: bits to decode in place of those that quantizing gives, by CODES or a field's name.
    """

    def __init__(
        self, branch: Branch, x: Tensor, cases: int = 1, stored: Mapping[str, Tensor] | None = None
    ) -> None:
        self.grid = Grid(matrices_of(x.shape), x.device, VALUE_FORMATS[x.dtype], {SEED: torch.tensor(1)})
        self._x, self._stored = x.float().reshape(self.grid.size), stored or {}
        self._matrices = self.grid.size[0] // cases
        self._required = {declared.name for declared in branch.inputs if declared.default is None}
        self.nodes: list[Node] = []
        self.values: list[Tensor] = []
        self.results: dict[str, int] = {}
        """The node of the codes' bits, and of each field's."""
        if branch.quantize:
            program = _unrolled(branch.quantize)
            for node in program.nodes:
                self._add(node)
            names = CODES, *(field.name for field in branch.fields)
            self.results = dict(zip(names, program.results, strict=True))
        start = len(self.nodes)
        for node in branch.dequantize.nodes:
            args = tuple(start + arg for arg in node.args)
            if node.op in ("codes", "field") and (name := str(node.detail or CODES)) not in self._stored:
                args = (self.results[name],)
            self._add(replace(node, args=args))
        self.output = start + branch.dequantize.results[0]

    def numbers(self, position: int) -> Tensor:
        """A node's value at each element. Bits count as the number that they stand for."""
        node, value = self.nodes[position], self.values[position]
        if node.op in ("codes", "field") and node.args:
            return self.numbers(node.args[0])
        if node.op == "where" and value.dtype == torch.int32:
            truth, a, b = map(self.numbers, node.args)
            return torch.where(truth != 0, a, b)
        if node.op == "encode" and isinstance(node.detail, Cast):
            value = casts.decode(value, node.detail.format)
        return self.grid.spread(value.float(), node.level, ELEMENT).expand(self.grid.size)

    def _level(self, level: Level) -> Level:
        return replace(level, matrices=self._matrices) if level.matrices == ALL else level

    def _add(self, node: Node) -> None:
        node = replace(node, level=self._level(node.level))
        within = self._level(node.detail.over) if isinstance(node.detail, Reduction) else node.level
        args = [self.grid.spread(self.values[arg], self.nodes[arg].level, within) for arg in node.args]
        self.values.append(self._evaluate(node, within, args))
        self.nodes.append(node)

    def _evaluate(self, node: Node, within: Level, args: list[Tensor]) -> Tensor:
        match node.op, node.detail:
            case "const", float(value):
                return self.grid.constant(value)
            case "x", _:
                return self._x
            case "input", name if name in self._required:
                return self.grid.constant(1.0)
            case "input" | "given" | "codes" | "field", name:
                return args[0] if args else self._stored[str(name or CODES)]
            case "encode", Cast() as cast:
                return casts.encode(args[0], cast)
            case "round", Cast() as cast:
                return casts.round_to(args[0], cast)
            case "decode", FloatFormat() | IntFormat() | TableFormat() as format:
                return casts.decode(args[0], format)
            case "dither", Cast() as cast:
                return casts.dither(args[0], args[1], cast)
            case "entry" | "nearest", Field() as book:
                return (casts.entry if node.op == "entry" else casts.nearest)(
                    stand_in(book)[None, None], args[0]
                )
            case "noise", int(stream):
                return self.grid.noise(stream)
            case "index", Level(_, rows, columns):
                return self.grid.index(rows, columns)
            case "round_input", _:
                return self.grid.round_input(args[0])
            case "reduce", Reduction(statistic):
                return self.grid.reduce(statistic, args[0], within, node.level)
        return FUNCTIONS[node.op](*args)

    def unsound(self) -> Tensor:
        """The elements that read back as NaN or Inf, or whose code or fields are."""
        found = [~self.numbers(position).isfinite() for position in (self.output, *self.results.values())]
        return torch.stack(found).any(0)

    def is_sound(self, position: int, element: tuple[int, ...]) -> bool:
        return math.isfinite(self.numbers(position)[element])
