"""Stochastic rounding. `core/randomness.py` defines the generator."""

import triton
import triton.language as tl

from qgen.runtime.kernels.common.triton.arithmetic import bits_of, from_bits, limited, with_sign_of
from qgen.runtime.kernels.common.triton.tile import places


@triton.jit
def folded(v: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    product = v.to(tl.uint32).to(tl.uint64) * FACTOR
    return product.to(tl.uint32) ^ (product >> 32).to(tl.uint32)


@triton.jit
def stirred(v: tl.tensor) -> tl.tensor:
    return folded(folded(v, 0x53C5CA59), 0x74743C1B)


@triton.jit
def noise(tile: tl.tuple, INDEX: tl.constexpr, STREAM: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    SEED: tl.constexpr = CONFIG.given[INDEX]
    if SEED.kind == "number":
        key = (tl.zeros((1, 1, 1), tl.int32) + tile.arrays[SEED.array]).to(tl.uint32)
    else:
        seed = tl.zeros((1, 1, 1), tl.int64) + tl.load(tile.arrays[SEED.array])
        key = seed.to(tl.uint32) ^ stirred(seed >> 32)
    stride = tl.full((1, 1, 1), 0x9E3779B9, tl.uint32)
    row, column, _ = places(tile, CONFIG.element, CONFIG)
    row = (tile.matrix * tile.rows + row).to(tl.uint32)
    start = stirred(stirred(key + (STREAM + 1) * stride) + row * stride)
    word = stirred(start + (column >> 1).to(tl.uint32) * stride) | 0x10001
    return from_bits(tl.where(column & 1 == 1, word >> 16, word & 0xFFFF) | 0x43000000) - 128.5


@triton.jit
def dither(v: tl.tensor, noise: tl.tensor, CAST: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    size = tl.abs(limited(v, CAST.high, CONFIG))
    binade = from_bits(bits_of(tl.maximum(size, CAST.format.least_normal)) & 0x7F800000)
    shaken = tl.abs(tl.fma(noise, binade * (1.0 / (1 << CAST.format.mantissa)), size))
    lifted = binade * (1.0 * (1 << CAST.format.dropped))
    return with_sign_of((shaken + lifted) - lifted, v)
