"""The prepared matmul's launch shapes, with their `costs.Times` as fitted on an H200.

Each costs a compile at the first call, so one that saves under half a percent on average is left out.
"""

import functools

from qgen.runtime.kernels.gemm.prepared.program import Shape

Table = dict[Shape, tuple[float, ...]]

_bulk = functools.partial(Shape, bulk=True)
_wgmma = functools.partial(Shape, bulk=True, wgmma=True)
_split = functools.partial(_wgmma, splits=True)

DENSE: Table = {
    Shape(2, 16, 8, 6, ways=8, blocks=2): (1.16, 0.14, 0.24, 0.98),
    _bulk(8, 64, 8, 4, ways=4, blocks=2): (0.98, 0.2, 0.41, 1.0),
    _bulk(8, 192, 12, 4, ways=2): (1.23, 0.53, 0.2, 1.4),
    _bulk(16, 32, 8, 6, ways=4, blocks=2): (1.11, 0.1, 0.3, 1.04),
    _wgmma(16, 192, 12, 6): (1.54, 0.21, 0.2, 1.03),
    _split(32, 64, 4, 6, blocks=3): (1.93, 0.05, 0.18, 0.41, 0.57),
    _split(32, 128, 8, 6, blocks=2): (0, 0.17, 0.23, 0.84, 1.57),
    _wgmma(32, 192, 12, 6): (1.05, 0.25, 0.21, 1.66),
    _split(64, 128, 8, 6): (0.16, 0.26, 0.15, 2.68, 0.66),
    _wgmma(64, 192, 12, 6): (0.88, 0.59, 0, 1.72),
    _split(128, 128, 8, 4): (0, 0.52, 0.14, 2.31, 1.16),
    _wgmma(128, 192, 12, 4): (0, 0.8, 0.16, 1.78),
    _split(256, 128, 8, 3): (0, 1.16, 0.06, 4.64, 0.95),
}
GROUPED: Table = {
    _bulk(8, 64, 8, 4, ways=4, blocks=2): (2.42, 0.26, 0.34, 0.36),
    _bulk(8, 256, 8, 5, blocks=2): (1.94, 0.18, 0.33, 0.79),
    _bulk(16, 256, 8, 5, blocks=2): (1.78, 0.26, 0.37, 0.97),
    _split(16, 64, 4, 8, blocks=3): (2.59, 0.02, 0.15, 0.51, 1.14),
    _split(32, 128, 8, 6, blocks=2): (4.46, 0.19, 0.2, 0.84, 1.0),
    _wgmma(64, 192, 12, 6): (7.19, 0.52, 0.02, 1.3),
    _split(128, 128, 8, 4): (0, 0.54, 0.12, 1.47, 1.0),
    _wgmma(128, 192, 12, 4): (0, 0.44, 0.52, 1.56),
    _wgmma(256, 128, 8, 3): (0, 0.84, 0.44, 2.72),
}
EIGHT_BIT: Table = {
    _split(16, 64, 4, 8, blocks=3): (1.5, 0.05, 0.17, 0.41, 0.43),
    _wgmma(16, 192, 12, 6): (2.27, 0, 0.41, 0),
    _split(32, 128, 8, 6, blocks=2): (0, 0.17, 0.23, 1.15, 1.18),
    _split(64, 64, 4, 6, blocks=2): (2.44, 0.07, 0.2, 0.44, 0.53),
    _wgmma(64, 192, 12, 6): (0, 0.56, 0, 2.87),
    _split(128, 128, 8, 6): (0.09, 0.52, 0.1, 2.95, 0.87),
    _wgmma(128, 192, 12, 6): (0.28, 0.52, 0.2, 3.36),
}
PORTABLE: Table = {
    Shape(16, 32, 8, 4, ways=4): (0, 0.18, 0.26, 2.52),
    Shape(16, 128, 8, 6): (0, 0.1, 0.26, 1.23),
    Shape(16, 192, 12, 6): (0.26, 0.22, 0.21, 2.41),
    Shape(32, 64, 8, 4, ways=2): (1.05, 0.57, 0.04, 0.64),
    Shape(32, 128, 8, 5): (0.8, 0.24, 0.2, 1.54),
    Shape(64, 128, 8, 4): (2.73, 0.54, 0.22, 1.77),
}
PORTABLE_16_BIT: Table = PORTABLE | {Shape(64, 256, 8, 3): (0, 1.13, 0.2, 2.01)}


def table(hopper: bool, bits: int, grouped: bool) -> Table:
    """`bits` are those of what the tensor cores get."""
    if hopper:
        return EIGHT_BIT if bits == 8 else GROUPED if grouped else DENSE
    return PORTABLE if bits == 8 else PORTABLE_16_BIT
