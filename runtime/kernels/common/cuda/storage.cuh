// Where a quantized tensor's codes and fields lie: densely, or together in records.

#pragma once

#include "cells.cuh"

namespace qg {

// Codes as a bit stream along each row, low bits first. `Fields` lists an array of Cells for each field.
template <int I, int Bits, class Fields>
struct Dense {
  template <class Tile>
  static QG_FN u8* address(const Tile& tile, int u) {
    const auto byte = tile.column[u] / Tile::chunk * (Tile::chunk * Bits / 8);
    return tile.template address<I>(tile.row[u], tile.route[u], byte, Tile::aligned ? 1 : tile.template column_stride<I>());
  }

  template <class Tile>
  static QG_FN auto load_codes(const Tile& tile) {
    Packed<Bits, Tile::unroll, Tile::chunk> codes;
    QG_UNROLL for (int u = 0; u < Tile::unroll; ++u) {
      if constexpr (!Tile::aligned) load_strided<1>(codes.words[u], address(tile, u), tile.template column_stride<I>(), (tile.count[u] * Bits + 7) / 8);
      else if (tile.count[u]) load_aligned(codes.words[u], address(tile, u));
    }
    return codes.unpack();
  }

  template <int F, class Tile>
  static QG_FN auto load_field(const Tile& tile) { return At<F, Fields>::load(tile); }

  template <class Tile, class Codes>
  static QG_FN void store_codes(const Tile& tile, const Codes& codes) {
    QG_UNROLL for (int u = 0; u < Tile::unroll; ++u) {
      if constexpr (Tile::aligned) {
        const auto words = words_of<Bits, Tile::chunk>(codes, u);
        if (tile.count[u] && tile.writes(u)) store_aligned(words, address(tile, u));
      } else {
        const auto words = words_of<Bits, Tile::chunk>(codes, u, tile.count[u]);
        if (tile.writes(u)) store_strided<1>(words, address(tile, u), tile.template column_stride<I>(), (tile.count[u] * Bits + 7) / 8);
      }
    }
  }

  template <class Tile, class Codes, class... Field, class... Value>
  static QG_FN void store(List<Field...>, const Tile& tile, const Codes& codes, const Value&... fields) {
    store_codes(tile, codes);
    (Field::store(tile, fields), ...);
  }

  template <class Tile, class... Value>
  static QG_FN void store(const Tile& tile, const Value&... values) { store(Fields{}, tile, values...); }
};

// A field narrower than its array's entries, which hold it with its sign extended if it has one.
template <class Array, int Bits, bool Extend>
struct Narrow {
  template <class Tile>
  static QG_FN auto load(const Tile& tile) {
    return each([](u32 entry) { return entry & ones(Bits); }, Array::load(tile));
  }

