// What one thread holds of a value: one number, one for each of its chunks, or one for each element.
// Operations broadcast the shorter operand, so a scheme's arithmetic reads as it does in the spec.

namespace qg {

template <class T, int N>
struct Many {
  static constexpr int size = N;
  T at[N];
};

template <class T>
QG_FN Many<T, 1> one(T value) { return {{value}}; }

QG_CONST int larger(int a, int b) { return a > b ? a : b; }
QG_CONST int smaller(int a, int b) { return a < b ? a : b; }
QG_CONST int log2(int n) { return n > 1 ? 1 + log2(n / 2) : 0; }
QG_CONST u32 ones(int bits) { return bits >= 32 ? ~0u : (1u << bits) - 1; }

// Entry `i` of `a`, stretched to N entries.
template <int N, class T, int M>
QG_FN T pick(const Many<T, M>& a, int i) { return a.at[i / (N / M)]; }

template <int N, class F>
QG_FN auto tabulate(F f) {
  Many<decltype(f(0)), N> r;
  QG_UNROLL for (int i = 0; i < N; ++i) r.at[i] = f(i);
  return r;
}

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

template <class... T> struct List {};
template <int I, class L> struct Item;
template <class T, class... Rest> struct Item<0, List<T, Rest...>> { using type = T; };
template <int I, class T, class... Rest> struct Item<I, List<T, Rest...>> : Item<I - 1, List<Rest...>> {};
template <int I, class L> using At = typename Item<I, L>::type;

}  // namespace qg
