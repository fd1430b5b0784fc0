"""A conversion as the constexpr config that its Triton kernel reads."""

import functools
import math
from typing import Any

from qgen.dsl.ir.formats import f32_bits
from qgen.dsl.ir.levels import COLUMN, ELEMENT
from qgen.dsl.ir.rotation import Rotation
from qgen.runtime.core.arithmetic import IDENTITY
from qgen.runtime.core.dtypes import VALUE_FORMATS
from qgen.runtime.core.scheme import Reduce
from qgen.runtime.kernels.common.reader import Cells, Storage, Values
from qgen.runtime.kernels.common.tiling import ceil_log2
from qgen.runtime.kernels.common.triton.constexpr import Config
from qgen.runtime.kernels.common.triton.reader_config import Spelling
from qgen.runtime.kernels.convert.kernel import Computed, Emit, InTile, Kernel, Passed
from qgen.runtime.kernels.convert.triton import shapes


def config_of(kernel: Kernel, target: str | None, dependent_launch: bool) -> Config:
    """`target` is None for the interpreter."""
    spelling, input, output = _Spelling(kernel, shapes.run(kernel)), kernel.input, kernel.output
    quantizer, shared = (
        output.variant.quantizer if isinstance(output, Storage) else None,
        spelling.tile(target),
    )
    shared |= {"gathers": kernel.gathers, "backwards": kernel.backwards}
    tensors = input.tensors if isinstance(input, Computed) else [input] * isinstance(input, Values)
    early = [] if shared["routing"].masks_input or kernel.follows_own else tensors
    uses = kernel.statistics[kernel.produced :]
    alike = isinstance(input, Values) and isinstance(output, Values) and input.dtype == output.dtype
    return Config(
        **shared,
        schemes=tuple(end.variant.key for end in (input, output) if isinstance(end, Storage)),
        dependent_launch=dependent_launch,
        early_tiles=shapes.PREFETCHED // kernel.tiling.slots,
        prefetched=tuple(
            spelling.end(t, False) for t in early if isinstance(t, Values) and t.offsets is None
        ),
        copies=alike and not (kernel.undone or kernel.applied),
        undone=kernel.undone and _rotation(kernel.undone, kernel.tiling.slots),
        applied=kernel.applied and _rotation(kernel.applied, kernel.tiling.slots),
        input=spelling.produced(input, shared) if isinstance(input, Computed) else spelling.end(input, False),
        output=spelling.end(output, stores=True),
        given=tuple(map(spelling.given, kernel.given)),
        statistics=tuple(map(spelling.statistic, uses, quantizer.statistics if quantizer else ())),
    )


def _rotation(rotation: Rotation, slots: int) -> Config:
    """Its `tree` has an axis for each bit of a place in a run, and `axes` has the shape of each."""
    bits, firsts = ceil_log2(rotation.size), range(0, rotation.size if rotation.flips else 0, 16)
    return Config(
        bits=bits,
        factor=f32_bits(rotation.factor),
        flips=tuple(rotation.flips >> first & 0xFFFF for first in firsts),
        tree=(slots >> bits, *[2] * bits),
        axes=tuple((*[1] * (bits - bit), 2, *[1] * bit) for bit in range(bits)),
    )


class _Spelling(Spelling):
    kernel: Kernel

    def produced(self, input: Computed, shared: dict[str, Any]) -> Config:
        """A producer has a config of its own, for its inputs and its statistics."""
        uses = zip(self.kernel.statistics, input.producer.statistics, strict=False)
        statistics = tuple(self.statistic(use, reduce, in_order=False) for use, reduce in uses)
        written = None if self.kernel.gathers else input.written
        return Config(
            kind="produced",
            producer=input.producer.key,
            config=Config(**shared, given=tuple(map(self.given, input.inputs)), statistics=statistics),
            written=self.values(written, stores=True) if isinstance(written, Values) else None,
        )

    def given(self, given: Passed) -> Config:
        if isinstance(given, Values):
            return self.values(given, stores=False)
        if isinstance(given, Cells):
            output = self.kernel.output
            if given.level == COLUMN and isinstance(output, Storage) and COLUMN not in output.variant.levels:
                return Config(kind="columns", array=given.array)
            return self.cells(given)
        return Config(kind="number", array=given.array) if given else Config(kind="absent")

    def statistic(self, use: InTile | Emit | Cells | None, reduce: Reduce, in_order: bool = True) -> Config:
        match use:
            case InTile():
                return self._in_tile(use, reduce, in_order)
            case Emit():
                within, patch, to = (
                    self._in_tile(use.within, reduce, in_order),
                    self.level(use.patch),
                    self.cells(use.to),
                )
                return Config(kind="emit", ordered=reduce.ordered, within=within, patch=patch, to=to)
            case Cells():
                return Config(kind="fetch", ordered=reduce.ordered, cells=self.cells(use))
        return Config(kind="skip")

    def _in_tile(self, use: InTile, reduce: Reduce, in_order: bool) -> Config:
        shape, folds, in_chunk = list(self.shape(reduce.over)), [], ceil_log2(self.tiling.chunk)
        for axis, bits in (
            (2, min(use.column_bits, in_chunk)),
            (1, use.column_bits - in_chunk),
            (0, use.row_bits),
        ):
            if bits > 0 and shape[axis] > 1:
                outer, inner = math.prod(shape[: axis + 1]) >> bits, math.prod(shape[axis + 1 :])
                shape[axis] = 1 if (whole := shape[axis] == 1 << bits) else shape[axis]
                sizes = {"outer": outer, "inner": inner, "tree": (outer, *[2] * bits, inner)}
                folds.append(Config(axis=axis, bits=bits, whole=whole, shape=tuple(shape), **sizes))
        # A plain tensor reads as zero where it ends, which changes no magnitude.
        padded = (
            reduce.of_input and isinstance(self.kernel.input, Values) and reduce.statistic in ("amax", "peak")
        )
        rounded = reduce.of_input and not isinstance(self.kernel.input, Computed)
        step = functools.partial(
            Config,
            kind="in tile",
            in_order=in_order,
            identity=f32_bits(IDENTITY[reduce.statistic]),
            spare_bits=23 - VALUE_FORMATS[self.kernel.dtype].mantissa if rounded else 0,
        )
        over = self.level(reduce.over)
        if padded or not (self.kernel.aligned and reduce.over == ELEMENT and use.column_bits >= in_chunk > 0):
            return step(over=over, folds=tuple(folds), masked=not padded, in_chunks=None)
        chunks = Config(matrices=1, rows=1, columns=1, shape=folds[0].shape, run=0)
        in_chunks = step(over=over, folds=tuple(folds[:1]), masked=False)
        return step(over=chunks, folds=tuple(folds[1:]), masked=True, in_chunks=in_chunks)
