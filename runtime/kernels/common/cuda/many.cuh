// What one thread holds of a value: one number for each of its chunks and each element of a chunk, with a
// size of 1 wherever it cannot vary. Operations broadcast, so a scheme's arithmetic reads as in its spec.

#pragma once

#include "hardware.cuh"

namespace qg {

template <class T, int Chunks, int Width>
struct Many {
  static constexpr int chunks = Chunks, width = Width;
  T at[Chunks][Width];

  QG_FN T operator()(int u, int v = 0) const { return at[Chunks > 1 ? u : 0][Width > 1 ? v : 0]; }
};

// A branch keeps every result in registers at once, which for more than these would halve the occupancy.
constexpr int most_across_branch = 32;

template <class T>
QG_FN Many<T, 1, 1> one(T value) { return {{{value}}}; }

template <int Chunks, int Width, class F>
QG_FN auto tabulate(F f) {
  Many<decltype(f(0, 0)), Chunks, Width> r;
  QG_UNROLL for (int u = 0; u < Chunks; ++u) {
    QG_UNROLL for (int v = 0; v < Width; ++v) r.at[u][v] = f(u, v);
  }
  return r;
}

QG_CONST int larger(int a) { return a; }
template <class... More> QG_CONST int larger(int a, int b, More... more) { return larger(a > b ? a : b, more...); }
QG_CONST int smaller(int a, int b) { return a < b ? a : b; }
QG_CONST u32 ones(int bits) { return bits >= 32 ? ~0u : (1u << bits) - 1; }

template <class F, class... Operand>
QG_FN auto each(F f, const Operand&... operands) {
  return tabulate<larger(Operand::chunks...), larger(Operand::width...)>([&](int u, int v) { return f(operands(u, v)...); });
}

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

template <class... T> struct List {};
template <int I, class L> struct Item;
template <class T, class... Rest> struct Item<0, List<T, Rest...>> { using type = T; };
template <int I, class T, class... Rest> struct Item<I, List<T, Rest...>> : Item<I - 1, List<Rest...>> {};
template <int I, class L> using At = typename Item<I, L>::type;

}  // namespace qg
