"""The prepared matmul's launch shapes, with their `costs.Times` as fitted on an H200.

Each costs a compile at the first call, so one that saves under half a percent on average is left out.
"""

import functools
from dataclasses import replace

from qgen.runtime.kernels.gemm.prepared.program import Shape

Table = dict[Shape, tuple[float, ...]]

_bulk = functools.partial(Shape, bulk=True)
_wgmma = functools.partial(Shape, bulk=True, wgmma=True)
_split = functools.partial(_wgmma, splits=True)

DENSE: Table = {
    Shape(2, 16, 8, 6, ways=8, blocks=2): (1.18, 0.08, 0.25, 0.81),
    _bulk(8, 64, 8, 4, ways=4, blocks=2): (1.34, 0.09, 0.41, 0.75),
    _bulk(8, 192, 12, 4, ways=2): (1.18, 0.49, 0.2, 0.39),
    _bulk(16, 32, 8, 6, ways=4, blocks=2): (1.45, 0.08, 0.27, 0.57),
    _wgmma(16, 192, 12, 6): (1.18, 0.19, 0.2, 0.15),
    _split(32, 64, 4, 6, blocks=3): (1.18, 0.03, 0.18, 0.56, 0.34),
    _split(32, 128, 8, 6, blocks=2): (1.18, 0.11, 0.23, 0, 1.07),
    _wgmma(32, 192, 12, 6): (1.18, 0.21, 0.21, 1.13),
    _split(64, 128, 8, 6): (1.18, 0.31, 0.09, 1.26, 0.75),
    _wgmma(64, 192, 12, 6): (1.18, 0.56, 0, 1.4),
    _split(128, 128, 8, 4): (1.18, 0.52, 0.12, 1.15, 1.15),
    _wgmma(128, 192, 12, 4): (1.18, 0.87, 0.02, 2.2),
    _split(256, 128, 8, 3): (1.18, 1.16, 0.04, 3.51, 0.94),
}
GROUPED: Table = {
    _bulk(8, 64, 8, 4, ways=4, blocks=2): (2.61, 0.38, 0.21, 0.42),
    _bulk(8, 256, 8, 5, blocks=2): (2.09, 0.22, 0.26, 0.8),
    _bulk(16, 256, 8, 5, blocks=2): (1.8, 0.34, 0.28, 1),
    _split(16, 64, 4, 8, blocks=3): (1.98, 0.21, 0.05, 0.63, 0.28),
    _split(32, 128, 8, 6, blocks=2): (1.18, 0.18, 0.2, 0.87, 1),
    _wgmma(64, 192, 12, 6): (2.09, 0.53, 0.02, 1.33),
    _split(128, 128, 8, 4): (1.18, 0.53, 0.12, 1.43, 1),
    _wgmma(128, 192, 12, 4): (1.18, 0.84, 0.12, 1.46),
    _wgmma(256, 128, 8, 3): (1.18, 0.75, 0.52, 2.57),
}
EIGHT_BIT: Table = {
    _split(16, 64, 4, 8, blocks=3): (1.75, 0.06, 0.16, 0.07, 0.07),
    _wgmma(16, 192, 12, 6): (1.59, 0, 0.41, 0.67),
    _split(32, 128, 8, 6, blocks=2): (1.18, 0.14, 0.25, 0.01, 0.88),
    _split(64, 64, 4, 6, blocks=2): (1.7, 0.07, 0.2, 0.92, 0.21),
    _wgmma(64, 192, 12, 6): (1.18, 0.56, 0, 2),
    _split(128, 128, 8, 6): (1.18, 0.55, 0.08, 1.72, 0.88),
    _wgmma(128, 192, 12, 6): (1.18, 0.52, 0.2, 2.77),
}
PORTABLE: Table = {
    Shape(16, 32, 8, 4, ways=4): (1.18, 0.13, 0.31, 1.28),
    Shape(16, 128, 8, 6): (1.18, 0.16, 0.2, 0.15),
    Shape(16, 192, 12, 6): (1.18, 0.22, 0.21, 1.53),
    Shape(32, 64, 8, 4, ways=2): (1.18, 0.57, 0.04, 0.55),
    Shape(32, 128, 8, 5): (1.18, 0.23, 0.21, 1.27),
    Shape(64, 128, 8, 4): (2.7, 0.55, 0.22, 1.49),
}
PORTABLE_16_BIT: Table = PORTABLE | {Shape(64, 256, 8, 3): (1.18, 1.13, 0.2, 1.12)}
SMALLEST: Table = {Shape(16, 32, 2, 4): (1, 1, 1, 1)}
"""For where large tables leave room for no other."""


def table(hopper: bool, bits: int, grouped: bool, batch_invariant: bool) -> Table:
    """`bits` are those of what the tensor cores get."""
    if hopper:
        listed = EIGHT_BIT if bits == 8 else GROUPED if grouped else DENSE
    else:
        listed = PORTABLE if bits == 8 else PORTABLE_16_BIT
    if not batch_invariant:
        return listed
    alike = {shape: times for shape, times in listed.items() if shape.ways == 1 and shape.wgmma == hopper}
    # With many rows, a cluster would be slow to share out K.
    tall = {shape: times for shape, times in alike.items() if shape.rows == 128 and shape.splits}
    in_turn = {
        replace(shape, splits=False, in_turn=True, stages=shape.stages + 1): times
        for shape, times in tall.items()
    }
    return alike | in_turn
