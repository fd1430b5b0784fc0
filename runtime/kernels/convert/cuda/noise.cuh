// Stochastic rounding. core/randomness.py defines the generator.

#pragma once

#include "kernels/common/cuda/cells.cuh"

namespace qg {

QG_FN u32 folded(u32 v, u32 factor) {
  const u64 product = u64(v) * factor;
  return u32(product) ^ u32(product >> 32);
}

QG_FN u32 stirred(u32 v) { return folded(folded(v, 0x53c5ca59), 0x74743c1b); }

// A number arrives as its key, and a tensor as an int64.
template <int I, bool InMemory>
struct Seed {
  template <class Tile>
  static QG_FN u32 key(const Tile& tile) {
    if constexpr (!InMemory) return bits_of(tile.arrays[I].number);
    const u64 seed = *reinterpret_cast<const u64*>(tile.arrays[I].pointer);
    return u32(seed) ^ stirred(seed >> 32);
  }

  template <int Stream, class Tile>
  static QG_FN auto noise(const Tile& tile) {
    constexpr u32 stride = 0x9e3779b9;
    const u32 own = stirred(key(tile) + (Stream + 1) * stride);
    return tabulate<Tile::unroll, Tile::chunk>([&](int u, int v) {
      const u32 start = stirred(own + u32(tile.matrix * tile.rows + tile.row[u]) * stride);
      const u32 word = stirred(start + u32(tile.column[u] / 2) * stride + v / 2 * stride) | 0x10001;
      const bool is_high = (Tile::chunk > 1 ? v : tile.column[u]) % 2;
      return __fsub_rn(from_bits(__byte_perm(word, bits_of(128.0f), is_high ? 0x7632 : 0x7610)), 128.5f);
    });
  }
};

// Dithered values, with what they came from, which a cast to their own format takes in fewer instructions.
template <class Format, int U, int W>
struct Dithered : Many<float, U, W> { Many<float, U, W> values, noises; };

template <class Format, class Values, int U, int W>
QG_FN auto dither(const Values& values, const Many<float, U, W>& noises) {
  const auto move = [](float v, float noise) {
    const float a = hw::min(fabsf(v), Format::largest()), lifted = __fmul_rn(Format::binade(a), 1 << Format::dropped);
    return copysignf(__fsub_rn(__fadd_rn(Format::shaken(a, noise), lifted), lifted), v);
  };
  return Dithered<Format, U, W>{each(move, values, noises), tabulate<U, W>(values), noises};
}

template <class Format, Operand Known = Operand::any, int U, int W>
QG_FN auto encode(const Dithered<Format, U, W>& own, float low, float high) {
  constexpr int together = Format::together;
  if constexpr (!Format::in_hardware && together > 1 && W % together == 0) {
    if (low == -high) {
      Packed<Format::bits, U, W> codes;
      QG_UNROLL for (int i = 0; i < U * W; i += together) {
        const u32 word = Format::template encode_together<Known>(&own.values.at[i / W][i % W], low, high, &own.noises.at[i / W][i % W]);
        codes.words[i / W].put(i % W * Format::bits, together * Format::bits, word);
      }
      return codes.unpack();
    }
  }
  return encode<Format, Known>(static_cast<const Many<float, U, W>&>(own), low, high);
}

}  // namespace qg
