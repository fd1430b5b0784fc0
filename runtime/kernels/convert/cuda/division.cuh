// Division. IEEE's takes ten instructions and a branch; where many elements share a divisor, three will do.

#pragma once

#include "kernels/common/cuda/formats.cuh"

namespace qg {

// With r the rounded reciprocal of a positive d, one correction gives the rounded quotient, provided that
// nothing overflows or underflows (Brisebarre, Muller and Raina, 2004). This order of signs also keeps -0.
template <class Numerators, class Divisors>
QG_FN auto corrected(const Numerators& ns, const Divisors& ds) {
  const auto divide = [](float n, float d, float r) {
    const float q = __fmul_rn(n, r);
    return __fmaf_rn(__fmaf_rn(q, d, -n), -r, q);
  };
  return each(divide, ns, ds, each([](float d) { return hw::reciprocal(d); }, ds));
}

constexpr float moderate = 0x1p60f;

template <int U, int W>
QG_FN bool are_moderate(const Many<float, U, W>& ds) {
  const auto term = [&](int i) { return ds(i / W, i % W); };
  return (fold<Min, U * W>(term) >= 1.0f / moderate) & (fold<Max, U * W>(term) <= moderate);
}

template <class Values>
QG_FN bool none_is_huge(const Values& ns) {
  return fold<Amax, Values::chunks>([&](int u) { return fold_chunk<Amax, Values::width>(ns, u); }) <= moderate;
}

// Zero is not tiny: subtracting one takes its bits to the top.
template <int U, int W>
QG_FN bool none_is_tiny(const Many<float, U, W>& ns) {
  u32 least = ~0u;
  QG_UNROLL for (int i = 0; i < U * W; ++i) least = ::min(least, 2 * bits_of(ns(i / W, i % W)) - 1);
  return least >= 2 * bits_of(1.0f / moderate) - 1;
}

template <int U, int W, int Ud, int Wd>
QG_FN auto operator/(const Many<float, U, W>& ns, const Many<float, Ud, Wd>& ds) {
  if constexpr (U * W >= 8 * Ud * Wd) {
    if (are_moderate(ds) & none_is_huge(ns) & none_is_tiny(ns)) return corrected(ns, ds);
  }
  return each([](float n, float d) { return __fdiv_rn(n, d); }, ns, ds);
}

// Likewise, where the magnitudes of the numerators are zero or lie between those of `least` and `most`.
template <class Numerators, class Divisors, class Bounds>
QG_FN auto divide_bounded(const Numerators& ns, const Divisors& ds, const Bounds& least, const Bounds& most) {
  const auto both = each([](float a, float b) { return b == 0.0f ? 1.0f : fabsf(b) <= moderate ? fabsf(a) : 0.0f; }, least, most);
  if (are_moderate(ds) & are_moderate(both)) return corrected(ns, ds);
  return each([](float n, float d) { return __fdiv_rn(n, d); }, ns, ds);
}

// A power of two moves the divisor near one, and takes its sign, zero and infinity to the numerator.
template <Operand Want, class Numerators, class Divisors>
QG_FN auto rescaled(const Numerators& ns, const Divisors& ds) {
  const auto powers = each([](float d) { return from_bits(exponent_bits - ::max(bits_of(d) & exponent_bits, 0x800000u)); }, ds);
  const auto factors = each([](float d, float power) { return copysignf(d == 0.0f ? infinity() : power, d); }, ds, powers);
  const auto near_one = where((ds == one(0.0f)) | (abs(ds) == one(infinity())), one(1.0f), abs(ds) * powers);
  const auto qs = corrected(each([](float n) { return hw::limit(n, 0x1p80f); }, ns * factors), near_one);
  return each([](float q) { return Want == Operand::not_nan ? nan_to_zero<Operand::any>(q) : q; }, qs);
}

// With its operands, for a cast that takes each way to the end: then only codes outlive the branch.
template <Operand Want, class Values, class Numerators, class Divisors>
struct Quotient : Values { Numerators ns; Divisors ds; };

// A quotient that only a narrow cast will see. It is IEEE's wherever its magnitude is within 2^-40..2^40;
// outside, it keeps its sign and its side. With Operand::not_nan, zero takes the place of NaN.
template <Operand Want = Operand::any, class Numerators, class Divisors>
QG_FN auto quotient(const Numerators& ns, const Divisors& ds) {
  const bool is_usual = Numerators::chunks * Numerators::width <= most_across_branch && are_moderate(ds) & none_is_huge(ns);
  const auto qs = is_usual ? corrected(ns, ds) : rescaled<Want>(ns, ds);
  return Quotient<Want, decltype(corrected(ns, ds)), Numerators, Divisors>{qs, ns, ds};
}

template <class Format, Operand Known = Operand::any, Operand Want, class... Parts>
QG_FN auto encode(const Quotient<Want, Parts...>& q, float low, float high) {
  if (are_moderate(q.ds) & none_is_huge(q.ns)) return encode<Format, Known>(corrected(q.ns, q.ds), low, high);
  return encode<Format, Known>(rescaled<Want>(q.ns, q.ds), low, high);
}

// A product with zero in place of NaN, which it takes a NaN or an infinity to make.
template <class As, class Bs>
QG_FN auto product_or_zero(const As& as, const Bs& bs) {
  const auto products = as * bs;
  if constexpr (As::chunks * As::width <= most_across_branch) {
    if (none_is_huge(as) & none_is_huge(bs)) return products;
  }
  return each([](float product) { return nan_to_zero<Operand::any>(product); }, products);
}

}  // namespace qg
