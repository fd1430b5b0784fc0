// The spec language's operations. Each rounds once; the intrinsics keep the compiler from fusing them.

#pragma once

#include "many.cuh"

namespace qg {

QG_FN u32 bits_of(float v) { return __float_as_uint(v); }
QG_FN float from_bits(u32 bits) { return __uint_as_float(bits); }

constexpr u32 sign_bit = 0x80000000, exponent_bits = 0x7f800000, nan_bits = 0x7fffffff;

QG_FN float infinity() { return from_bits(exponent_bits); }
QG_FN float not_a_number() { return from_bits(nan_bits); }
QG_FN float two_to(int n) { return from_bits(n > -127 ? u32(n + 127) << 23 : 1u << (n + 149)); }

namespace scalar {

// Subnormals are lifted into the normal range, where the exponent field tells the truth.
QG_FN bool is_subnormal(float a) { return a < 0x1p-126f; }

QG_FN float exponent(float v) {
  const float a = fabsf(v);
  const int field = is_subnormal(a) ? int(bits_of(__fmul_rn(a, 0x1p24f)) >> 23) - 24 : int(bits_of(a) >> 23);
  return a == 0.0f ? -infinity() : a < infinity() ? float(field - 127) : a;
}

QG_FN float pow2(float v) {
  const int n = __float2int_rd(fminf(fmaxf(v, -150.0f), 128.0f));
  const float power = __fmul_rn(from_bits(u32((n >> 1) + 127) << 23), from_bits(u32(n - (n >> 1) + 127) << 23));
  return v == v ? power : v;
}

QG_FN float power_of_two(float v, u32 carry) {
  const float a = fabsf(v);
  const bool tiny = is_subnormal(a);
  const float power = from_bits((bits_of(__fmul_rn(a, tiny ? 0x1p24f : 1.0f)) + carry) & exponent_bits);
  return a == a ? __fmul_rn(power, tiny ? 0x1p-24f : 1.0f) : a;
}

// Adding the largest number below one half carries exactly when the fraction is a half or more.
QG_FN float round_away(float v) { return truncf(__fadd_rn(v, copysignf(0x1.fffffep-2f, v))); }

}  // namespace scalar

#define QG_LIFT1(name, result)                             \
  template <class T, int U, int W>                         \
  QG_FN auto name(const Many<T, U, W>& as) {               \
    return each([](T a) { return result; }, as);           \
  }

#define QG_LIFT2(name, result)                                          \
  template <class T, int U, int W, int Ub, int Wb>                      \
  QG_FN auto name(const Many<T, U, W>& as, const Many<T, Ub, Wb>& bs) { \
    return each([](T a, T b) { return result; }, as, bs);               \
  }

QG_LIFT1(operator-, -a)
QG_LIFT1(operator!, !a)
QG_LIFT1(abs, fabsf(a))
QG_LIFT1(sqrt, __fsqrt_rn(a))
QG_LIFT1(floor, floorf(a))
QG_LIFT1(ceil, ceilf(a))
QG_LIFT1(trunc, truncf(a))
QG_LIFT1(round_even, rintf(a))
QG_LIFT1(round_away, scalar::round_away(a))
QG_LIFT1(exponent, scalar::exponent(a))
QG_LIFT1(pow2, scalar::pow2(a))
QG_LIFT1(pow2_floor, scalar::power_of_two(a, 0))
QG_LIFT1(pow2_ceil, scalar::power_of_two(a, 0x7fffff))
QG_LIFT2(operator+, __fadd_rn(a, b))
QG_LIFT2(operator-, __fsub_rn(a, b))
QG_LIFT2(operator*, __fmul_rn(a, b))
QG_LIFT2(operator<, a < b)
QG_LIFT2(operator<=, a <= b)
QG_LIFT2(operator==, a == b)
QG_LIFT2(operator!=, a != b)
QG_LIFT2(operator&, a && b)
QG_LIFT2(operator|, a || b)
QG_LIFT2(min, hw::min(a, b))
QG_LIFT2(max, hw::max(a, b))

QG_FN auto turn(int i, double start, double step) { return one(float(__dadd_rn(start, __dmul_rn(i, step)))); }

template <class Truth, class A, class B>
QG_FN auto where(const Truth& truths, const A& as, const B& bs) {
  return each([](bool truth, decltype(as(0)) a, decltype(as(0)) b) { return truth ? a : b; }, truths, as, bs);
}

}  // namespace qg
