// Plain tensors as a kernel's source or sink.

namespace qg {

// Elements as loaded. Their extremes are found two at a time while they are still 16 bits wide.
template <class Format, int Unroll, int Chunk>
struct Loaded : Many<float, Unroll, Chunk> {
  static constexpr bool paired = Format::bits == 16 && Chunk > 1;
  Words<Format::bits * Chunk> words[Unroll];
  float amax[Unroll];  // several steps ask for it
};

// `Offsets` is the operand that lists where each matrix starts, where no one stride does.
template <int I, class Format, int Offsets = -1>
struct Values {
  static constexpr int bytes = Format::bits / 8;

  template <class Tile>
  static QG_FN u8* address(const Tile& tile, int u) {
    u8* found = tile.template address<I>(tile.row[u], tile.column[u], Tile::aligned ? bytes : tile.template column_stride<I>());
    if constexpr (Offsets >= 0) found += reinterpret_cast<const i64*>(tile.arguments.operands[Offsets].pointer)[tile.matrix] * bytes;
    return found;
  }

  template <class Tile>
  static QG_FN void prefetch(const Tile& tile) {
    QG_UNROLL for (int u = 0; u < Tile::unroll; ++u) {
      if (tile.count[u] && tile.is_early()) hw::prefetch(address(tile, u));
    }
  }

  // Elements that do not exist read as zero.
  template <class Tile>
  static QG_FN auto load(const Tile& tile) {
    Loaded<Format, Tile::unroll, Tile::chunk> x;
    QG_UNROLL for (int u = 0; u < Tile::unroll; ++u) {
      if constexpr (!Tile::aligned) load_strided<bytes>(x.words[u], address(tile, u), tile.template column_stride<I>(), tile.count[u]);
      else if (tile.count[u]) load_aligned(x.words[u], address(tile, u));
    }
    QG_UNROLL for (int u = 0; u < Tile::unroll; ++u) {
      QG_UNROLL for (int v = 0; v < Tile::chunk; ++v) x.at[u][v] = Format::decode(x.words[u].get(v * Format::bits, Format::bits));
      if constexpr (decltype(x)::paired) x.amax[u] = fabsf(fold_pairs<Format>(x.words[u], larger_pair<Format>));
    }
    return x;
  }

  template <class Tile, class Value>
  static QG_FN void store(const Tile& tile, const Value& values) {
    QG_UNROLL for (int u = 0; u < Tile::unroll; ++u) {
      const auto chunk = tabulate<1, Tile::chunk>([&](int, int v) { return values(u, v); });
      const auto words = words_of<Format::bits, Tile::chunk>(encode<Format>(chunk, -infinity(), infinity()), 0);
      if constexpr (!Tile::aligned) store_strided<bytes>(words, address(tile, u), tile.template column_stride<I>(), tile.count[u]);
      else if (tile.count[u]) store_aligned(words, address(tile, u));
    }
  }
};

}  // namespace qg
