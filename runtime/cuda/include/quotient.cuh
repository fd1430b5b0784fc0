// Division of many elements by one number, for a quotient that only a narrow cast will see.
// The result is IEEE's wherever its magnitude is within 2^-40..2^40. Outside, it keeps its sign and its side.

namespace qg {

// With r the rounded reciprocal of a positive d, one correction gives the rounded quotient, provided that
// nothing overflows or underflows (Brisebarre, Muller and Raina, 2004). This order of signs also keeps -0.
QG_FN float corrected(float n, float d, float r) {
  const float q = __fmul_rn(n, r);
  return __fmaf_rn(__fmaf_rn(q, d, -n), -r, q);
}

// Any divisor: a power of two moves it near one, and takes its sign, zero and infinity to the numerator.
template <Operand Want>
QG_FN float rescaled_quotient(float n, float d) {
  const float size = fabsf(d);
  const float power = from_bits(exponent_bits - ::max(bits_of(d) & exponent_bits, 0x800000u));
  const float factor = copysignf(size == 0.0f ? infinity() : power, d);
  const float near_one = size == 0.0f || size == infinity() ? 1.0f : __fmul_rn(size, power);
  const float q = corrected(hw::limit(__fmul_rn(n, factor), 0x1p80f), near_one, __frcp_rn(near_one));
  return Want == Operand::not_nan ? nan_to_zero<Operand::any>(q) : q;
}

// With Operand::not_nan, zero takes the place of NaN.
template <Operand Want = Operand::any, int M, int N>
QG_FN auto quotient(const Many<float, M>& n, const Many<float, N>& d) {
  constexpr int size = larger(M, N);
  return tabulate<size>([&](int i) { return rescaled_quotient<Want>(pick<size>(n, i), pick<size>(d, i)); });
}

// The input's largest magnitude is usually at hand already, and shows when rescaling is not needed.
template <Operand Want = Operand::any, class Format, int Unroll, int Chunk, int N>
QG_FN auto quotient(const Loaded<Format, Unroll, Chunk>& x, const Many<float, N>& d) {
  constexpr int size = Unroll * Chunk;
  bool ordinary = true;
  QG_UNROLL for (int i = 0; i < N; ++i) ordinary &= d.at[i] >= 0x1p-60f && d.at[i] <= 0x1p60f;
  QG_UNROLL for (int u = 0; u < Unroll; ++u) ordinary &= fold_chunk<Amax, Unroll, Chunk>(x, u) <= 0x1p60f;
  if (!ordinary) return quotient<Want>(static_cast<const Many<float, size>&>(x), d);
  const auto r = tabulate<N>([&](int i) { return __frcp_rn(d.at[i]); });
  return tabulate<size>([&](int i) { return corrected(x.at[i], pick<size>(d, i), pick<size>(r, i)); });
}

}  // namespace qg
