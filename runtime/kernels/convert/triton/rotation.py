"""The Hadamard rotation of each run of values. A run lies in neighbouring slots of a tile."""

import triton
import triton.language as tl

from qgen.runtime.kernels.common.triton.arithmetic import bits_of, from_bits, number_of_bits
from qgen.runtime.kernels.common.triton.tile import places


@triton.jit
def flipped(x: tl.tensor, tile: tl.tuple, ROTATION: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    if len(ROTATION.flips) > 0:
        place = (places(tile, CONFIG.element, CONFIG)[1] & ((1 << ROTATION.bits) - 1)).to(tl.int32)
        word = tl.zeros_like(place)
        for i in tl.static_range(len(ROTATION.flips)):
            word = tl.where(place >> 4 == i, ROTATION.flips[i], word)
        x = from_bits(bits_of(x) ^ (word >> (place & 15) << 31))
    return x


@triton.jit
def mixed(x: tl.tensor, ROTATION: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """A value's partner is what the sum of their bits lacks, wherever the two are held."""
    runs = tl.reshape(x * number_of_bits(ROTATION.factor), tl.constexpr(ROTATION.tree))
    for i in tl.static_range(tl.constexpr(ROTATION.bits)):
        bits = bits_of(runs)
        partners = from_bits(tl.sum(bits, ROTATION.bits - i, keep_dims=True).to(tl.int32) - bits)
        is_second = tl.reshape(tl.arange(0, 2), tl.constexpr(ROTATION.axes[i])) == 1
        runs = tl.fma(runs, tl.where(is_second, -1.0, 1.0), partners)
    return tl.reshape(runs, x.shape)
