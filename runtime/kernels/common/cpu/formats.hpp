// Casts between fp32 and any format. The bounds are constants at every call, so tests on them cost nothing.

#pragma once

#include "arithmetic.hpp"

namespace qg {

enum class Specials { ieee, nan, fnuz, none };

QG_FN Floats clamp(Floats v, float low, float high) { return at_most(one(high), at_least(one(low), v)); }

template <int Exponent, int Mantissa, int Bias, Specials Kind, bool Signed = true, bool Zero = true>
struct Float {
  static constexpr int bits = Signed + Exponent + Mantissa, min_exponent = Zero - Bias, dropped = 23 - Mantissa;
  static constexpr int magnitudes = ones(Exponent + Mantissa), max_code = magnitudes - (Kind == Specials::ieee ? 1 << Mantissa : Kind == Specials::nan);
  static constexpr int nan_code = Kind == Specials::fnuz ? magnitudes + 1u : magnitudes;
  static constexpr bool like_f32 = Exponent == 8 && Bias == 127 && Kind == Specials::ieee && Signed;  // it has fp32's top bits
  static constexpr float least_normal = two_to(min_exponent), least_step = two_to(min_exponent - Mantissa);
  static constexpr float largest = max_code >> Mantissa || !Zero ? two_to((max_code >> Mantissa) - Bias) * (1 + (max_code & ones(Mantissa)) * two_to(-Mantissa)) : max_code * least_step;
  static constexpr u32 rebias = u32(127 - Bias) << 23;

  static QG_FN Floats binade(Floats a) { return from_bits(bits_of(at_least(a, one(least_normal))) & exponent_bits); }

  static QG_FN Ints magnitude_code(Floats a) {
    if constexpr (Mantissa > 0 && (1 << Exponent) - Bias + dropped < 127) {
      // Adding the anchor rounds to the format's step, and leaves the code in the sum's low bits.
      const Words field = (Words)at_least(a, one(least_normal)) >> 23;
      const Words anchor = field * ((1u << 23) + (1u << Mantissa)) + ((dropped << 23) - ((min_exponent + 127) << Mantissa));
      return bits_of(a + (Floats)anchor) & magnitudes;
    } else {
      const Ints odd = Mantissa > 0 ? bits_of(a) >> dropped & 1 : all_of(1);
      const Ints normal = shifted_right(added(bits_of(a) + odd, ones(dropped - 1)), dropped) - (127 - Bias) * (1 << Mantissa);
      if constexpr (like_f32 && Mantissa > 0) return normal;
      else if constexpr (!Zero) return normal & (a >= least_normal * 1.5f);
      else return a < least_normal ? truncated(round_even(at_most(a, one(least_normal)) / least_step)) : normal;
    }
  }

  static QG_FN Ints encode(Floats v, float low, float high) {
    if constexpr (bits == 32) return v == v ? bits_of(v) : all_of(nan_code);
    else {
      const float top = smaller(high, largest), bottom = low < -largest ? -largest : low;
      Floats held = Kind == Specials::none ? nan_to_zero(v) : v;
      if (low != -high) held = clamp(held, bottom, top);
      Ints code = magnitude_code(at_most(abs(held), one(low == -high || top > -bottom ? top : -bottom)));
      if (high == infinity()) code -= (low < 0.0f ? abs(v) : v) == infinity();
      if (Signed && low < 0.0f) code |= shifted_left(shifted_right(bits_of(held), 31), bits - 1) & (Kind == Specials::fnuz ? code != 0 : all_of(-1));
      return Kind == Specials::none ? code : where(v == v, code, all_of(nan_code));
    }
  }

  static QG_FN Floats decode(Ints code) {
    if constexpr (like_f32) return from_bits(shifted_left(code, dropped));
#ifdef QG_FROM_HALVES
    if constexpr (bits == 16 && Exponent == 5 && Bias == 15 && Kind == Specials::ieee && Signed) return QG_FROM_HALVES(code);
#endif
    const Ints magnitude = code & magnitudes;
    Floats v = from_bits(added(shifted_left(magnitude, dropped), rebias));
    if constexpr (!Zero) v = at_least(v, one(least_normal));
    else v = magnitude < (1 << Mantissa) ? to_floats(magnitude) * least_step : v;
    if constexpr (Kind == Specials::ieee) v = magnitude == max_code + 1 ? one(infinity()) : v;
    if constexpr (Signed) v = with_sign(v, from_bits(shifted_left(code, 32 - bits)));
    if constexpr (Kind == Specials::none) return v;
    else return from_bits(bits_of(v) | (Kind == Specials::fnuz ? code == nan_code : magnitude > max_code + (Kind == Specials::ieee)));
  }

