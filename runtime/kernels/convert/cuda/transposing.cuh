// The kernel template for a tensor and its transpose. A block reads one square tile, and quantizes it both ways.

#pragma once

#include "convert.cuh"

namespace qg {

constexpr int square = 128, square_vectors = square / 8;

// A tile of 16-bit values. Its vectors are swizzled, so that the lanes which read down a column meet different banks.
QG_FN Unit<16>* staged_vector(u32 row, u32 column) {
  __shared__ Unit<16> shared[square * square_vectors];
  return shared + row * square_vectors + (column / 8 ^ row / 16);
}

// The first problem's input, which it leaves for the second.
template <class Values>
struct Staged : Values {
  template <class Tile>
  static QG_FN auto load(const Tile& tile) {
    const auto x = Values::load(tile);
    if constexpr (Values::bytes == 2) {
      QG_UNROLL for (int i = 0; i < Tile::unroll * Tile::chunk; i += 8) {
        const int u = i / Tile::chunk, v = i % Tile::chunk;
        const u32* words = x.words[u].at + v / 2;
        *staged_vector(tile.row[u] % square, tile.column[u] % square + v) = {{words[0], words[1], words[2], words[3]}};
      }
    }
    return x;
  }
};

// The second's. A tile of fp32 is too large to stage, and is read again from the cache.
template <int I, class Format>
struct Transposed {
  template <class Tile> static QG_FN void prefetch(const Tile&) {}

  template <class Tile>
  static QG_FN auto load(const Tile& tile) {
    Loaded<Format, Tile::unroll, Tile::chunk> x;
    if constexpr (Format::bits == 16) __syncthreads();
    QG_UNROLL for (int u = 0; u < Tile::unroll; ++u) {
      if constexpr (Format::bits == 16) {
        const u16* first = reinterpret_cast<const u16*>(staged_vector(tile.column[u] % square, tile.row[u] % square)) + tile.row[u] % 8;
        QG_UNROLL for (int v = 0; v < Tile::chunk; ++v) x.words[u].put(16 * v, 16, first[square * v]);
      } else {
        const auto stride = tile.template column_stride<I>();
        load_strided<4>(x.words[u], tile.template address<I>(tile.row[u], tile.route[u], tile.column[u], stride), stride, tile.count[u]);
      }
    }
    return x.unpack();
  }
};

template <class First, class Second>
struct ConvertBothWays {
  using Arguments = ConvertPairArguments<First::arrays, First::pointers, Second::arrays, Second::pointers>;

  static QG_FN void run(const Arguments& arguments) {
    const auto& [arrays, sizes] = arguments.first;
    const Tile<First> tile(arrays, sizes, blockIdx.x);
    move_tile<First>(arguments.first, blockIdx.x);
    const u32 down = tile.matrix * sizes.tiles_across.value + tile.first_column / square;
    move_tile<Second>(arguments.second, down * sizes.tiles_down.value + tile.first_row / square);
  }
};

}  // namespace qg