  template <class Tile, class Value>
  static QG_FN void store(const Tile& tile, const Value& values) {
    Array::store(tile, each([](u32 bits) { return Extend ? u32(int(bits << (32 - Bits)) >> (32 - Bits)) : bits; }, values));
  }
};

template <int Shift, int Bits, int Stride>
struct Term { QG_CONST static int of(int i) { return (i >> Shift & int(ones(Bits))) * Stride; } };

// From value `Start` on, a position is `Base` and its terms.
template <int Start, int Base, class... Terms>
struct Segment {
  static constexpr int start = Start;
  QG_CONST static int position(int i) { return (Base + ... + Terms::of(i)); }
};

template <class Last, class... Earlier>
QG_CONST int position_in(int i) {
  if constexpr (sizeof...(Earlier) == 0) return Last::position(i);
  else return i >= Last::start ? Last::position(i) : position_in<Earlier...>(i);
}

// A piece has bits low..low+width of value `i` at `position(i)`. Those of one
// chunk lie alike in every chunk, within `extent` bits that start `lead` before the first value's.
// That start is at most `max_shift` bits into a byte whose address is a multiple of `unit`.
template <int Low, int Width, int Lead, int Extent, int MaxShift, int Alignment, class... Segments>
struct Piece {
  static constexpr int low = Low, width = Width, lead = Lead, extent = Extent, max_shift = MaxShift, unit = Alignment;
  QG_CONST static int position(int i) { return position_in<Segments...>(i); }
};

// Codes in base 3, in the bytes from `First` up to `End`. Their positions count digits, five to a byte.
template <int First, int End, class... Segments>
struct Trits {
  static constexpr int first = First, end = End;
  QG_CONST static int position(int i) { return position_in<Segments...>(i); }
  static QG_FN u32 power(u32 exponent) { return __byte_perm(0x1b090301, 81, exponent) & 0xff; }
};

// Codes or a field within records.
template <class L, class... Pieces>
struct Placed { using Level = L; };

// Records of `Span` elements in `Size` bytes, whose rows are aligned to `Align` bytes.
template <int I, int Span, int Size, int Align, class Codes, class Fields>
struct Records {
  template <class P, int Width, int Step, class Tile>
  static QG_FN void load_piece(const Tile& tile, int u, u32* values) {
    const u32 start = P::position(u32(tile.column[u] % Span) / Step) - P::lead, shift = P::max_shift ? start % 8 : 0;
    const u64 stride = Tile::aligned ? 1 : tile.template column_stride<I>();
    const u8* first = tile.template address<I>(tile.row[u], tile.route[u], tile.column[u] / Span * Size + start / 8, stride);
    constexpr int bytes = (P::max_shift + P::extent + 8 * P::unit - 1) / (8 * P::unit) * P::unit;
    Words<8 * bytes> words;
    QG_UNROLL for (int byte = 0; byte < bytes; byte += P::unit) {
      if (tile.count[u] && (8 * byte < P::extent || 8 * byte < shift + P::extent)) load_unit<P::unit>(words, byte, first + byte * stride);
    }
    QG_UNROLL for (int i = 0; i < words.size; ++i) words.at[i] = __funnelshift_r(words.at[i], i + 1 < words.size ? words.at[i + 1] : 0, shift);
    QG_UNROLL for (int v = 0; v < Width; ++v) values[v] |= words.get(P::position(v) - P::position(0) + P::lead, P::width) << P::low;
  }

  template <class Tile, class L, class... Piece>
  static QG_FN auto load(Placed<L, Piece...>, const Tile& tile) {
    constexpr int width = Tile::template width<L>;
    Many<u32, Tile::unroll, width> values = {};
    QG_UNROLL for (int u = 0; u < Tile::unroll; ++u) (load_piece<Piece, width, L::columns>(tile, u, values.at[u]), ...);
    return values;
  }

  template <class Tile, class L, int First, int End, class... Segments>
  static QG_FN auto load(Placed<L, Trits<First, End, Segments...>>, const Tile& tile) {
    using P = Trits<First, End, Segments...>;
    return tabulate<Tile::unroll, Tile::chunk>([&](int u, int v) -> u32 {
      const u32 digit = P::position(u32(tile.column[u] % Span) + v);
      const u8* byte = tile.template address<I>(tile.row[u], tile.route[u], tile.column[u] / Span * Size + digit / 5, Tile::aligned ? 1 : tile.template column_stride<I>());
      return tile.count[u] ? (*byte * P::power(digit % 5) & 0xff) * 3 >> 8 : 0;
    });
  }

  template <class Array, class Tile>
  static QG_FN auto load(Array, const Tile& tile) { return Array::load(tile); }

  template <class Tile> static QG_FN auto load_codes(const Tile& tile) { return load(Codes{}, tile); }
  template <int F, class Tile> static QG_FN auto load_field(const Tile& tile) { return load(At<F, Fields>{}, tile); }

  // Threads put their bits together in shared memory, and then copy whole rows of records out.
  template <class Tile> static constexpr int row_bytes = (Tile::tile_columns + Span - 1) / Span * Size;

