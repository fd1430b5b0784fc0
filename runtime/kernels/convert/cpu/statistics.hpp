// Folding the cells of one level into those of a coarser one, in the documented order.

#pragma once

#include "kernels/common/cpu/tile.hpp"

namespace qg {

struct Statistic {
  static constexpr bool ordered = false;
  static QG_FN Floats lift(Floats v) { return v; }
};

// A magnitude's bits rise with it, and are highest for NaN.
struct Amax : Statistic {
  static constexpr float identity = 0.0f;
  static QG_FN Floats lift(Floats v) { return abs(v); }
  static QG_FN Floats of(Floats a, Floats b) { return from_bits(larger(bits_of(a), bits_of(b))); }
};

struct Max : Statistic {
  static constexpr float identity = -infinity();
  static QG_FN Floats of(Floats a, Floats b) { return max(a, b); }
};

struct Min : Statistic {
  static constexpr float identity = infinity();
  static QG_FN Floats of(Floats a, Floats b) { return min(a, b); }
};

struct Sum : Statistic {
  static constexpr bool ordered = true;
  static constexpr float identity = -0.0f;
  static QG_FN Floats of(Floats a, Floats b) { return a + b; }
};

struct Peak : Sum {
  static constexpr float identity = 0.0f;
  static QG_FN Floats of(Floats a, Floats b) { return where(bits_of(abs(b)) > bits_of(abs(a)), b, a); }
};

template <class S>
QG_FN Floats existing(const float* from, i64 left) { return iota() < int(smaller<i64>(left, lanes)) ? S::lift(load(from)) : one(S::identity); }

// Shuffles are cheapest within 16 bytes, so the order is mended once, after the pairs have met.
template <class S>
QG_FN Floats of_pairs(Floats a, Floats b) {
#define QG_EVEN(i) i / 4 * 4 + i % 2 * 2 + i % 4 / 2 * lanes
#define QG_ODD(i) QG_EVEN(i) + 1
#define QG_MENDED(i) i % (lanes / 2) / 2 * 4 + i / (lanes / 2) * 2 + i % 2
  const Floats found = S::of(QG_SHUFFLE(a, b, QG_EVEN), QG_SHUFFLE(a, b, QG_ODD));
  return QG_SHUFFLE(found, found, QG_MENDED);
}

template <class S>
QG_APART void halve(const float* from, i64 count, float* to) {
  i64 i = 0;
  for (; i + 2 * lanes <= count; i += 2 * lanes) store(to + i / 2, of_pairs<S>(S::lift(load(from + i)), S::lift(load(from + i + lanes))));
  if (i < count) store(to + i / 2, of_pairs<S>(existing<S>(from + i, count - i), existing<S>(from + i + lanes, count - i - lanes)));
}

// Each `Run` of the `count` values gives one, or with `all` the whole row does.
template <class S, int Run>
QG_APART void fold_row(const float* from, i64 count, float* to, float* spare) {
  i64 run = Run == all ? count : Run;
  const i64 cells = ceil_div(count, run);
  if (!S::ordered && Run % lanes == 0) {  // in any order, so a cell's vectors meet first
    for (i64 cell = 0; cell < cells; ++cell, from += run) {
      const i64 own = smaller(run, count - cell * run);
      Floats found = one(S::identity);
      if (Run != all && own == Run) {
#pragma GCC unroll 8
        for (i64 i = 0; i < Run; i += lanes) found = i ? S::of(found, S::lift(load(from + i))) : S::lift(load(from));
      } else {
        i64 i = 0;
        for (; i + lanes <= own; i += lanes) found = S::of(found, S::lift(load(from + i)));
        found = S::of(found, existing<S>(from + i, own - i));
      }
      store(spare + cell * lanes, found);
    }
    from = spare, run = lanes, count = cells * lanes;
  }
  for (; run > 1 && (run % 2 == 0 || cells == 1); from = spare, run = (run + 1) / 2, count = (count + 1) / 2) halve<S>(from, count, spare);
  if (run == 1) {
    for (i64 i = 0; i < cells; i += lanes) store(to + i, S::lift(load(from + i)));
  } else if constexpr (Run & (Run - 1)) {
    float* own = spare + count;
    for (i64 cell = 0; cell < cells; ++cell) {
      i64 left = smaller(run, count - cell * run);
      for (halve<S>(from + cell * run, left, own); (left = (left + 1) / 2) > 1;) halve<S>(own, left, own);
      to[cell] = own[0];
    }
  }
}

template <class S, class Over, class L>
QG_FN void fold(const Tile& tile, const Array<float, Over>& from, const Array<float, L>& to) {
  constexpr int run = L::columns / (Over::columns + !Over::columns), tall = L::rows / (Over::rows + !Over::rows);
  const Borrowing borrowing{tile.scratch};
  float* spare = static_cast<float*>(tile.scratch->take(8 * from.pitch));
  const i64 rows = tile.down<Over>(), together = tall == all ? rows : tall;
  const auto parts = tall == 1 ? to : Array<float, L>{static_cast<float*>(tile.scratch->take(4 * rows * to.pitch)), to.pitch};
  for (i64 row = 0; row < rows; ++row) fold_row<S, run>(from.row(row), tile.across<Over>(), parts.row(row), spare);
  if constexpr (tall != 1) {
    for (i64 first = 0; first < rows; first += together) {
      const i64 end = smaller(first + together, rows);
      for (i64 i = 0; i < tile.across<L>(); i += lanes) {
        for (i64 step = 1; first + step < end; step *= 2) {
          for (i64 row = first; row + step < end; row += 2 * step) store(parts.row(row) + i, S::of(load(parts.row(row) + i), load(parts.row(row + step) + i)));
        }
        store(to.row(first / together) + i, load(parts.row(first) + i));
      }
    }
  }
}

}  // namespace qg
