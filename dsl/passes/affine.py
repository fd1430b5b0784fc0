"""Splitting a decoding into what depends on the code alone, and what depends on the fields alone.

A matmul then needs only bit tricks or a lookup for a weight, and the spec's arithmetic once for each group:

    value = ((tables[choice][code] - offset) * scale + shift) * row_scale
"""

import functools
import itertools
from dataclasses import dataclass, replace

from qgen.dsl.errors import Location, Source
from qgen.dsl.ir.decoding import Decoding, Values
from qgen.dsl.ir.formats import BF16, F32, Cast, FloatFormat, Format, IntFormat, TableFormat
from qgen.dsl.ir.levels import ALL, ELEMENT
from qgen.dsl.ir.program import Node, Program
from qgen.dsl.passes import fold
from qgen.dsl.passes.graph import Graph, finest
from qgen.dsl.passes.linearity import unrounded

Table = tuple[float, ...]
MOST_FACTORS = 256
"""Repeated squaring would give exponentially many."""


@dataclass(frozen=True)
class _Form:
    """Its terms are nodes. The scale is a product of `factors`."""

    choice: int
    offset: int | None = None
    factors: tuple[int, ...] = ()
    shift: int | None = None


class _NotAffine(Exception):
    pass


def affine(program: Program) -> tuple[Decoding, Program] | None:
    """The program's results are the scale, the offset, the shift, the choice and the row's scale."""
    try:
        return _Splitter(program).split()
    except _NotAffine:
        return None


