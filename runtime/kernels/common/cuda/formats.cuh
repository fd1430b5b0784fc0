// Casts between fp32 and any format. A format offers encode, decode and round on one number;
// the bounds are constants at every call, so tests on them cost nothing.

#pragma once

#include "arithmetic.cuh"
#include "bytes.cuh"

namespace qg {

enum class Specials { ieee, nan, fnuz, none };

// What the compiler has proved of a cast's operand.
enum class Operand { any, not_nan };

// Whether anything can tell a rounded -0 from +0.
enum class Zeros { keep_sign, any_sign };

QG_FN float clamp(float v, float low, float high) {
  return low == -high ? hw::limit(v, high) : hw::min(hw::max(v, low), high);
}

template <Operand Known>
QG_FN float nan_to_zero(float v) { return Known == Operand::not_nan || v == v ? v : 0.0f; }

// How many codes are made at once: the largest power of two that fits a word, and that a chunk can hold.
QG_CONST int codes_together(int bits) { return bits > 8 ? 1 : bits > 4 ? 4 : bits > 2 ? 8 : 16; }

// Sums them into place. Each may have other bits from 16 up, out of the way of half a word.
template <int Bits, class Code>
QG_FN u32 side_by_side(Code code) {
  constexpr int each_half = codes_together(Bits) / 2, width = each_half * Bits;
  u32 halves[2] = {};
  QG_UNROLL for (int i = 2 * each_half - 1; i >= 0; --i) halves[i / each_half] = (halves[i / each_half] << Bits) + code(i);
  return width == 16 ? __byte_perm(halves[0], halves[1], 0x5410) : ((halves[0] & 0xffff) + (halves[1] << width)) & ones(2 * width);
}

// A number in the place of each of those codes.
QG_CONST u32 in_each_code(int bits, u32 number) { return ones(codes_together(bits) * bits) / ones(bits) * number; }

template <int Exponent, int Mantissa, int Bias, Specials Kind, bool Signed = true, bool Zero = true>
struct Float {
  static constexpr int bits = Signed + Exponent + Mantissa;
  static constexpr int min_exponent = Zero - Bias, dropped = 23 - Mantissa;
  static constexpr u32 magnitudes = ones(Exponent + Mantissa);
  static constexpr u32 max_code = magnitudes - (Kind == Specials::ieee ? 1u << Mantissa : Kind == Specials::nan);
  static constexpr u32 nan_code = Kind == Specials::fnuz ? magnitudes + 1 : magnitudes;

  QG_CONST static bool is(int exponent, int mantissa, Specials kind) {
    return Exponent == exponent && Mantissa == mantissa && Kind == kind && Signed && Bias == ones(exponent - 1);
  }
  static constexpr bool is_f32 = is(8, 23, Specials::ieee), is_bf16 = is(8, 7, Specials::ieee);
  static constexpr bool is_f16 = is(5, 10, Specials::ieee), is_e5m2 = is(5, 2, Specials::ieee);
  static constexpr bool is_e4m3 = is(4, 3, Specials::nan);
  static constexpr bool in_hardware = is_bf16 || is_f16 || (hw::has_fp8 && (is_e4m3 || is_e5m2));
  static constexpr bool by_addition = Mantissa > 0 && (1 << Exponent) - Bias + dropped < 127;
  static constexpr int together = in_hardware ? 32 / bits : by_addition && Signed && Kind == Specials::none ? codes_together(bits) : 1;

  static QG_FN float finite_value(u32 magnitude) {
    if constexpr (!Zero) return from_bits(::max((magnitude + (127 - Bias)) << 23, 0x400000u));
    return rebias(from_bits(magnitude << dropped));
  }

  static QG_FN float rebias(float v) {
    if constexpr (Bias < 0) v = __fmul_rn(v, two_to(-Bias));
    return Bias == 127 ? v : __fmul_rn(v, two_to(smaller(127 - Bias, 127)));
  }

