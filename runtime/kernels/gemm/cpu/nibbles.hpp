// Floats times weights of up to 16 values. Byte shuffles look up each byte of a value's fp32 bits, and
// interleaving those gives exact floats with no conversion, in an order that the activations are put in.

#pragma once

#include "products.hpp"

namespace qg {

// `Direct` codes are read as they are stored, two in a byte.
template <int Count, class Scheme, class Stored, class Group, bool Direct, bool Shifts, u32... Table>
struct NibbleDots {
  using Arguments = ProductArguments<Count>;
  static constexpr int each = Direct ? 2 : 1, stride = each * step;
  static constexpr bool is_wide = (Table | ...) & 0xffff;
  using Lane = Level<1, 1, 4 * each>;
  template <int Byte> static constexpr i8 plane[] = {i8(Table >> 8 * Byte)..., i8(Table >> 8 * Byte)...};

  // The column of a lane of the vector that `added` makes `number`th.
  static constexpr int column(int number, int lane) {
    const int half = number / (2 * each), nibble = number / 2 % each, which = number % 2;
    return each * (lane / 4 * 16 + 8 * half + (is_wide ? 4 * which + lane % 4 : 2 * (lane % 4) + which)) + nibble;
  }

  // A group may be as small as the codes of 8 bytes.
  template <int Half>
  static QG_FN Floats of_half(Floats v) {
#define QG_OF_HALF(i) i / 4 * 4 + 2 * Half
    return Group::columns == 8 * each ? QG_SHUFFLE(v, v, QG_OF_HALF) : v;
  }

  template <int Half>
  static QG_FN Floats added(Bytes bytes, const float* x, Floats scale, Floats shift, Floats sum) {
    Floats own = Shifts ? sum : Floats{};
#pragma GCC unroll 2
    for (int nibble = 0; nibble < each; ++nibble) {
      const Bytes codes = Direct ? (Bytes)((Shorts)bytes >> 4 * nibble) & 15 : bytes;
      const auto high = (Shorts)interleaved<Half>(look_up(plane<2>, codes), look_up(plane<3>, codes));
      const auto low = (Shorts)interleaved<Half>(look_up(plane<0>, codes), look_up(plane<1>, codes));
      const Floats first = is_wide ? (Floats)interleaved<0>(low, high) : from_bits(shifted_left((Ints)high, 16));
      const Floats second = is_wide ? (Floats)interleaved<1>(low, high) : from_bits((Ints)high & -0x10000);
      const float* at = x + (Half * each + nibble) * 2 * lanes;
      own = multiply_add(Shifts ? multiply_add(first, of_half<Half>(scale), of_half<Half>(shift)) : first, load(at), own);
      own = multiply_add(Shifts ? multiply_add(second, of_half<Half>(scale), of_half<Half>(shift)) : second, load(at + lanes), own);
    }
    return Shifts ? own : multiply_add(own, of_half<Half>(scale), sum);
  }

  static void run(Arguments& call) {
    call.queue.work([&](Scratch& scratch) {
      float* x = static_cast<float*>(scratch.take(4 * call.rows * call.pitch));
      for (i64 k = 0; k < call.rows * call.pitch; k += stride) {
        for (int i = 0; i < stride; ++i) x[k + i] = call.x[k + column(i / lanes, i % lanes)];
      }
      return [&call, &scratch, x](i64 row) {
        Floats sums[most_rows] = {};
        each_tile(call, scratch, call.first_row + row, [&](const Tile& line) QG_LAMBDA {
          const Terms<Stored, Group, Shifts> reader(line, nullptr);
          Scheme::terms(reader);
          const auto scales = reader.scales, shifts = reader.shifts;
          const u8* w = Direct ? reader.bytes : reader.codes().data;
          for (i64 i = 0; i < call.rows; ++i) {
            const float* own = x + i * call.pitch + line.first_column;
            Floats first = {}, second = {};
            for (u64 k = 0, end = line.columns; k < end; k += stride) {
              const At<Lane> at{0, i64(k / Lane::columns)};
              const Bytes bytes = read<Bytes>(w + k / each);
              first = added<0>(bytes, own + k, scales[at], shifts[at], first), second = added<1>(bytes, own + k, scales[at], shifts[at], second);
            }
            sums[i] += first + second;
          }
        });
        finish(call, row, sums);
      };
    });
  }
};

}  // namespace qg
