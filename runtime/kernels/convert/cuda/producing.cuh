// What only producers use: approximate functions, fused products, and rounding to the input's dtype as PyTorch does.

#pragma once

#include "statistics.cuh"
#include "division.cuh"

namespace qg {

constexpr float log2_e = 1.44269504f;

// 1 - 2^(a p(a)), where p is a minimax fit on 0..4. Its absolute error is below 3e-7, at half erff's cost.
QG_FN float rough_erf(float v) {
  constexpr float terms[] = {1.00218924e-4f, -4.61560121e-4f, -2.30226689e-3f, 0.0294525456f, -0.14896369f, -0.918328643f, -1.62791371f};
  const float a = hw::min(fabsf(v), 4.0f);
  float p = terms[0];
  QG_UNROLL for (int i = 1; i < 7; ++i) p = __fmaf_rn(p, a, terms[i]);
  return copysignf(__fsub_rn(1.0f, hw::exp2(__fmul_rn(p, a))), v);
}

QG_LIFT1(exp, hw::exp2(__fmul_rn(a, log2_e)))
QG_LIFT1(log, logf(a))
QG_LIFT1(erf, rough_erf(a))
QG_LIFT1(rsqrt, hw::rsqrt(a))
QG_LIFT1(sigmoid, hw::rough_reciprocal(__fadd_rn(1.0f, hw::exp2(__fmul_rn(a, -log2_e)))))

// The length of a row. It is never tiny or huge, so dividing by it needs no branch.
struct Count : Many<float, 1, 1> {};

template <int U, int W>
QG_FN auto operator/(const Many<float, U, W>& ns, const Count& count) {
  return where(abs(ns) < one(infinity()), corrected(ns, count), ns);
}

// The values below carry a second form, which takes fewer instructions for some uses. The compiler drops
// whichever is not used.

// A product with its factors, for an addition or a sum to fuse.
template <int U, int W>
struct Product : Many<float, U, W> { Many<float, U, W> a, b; };

template <class As, class Bs>
QG_FN auto product(const As& as, const Bs& bs) {
  const auto products = as * bs;
  constexpr int U = decltype(products)::chunks, W = decltype(products)::width;
  return Product<U, W>{products, tabulate<U, W>(as), tabulate<U, W>(bs)};
}

template <int U, int W, int Uc, int Wc>
QG_FN auto operator+(const Product<U, W>& products, const Many<float, Uc, Wc>& cs) {
  return each([](float a, float b, float c) { return __fmaf_rn(a, b, c); }, products.a, products.b, cs);
}

template <class Op, int Chunk, int U>
QG_FN float fold_chunk(const Product<U, Chunk>& products, int u) {
  if constexpr (!same<Op, Sum>) return fold<Op, Chunk>([&](int v) { return products(u, v); });
  float sum = products(u, 0);
  QG_UNROLL for (int v = 1; v < Chunk; ++v) sum = __fmaf_rn(products.a(u, v), products.b(u, v), sum);
  return sum;
}

template <class Format>
QG_FN u32 fma_pairs(u32 a, u32 b, u32 c) { return Format::is_bf16 ? hw::fma_bf16x2(a, b, c) : hw::fma_f16x2(a, b, c); }

// A sum or product of 16-bit values with its rounding to 16 bits, which is one instruction a pair.
template <class Format, class Exact>
struct Roundable : Exact { Words<16 * Exact::width> words[Exact::chunks]; };

template <class Format, int U, int W, class Exact, class Pairs>
QG_FN auto roundable(const Loaded<Format, U, W>& as, const Loaded<Format, U, W>& bs, const Exact& exact, Pairs pairs) {
  if constexpr (Loaded<Format, U, W>::paired) {
    Roundable<Format, Exact> r{exact};
    QG_UNROLL for (int u = 0; u < U; ++u) {
      QG_UNROLL for (int i = 0; i < W / 2; ++i) r.words[u].at[i] = pairs(as.words[u].at[i], bs.words[u].at[i]);
    }
    return r;
  } else {
    return exact;
  }
}

template <class Format, int U, int W>
QG_FN auto product(const Loaded<Format, U, W>& as, const Loaded<Format, U, W>& bs) {
  constexpr u32 minus_zeros = 0x80008000;
  return roundable(as, bs, Product<U, W>{as * bs, as, bs}, [](u32 a, u32 b) { return fma_pairs<Format>(a, b, minus_zeros); });
}

template <class Format, int U, int W>
QG_FN auto operator+(const Loaded<Format, U, W>& as, const Loaded<Format, U, W>& bs) {
  constexpr u32 units = Format::is_bf16 ? 0x3f803f80 : 0x3c003c00;
  const auto sums = each([](float a, float b) { return __fadd_rn(a, b); }, as, bs);
  return roundable(as, bs, sums, [](u32 a, u32 b) { return fma_pairs<Format>(a, units, b); });
}

template <class Format, int U, int W>
QG_FN auto narrow(const Many<float, U, W>& values) {
  if constexpr (Format::is_f32) return values;
  else if constexpr (W == 1) return each([](float v) { return Format::decode(Format::cast_pair(v, 0.0f) & 0xffff); }, values);
  else {
    Loaded<Format, U, W> x;
    QG_UNROLL for (int u = 0; u < U; ++u) {
      QG_UNROLL for (int i = 0; i < W / 2; ++i) x.words[u].at[i] = Format::cast_pair(values(u, 2 * i), values(u, 2 * i + 1));
    }
    return x.unpack();
  }
}

template <class Format, class Exact>
QG_FN auto narrow(const Roundable<Format, Exact>& values) {
  Loaded<Format, Exact::chunks, Exact::width> x;
  QG_UNROLL for (int u = 0; u < Exact::chunks; ++u) x.words[u] = values.words[u];
  return x.unpack();
}

}  // namespace qg
