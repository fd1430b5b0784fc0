// Products of bytes, for two operands that are small integers times a scale.

#pragma once

#include "products.hpp"

namespace qg {

// `Mapping` makes a code that integer less its `low`.
template <class Scheme, class Stored, class Mapping, class Group>
struct Integers {
  struct Reader : Stored::Reader {
    using Stored::Reader::Reader;

    template <class Scale, class Offset, class Shift, class Choice, class RowScale>
    QG_FN void store(const Scale& scale, const Offset&, const Shift&, const Choice&, const RowScale& row_scale) const {
      const Array<float, Group> scales{this->to, 0};
      Tile::each<Group>([=](auto at) QG_LAMBDA { scales.set(at, scale[at] * row_scale[at] * Mapping::unit); });
    }
  };

  using Map = Mapping;

  static QG_FN const u8* load(const Tile& line, float* scales) {
    const Reader reader(line, scales);
    Scheme::terms(reader);
    __builtin_memset(scales + line.across<Group>(), 0, 4 * lanes);
    return reader.codes().data;
  }
};

// A table of up to 16 codes, or else the codes with some bits flipped. The unit is a power of two.
template <int Exponent, int Low, int High, int Flip, int... Table>
struct Mapping {
  static constexpr float unit = two_to(Exponent);
  static constexpr int low = Low;
  static constexpr bool is_small = High - Low < 128;

  static QG_FN Bytes above_low(const u8* codes) {
    if constexpr (sizeof...(Table) == 0) return read<Bytes>(codes) ^ char(Flip);
    else {
      static constexpr i8 table[] = {i8(Table - Low)..., i8(Table - Low)...};
      return look_up(table, read<Bytes>(codes));
    }
  }

  typedef u8 Unsigned __attribute__((vector_size(step)));
  static QG_FN Bytes value(const u8* codes) { return (Bytes)((Unsigned)above_low(codes) + u8(Low)); }
};

// A lane sums four products exactly, and is then scaled. The activations' arrays follow the weights'.
template <int Count, class Weights, class Activations, class Group>
struct IntegerDots {
  using Arguments = ProductArguments<Count>;
  using Quad = Level<1, 1, 4>;
  using Map = typename Weights::Map;

  static QG_FN Ints dots(const u8* w, Bytes x) {
    if constexpr (Map::is_small) return pair_dots(small_pair_dots(Map::above_low(w), x), Shorts{} + 1);
    else return pair_dots(low_bytes(Map::value(w)), low_bytes(x)) + pair_dots(high_bytes(Map::value(w)), high_bytes(x));
  }

  static void run(Arguments& call) {
    call.queue.work([&](Scratch& scratch) {
      const i64 pitch = call.pitch + step * Group::columns;
      const Array<u8, Element> x{static_cast<u8*>(scratch.take(call.rows * pitch)), pitch};
      const Array<int, Quad> lows{static_cast<int*>(scratch.take(call.rows * pitch)), pitch / 4};
      const Array<float, Group> x_scales{static_cast<float*>(scratch.take(call.rows * pitch)), pitch / 4};
      for (i64 i = 0; i < call.rows; ++i) {
        each_tile(call, scratch, 0, [&](Tile line) {
          const i64 row = call.first_x + i;
          line.matrix = row / call.x_height, line.first_row = row % call.x_height;
          const u8* codes = Activations::load(line, x_scales.row(i) + line.first_column / Group::columns);
          for (i64 k = 0; k < line.columns; k += step) write(x.row(i) + line.first_column + k, Activations::Map::value(codes + k));
        });
        __builtin_memset(x.row(i) + call.width, 0, step);
        for (i64 k = 0; k < call.width; k += step) {
          store(lows.row(i) + k / 4, pair_dots(small_pair_dots(Bytes{} + 1, read<Bytes>(x.row(i) + k)), Shorts{} + Map::low));
        }
      }
      return [&call, &scratch, x, lows, x_scales](i64 row) {
        Floats sums[most_rows] = {};
        each_tile(call, scratch, call.first_row + row, [&](const Tile& line) QG_LAMBDA {
          const auto w_scales = line.array<float, Group>(), scales = line.array<float, Group>();
          const u8* w = Weights::load(line, w_scales.data);
          for (i64 i = 0; i < call.rows; ++i) {
            const float* own_scales = x_scales.row(i) + line.first_column / Group::columns;
            for (i64 g = 0; g < line.across<Group>() + step / Group::columns; g += lanes) store(scales.data + g, load(w_scales.data + g) * load(own_scales + g));
            const u8* own = x.row(i) + line.first_column;
            const int* low = lows.row(i) + line.first_column / 4;
            const auto added = [&](u64 k, Floats sum) QG_LAMBDA {
              const Ints whole = dots(w + k, read<Bytes>(own + k)) + (Map::is_small && Map::low ? load(low + k / 4) : Ints{});
              return multiply_add(to_floats(whole), scales[At<Quad>{0, i64(k / 4)}], sum);
            };
            Floats even = {}, odd = {};
            u64 k = 0, end = line.columns;
            for (; k + step < end; k += 2 * step) even = added(k, even), odd = added(k + step, odd);
            sums[i] += (k < end ? added(k, even) : even) + odd;
          }
        });
        finish(call, row, sums);
      };
    });
  }
};

}  // namespace qg