  static QG_FN float largest() { return finite_value(max_code); }

  // Adding this to `a` rounds it to the format's step, and leaves its code in the sum's low bits.
  static QG_FN float magic(float a) { return magic_of(bits_of(fmaxf(a, two_to(min_exponent))) >> 23); }

  static QG_FN float magic_of(u32 field) {
    return from_bits(field * ((1u << 23) + (1u << Mantissa)) + (dropped << 23) - ((min_exponent + 127) << Mantissa));
  }

  // Just above a power of two, the step below it gives the same code. So a line can number the three binades of e2m1.
  static QG_FN float nearest_magic(float a) {
    if constexpr (Exponent != 2 || Mantissa != 1 || !Zero) return magic(a);
    return magic_of(bits_of(__fmaf_rd(a, 0.49f * two_to(-min_exponent), 0x1p23f)) - bits_of(0x1p23f) + (min_exponent + 127));
  }

  static QG_FN float binade(float a) { return from_bits(bits_of(fmaxf(a, two_to(min_exponent))) & exponent_bits); }

  // A magnitude plus so many of the steps that the format has there.
  static QG_FN float shaken(float a, float steps) { return fabsf(__fmaf_rn(steps, from_bits(bits_of(binade(a)) - (Mantissa << 23)), a)); }

  // The code of a magnitude within the format's range.
  static QG_FN u32 magnitude_code(float a) {
    if constexpr (by_addition) return bits_of(__fadd_rn(a, magic(a))) & magnitudes;
    const u32 odd = Mantissa > 0 ? (bits_of(a) >> dropped) & 1 : 1;
    const u32 normal = ((bits_of(a) + ones(dropped - 1) + odd) >> dropped) - (u32(127 - Bias) << Mantissa);
    if constexpr (!Zero) return a < __fmul_rn(finite_value(0), 1.5f) ? 0 : normal;
    const float grid = two_to(min_exponent + dropped);
    return a < two_to(min_exponent) ? bits_of(__fadd_rn(a, grid)) - bits_of(grid) : normal;
  }

  static QG_FN float saturate(float v, float low, float high) {
    if (high <= largest()) return clamp(v, low, high);
    const float finite = clamp(v, Signed ? -largest() : 0.0f, largest());
    if (Signed && largest() >= 32768.0f) return __fmaf_rn(v, two_to(-149), finite);  // only an infinity shows
    return (Signed ? fabsf(v) : v) == infinity() ? v : finite;
  }

  // Where the bounds mirror each other, the magnitude can be clamped alone.
  template <Operand Known>
  static QG_FN float clamped_magnitude(float& v, float low, float high) {
    if constexpr (Kind == Specials::none) v = nan_to_zero<Known>(v);
    if (low == -high && high <= largest()) return fminf(fabsf(v), high);
    v = saturate(v, low, high);
    return fabsf(v);
  }

  // Two at a time, which is how the hardware converts. This one is for 16 bits, and overflows to infinity.
  static QG_FN u32 cast_pair(float a, float b) { return is_bf16 ? hw::to_bf16x2(a, b) : hw::to_f16x2(a, b); }

  static QG_FN u32 encode_pair(float a, float b, float low, float high) {
    if (bits == 16 || low != -largest() || high != largest()) a = saturate(a, low, high), b = saturate(b, low, high);
    if constexpr (bits == 16) return cast_pair(a, b);
    else if constexpr (is_e4m3) return hw::to_e4m3x2(a, b);
    else {
      const u32 pair = hw::to_e5m2x2(a, b);  // Inf follows the largest finite code
      return high <= largest() ? pair : pair + (fabsf(a) == infinity()) + ((fabsf(b) == infinity()) << 8);
    }
  }

