// Moving a tile's arrays to and from tensors. `I` numbers a tensor among the kernel's.

#pragma once

#include "bits.hpp"
#include "tile.hpp"

namespace qg {

template <int I, class Format, class Item>
struct Values {
  static QG_FN char* start(const Tile& tile) {
    const Memory& own = tile.arrays[I];
    return own.start(tile.matrix) + tile.first_row * own.row + tile.first_column * own.column;
  }

  static QG_FN void load(const Tile& line, float* to) {
    const char* from = start(line);
    const i64 step = line.arrays[I].column, count = line.columns, whole = step == sizeof(Item) ? count & -lanes : 0;
#pragma GCC unroll 4
    for (i64 i = 0; i < whole; i += lanes) qg::store(to + i, Format::decode(qg::load(reinterpret_cast<const Item*>(from) + i)));
    for (i64 i = whole; i < count; i += lanes) {
      Ints bits = {};
      for (int j = 0; j < smaller<i64>(lanes, count - i); ++j) bits[j] = read<Item>(from + (i + j) * step);
      qg::store(to + i, Format::decode(bits));
    }
  }

  static QG_FN void store(const Tile& line, const float* from) {
    char* to = start(line);
    const i64 step = line.arrays[I].column, count = line.columns, whole = step == sizeof(Item) ? count & -lanes : 0;
    const auto encoded = [&](i64 i) QG_LAMBDA { return Format::encode(qg::load(from + i), -infinity(), infinity()); };
    for (i64 i = 0; i < whole; i += lanes) qg::store(reinterpret_cast<Item*>(to) + i, encoded(i));
    for (i64 i = whole; i < count; i += lanes) {
      const Ints bits = encoded(i);
      for (int j = 0; j < smaller<i64>(lanes, count - i); ++j) write(to + (i + j) * step, Item(bits[j]));
    }
  }

  static QG_FN auto get(const Tile& line) {
    const auto found = line.array<float, Element>();
    load(line, found.data);
    return found;
  }
};

template <int Size, int Stride> struct Digit {};

template <class Digits> constexpr int multiple = 1;
template <int... Sizes, int... Strides> constexpr int multiple<List<Digit<Sizes, Strides>...>> = (Sizes * ... * 1);

template <int... Sizes, int... Strides>
QG_FN i64 offset_of(List<Digit<Sizes, Strides>...>, u64 place, int itemsize, i64 stride) {
  i64 found = 0;
  ((found += place % Sizes * Strides * itemsize, place /= Sizes), ...);
  return found + place * stride;
}

// A tensor with an item for each cell of a level. Its low `Bits` are the value's.
template <int I, class L, class Item, int Bits = 32, bool ExtendsSign = false, class RowDigits = List<>, class ColumnDigits = List<>>
struct Cells {
  template <int Extent> static QG_FN i64 cell(i64 place) { return Extent == all ? 0 : u64(place) / (Extent + !Extent); }

  static QG_FN char* row_start(const Tile& tile, i64 row) {
    const Memory& own = tile.arrays[I];
    return own.start(cell<L::matrices>(tile.matrix)) + offset_of(RowDigits{}, cell<L::rows>(tile.first_row) + row, sizeof(Item), own.row);
  }

  template <class T = float>
  static QG_FN Array<T, L> get(const Tile& tile, const u8* = nullptr) {
    const auto found = tile.array<T, L>();
    const i64 first = cell<L::columns>(tile.first_column), count = tile.across<L>(), step = tile.arrays[I].column;
    for (i64 row = 0; row < tile.down<L>(); ++row) {
      const char* from = row_start(tile, row);
      int* to = reinterpret_cast<int*>(found.row(row));
      i64 i = 0;
      if (multiple<ColumnDigits> == 1 && step == sizeof(Item)) {
        for (; i + lanes <= count; i += lanes) store(to + i, load(reinterpret_cast<const Item*>(from) + first + i) & int(ones(Bits)));
      }
      for (; i < count; ++i) to[i] = read<Item>(from + offset_of(ColumnDigits{}, first + i, sizeof(Item), step)) & ones(Bits);
    }
    return found;
  }

  // A cell belongs to the tile of its first element, and is written if that is among the first `live` rows.
  // The padding that completes a layout's digits is zeroed.
  template <class T>
  static QG_FN void put(const Tile& tile, const Array<T, L>& bits, i64 live) {
    if ((L::matrices == all && tile.matrix) || (L::rows == all && tile.first_row) || (L::columns == all && tile.first_column)) return;
    const i64 first = cell<L::columns>(tile.first_column), count = tile.across<L>(), rows = tile.down<L>(), step = tile.arrays[I].column;
    const auto padded = [](i64 first, i64 count, bool is_last, int unit) { return is_last ? ceil_div(first + count, unit) * unit - first : count; };
    const i64 across = padded(first, count, tile.first_column + tile.columns == tile.width, multiple<ColumnDigits>);
    const i64 down = padded(cell<L::rows>(tile.first_row), rows, tile.first_row + tile.rows == tile.height, multiple<RowDigits>);
    for (i64 row = 0; row < down; ++row) {
      char* to = row_start(tile, row);
      const auto set = [&](i64 i, u32 v) QG_LAMBDA {
        write(to + offset_of(ColumnDigits{}, first + i, sizeof(Item), step), Item(ExtendsSign ? int(v << (32 - Bits)) >> (32 - Bits) : v));
      };
      if (row < rows && (L::matrices == all || L::rows == all || row * L::rows < live)) {
        i64 i = 0;
        if (multiple<ColumnDigits> == 1 && !ExtendsSign && step == sizeof(Item)) {
          for (; i + lanes <= count; i += lanes) store(reinterpret_cast<Item*>(to) + first + i, read<Ints>(bits.row(row) + i));
        }
        for (; i < count; ++i) set(i, read<u32>(bits.row(row) + i));
      }
      for (i64 i = row < rows ? count : 0; i < across; ++i) set(i, 0);
    }
  }

