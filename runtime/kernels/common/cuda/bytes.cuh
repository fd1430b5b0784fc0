// Runs of bits in registers, and moving them to and from memory in the widest aligned pieces.

#pragma once

#include "many.cuh"

namespace qg {

template <int Bits>
struct Words {
  static constexpr int size = (Bits + 31) / 32;
  u32 at[size] = {};

  QG_FN u32 get(int position, int width) const {
    const int word = position / 32, shift = position % 32;
    const u32 high = shift + width > 32 ? at[word + 1] << (32 - shift) : 0;
    return (at[word] >> shift | high) & ones(width);
  }

  // `value` must fit `width`, and its place must still be zero.
  QG_FN void put(int position, int width, u32 value) {
    const int word = position / 32, shift = position % 32;
    at[word] |= value << shift;
    if (shift + width > 32) at[word + 1] |= value >> (32 - shift);
  }
};

// Codes, along with the dense words that they came from or are bound for.
template <int Bits, int U, int W>
struct Packed : Many<u32, U, W> {
  Words<Bits * W> words[U];

  QG_FN Packed& unpack() {
    QG_UNROLL for (int i = 0; i < U * W; ++i) this->at[i / W][i % W] = words[i / W].get(i % W * Bits, Bits);
    return *this;
  }
};

template <int Bits, int Chunk, int U, int W>
QG_FN auto words_of(const Many<u32, U, W>& codes, int u, int count = Chunk) {
  Words<Bits * Chunk> words;
  QG_UNROLL for (int v = 0; v < Chunk; ++v) words.put(v * Bits, Bits, v < count ? codes(u, v) : 0);
  return words;
}

template <int Bits, int Chunk, int U>
QG_FN auto words_of(const Packed<Bits, U, Chunk>& codes, int u) { return codes.words[U > 1 ? u : 0]; }

template <int Bytes> struct alignas(Bytes) Unit { u32 at[Bytes / 4]; };
template <> struct Unit<2> { u16 at[1]; };
template <> struct Unit<1> { u8 at[1]; };

QG_CONST int widest_unit(int bytes) { return smaller(bytes & -bytes, 16); }

template <int Width, int Bits>
QG_FN void load_unit(Words<Bits>& words, int byte, const u8* address) {
  const Unit<Width> unit = *reinterpret_cast<const Unit<Width>*>(address);
  QG_UNROLL for (int i = 0; i < (Width + 3) / 4; ++i) words.put(8 * byte + 32 * i, smaller(8 * Width, 32), unit.at[i]);
}

template <int Bits>
QG_FN void load_aligned(Words<Bits>& words, const u8* address) {
  constexpr int width = widest_unit(Bits / 8);
  QG_UNROLL for (int byte = 0; byte < Bits / 8; byte += width) load_unit<width>(words, byte, address + byte);
}

template <int Bits>
QG_FN void store_aligned(const Words<Bits>& words, u8* address) {
  constexpr int width = widest_unit(Bits / 8);
  QG_UNROLL for (int byte = 0; byte < Bits / 8; byte += width) {
    Unit<width> unit;
    QG_UNROLL for (int i = 0; i < (width + 3) / 4; ++i) unit.at[i] = words.get(8 * byte + 32 * i, smaller(8 * width, 32));
    *reinterpret_cast<Unit<width>*>(address + byte) = unit;
  }
}

// The slow way: the first `count` units, `stride` bytes apart.
template <int Width, int Bits>
QG_FN void load_strided(Words<Bits>& words, const u8* address, u64 stride, int count) {
  QG_UNROLL for (int i = 0; i < Bits / 8 / Width; ++i) {
    if (i < count) load_unit<Width>(words, i * Width, address + i * stride);
  }
}

template <int Width, int Bits>
QG_FN void store_strided(const Words<Bits>& words, u8* address, u64 stride, int count) {
  QG_UNROLL for (int i = 0; i < Bits / 8 / Width; ++i) {
    if (i < count) reinterpret_cast<Unit<Width>*>(address + i * stride)->at[0] = words.get(8 * Width * i, 8 * Width);
  }
}

}  // namespace qg
