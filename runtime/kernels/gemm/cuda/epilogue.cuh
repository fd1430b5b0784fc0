// What the matmul kernel templates share: the operands' scales, and where results go.

#pragma once

#include "kernels/common/cuda/reader.cuh"

namespace qg {

// A scheme that decodes as (code - offset) * scale gives its scale when handed this in place of the codes.
struct CodeOfOne {};
struct One : Many<float, 1, 1> {};

template <class Format> QG_FN auto decode(const CodeOfOne&) { return One{one(1.0f)}; }
template <int U, int W> QG_FN auto operator-(const One& code, const Many<float, U, W>&) { return code; }
template <int U, int W> QG_FN auto operator*(const One&, const Many<float, U, W>& v) { return v; }
template <int U, int W> QG_FN auto operator*(const Many<float, U, W>& v, const One&) { return v; }
QG_FN auto operator*(const One& code, const One&) { return code; }

// A field's bits, which leave their value behind when the scheme decodes them.
struct Watched { Many<u32, 1, 1> bits; float& value; };

template <class Format> QG_FN auto decode(const Watched& field) { return one(field.value = Format::decode(field.bits(0))); }

// One operand's fields. `Traits` are those of its tile reader, with tiles of one element.
template <class Traits, bool ByStep>
struct Scales {
  static constexpr bool by_step = ByStep, spans = !ByStep;  // whether one scale spans K
  static constexpr int count = Traits::arrays;
  using Input = typename Traits::Input;

  // Past an edge, the other operand is zero or the sums go unused. The nearest scale then spares a branch.
  template <bool Prefetches>
  struct Nearest : Tile<Traits> {
    QG_FN Nearest(const Scales& scales, u32 row, u32 column) : Tile<Traits>(scales.arrays, scales.sizes, 0) {
      QG_UNROLL for (int i = 0; i < Traits::arrays; ++i) this->starts[i] += scales.matrix * scales.sizes.strides[i].matrix;
      this->row[0] = ::min(row, u32(this->rows) - 1), this->column[0] = ::min(column, u32(this->columns) - 1);
    }

    template <class L> QG_FN bool exists(const typename Tile<Traits>::Cell&) const { return true; }

    template <int I, class... Place>
    QG_FN u8* address(const Place&... place) const {
      u8* found = Tile<Traits>::template address<I>(place...);
      if constexpr (Prefetches) hw::prefetch(found);
      return found;
    }
  };

  const Argument* arrays;
  const Sizes<Traits::arrays>& sizes;
  u32 matrix = 0;

  QG_FN Scales of(u32 matrix) const { return {arrays, sizes, matrix}; }

  template <class Context, u32 LeftOut, int Wanted>
  struct OfOne : Context {
    float& value;

    QG_FN auto codes() const { return CodeOfOne{}; }
    template <class Table> QG_FN void prepare() const {}

    template <int F>
    QG_FN auto field() const {
      if constexpr (LeftOut >> F & 1) return CodeOfOne{};
      else if constexpr (F == Wanted) return Watched{Context::template field<F>(), value};
      else return Context::template field<F>();
    }
  };

  template <u32 LeftOut, int Wanted, bool Prefetches = false>
  QG_FN float decoded(u32 row, u32 column) const {
    using Context = typename Input::template Context<Nearest<Prefetches>>;
    const Nearest<Prefetches> tile(*this, row, column);
    float value;
    const float scale = Input::Arithmetic::dequantize(OfOne<Context, LeftOut, Wanted>{{tile}, value})(0);
    return Wanted < 0 ? scale : value;
  }

  // The scale, without the factors whose fields' bits are set in `LeftOut`.
  template <u32 LeftOut = 0> QG_FN float at(u32 row, u32 column) const { return decoded<LeftOut, -1>(row, column); }
  template <int F> QG_FN float field(u32 row, u32 column) const { return decoded<0, F>(row, column); }

  // Into the L2 cache. Nothing uses the loads, so they are dropped.
  template <u32 LeftOut> QG_FN void prefetch(u32 row, u32 column) const { decoded<LeftOut, -1, true>(row, column); }
};

struct NoScales { static constexpr bool by_step = false, spans = false; };
struct NoBias {};

// Of a grouped product: rows of a that meet one matrix of b.
struct Block { u32 group, first_row, end; };

// What a row's sums are multiplied by at last, and its row of the result.
struct Line { float scale; u32 target; };

struct Result {
  u8* out;
  const u8* bias;
  const Block* blocks;
  const u32* sources;  // each row's place among a's scales, if its codes were gathered
  const u32* targets;  // each row's place in `out`, if they are scattered
  const float* factors;  // each row's, if they have any
  const u8* rows;  // of a, as TMA reads them
  u64 pitch;

  template <class Bias>
  QG_FN float bias_at(u32 column, u32 columns) const {
    if constexpr (same<Bias, NoBias>) return -0.0f;
    else return column < columns ? Bias::decode(reinterpret_cast<const Unit<Bias::bits / 8>*>(bias)[column].at[0]) : 0.0f;
  }

  template <bool Grouped> QG_FN u32 source(u32 row) const { return Grouped && sources ? sources[row] : row; }
  template <bool Grouped> QG_FN u32 target(u32 row) const { return Grouped && targets ? targets[row] : row; }

  template <bool Grouped, class A>
  QG_FN Line line(const A& a, u32 row) const {
    float scale = Grouped && factors ? factors[row] : 1.0f;
    if constexpr (A::spans) scale *= a.at(source<Grouped>(row), 0);
    return {scale, target<Grouped>(row)};
  }
};

}  // namespace qg
