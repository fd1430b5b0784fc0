// The Hadamard rotation of each run of `Size` values. A run lies in neighbouring slots of a tile.

#pragma once

#include "kernels/common/cuda/reader.cuh"
#include "statistics.cuh"

namespace qg {

// Each word of `Flips` has the signs of 32 values.
template <int Size, u32 FactorBits, u32... Flips>
struct Rotation {
  template <class Tile, class Value>
  static QG_FN auto flipped(const Tile& tile, const Value& x) {
    return tabulate<Tile::unroll, Tile::chunk>([&](int u, int v) {
      const u32 first = Tile::chunk < Size ? tile.column[u] % Size : 0;
      u32 word = 0, number = 0;
      ((word = first / 32 == number++ ? Flips : word), ...);
      if constexpr (Tile::chunk >= Size) return word >> v % Size & 1 ? -x(u, v) : x(u, v);
      else return from_bits(bits_of(x(u, v)) ^ (word >> first % 32 << (31 - v) & sign_bit));
    });
  }

  // Of the slots that lie `Apart`, the first takes their sum and the second their difference.
  template <int Apart, class Tile, int U, int W>
  static QG_FN auto butterflies(const Many<float, U, W>& x) {
    constexpr int lane = Apart / W, chunk = lane / 32, thread = lane < 32 ? lane : lane / U;
    const auto pair = [](float own, float other, bool is_second) { return __fmaf_rn(own, is_second ? -1.0f : 1.0f, other); };
    if constexpr (Apart == Size) return x;
    else if constexpr (chunk < U) {
      return butterflies<2 * Apart, Tile>(tabulate<U, W>([&](int u, int v) {
        if constexpr (lane == 0) return v & Apart ? __fsub_rn(x(u, v ^ Apart), x(u, v)) : __fadd_rn(x(u, v), x(u, v ^ Apart));
        else if constexpr (chunk == 0) return pair(x(u, v), __shfl_xor_sync(~0u, x(u, v), lane), threadIdx.x & lane);
        else return pair(x(u, v), x(u ^ chunk, v), u & chunk);
      }));
    } else {
      __shared__ float shared[U * W][Tile::threads];
      QG_UNROLL for (int i = 0; i < U * W; ++i) shared[i][threadIdx.x] = x(i / W, i % W);
      __syncthreads();
      const auto found = tabulate<U, W>([&](int u, int v) { return pair(x(u, v), shared[u * W + v][threadIdx.x ^ thread], threadIdx.x & thread); });
      __syncthreads();
      return butterflies<2 * Apart, Tile>(found);
    }
  }

  template <class Tile, class Value>
  static QG_FN auto mixed(const Value& x) { return butterflies<1, Tile>(tabulate<Tile::unroll, Tile::chunk>(x) * one(from_bits(FactorBits))); }
};

// Values with each chunk's largest magnitude, which several steps ask for.
template <int U, int W>
struct Measured : Many<float, U, W> { Many<float, U, 1> amax; };

template <class Op, int Chunk, int U>
QG_FN float fold_chunk(const Measured<U, Chunk>& x, int u) {
  if constexpr (same<Op, Amax>) return x.amax(u);
  else return fold<Op, Chunk>([&](int v) { return x(u, v); });
}

template <class Input, class Rotation>
struct Rotated : Input {
  template <class Tile>
  static QG_FN auto load(const Tile& tile) {
    const auto x = Rotation::template mixed<Tile>(Rotation::flipped(tile, Input::load(tile)));
    return Measured<Tile::unroll, Tile::chunk>{x, tabulate<Tile::unroll, 1>([&](int u, int) { return fold_chunk<Amax, Tile::chunk>(x, u); })};
  }
};

// Its values are rounded to `Format`, as storing them would.
template <class Input, class Rotation, class Format>
struct Unrotated : Input {
  template <class Tile>
  static QG_FN auto load(const Tile& tile) {
    const auto x = Rotation::flipped(tile, Rotation::template mixed<Tile>(Input::load(tile)));
    return zero_unless_read(tile, round<Format>(x, -infinity(), infinity()));
  }
};

}  // namespace qg
