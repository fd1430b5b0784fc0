// Plain tensors as a kernel's input or output.

#pragma once

#include "formats.cuh"
#include "tile.cuh"

namespace qg {

// Elements as loaded. Their extremes are found two at a time while they are still 16 bits wide.
template <class Format, int Unroll, int Chunk>
struct Loaded : Many<float, Unroll, Chunk> {
  static constexpr bool paired = Format::bits == 16 && Chunk > 1;
  Words<Format::bits * Chunk> words[Unroll];
  float amax[Unroll];  // several steps ask for it

  QG_FN Loaded& unpack() {
    QG_UNROLL for (int u = 0; u < Unroll; ++u) {
      QG_UNROLL for (int v = 0; v < Chunk; ++v) this->at[u][v] = Format::decode(words[u].get(v * Format::bits, Format::bits));
      if constexpr (paired) amax[u] = fabsf(fold_pairs<Format>(words[u], larger_pair<Format>));
    }
    return *this;
  }
};

// `Offsets` is the operand that lists where each matrix starts, where no one stride does.
template <int I, class Format, int Offsets = -1>
struct Values {
  using Rows = Values;  // of an input, the part that each row has its own of
  static constexpr int bytes = Format::bits / 8;

  template <class Tile>
  static QG_FN u8* address(const Tile& tile, int u) {
    u8* found = tile.template address<I>(tile.row[u], tile.route[u], tile.column[u], Tile::aligned ? bytes : tile.template column_stride<I>());
    if constexpr (Offsets >= 0) found += reinterpret_cast<const i64*>(tile.arrays[Offsets].pointer)[tile.matrix] * bytes;
    return found;
  }

  template <class Tile>
  static QG_FN void prefetch(const Tile& tile) {
    QG_UNROLL for (int u = 0; u < Tile::unroll; ++u) {
      if (tile.count[u]) hw::prefetch(address(tile, u));
    }
  }

  // Elements that do not exist read as zero.
  template <class Tile>
  static QG_FN auto load(const Tile& tile) {
    Loaded<Format, Tile::unroll, Tile::chunk> x;
    QG_UNROLL for (int u = 0; u < Tile::unroll; ++u) {
      const int count = tile.reads(u) ? tile.count[u] : 0;
      if constexpr (!Tile::aligned) load_strided<bytes>(x.words[u], address(tile, u), tile.template column_stride<I>(), count);
      else if (count) load_aligned(x.words[u], address(tile, u));
    }
    return x.unpack();
  }

  // As a producer's input.
  template <class Tile, class Value>
  static QG_FN auto resolve(const Tile& tile, const Value&) { return load(tile); }

  template <int Chunk, class Value>
  static QG_FN auto words_to_store(const Value& values, int u) {
    const auto chunk = tabulate<1, Chunk>([&](int, int v) { return values(u, v); });
    return words_of<Format::bits, Chunk>(encode<Format>(chunk, -infinity(), infinity()), 0);
  }

  template <int Chunk, int Unroll>
  static QG_FN auto words_to_store(const Loaded<Format, Unroll, Chunk>& x, int u) { return x.words[Unroll > 1 ? u : 0]; }

  template <class Tile, class Value>
  static QG_FN void store(const Tile& tile, const Value& values) {
    QG_UNROLL for (int u = 0; u < Tile::unroll; ++u) {
      const auto words = words_to_store<Tile::chunk>(values, u);
      const int count = tile.writes(u) ? tile.count[u] : 0;
      if constexpr (!Tile::aligned) store_strided<bytes>(words, address(tile, u), tile.template column_stride<I>(), count);
      else if (count) store_aligned(words, address(tile, u));
    }
  }
};

}  // namespace qg
