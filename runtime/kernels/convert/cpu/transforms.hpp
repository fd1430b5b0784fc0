// The Hadamard rotation, and the noise of stochastic rounding.

#pragma once

#include "kernels/common/cpu/tile.hpp"

namespace qg {

struct NoRotation { static QG_FN void apply(float*, i64, bool) {} };

// Each word of `Flips` has the signs of 32 values, and a shorter run's are repeated.
template <int Size, u32 FactorBits, u32... Flips>
struct Rotation {
  static QG_FN Floats flipped(Floats v, i64 column) {
    constexpr u32 words[] = {Flips...};
    if constexpr ((Flips | ...) == 0) return v;
    const Words own = words[column / 32 % sizeof...(Flips)] >> column % 32 >> (Words)iota();
    return from_bits(bits_of(v) ^ (Ints)(own << 31));
  }

  template <int Apart>
  static QG_FN Floats within_vector(Floats v) {
    if constexpr (Apart == smaller(Size, lanes)) return v;
    else {
#define QG_PARTNER(i) i ^ Apart
      return within_vector<2 * Apart>(QG_SHUFFLE(v, v, QG_PARTNER) + from_bits(bits_of(v) ^ (sign_bit & ((iota() & Apart) != 0))));
    }
  }

  static QG_FN void apply(float* x, i64 count, bool undoes) {
    for (i64 i = 0; i < count; i += lanes) store(x + i, within_vector<1>((undoes ? load(x + i) : flipped(load(x + i), i)) * from_bits(all_of(FactorBits))));
    for (int apart = lanes; apart < Size; apart *= 2) {
      for (i64 i = 0; i < count; i += lanes, i += i & apart) {
        const Floats a = load(x + i), b = load(x + i + apart);
        store(x + i, a + b), store(x + i + apart, a - b);
      }
    }
    for (i64 i = 0; undoes && i < count; i += lanes) store(x + i, flipped(load(x + i), i));
  }
};

// core/randomness.py defines the generator.
QG_FN u32 stirred(u32 v) {
  const u64 first = u64(v) * 0x53c5ca59, second = u64(u32(first ^ first >> 32)) * 0x74743c1b;
  return second ^ second >> 32;
}

template <int I>
struct Seed {
  static QG_FN Array<float, Element> noise(const Tile& tile, int stream) {
    constexpr u32 stride = 0x9e3779b9;
    const auto found = tile.array<float, Element>();
    const u64 seed = read<u64>(tile.arrays[I].pointer);
    const u32 own = stirred((u32(seed) ^ stirred(seed >> 32)) + (stream + 1) * stride);
    const i64 pairs = (tile.columns + 1) / 2;
    u32* words = static_cast<u32*>(tile.scratch->take(2 * found.pitch));
    for (i64 row = 0; row < tile.rows; ++row) {
      const u32 start = stirred(own + u32(tile.matrix * tile.height + tile.first_row + row) * stride) + u32(tile.first_column / 2) * stride;
      for (i64 i = 0; i < pairs; ++i) words[i] = stirred(start + u32(i) * stride) | 0x10001;
      for (i64 i = 0; i < 2 * pairs; i += lanes) store(found.row(row) + i, to_floats(load(reinterpret_cast<u16*>(words) + i)) * 0x1p-16f - 0.5f);
    }
    return found;
  }
};

}  // namespace qg
