// The kernel template: each task moves one tile from an input to an output.

#pragma once

#include "kernels/common/cpu/storage.hpp"
#include "statistics.hpp"
#include "transforms.hpp"

namespace qg {

constexpr int results = -1;

// An argument that the caller left out.
struct Absent { static QG_FN Absent get(const Tile&) { return {}; } };

template <class L> QG_FN Floats given(Absent, At<L>, Floats otherwise) { return otherwise; }
template <class Own, class L> QG_FN Floats given(const Own& own, At<L> at, Floats) { return own[at]; }

// What one pass does about a statistic.
struct Skip {
  static constexpr bool folds = false;
  template <class S, class... Any> static QG_FN void reduce(const Any&...) {}
};

struct InTile {
  static constexpr bool folds = true;
  template <class S, class From, class To> static QG_FN void reduce(const Tile& tile, const From& from, To& to) { fold<S>(tile, from, to); }
};

template <int I, class Patch>
struct Emit : InTile {
  template <class S, class From, class To>
  static QG_FN void reduce(const Tile& tile, const From& from, To&) {
    const auto parts = tile.array<float, Patch>();
    fold<S>(tile, from, parts);
    Cells<I, Patch, int>::put(tile, parts, tile.rows);
  }
};

template <int I>
struct Fetch : Skip {
  template <class S, class From, class L>
  static QG_FN void reduce(const Tile& tile, const From&, Array<float, L>& to) { to = Cells<I, L, int>::get(tile); }
};

// What the generated code of a quantizer or a producer sees.
template <class Format, class... Arguments>
struct Context : Tile {
  template <int N> QG_FN auto given() const { return Nth<N, Arguments...>::Type::get(*this); }
  template <int N> QG_FN auto codebook() const { return given<N>(); }
  template <int N> QG_FN auto noise(int stream) const { return Nth<N, Arguments...>::Type::noise(*this, stream); }
  QG_FN Floats count() const { return one(float(width)); }
  static QG_FN Floats round_input(Floats v) { return Format::round(v, -infinity(), infinity()); }
  static QG_FN Floats narrow(Floats v) { return Format::narrow(v); }
};

// Its tile has whole rows if it has statistics.
template <class Producer, class Base, class Residual>
struct Produced {
  struct Producing : Base {
    float* to;

    QG_FN Array<float, Element> result() const { return {to, 0}; }
    template <int, class S, class From, class To> QG_FN void reduce(const From& from, To& to) const { fold<S>(*this, from, to); }
    QG_FN void store() const {}
    QG_FN void store(const Array<float, Element>& residual) const { Residual::store(*this, residual.data); }
  };

  static QG_FN void load(const Tile& line, float* to) { Producer::produce(Producing{{line}, to}); }
};

struct Unwritten { static QG_FN void store(const Tile&, const float*) {} };

template <class Scheme, class Base, class Stored, bool Stores, class... Uses>
struct Quantized {
  struct Quantizing : Base {
    Array<float, Element> values;
    i64 live;

    template <class... Numbers>
    static constexpr bool needs(Numbers... numbers) {
      constexpr bool folds[] = {Stores, Uses::folds...};
      return (folds[numbers + 1] || ...);
    }

    QG_FN Array<float, Element> x() const { return values; }
    QG_FN auto result() const { return Tile::array<u8, Element>(); }
    template <int N, class S, class From, class To> QG_FN void reduce(const From& from, To& to) const { Nth<N, Uses...>::Type::template reduce<S>(*this, from, to); }
    template <class... Arrays> QG_FN void store(const Arrays&... arrays) const { if constexpr (Stores) Stored::put(*this, live, arrays...); }
  };

  static QG_FN void store(const Tile& tile, const Array<float, Element>& x, i64 live) { Scheme::quantize(Quantizing{{tile}, x, live}); }
};

template <class To>
struct Plain {
  static QG_FN void store(const Tile& line, const Array<float, Element>& x, i64) { To::store(line, x.data); }
};

template <int Count>
struct ConvertArguments {
  Queue queue;
  const i64* live;  // for each matrix, if some rows read as zero and are not written
  i64 skips_dead, height, width, room, rows, columns;
  Memory arrays[Count];
};

template <int Count, class Input, class Undone, class Rounding, class Applied, class Output>
struct Convert {
  using Arguments = ConvertArguments<Count>;

  static QG_APART void load(const Tile& line, float* x) {
    const Borrowing borrowing{line.scratch};
    Input::load(line, x);
    Undone::apply(x, line.columns, true);
    for (i64 i = 0; Rounding::bits < 32 && i < line.columns; i += lanes) store(x + i, Rounding::round(qg::load(x + i), -infinity(), infinity()));
    Applied::apply(x, line.columns, false);
  }

  static void run(Arguments& call) {
    const i64 down = ceil_div(call.height, call.rows), across = ceil_div(call.width, call.columns);
    call.queue.work([&](Scratch& scratch) {
      return [&](i64 task) {
        const i64 matrix = task / across / down, row = task / across % down * call.rows, column = task % across * call.columns;
        const Tile tile{call.arrays, &scratch, call.height, call.width, call.room, matrix, row, column, smaller(call.rows, call.height - row), smaller(call.columns, call.width - column)};
        const i64 live = call.live ? call.live[matrix] - row : tile.rows;
        if (call.skips_dead && live <= 0) return;
        const auto x = tile.array<float, Element>();
        for (i64 i = 0; i < tile.rows; ++i) {
          if (i < live) load(tile.line(i), x.row(i));
          else __builtin_memset(x.row(i), 0, 4 * tile.columns);
        }
        Output::store(tile, x, live);
      };
    });
  }
};

}  // namespace qg
