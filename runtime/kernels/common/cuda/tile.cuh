// Where a thread's elements lie. A block of threads covers one tile of one matrix; each thread holds
// `unroll` chunks, and a chunk is a run of one row that no level's cell boundary crosses.
//
// A tile is a power-of-two grid of slots, counted along its rows. From its lowest bit up, a slot's number
// gives the element in the chunk, the lane, the thread's chunk, and the warp.

#pragma once

#include "arguments.cuh"
#include "routing.cuh"

namespace qg {

constexpr int all = 0;

template <int Matrices, int Rows, int Columns>
struct Level { static constexpr int matrices = Matrices, rows = Rows, columns = Columns; };

// Cells of `Extent` positions take 2^Bits slots each, so that they still reduce along the bits of the slot.
template <int Bits, int Extent> struct Gap {};

QG_FN u32 skip_gaps(List<>, u32 slot, bool&) { return slot; }

template <int Bits, int Extent, class... Inner>
QG_FN u32 skip_gaps(List<Gap<Bits, Extent>, Inner...>, u32 slot, bool& real) {
  const u32 inner = skip_gaps(List<Inner...>{}, slot & ones(Bits), real);
  real &= inner < Extent;
  return (slot >> Bits) * Extent + inner;
}

template <class Traits>
struct Tile {
  using Index = typename Traits::Index;
  using Routing = typename Traits::Routing;
  static constexpr int chunk = Traits::chunk, unroll = Traits::unroll;
  static constexpr int threads = Traits::threads, column_bits = Traits::column_bits;
  static constexpr int tile_rows = Traits::tile_rows, tile_columns = Traits::tile_columns;
  static constexpr bool aligned = Traits::aligned, partial_warps = Traits::partial_warps;

  struct Cell { Index row, column; };

  const Argument* arrays;
  const Sizes<Traits::arrays>& sizes;
  Index rows, columns, matrix, first_row, first_column;
  u8* starts[Traits::arrays];  // of this matrix
  Index row[unroll], column[unroll];
  bool real[unroll];  // not in a gap
  int count[unroll];  // how many of the chunk's elements exist
  Route route[unroll] = {};

  QG_FN Tile(const Argument* arrays, const Sizes<Traits::arrays>& sizes, u32 index)
      : arrays(arrays), sizes(sizes), rows(sizes.rows), columns(sizes.columns) {
    if constexpr (Traits::backwards) index = sizes.tiles - 1 - index;
    first_column = Index(sizes.tiles_across.take_remainder(index)) * tile_columns;
    constexpr bool is_flat = Routing::is_paged || Traits::one_matrix;
    first_row = Index(is_flat ? index : sizes.tiles_down.take_remainder(index)) * tile_rows;
    const u32 own = is_flat ? 0 : Routing::members ? sizes.matrices.take_remainder(index) : index;
    matrix = own;
    QG_UNROLL for (int i = 0; i < Traits::arrays; ++i) {
      if constexpr (Routing::members == 0) starts[i] = arrays[i].pointer;
      else if (Routing::routed >> i & 1) starts[i] = arrays[Traits::arrays + i * Routing::members + index].pointer;
      else starts[i] = arrays[i].pointer + index * sizes.strides[i].outer;
      starts[i] += own * sizes.strides[i].matrix;
    }
    QG_UNROLL for (int u = 0; u < unroll; ++u) {
      const u32 slot = (threadIdx.x / 32 * unroll * 32 | u * 32 | threadIdx.x % 32) * chunk;
      real[u] = true;
      row[u] = first_row + (tile_rows == 1 ? 0 : skip_gaps(typename Traits::RowGaps{}, slot >> column_bits, real[u]));
      column[u] = first_column + skip_gaps(typename Traits::ColumnGaps{}, slot & ones(column_bits), real[u]);
      const bool inside = real[u] && row[u] < rows && column[u] < columns;
      count[u] = !inside ? 0 : aligned || columns - column[u] >= chunk ? chunk : int(columns - column[u]);
    }
  }

  // This reads memory, so it must wait for the kernel before.
  QG_FN void find_routes() {
    QG_UNROLL for (int u = 0; u < unroll; ++u) route[u] = Routing::of(*this, row[u]);
  }

  QG_FN bool reads(int u) const { return !Routing::masks_input || route[u].live; }
  QG_FN bool writes(int u) const { return !Routing::masks_output || route[u].live; }

  // Whether this tile may start while the kernel before is still running.
  QG_FN bool is_early() const { return blockIdx.x < sizes.resident; }

  // The same place in a later tile.
  QG_FN Tile ahead() const {
    Tile later = *this;
    QG_UNROLL for (int u = 0; u < unroll; ++u) {
      later.row[u] += sizes.rows_ahead;
      later.count[u] = later.row[u] < rows ? count[u] : 0;
    }
    return later;
  }

  // How many values of a level a thread has: among its chunks, and within a chunk.
  static constexpr u32 slots_apart = (unroll - 1) * 32 * chunk;
  template <class L> static constexpr int chunks =
      ((slots_apart >> column_bits) && L::rows % tile_rows) || ((slots_apart & ones(column_bits)) && L::columns % tile_columns) ? unroll : 1;
  template <class L> static constexpr int width = L::columns == 1 ? chunk : 1;

  template <int Extent> static QG_FN Index cell_of(Index i) {
    if constexpr (Extent == all) return 0;
    else return i / Extent;
  }

  template <class L> QG_FN Cell cell(int u, int v = 0) const {
    return {cell_of<L::rows>(row[u]), cell_of<L::columns>(column[u] + v)};
  }

  template <class L> QG_FN bool exists(const Cell& c) const {
    return (L::rows == all || c.row * L::rows < rows) && (L::columns == all || c.column * L::columns < columns);
  }

  // Each element's place in its block.
  template <int Rows, int Columns> QG_FN auto index() const {
    return tabulate<unroll, chunk>([&](int u, int v) { return float(u32(row[u] % Rows * Columns + (column[u] + v) % Columns)); });
  }

  // Whether this element is the first of its cell.
  template <class L> QG_FN bool leads(int u, int v = 0) const {
    const Cell c = cell<L>(u, v);
    return real[u] && (L::matrices != all || matrix == 0) && row[u] == c.row * L::rows && column[u] + v == c.column * L::columns;
  }

  static QG_FN u8* advance(u8* address, Index count, Index stride) {
    if constexpr (sizeof(Index) == 4) return hw::advance(address, count, stride);
    else return address + count * stride;
  }

  template <int I> QG_FN Index column_stride() const { return sizes.strides[I].column; }

  // Operand I, `count` strides into a row.
  template <int I> QG_FN u8* address(Index row, const Route& route, Index count, Index stride) const {
    const auto& strides = sizes.strides[I];
    u8* start = starts[I];
    if constexpr (Routing::is_paged) {
      u32 token = row;
      row = sizes.pages.heads.take_remainder(token);
      start += Routing::routed >> I & 1 ? route.block * strides.outer + route.offset * strides.matrix : token * strides.matrix;
    }
    return advance(advance(start, row, strides.row), count, stride);
  }
};

}  // namespace qg