  template <class P, int Width, int Step, class Tile, class Value>
  static QG_FN void stage_piece(const Tile& tile, int u, u32* stage, const Value& values) {
    Words<P::extent> words;
    QG_UNROLL for (int v = 0; v < Width; ++v) {
      const u32 part = values(u, v) >> P::low & ones(P::width);
      words.put(P::position(v) - P::position(0) + P::lead, P::width, Tile::aligned || v < tile.count[u] ? part : 0);
    }
    const u32 row = tile.row[u] - tile.first_row, column = tile.column[u] - tile.first_column;
    const u32 start = 8 * (row * row_bytes<Tile> + column / Span * Size) + P::position(column % Span / Step) - P::lead;
    QG_UNROLL for (int i = 0; i <= words.size; ++i) {
      const u32 word = __funnelshift_l(i > 0 ? words.at[i - 1] : 0, i < words.size ? words.at[i] : 0, start);
      if (i < words.size || word) atomicOr(stage + start / 32 + i, word);
    }
  }

  template <class Tile, class Value, class L, class... Piece>
  static QG_FN void put(Placed<L, Piece...>, const Tile& tile, u32* stage, const Value& values) {
    QG_UNROLL for (int u = 0; u < Tile::unroll; ++u) {
      if (tile.count[u] && tile.template leads<L>(u)) (stage_piece<Piece, Tile::template width<L>, L::columns>(tile, u, stage, values), ...);
    }
  }

  // A byte's digits are summed, and then stretched over its range.
  template <class Tile, class Value, class L, int First, int End, class... Segments>
  static QG_FN void put(Placed<L, Trits<First, End, Segments...>>, const Tile& tile, u32* stage, const Value& values) {
    using P = Trits<First, End, Segments...>;
    QG_UNROLL for (int i = 0; i < Tile::unroll * Tile::chunk; ++i) {
      const int u = i / Tile::chunk, v = i % Tile::chunk;
      const u32 row = tile.row[u] - tile.first_row, column = tile.column[u] - tile.first_column, digit = P::position(column % Span + v);
      const u32 byte = row * row_bytes<Tile> + column / Span * Size + digit / 5;
      if (v < tile.count[u]) atomicAdd(stage + byte / 4, values(u, v) * P::power(4 - digit % 5) << byte % 4 * 8);
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < Tile::tile_rows * row_bytes<Tile> / Size * (End - First); i += blockDim.x) {
      u8& byte = reinterpret_cast<u8*>(stage)[i / (End - First) * Size + First + i % (End - First)];
      byte = (byte * 256 + 242) / 243;
    }
    __syncthreads();
  }

  template <class Array, class Tile, class Value>
  static QG_FN void put(Array, const Tile& tile, u32*, const Value& values) { Array::store(tile, values); }

  template <class Tile, class CodeValues, class... Field, class... Value>
  static QG_FN void store(List<Field...>, const Tile& tile, const CodeValues& codes, const Value&... fields) {
    constexpr u32 pitch = row_bytes<Tile>, bytes = Tile::tile_rows * pitch, unit = smaller(Align, widest_unit(pitch));
    __shared__ Unit<16> stage[(bytes + 15) / 16];
    for (u32 i = threadIdx.x; i < (bytes + 15) / 16; i += blockDim.x) stage[i] = {};
    __syncthreads();
    put(Codes{}, tile, stage->at, codes);
    (put(Field{}, tile, stage->at, fields), ...);
    __syncthreads();
    const typename Tile::Index first = tile.first_column / Span * Size, end = (tile.columns + Span - 1) / Span * Size;
    const u64 stride = Tile::aligned ? 1 : tile.template column_stride<I>();
    for (u32 i = threadIdx.x; i < bytes / unit; i += blockDim.x) {
      const auto row = tile.first_row + i / (pitch / unit);
      const auto byte = first + i % (pitch / unit) * unit;
      if (row >= tile.rows || byte >= end) continue;
      const Route route = Tile::Routing::of(tile, row);
      if (!route.live) continue;
      *reinterpret_cast<Unit<unit>*>(tile.template address<I>(row, route, byte, stride)) = reinterpret_cast<const Unit<unit>*>(stage)[i];
    }
  }

  template <class Tile, class... Value>
  static QG_FN void store(const Tile& tile, const Value&... values) { store(Fields{}, tile, values...); }
};

// The storage of a pass that only gathers statistics.
struct Nowhere {
  template <class... Anything>
  static QG_FN void store(const Anything&...) {}
};

}  // namespace qg