  template <Operand Known>
  static QG_FN u32 encode_together(const float* values, float low, float high, const float* noises = nullptr) {
    if constexpr (in_hardware) {
      const u32 pair = encode_pair(values[0], values[1], low, high);
      return bits == 16 ? pair : hw::join(pair, encode_pair(values[2], values[3], low, high));
    } else {
      u32 signs = 0;  // one shift gathers each
      const u32 codes = side_by_side<bits>([&](int i) {
        float v = values[i];
        const float a = clamped_magnitude<Known>(v, low, high);
        signs = __funnelshift_l(bits_of(v), signs, bits);
        return bits_of(noises ? __fadd_rn(shaken(a, noises[i]), magic(a)) : __fadd_rn(a, nearest_magic(a)));
      });
      return codes | (signs & in_each_code(bits, magnitudes + 1));
    }
  }

  template <Operand Known>
  static QG_FN u32 encode(float v, float low, float high) {
    if constexpr (is_f32) return v == v ? bits_of(v) : nan_bits;
    else if constexpr (in_hardware) return encode_pair(v, 0.0f, low, high) & ones(bits);
    else {
      const float a = clamped_magnitude<Known>(v, low, high);
      u32 code = magnitude_code(a);
      if (high > largest() && a == infinity()) code = max_code + 1;
      if (Signed && (Kind != Specials::fnuz || code != 0)) code |= (bits_of(v) >> (32 - bits)) & (magnitudes + 1);
      return Kind == Specials::none || v == v ? code : nan_code;
    }
  }

  static QG_FN float decode(u32 code) {
    if constexpr (is_f32) return from_bits(code);
    else if constexpr (is_bf16) return from_bits(code << 16);
    else if constexpr (is_f16) return hw::from_f16(code);
    else if constexpr (is_e5m2) return hw::from_f16(code << 8);
    else if constexpr (in_hardware) return hw::from_f16(hw::e4m3x2_to_f16x2(code));
    else {
      const u32 magnitude = code & magnitudes;
      float v;
      if constexpr (Signed && Zero) {  // one signed shift moves the sign and the magnitude together
        v = rebias(from_bits((int(code << (32 - bits)) >> (8 - Exponent)) & (sign_bit | magnitudes << dropped)));
      } else {
        v = from_bits(bits_of(finite_value(magnitude)) | (Signed ? (code << (32 - bits)) & sign_bit : 0));
      }
      if (Kind == Specials::ieee && magnitude == max_code + 1) return copysignf(infinity(), v);
      if (Kind == Specials::fnuz) return code == nan_code ? not_a_number() : v;
      return Kind != Specials::none && magnitude > max_code ? not_a_number() : v;
    }
  }

  template <Operand Known, Zeros Sign>
  static QG_FN float round(float v, float low, float high) {
    if constexpr (is_f32) return v;
    else if constexpr (by_addition && Kind == Specials::none && Mantissa < 10) {
      // Lifted, a number's last bit weighs one step of the format, and is zero where there is a tie.
      const float held = clamp(nan_to_zero<Known>(v), low, high), lift = 1 << dropped;
      const float anchor = hw::at_least(held, two_to(min_exponent) * (1.0f + 4.0f / lift));
      const float rounded = __fmaf_rn(anchor, lift, -__fmaf_rn(anchor, lift, -held));
      return Sign == Zeros::keep_sign ? copysignf(rounded, held) : rounded;
    } else return decode(encode<Known>(v, low, high));
  }
};

using F32 = Float<8, 23, 127, Specials::ieee>;
using BF16 = Float<8, 7, 127, Specials::ieee>;
using F16 = Float<5, 10, 15, Specials::ieee>;
using E4M3 = Float<4, 3, 7, Specials::nan>;

template <int Bits, bool Signed>
struct Int {
  static constexpr int bits = Bits, together = Bits > 1 ? codes_together(Bits) : 1;
  static constexpr bool in_hardware = false;
  // Small integers sit in the low bits of this sum, which spares the slow conversion unit.
  static constexpr float magic = 0x1.8p23f;
  static constexpr u32 offset = Signed ? 1u << (Bits - 1) : 0;