  static QG_FN Floats round(Floats v, float low, float high) { return decode(encode(v, low, high)); }

  // As PyTorch rounds, overflowing to infinity.
  static QG_FN Floats narrow(Floats v) {
    if constexpr (bits == 32) return v;
    else return abs(v) >= largest + two_to((max_code >> Mantissa) - Bias - Mantissa - 1) ? v * infinity() : round(v, -infinity(), infinity());
  }

  static QG_FN Floats dither(Floats v, Floats noise, float high) {
    const Floats size = min(abs(v), one(high)), step = binade(size) * two_to(-Mantissa);
    return with_sign(round_even(abs(size / step + noise)) * step, v);
  }
};

using F32 = Float<8, 23, 127, Specials::ieee>;

template <int Bits, bool Signed>
struct Int {
  static constexpr int bits = Bits;
  static constexpr float magic = 0x1.8p23f;  // a small integer lies in the low bits of its sum with this

  static QG_FN Floats held(Floats v, float low, float high) { return at_most(at_least(low < 0.0f ? nan_to_zero(v) : v, one(low)), one(high)); }

  static QG_FN Ints encode(Floats v, float low, float high) {
    if constexpr (Bits > 16) return truncated(round_even(held(v, low, high)));
    else return bits_of(held(v, low, high) + magic) & int(ones(Bits));
  }

  static QG_FN Floats decode(Ints code) { return to_floats(Signed ? shifted_left(code, 32 - Bits) >> (32 - Bits) : code); }
  static QG_FN Floats round(Floats v, float low, float high) { return Bits > 16 ? decode(encode(v, low, high)) : held(v, low, high) + magic - magic; }
};

// `Data` has each code's value, the thresholds between the values in rising order, and each rank's code.
template <class Data, int Bits, bool Sorted>
struct Table {
  static constexpr int bits = Bits, size = 1 << Bits;

  static constexpr int ranks = sizeof(Data::ranked) / 4;

  // From entry `first`, every `step`th of the `count` that exist.
  struct Padded {
    float at[size + 2 * lanes] = {};

    constexpr Padded(const float* own, int count, float filling, int first = 0, int step = 1) {
      for (int i = 0; i < size; ++i) at[i] = first + i * step < count ? own[first + i * step] : filling;
    }
  };

  static constexpr Padded values{Data::values, sizeof(Data::values) / 4, not_a_number()}, ranked{Data::ranked, ranks, 0.0f};
  template <int Parts> static constexpr Padded middles{Data::thresholds, ranks - 1, infinity(), size / Parts / 2 - 1, size / Parts};

  // A binary search. `part` says in which of so many equal `Parts` of the ranks `v` lies.
  template <int Parts>
  static QG_FN Ints rank_of(Floats v, Ints part) {
    if constexpr (Parts == size) return part;
    else return rank_of<2 * Parts>(v, part + part - (v > look_up<Parts>(middles<Parts>.at, part)));
  }

  static QG_FN Ints encode(Floats v, float low, float high) {
    v = nan_to_zero(v);
    const bool is_whole = low <= Data::values[int(Data::ranked[0])] && high >= Data::values[int(Data::ranked[ranks - 1])];
    const Ints rank = rank_of<1>(is_whole ? v : clamp(v, low, high), Ints{});
    return Sorted ? rank : truncated(look_up<size>(ranked.at, rank));
  }

  static QG_FN Floats decode(Ints code) { return look_up<size>(values.at, code); }
  static QG_FN Floats round(Floats v, float low, float high) { return decode(encode(v, low, high)); }
};

// `book` has a row's entries.
QG_FN Floats entry(const float* book, Ints code) { return gather(book, code); }

QG_FN Ints nearest(const float* book, int entries, Floats v) {
  Floats low = one(infinity()), high = -low, least = low;
  for (int i = 0; i < entries; ++i) low = at_most(one(book[i]), low), high = at_least(one(book[i]), high);
  v = at_most(at_least(nan_to_zero(v), low), high);
  Ints code = {};
  for (int i = 0; i < entries; ++i) {
    const Floats distance = abs(v - book[i]);
    code = distance < least ? all_of(i) : code, least = at_most(distance, least);
  }
  return code;
}

}  // namespace qg
