"""Shapes and buffers for any number of tokens, which is the first dimension above 1."""

import math
from collections.abc import Callable, Iterable, Sequence

from qgen.dsl.ir.levels import Level
from qgen.runtime.core import shapes
from qgen.runtime.core.layouts import Buffer
from qgen.runtime.core.shapes import Shape, Triple


class Batch:
    def __init__(self, shape: Sequence[int]) -> None:
        self.dim = next((dim for dim, extent in enumerate(shape[:-1]) if extent != 1), None)
        self.resizable = self.dim is not None and 0 not in shape
        self.own = shapes.matrices_of(shape)
        self.head, self.tail = tuple(shape[: self.dim]), tuple(shape[(self.dim or 0) + 1 :])
        self._matrices = math.prod(self.tail[:-2]) if len(self.tail) > 1 else 0

    def shape(self, tokens: int) -> Shape:
        return *self.head, tokens, *self.tail

    def size(self, tokens: int | None) -> Triple:
        """As [matrices, rows, columns]. None stands for its own number."""
        if tokens is None:
            return self.own
        _, rows, columns = self.own
        return (tokens * self._matrices, rows, columns) if self._matrices else (1, tokens, columns)

    def buffers(
        self, of_shape: Callable[[Shape], list[Buffer]], levels: Iterable[Level]
    ) -> list[Callable[[int], Buffer]]:
        """Each in a few operations, from how it grows between three numbers of tokens."""
        many = 2048 * math.prod(level.rows or 1 for level in levels)
        probes = (of_shape(self.shape(tokens)) for tokens in (1, many, 2 * many))
        return [_growing(least, some, twice, many) for least, some, twice in zip(*probes, strict=True)]


def _growing(least: Buffer, some: Buffer, twice: Buffer, tokens: int) -> Callable[[int], Buffer]:
    """One extent follows the tokens, in steps. Some strides follow it, in steps of their own."""
    if some == twice:
        return lambda _: some
    [dim] = [dim for dim, extent in enumerate(some.shape) if extent != twice.shape[dim]]
    head, tail, step, dtype = some.shape[:dim], some.shape[dim + 1 :], least.shape[dim], some.dtype
    every, new = tokens * step // some.shape[dim], tuple.__new__
    if some.strides == twice.strides and (every, step, head) == (1, 1, ()):
        strides = some.strides
        return lambda n: new(Buffer, ((n,) + tail, strides, dtype))  # noqa: RUF005 - the usual case, at its fastest
    if some.strides == twice.strides:
        return lambda n: new(Buffer, ((*head, -(-n // every) * step, *tail), some.strides, dtype))
    steps = zip(least.strides, some.strides, twice.strides, strict=True)
    rules = [(first, 1 << 62 if own == double else tokens * first // own) for first, own, double in steps]
    return lambda n: new(
        Buffer,
        ((*head, -(-n // every) * step, *tail), tuple([-(-n // per) * unit for unit, per in rules]), dtype),
    )