  template <class Bytes> static QG_FN void put(const Tile&, const Array<int, L>&, i64, Bytes) {}
};

template <int I, class L, class Item, class Format, int Entries>
struct Codebook {
  static QG_FN Array<float, L> get(const Tile& tile) {
    const Array<float, L> found{static_cast<float*>(tile.scratch->take(4 * Entries * tile.down<L>())), Entries};
    for (i64 row = 0; row < tile.down<L>(); ++row) {
      const char* from = Cells<I, L, Item>::row_start(tile, row);
      for (int i = 0; i < Entries; ++i) found.row(row)[i] = Format::decode(all_of(read<Item>(from + i * tile.arrays[I].column)))[0];
    }
    return found;
  }

  template <class... Any> static QG_FN void put(const Any&...) {}  // the host copies it
};

// A field that belongs to a whole cache, which was given its value.
struct Kept { template <class... Any> static QG_FN void put(const Any&...) {} };

template <class L, int Span, int Size, class Where>
struct InRecord {
  template <class T>
  static QG_FN Array<T, L> get(const Tile& line, const u8* bytes) {
    const auto found = line.array<T, L>();
    Where::get(bytes, Size, found.data, ceil_div(line.columns, Span));
    return found;
  }

  static QG_FN void put(const Tile&, const Array<int, L>&, i64) {}
  static QG_FN void put(const Tile& tile, const Array<int, L>& bits, i64 row, u8* bytes) {
    Where::put(bytes, Size, bits.row(row), tile.across<L>(), ceil_div(tile.columns, Span));
  }
};

template <int Bits>
struct Dense {
  static constexpr int span = 8, size = Bits;

  static QG_FN i64 length(i64 columns) { return ceil_div(columns * Bits, 8); }
  static QG_FN void get(const u8* bytes, u8* codes, i64 columns) { unpack<Bits>(bytes, codes, ceil_div(columns, 8)); }
  static QG_FN void put(u8* bytes, u8* codes, i64 columns) {
    write<u64>(codes + columns, 0);
    pack<Bits>(codes, bytes, ceil_div(columns, 8));
  }
};

template <int Span, int Size, class Where>
struct Records {
  static constexpr int span = Span, size = Size;

  static QG_FN i64 length(i64 columns) { return ceil_div(columns, Span) * Size; }
  static QG_FN void get(const u8* bytes, u8* codes, i64 columns) { Where::get(bytes, Size, codes, ceil_div(columns, Span)); }
  static QG_FN void put(u8* bytes, u8* codes, i64 columns) {
    __builtin_memset(bytes, 0, length(columns));
    Where::put(bytes, Size, codes, columns, ceil_div(columns, Span));
  }
};

template <int N, class First, class... Rest> struct Nth : Nth<N - 1, Rest...> {};
template <class First, class... Rest> struct Nth<0, First, Rest...> { using Type = First; };

// Bytes that are strided, or end within a group of codes, pass through a copy.
template <int I, class Codes, class... Fields>
struct Storage {
  static QG_FN u8* start(const Tile& line) {
    const Memory& own = line.arrays[I];
    return reinterpret_cast<u8*>(own.start(line.matrix) + line.first_row * own.row + line.first_column / Codes::span * Codes::size * own.column);
  }

  static QG_FN u8* spare(const Tile& line) {
    const i64 whole = ceil_div(line.columns, Codes::span) * Codes::size;
    u8* copy = static_cast<u8*>(line.scratch->take(line.room / Codes::span * Codes::size));
    return line.arrays[I].column == 1 && whole == Codes::length(line.columns) ? nullptr : copy;
  }

  // What the generated code of a decoding sees. It has one row.
  struct Reader : Tile {
    float* to;
    const u8* bytes = start(*this);

    QG_FN Reader(const Tile& line, float* to) : Tile(line), to(to) {
      if (u8* copy = spare(line)) {
        for (i64 i = 0; i < Codes::length(columns); ++i) copy[i] = bytes[i * arrays[I].column];
        bytes = copy;
      }
    }

    QG_FN Array<float, Element> result() const { return {to, 0}; }
    QG_FN void store() const {}
    template <int N> QG_FN auto field() const { return Nth<N, Fields...>::Type::template get<int>(*this, bytes); }
    template <int N> QG_FN auto codebook() const { return Nth<N, Fields...>::Type::get(*this); }

    QG_FN Array<u8, Element> codes() const {
      const auto found = array<u8, Element>();
      Codes::get(bytes, found.data, columns);
      return found;
    }
  };

  template <class... Arrays>
  static QG_FN void put(const Tile& tile, i64 live, const Array<u8, Element>& codes, const Arrays&... fields) {
    u8* copy = spare(tile);
    for (i64 row = 0; row < smaller(live, tile.rows); ++row) {
      u8* to = start(tile.line(row));
      Codes::put(copy ? copy : to, codes.row(row), tile.columns);
      (Fields::put(tile, fields, row, copy ? copy : to), ...);
      for (i64 i = 0; copy && i < Codes::length(tile.columns); ++i) to[i * tile.arrays[I].column] = copy[i];
    }
    (Fields::put(tile, fields, live), ...);
  }
};

template <class Scheme, class Stored>
struct Decoded {
  static QG_FN void load(const Tile& line, float* to) { Scheme::dequantize(typename Stored::Reader(line, to)); }
};

}  // namespace qg
