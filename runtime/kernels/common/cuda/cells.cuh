// Arrays with one value for each cell of a level, in any layout.

#pragma once

#include "formats.cuh"
#include "tile.cuh"

namespace qg {

// A layout splits a row or column number into digits, lowest first. What remains takes the launch's stride.
template <int Size, int Stride> struct Digit {};

template <class Index, int... Size, int... Stride>
QG_FN u32 take_digits(List<Digit<Size, Stride>...>, Index& i) {
  u32 offset = 0;
  ((offset += u32(i % Size) * Stride, i /= Size), ...);
  return offset;
}

template <int... Size, int... Stride>
QG_CONST int multiple(List<Digit<Size, Stride>...>) { return (1 * ... * Size); }

// `Packed` promises that the values of one chunk are neighbours, and aligned.
template <int I, class L, int Bytes, bool Packed = false, class RowDigits = List<>, class ColumnDigits = List<>>
struct Cells {
  using Level = L;
  static constexpr int number = I;

  template <class Tile>
  static QG_FN u8* address(const Tile& tile, int u, typename Tile::Cell c) {
    const u32 inner = take_digits(RowDigits{}, c.row) + take_digits(ColumnDigits{}, c.column);
    if constexpr (L::rows == all && L::columns == all) return tile.starts[I];
    return tile.template address<I>(c.row, tile.route[u], c.column, tile.template column_stride<I>()) + inner;
  }

  template <class Tile>
  static QG_FN auto load(const Tile& tile) {
    constexpr int chunks = Tile::template chunks<L>, width = Tile::template width<L>;
    Words<8 * Bytes * width> words[chunks];
    QG_UNROLL for (int u = 0; u < chunks; ++u) {
      QG_UNROLL for (int v = 0; v < (Packed ? 1 : width); ++v) {
        const auto cell = tile.template cell<L>(u, v);
        if (!tile.template exists<L>(cell)) continue;
        if constexpr (Packed) load_aligned(words[u], address(tile, u, cell));
        else load_unit<Bytes>(words[u], v * Bytes, address(tile, u, cell));
      }
    }
    return tabulate<chunks, width>([&](int u, int v) { return words[u].get(8 * Bytes * v, 8 * Bytes); });
  }

  // Also zeroes the padding that completes the layout's digits.
  template <class Tile, class Value>
  static QG_FN void store(const Tile& tile, const Value& values) {
    constexpr int down = multiple(RowDigits{}), across = multiple(ColumnDigits{});
    constexpr bool spans_rows = L::matrices == all || L::rows == all;
    if constexpr (spans_rows && Tile::Routing::is_paged) return;  // a cache's own are given, and stay
    QG_UNROLL for (int u = 0; u < Tile::template chunks<L>; ++u) {
      if (!tile.template leads<L>(u) || !(spans_rows || tile.writes(u))) continue;
      QG_UNROLL for (int v = 0; v < Tile::template width<L>; ++v) {
        auto cell = tile.template cell<L>(u, v);
        if (!tile.template exists<L>({cell.row / down * down, cell.column})) continue;
        put(tile, u, cell, down == 1 || tile.template exists<L>(cell) ? values(u, v) : 0);
        if (across > 1 && (L::columns == all || (cell.column + 1) * L::columns >= tile.columns)) {
          while (++cell.column % across) put(tile, u, cell, 0);
        }
      }
    }
  }

  template <class Tile>
  static QG_FN void put(const Tile& tile, int u, const typename Tile::Cell& cell, u32 value) {
    reinterpret_cast<Unit<Bytes>*>(address(tile, u, cell))->at[0] = value;
  }
};

// What the caller passed for an input or a field, if anything.
struct Absent {
  template <class Tile> static QG_FN void prefetch(const Tile&) {}

  template <class Tile, class Value>
  static QG_FN Value resolve(const Tile&, const Value& otherwise) { return otherwise; }
};

template <int I>
struct ByValue : Absent {
  template <class Tile, class Value>
  static QG_FN auto resolve(const Tile& tile, const Value&) { return one(tile.arrays[I].number); }
};

template <class Array>
struct InMemory : Absent {
  template <class Tile, class Value>
  static QG_FN auto resolve(const Tile& tile, const Value&) { return decode<F32>(Array::load(tile)); }
};

}  // namespace qg