  template <Operand Known>
  static QG_FN u32 encode(float v, float low, float high) {
    if constexpr (Bits > 16) return __float2int_rn(clamp(v, low, high));
    return bits_of(biased<Known>(v, low, high)) & ones(Bits);
  }

  // Codes are offset to be positive, so that they can be summed into place without masks.
  template <Operand Known>
  static QG_FN u32 encode_together(const float* v, float low, float high) {
    if (Bits == 8 && low == -128.0f && high == 127.0f) return hw::to_int8x2(v[0], v[1], hw::to_int8x2(v[2], v[3], 0));
    return side_by_side<Bits>([&](int i) { return bits_of(biased<Known>(v[i], low, high, offset)); }) ^ in_each_code(Bits, offset);
  }

  static QG_FN float decode(u32 code) {
    if constexpr (Bits > 16) return __int2float_rn(code);
    return __fsub_rn(from_bits(code ^ (bits_of(magic) | offset)), magic + offset);
  }

  template <Operand Known, Zeros Sign>
  static QG_FN float round(float v, float low, float high) {
    if constexpr (Bits > 16) return decode(encode<Known>(v, low, high));
    return __fsub_rn(biased<Known>(v, low, high), magic);
  }

  template <Operand Known>
  static QG_FN float biased(float v, float low, float high, u32 extra = 0) {
    if (low < 0.0f) v = nan_to_zero<Known>(v);  // else fmaxf does as much
    return __fadd_rn(fminf(fmaxf(v, low), high), magic + extra);
  }
};

// `Data` has each code's value, the thresholds between the values in rising order, each rank's code, and the
// buckets of a search. The lookups of a warp scatter, so they go to shared memory.
template <class Data, int Bits, bool Sorted>
struct Table {
  static constexpr int bits = Bits, size = 1 << Bits, together = Sorted && Bits > 1 ? codes_together(Bits) : 1;
  static constexpr bool in_hardware = false;
  static constexpr u32 reach = size + (1 << Data::steps), start_unit = size > 64 ? 4 : 1;

  static QG_FN float* entries() {
    __shared__ float shared[size];
    return shared;
  }

  struct Search { float thresholds[reach]; u8 starts[Data::buckets], codes[size]; };

  static QG_FN Search& search() {
    __shared__ Search shared;
    return shared;
  }

  template <bool Encodes = false>
  static QG_FN void prepare() {
    for (u32 i = threadIdx.x; i < larger(size, Encodes * reach, Encodes * Data::buckets); i += blockDim.x) {
      if (i < size) entries()[i] = Data::value(i);
      if constexpr (Encodes) {
        if (i < reach) search().thresholds[i] = Data::threshold(i);
        if (i < Data::buckets) search().starts[i] = Data::start(i) * (4 / start_unit);
        if (!Sorted && i < size) search().codes[i] = Data::code(i);
      }
    }
    __syncthreads();
  }

  // Four times a number's rank. Integers are summed as subnormal floats, which makes a step a load, a comparison and an FMA.
  template <Operand Known>
  static QG_FN u32 place(float v, float low, float high) {
    v = nan_to_zero<Known>(v);
    if (low > Data::min || high < Data::max) v = clamp(v, low, high);
    const float bucket = __fmul_rn(__saturatef(__fmaf_rn(v, Data::slope, Data::intercept)), from_bits(Data::buckets - 1));
    float offset = from_bits(search().starts[bits_of(bucket)] * start_unit);
    QG_UNROLL for (u32 step = 2 << Data::steps; step >= 4; step /= 2) {
      const float threshold = *reinterpret_cast<const float*>(reinterpret_cast<const char*>(search().thresholds) + bits_of(offset) + (step - 4));
      offset = __fmaf_rn(hw::is_greater(v, threshold), from_bits(step), offset);
    }
    return bits_of(offset);
  }

  template <Operand Known>
  static QG_FN u32 encode(float v, float low, float high) {
    const u32 rank = place<Known>(v, low, high) / 4;
    return Sorted ? rank : search().codes[rank];
  }

