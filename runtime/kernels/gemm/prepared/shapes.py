"""The prepared matmul's launch shapes, with their `costs.Times`."""

import functools

from qgen.runtime.kernels.gemm.prepared.program import Shape

Table = dict[Shape, tuple[float, ...]]

_bulk = functools.partial(Shape, bulk=True)
_wgmma = functools.partial(Shape, bulk=True, wgmma=True)

PAIRS: Table = {
    Shape(2, 16, 8, 8, ways=8, blocks=2): (1.5, 0.2, 0.1, 0.5),
    _bulk(16, 32, 8, 8, ways=4, blocks=2): (1.8, 0.2, 0.2, 0.5),
    _bulk(8, 192, 12, 4, ways=2): (1.5, 0.7, 0.0, 0.5),
    _wgmma(16, 192, 12, 6): (1.5, 0.39, 0, 0.5),
    _wgmma(16, 128, 8, 8, blocks=2): (1.5, 0.03, 0.25, 0.5),
    _wgmma(32, 64, 4, 8, blocks=3, splits=True): (1.5, 0.05, 0.17, 0.5, 1.2),
    _wgmma(64, 192, 12, 6): (1.5, 0.62, 0, 1),
    _wgmma(128, 192, 12, 4): (1.5, 0.97, 0, 2),
    _wgmma(128, 128, 8, 4, splits=True): (1.5, 0.7, 0, 2, 1.5),
    _wgmma(256, 128, 8, 3, splits=True): (1.5, 1.25, 0, 3, 2),
}
QUADS: Table = {
    _wgmma(16, 64, 4, 8, blocks=3, splits=True): (1.5, 0.05, 0.17, 0.5, 1.2),
    _wgmma(16, 192, 12, 6): (1.5, 0.42, 0, 0.5),
    _wgmma(128, 192, 12, 6, turns=3): (1.5, 0.7, 0, 2),
}
PORTABLE: Table = {
    Shape(16, 32, 8, 6, ways=4): (1.5, 0.1, 0.2, 0.5),
    Shape(16, 192, 12, 6): (1.5, 0.45, 0, 0.5),
    Shape(64, 128, 8, 4): (1.5, 0.8, 0, 1),
}


def table(hopper: bool, bits: int, grouped: bool) -> Table:
    return PORTABLE if not hopper else PAIRS if bits == 16 else QUADS
