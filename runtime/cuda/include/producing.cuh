// What only producers use: approximate functions, and rounding to the input's dtype as PyTorch does.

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

// A sum or product of 16-bit values, along with its rounding to 16 bits, which takes one instruction a pair.
// The compiler drops whichever is not used.
template <class Format, int U, int W>
struct Roundable : Many<float, U, W> { Words<16 * W> words[U]; };

template <class Format, int U, int W, class Exact, class Pairs>
QG_FN auto roundable(const Loaded<Format, U, W>& as, const Loaded<Format, U, W>& bs, Exact exact, Pairs pairs) {
  if constexpr (Loaded<Format, U, W>::paired) {
    Roundable<Format, U, W> r{each(exact, as, bs)};
    QG_UNROLL for (int u = 0; u < U; ++u) {
      QG_UNROLL for (int i = 0; i < W / 2; ++i) r.words[u].at[i] = pairs(as.words[u].at[i], bs.words[u].at[i]);
    }
    return r;
  } else {
    return each(exact, as, bs);
  }
}

template <class Format>
QG_FN u32 fma_pairs(u32 a, u32 b, u32 c) { return Format::is_bf16 ? hw::fma_bf16x2(a, b, c) : hw::fma_f16x2(a, b, c); }

template <class Format, int U, int W>
QG_FN auto operator*(const Loaded<Format, U, W>& as, const Loaded<Format, U, W>& bs) {
  constexpr u32 minus_zeros = 0x80008000;
  return roundable(as, bs, [](float a, float b) { return __fmul_rn(a, b); }, [](u32 a, u32 b) { return fma_pairs<Format>(a, b, minus_zeros); });
}

template <class Format, int U, int W>
QG_FN auto operator+(const Loaded<Format, U, W>& as, const Loaded<Format, U, W>& bs) {
  constexpr u32 units = Format::is_bf16 ? 0x3f803f80 : 0x3c003c00;
  return roundable(as, bs, [](float a, float b) { return __fadd_rn(a, b); }, [](u32 a, u32 b) { return fma_pairs<Format>(a, units, b); });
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

template <class Format, int U, int W>
QG_FN auto narrow(const Roundable<Format, U, W>& values) {
  Loaded<Format, U, W> x;
  QG_UNROLL for (int u = 0; u < U; ++u) x.words[u] = values.words[u];
  return x.unpack();
}

}  // namespace qg