class _Splitter:
    def __init__(self, program: Program) -> None:
        self.graph = Graph(Location(Source("", "")), program.nodes)
        self.nodes = self.graph.nodes
        last = self.nodes[program.results[0]]
        to_bf16 = last.op == "round" and last.detail == Cast.to(BF16)  # as the matmul rounds anyway
        self.result = last.args[0] if to_bf16 else self.nodes.index(unrounded(last, program.nodes))
        self.tables: list[Table] = []
        self.of_code: dict[int, Table] = {}
        self.of_fields: set[int] = set()
        self.visits = itertools.count()
        self.form = functools.cache(self._form)
        self.formats = [
            n.detail
            for n in self.nodes
            if isinstance(n.detail, Format) and self.nodes[n.args[0]].op == "codes"
        ]
        for index, node in enumerate(self.nodes):
            if node.op != "codes" and all(argument in self.of_fields for argument in node.args):
                self.of_fields.add(index)
            elif table := self._table(node):
                self.of_code[index] = table

    def _table(self, node: Node) -> Table | None:
        if isinstance(node.detail, Format) and self.nodes[node.args[0]].op == "codes":
            return (
                tuple(map(node.detail.value, range(1 << node.detail.bits))) if node.detail.bits <= 8 else None
            )
        constants = [self.graph.constant(argument) for argument in node.args]
        columns = [self.of_code.get(argument) for argument in node.args]
        if node.op in ("codes", "encode", "decode", "entry") or (None, None) in zip(
            constants, columns, strict=True
        ):
            return None
        size = max(len(column or ()) for column in columns)
        rows = zip(
            *(column or (known,) * size for column, known in zip(columns, constants, strict=True)),
            strict=True,
        )
        if isinstance(node.detail, Cast):
            return tuple(fold.rounded(value, node.detail) for (value,) in rows)
        return tuple(
            (r[1] if r[0] else r[2]) if node.op == "where" else fold.apply(node.op, *r) for r in rows
        )

    def _chosen(self, table: Table) -> int:
        if repr(table) not in map(repr, self.tables):
            self.tables.append(table)
        return self.graph.const(list(map(repr, self.tables)).index(repr(table)))

    def _form(self, index: int) -> _Form:
        node, apply = self.nodes[index], self.graph.apply
        if index in self.of_code:
            return _Form(self._chosen(self.of_code[index]))
        if node.op == "where" and node.args[0] in self.of_fields:
            return self._either(*node.args)
        if node.op == "neg":
            return self._times(self.form(node.args[0]), self.graph.const(-1))
        shared = [argument for argument in node.args if argument in self.of_fields]
        if node.op not in ("add", "sub", "mul", "div") or not shared:
            raise _NotAffine
        [other], leads = shared, node.args[0] not in shared
        own = self.form(node.args[not leads])
        if node.op == "mul":
            return self._times(own, other)
        if node.op == "div":
            if not leads:
                raise _NotAffine
            return self._times(own, apply("div", self.graph.const(1), other))
        if node.op == "sub" and not leads:
            own = self._times(own, self.graph.const(-1))
        subtracts = node.op == "sub" and leads
        if own == _Form(own.choice):
            return replace(own, offset=other if subtracts else apply("neg", other))
        if own.shift is None:
            return replace(own, shift=apply("neg", other) if subtracts else other)
        return replace(own, shift=apply("sub" if subtracts else "add", own.shift, other))

    def _times(self, form: _Form, factor: int) -> _Form:
        shift = None if form.shift is None else self.graph.apply("mul", form.shift, factor)
        return replace(form, factors=(*form.factors, *self._factors(factor)), shift=shift)

    def _factors(self, index: int) -> list[int]:
        node = self.nodes[index]
        if next(self.visits) > MOST_FACTORS:
            raise _NotAffine
        if node.op == "div" and self.graph.constant(node.args[0]) != 1:
            return [*self._factors(node.args[0]), self.graph.apply("div", self.graph.const(1), node.args[1])]
        return [each for own in node.args for each in self._factors(own)] if node.op == "mul" else [index]

    def _product(self, factors: list[int]) -> int:
        return functools.reduce(lambda a, b: self.graph.apply("mul", a, b), factors, self.graph.const(1))

    def _either(self, test: int, *branches: int) -> _Form:
        zero = self.graph.const(0)
        some = self.form(next(each for each in branches if each not in self.of_fields))
        a, b = (
            _Form(some.choice, some.offset, (zero,), None if self.graph.constant(each) == 0 else each)
            if each in self.of_fields
            else self.form(each)
            for each in branches
        )

        def either(x: int | None, y: int | None) -> int | None:
            return x if x == y else self.graph.where(test, zero if x is None else x, zero if y is None else y)

        common = [each for each in a.factors if a.factors.count(each) == b.factors.count(each)]
        own = [self._product([each for each in form.factors if each not in common]) for form in (a, b)]
        factors = (*common, self.graph.where(test, *own))
        return _Form(
            self.graph.where(test, a.choice, b.choice),
            either(a.offset, b.offset),
            factors,
            either(a.shift, b.shift),
        )

    def _significant_bits(self, index: int) -> int:
        """At most so many, beside a leading one."""
        node = self.nodes[index]
        if node.op in ("pow2", "pow2_floor", "pow2_ceil") or abs(self.graph.constant(index) or 0) == 1:
            return 0
        if isinstance(node.format, FloatFormat):
            return node.format.mantissa
        return node.format.bits - 1 if isinstance(node.format, IntFormat) else F32.mantissa

    def split(self) -> tuple[Decoding, Program]:
        form, nodes, zero = self.form(self.result), self.nodes, self.graph.const(0)
        factors = [each for each in form.factors if self.graph.constant(each) != 1]
        spanning = [each for each in factors if nodes[each].level.columns == ALL and form.shift is None]
        within = [each for each in factors if each not in spanning]
        terms = [
            self._product(within),
            *(zero if t is None else t for t in (form.offset, form.shift)),
            form.choice,
        ]
        program = self.graph.program([*terms, self._product(spanning)])
        if (level := finest(node.level for node in program.nodes)) == ELEMENT:
            raise _NotAffine
        mantissas = [bits for bits in map(self._significant_bits, within) if bits]
        formats = dict.fromkeys(node.format for node in program.nodes)
        decoding = Decoding(
            tables=tuple(map(self._named, self.tables)),
            level=level,
            fields=tuple(str(node.detail) for node in self.graph.program(terms).nodes if node.op == "field"),
            scale_bits=min(24, max(1, sum(mantissas) + len(mantissas))) if within else 0,
            offset=None if form.offset is None else nodes[form.offset].format or F32,
            shifts=form.shift is not None,
            lookups=tuple(each.bits for each in formats if isinstance(each, TableFormat)),
        )
        return decoding, program

    def _named(self, table: Table) -> Values:
        same = (f for f in self.formats if repr(tuple(map(f.value, range(len(table))))) == repr(table))
        return next(same, table)
