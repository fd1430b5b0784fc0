// Where a thread's elements lie. A block of threads covers one tile of one matrix; each thread holds
// `unroll` chunks, and a chunk is a run of one row that no level's cell boundary crosses.
//
// A tile is a power-of-two grid of slots, counted along its rows. From its lowest bit up, a slot's number
// gives the element in the chunk, the lane, the thread's chunk, and the warp.

namespace qg {

constexpr int all = 0;

template <int Matrices, int Rows, int Columns>
struct Level { static constexpr int matrices = Matrices, rows = Rows, columns = Columns; };

// Division by a number known only at launch, for numerators below 2^31.
struct Divisor {
  u32 value, multiplier, shift;

  QG_FN u32 take_remainder(u32& n) const {
    const u32 whole = u32(u64(n) * multiplier >> shift), remainder = n - whole * value;
    n = whole;
    return remainder;
  }
};

// Strides are in bytes, and 0 for the matrices of a level that spans them. A number passed by value takes the place of its pointer.
template <int Operands>
struct Arguments {
  union { u8* pointer; float number; } operands[Operands];
  struct { u64 matrix, row, column; } strides[Operands];
  u64 rows, columns;
  Divisor tiles_across, tiles_down;
  u32 tiles;
  u32 keys_meet;  // several patches may share a key, which then starts as zero
};

// Cells of `Extent` positions take 2^Bits slots each, so that they still reduce along the bits of the slot.
template <int Bits, int Extent> struct Gap {};

QG_FN u32 skip_gaps(List<>, u32 slot, bool&) { return slot; }

template <int Bits, int Extent, class... Inner>
QG_FN u32 skip_gaps(List<Gap<Bits, Extent>, Inner...>, u32 slot, bool& real) {
  const u32 inner = skip_gaps(List<Inner...>{}, slot & ones(Bits), real);
  real &= inner < Extent;
  return (slot >> Bits) * Extent + inner;
}

template <class Plan>
struct Tile {
  using Index = typename Plan::Index;
  static constexpr int chunk = Plan::chunk, unroll = Plan::unroll;
  static constexpr int threads = Plan::threads, column_bits = Plan::column_bits;
  static constexpr int tile_rows = Plan::tile_rows, tile_columns = Plan::tile_columns;
  static constexpr bool aligned = Plan::aligned, partial_warps = Plan::partial_warps;

  struct Cell { Index row, column; };

  const Arguments<Plan::operands>& arguments;
  Index rows, columns, matrix, first_row, first_column;
  u8* starts[Plan::operands];  // of this matrix
  Index row[unroll], column[unroll];
  bool real[unroll];  // not in a gap
  int count[unroll];  // how many of the chunk's elements exist

  QG_FN explicit Tile(const Arguments<Plan::operands>& arguments)
      : arguments(arguments), rows(arguments.rows), columns(arguments.columns) {
    u32 index = Plan::backwards ? arguments.tiles - 1 - blockIdx.x : blockIdx.x;
    first_column = Index(arguments.tiles_across.take_remainder(index)) * tile_columns;
    first_row = Index(arguments.tiles_down.take_remainder(index)) * tile_rows;
    matrix = index;
    QG_UNROLL for (int i = 0; i < Plan::operands; ++i) starts[i] = arguments.operands[i].pointer + index * arguments.strides[i].matrix;
    QG_UNROLL for (int u = 0; u < unroll; ++u) {
      const u32 slot = (threadIdx.x / 32 * unroll * 32 | u * 32 | threadIdx.x % 32) * chunk;
      real[u] = true;
      row[u] = first_row + (tile_rows == 1 ? 0 : skip_gaps(typename Plan::RowGaps{}, slot >> column_bits, real[u]));
      column[u] = first_column + skip_gaps(typename Plan::ColumnGaps{}, slot & ones(column_bits), real[u]);
      const bool inside = real[u] && row[u] < rows && column[u] < columns;
      count[u] = !inside ? 0 : aligned || columns - column[u] >= chunk ? chunk : int(columns - column[u]);
    }
  }

  // Whether this tile may start while the kernel before is still running.
  QG_FN bool is_early() const { return blockIdx.x < (1 << 17) / threads; }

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

  // Whether this element is the first of its cell.
  template <class L> QG_FN bool leads(int u, int v = 0) const {
    const Cell c = cell<L>(u, v);
    return real[u] && (L::matrices != all || matrix == 0) && row[u] == c.row * L::rows && column[u] + v == c.column * L::columns;
  }

  static QG_FN u8* advance(u8* address, Index count, Index stride) {
    if constexpr (sizeof(Index) == 4) return hw::advance(address, count, stride);
    else return address + count * stride;
  }

  template <int I> QG_FN Index column_stride() const { return arguments.strides[I].column; }

  // Operand I, `count` strides into a row.
  template <int I> QG_FN u8* address(Index row, Index count, Index stride) const {
    return advance(advance(starts[I], row, arguments.strides[I].row), count, stride);
  }
};

}  // namespace qg