  template <Operand Known>
  static QG_FN u32 encode_together(const float* v, float low, float high) {
    u32 halves[2] = {};
    QG_UNROLL for (int i = together - 1; i >= 0; --i) halves[2 * i / together] = (halves[2 * i / together] << Bits) + place<Known>(v[i], low, high);
    return halves[0] / 4 + (halves[1] << (together / 2 * Bits - 2));
  }

  static QG_FN float decode(u32 code) { return entries()[code]; }

  template <Operand Known, Zeros Sign>
  static QG_FN float round(float v, float low, float high) { return decode(encode<Known>(v, low, high)); }
};

// A table that a program rounds to, and does not only decode.
template <class Table>
struct Searched { static QG_FN void prepare() { Table::template prepare<true>(); } };

template <class Format>
QG_FN u32 larger_pair(u32 a, u32 b) { return Format::is_bf16 ? hw::larger_bf16x2(a, b) : hw::larger_f16x2(a, b); }

template <class Format, int Bits, class Combine>
QG_FN float fold_pairs(const Words<Bits>& words, Combine combine) {
  Words<Bits> w = words;
  QG_UNROLL for (int step = 1; step < w.size; step *= 2) {
    QG_UNROLL for (int i = 0; i < w.size; i += 2 * step) w.at[i] = combine(w.at[i], w.at[i + step]);
  }
  return Format::decode(combine(w.at[0], __byte_perm(w.at[0], 0, 0x1032)) & 0xffff);
}

template <class Format, Operand Known = Operand::any, int U, int W>
QG_FN auto encode(const Many<float, U, W>& values, float low, float high) {
  if constexpr (W % Format::together == 0 && Format::together > 1) {
    Packed<Format::bits, U, W> codes;
    if constexpr (Format::in_hardware && Format::bits == 16 && U * W <= most_across_branch) {
      if (high == infinity()) {  // saturation is rare: look for it afterwards
        bool finite = true;
        QG_UNROLL for (int u = 0; u < U; ++u) {
          QG_UNROLL for (int i = 0; i < W / 2; ++i) codes.words[u].at[i] = Format::cast_pair(values(u, 2 * i), values(u, 2 * i + 1));
          finite &= fabsf(fold_pairs<Format>(codes.words[u], larger_pair<Format>)) < infinity();
        }
        if (finite) return codes.unpack();
        codes = {};
      }
    }
    QG_UNROLL for (int i = 0; i < U * W; i += Format::together) {
      const u32 word = Format::template encode_together<Known>(&values.at[i / W][i % W], low, high);
      codes.words[i / W].put(i % W * Format::bits, Format::together * Format::bits, word);
    }
    return codes.unpack();
  } else {
    return each([=](float value) { return Format::template encode<Known>(value, low, high); }, values);
  }
}

template <class Format, class Codes>
QG_FN auto decode(const Codes& codes) {
  constexpr int U = Codes::chunks, W = Codes::width;
  if constexpr (same<Format, E4M3> && hw::has_fp8 && W > 1) {
    const auto pairs = tabulate<U, W / 2>([&](int u, int v) { return hw::e4m3x2_to_f16x2(words_of<8, W>(codes, u).get(16 * v, 16)); });
    return tabulate<U, W>([&](int u, int v) { return hw::from_f16(pairs(u, v / 2) >> (v % 2 * 16)); });
  } else {
    return each([](u32 code) { return Format::decode(code); }, codes);
  }
}

template <class Format, Operand Known = Operand::any, Zeros Sign = Zeros::keep_sign, int U, int W>
QG_FN Many<float, U, W> round(const Many<float, U, W>& values, float low, float high) {
  if constexpr (Format::in_hardware) return decode<Format>(encode<Format>(values, low, high));
  else return each([=](float value) { return Format::template round<Known, Sign>(value, low, high); }, values);
}

}  // namespace qg
