"""The prepared matmul's launch shapes, with their `costs.Times` on an H100."""

from qgen.runtime.kernels.gemm.prepared.program import Shape

Table = dict[Shape, tuple[float, ...]]

HOPPER: Table = {
    Shape(16, 32, 8, 6, ways=4): (1.5, 0.1, 0.2, 0.5),
    Shape(16, 192, 12, 8, wgmma=True, bulk=True): (1.5, 0.1, 0.2, 0.5, 1.2),
    Shape(256, 128, 8, 3, wgmma=True, bulk=True, beside=2): (1.5, 1.2, 0, 2),
}
PORTABLE: Table = {
    Shape(16, 32, 8, 6, ways=4): (1.5, 0.1, 0.2, 0.5),
    Shape(64, 128, 4, 4): (1.5, 0.6, 0, 1),
}


def table(hopper: bool, bits: int, grouped: bool) -> Table:
    return HOPPER if hopper else PORTABLE
