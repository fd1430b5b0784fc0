// The spec language's operations, on vectors.

#pragma once

#include "vector.hpp"

namespace qg {

constexpr int sign_bit = -0x7fffffff - 1, exponent_bits = 0x7f800000;

constexpr float two_to(int n) { return n == 0 ? 1.0f : n > 0 ? 2.0f * two_to(n - 1) : 0.5f * two_to(n + 1); }

template <class V> QG_FN V where(Ints truth, V a, V b) { return truth < 0 ? a : b; }
QG_FN Floats abs(Floats v) { return from_bits(bits_of(v) & ~sign_bit); }
QG_FN Floats with_sign(Floats size, Floats sign) { return from_bits(bits_of(size) | (bits_of(sign) & sign_bit)); }
QG_FN Floats nan_to_zero(Floats v) { return from_bits(bits_of(v) & (v == v)); }

// The two orders differ only for zeros and NaN, whose bits can be merged.
QG_FN Floats min(Floats a, Floats b) { return from_bits(bits_of(at_most(a, b)) | bits_of(at_most(b, a))); }
QG_FN Floats max(Floats a, Floats b) { return -min(-a, -b); }

QG_FN Floats sqrt(Floats v) {
  for (int i = 0; i < lanes; ++i) v[i] = __builtin_sqrtf(v[i]);
  return v;
}

QG_FN Floats floor(Floats v) { return trunc(v) > v ? trunc(v) - 1.0f : trunc(v); }
QG_FN Floats ceil(Floats v) { return -floor(-v); }
QG_FN Floats round_away(Floats v) { return trunc(v + with_sign(one(0x1.fffffep-2f), v)); }

QG_FN Floats exponent(Floats v) {
  const Floats a = abs(v);
  const Ints subnormal = a < 0x1p-126f;
  const Floats found = to_floats((bits_of(subnormal ? a * 0x1p24f : a) >> 23) - 127 - (subnormal & 24));
  return a < infinity() ? (a == 0.0f ? one(-infinity()) : found) : a;
}

// In two factors, as the power itself may not be normal.
QG_FN Floats times_two_to(Floats v, Ints n) { return v * from_bits(((n >> 1) + 127) << 23) * from_bits((n - (n >> 1) + 127) << 23); }

QG_FN Floats pow2(Floats v) { return v == v ? times_two_to(one(1.0f), truncated(at_most(at_least(floor(v), one(-150.0f)), one(128.0f)))) : v; }

QG_FN Floats pow2_floor(Floats v) {
  const Floats a = abs(v), normal = from_bits(bits_of(a) & exponent_bits);
  return a < 0x1p-126f ? from_bits(bits_of(a * 0x1p24f) & exponent_bits) * 0x1p-24f : a == a ? normal : a;
}

QG_FN Floats pow2_ceil(Floats v) { return pow2_floor(v) < abs(v) ? pow2_floor(v) * 2.0f : pow2_floor(v); }

QG_FN Floats turn(int i, double start, double step) { return one(float(start + i * step)); }

// The rest are approximate, and only producers have them.

QG_FN Floats exp(Floats v) {
  const Floats held = at_most(at_least(v, one(-104.0f)), one(89.0f)), n = held * 1.44269502f + 0x1.8p23f - 0x1.8p23f;
  const Floats r = multiply_add(n, one(2.12194442e-4f), multiply_add(n, one(-0.693359375f), held));
  Floats series = one(1.0f / 5040);
  for (const float term : (const float[]){1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = multiply_add(series, r, one(term));
  return v == v ? times_two_to(series, truncated(n)) : v;
}

QG_FN Floats log(Floats v) {
  for (int i = 0; i < lanes; ++i) v[i] = __builtin_logf(v[i]);
  return v;
}

// 1 - 2^(a p(a)), with the fit of the CUDA kernels.
QG_FN Floats erf(Floats v) {
  const Floats a = min(abs(v), one(4.0f));
  Floats p = one(1.00218924e-4f);
  for (const float term : (const float[]){-4.61560121e-4f, -2.30226689e-3f, 0.0294525456f, -0.14896369f, -0.918328643f, -1.62791371f}) p = multiply_add(p, a, one(term));
  return with_sign(1.0f - exp(p * a * 0.693147182f), v);
}

QG_FN Floats rsqrt(Floats v) { return 1.0f / sqrt(v); }
QG_FN Floats sigmoid(Floats v) { return 1.0f / (1.0f + exp(-v)); }

}  // namespace qg
