// Floats times weights whose codes are integers or floats, which are decoded in registers.

#pragma once

#include "products.hpp"

namespace qg {

// Gives the values of two vectors of codes, over `unit`.
template <class Format, class = void>
struct Widening {
  static constexpr float unit = 1.0f;

  static QG_FN void values(const u8* codes, Floats& first, Floats& second) {
    first = Format::decode(load(codes)), second = Format::decode(load(codes + lanes));
  }
};

#ifdef QG_FROM_HALVES
template <>
struct Widening<Int<8, true>> {
  static constexpr float unit = 1.0f;

  static QG_FN void values(const u8* codes, Floats& first, Floats& second) {
    first = to_floats(load((const i8*)codes)), second = to_floats(load((const i8*)codes + lanes));
  }
};

template <bool> struct Only;
template <> struct Only<true> { using Type = void; };

// A small float's bits, moved into those of an fp16, which the CPU converts.
template <int Exponent, int Mantissa, int Bias, Specials Kind>
struct Widening<Float<Exponent, Mantissa, Bias, Kind>, typename Only<(Kind == Specials::ieee ? Exponent == 5 : Exponent < 5 && Kind != Specials::fnuz)>::Type> {
  using Format = Float<Exponent, Mantissa, Bias, Kind>;
  static constexpr float unit = two_to(15 - Bias);
  static constexpr short magnitudes = Format::magnitudes << (10 - Mantissa), kept = magnitudes - 0x8000;

  static QG_FN void values(const u8* codes, Floats& first, Floats& second) {
    Shorts bits = (Shorts)shifted_left((Ints)load_shorts(codes), 16 - Format::bits) >> (5 - Exponent);
    if (Exponent < 5) bits &= kept;
    if (Kind == Specials::nan) bits |= (bits & magnitudes) == magnitudes;
    first = from_halves<0>(bits), second = from_halves<1>(bits);
  }
};
#endif

// `Direct` codes are read as they are stored.
template <int Count, class Scheme, class Stored, class Group, bool Direct, bool Shifts, class Format>
struct ByteDots {
  using Arguments = ProductArguments<Count>;
  using Codes = Widening<Format>;

  static void run(Arguments& call) {
    call.queue.work([&](Scratch& scratch) {
      return [&](i64 row) {
        Floats sums[most_rows] = {};
        each_tile(call, scratch, call.first_row + row, [&](const Tile& line) QG_LAMBDA {
          const Terms<Stored, Group, Shifts> reader(line, nullptr);
          Scheme::terms(reader);
          const float *scales = reader.scales.data, *shifts = reader.shifts.data;
          const u8* w = Direct ? reader.bytes : reader.codes().data;
          for (i64 i = 0; i < call.rows; ++i) {
            const float* x = call.x + i * call.pitch + line.first_column;
            Floats sum = {};
            for (u64 k = 0, end = line.columns; k < end; k += Group::columns) {
              const Floats scale = one(scales[k / Group::columns]), shift = one(shifts[k / Group::columns]);
              Floats own[2] = {}, values[2];
#pragma GCC unroll 8
              for (int j = 0; j < Group::columns; j += 2 * lanes) {
                Codes::values(w + k + j, values[0], values[1]);
#pragma GCC unroll 2
                for (int half = 0; half < 2; ++half) {
                  const Floats weights = Shifts ? multiply_add(values[half] * Codes::unit, scale, shift) : values[half];
                  own[half] = multiply_add(weights, load(x + k + j + half * lanes), own[half]);
                }
              }
              sum = Shifts ? own[0] + own[1] + sum : multiply_add((own[0] + own[1]) * Codes::unit, scale, sum);
            }
            sums[i] += sum;
          }
        });
        finish(call, row, sums);
      };
    });
  }
};

}  // namespace qg
