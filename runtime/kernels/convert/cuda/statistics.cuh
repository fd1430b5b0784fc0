// Statistics over a level's cells: within a tile, or across tiles through memory in an earlier pass.

#pragma once

#include "kernels/common/cuda/cells.cuh"
#include "kernels/common/cuda/values.cuh"

namespace qg {

// Where order does not matter, a statistic has a key that rises with it from zero, for atomic maxima.
QG_FN u32 rising_key(float v) { return v != v ? ~0u : bits_of(v) ^ (bits_of(v) & sign_bit ? ~0u : sign_bit); }
QG_FN float from_rising_key(u32 key) { return from_bits(key ^ (key & sign_bit ? sign_bit : ~0u)); }

struct Amax {
  static constexpr bool ordered = false;
  static QG_FN float identity() { return 0.0f; }
  static QG_FN float combine(float a, float b) { return hw::max(fabsf(a), fabsf(b)); }
  static QG_FN u32 key(float v) { return bits_of(v) & ~sign_bit; }
  static QG_FN float from_key(u32 key) { return from_bits(key); }
};

struct Max {
  static constexpr bool ordered = false;
  static QG_FN float identity() { return -infinity(); }
  static QG_FN float combine(float a, float b) { return hw::max(a, b); }
  template <class F> static QG_FN u32 pairs(u32 a, u32 b) { return F::is_bf16 ? hw::max_bf16x2(a, b) : hw::max_f16x2(a, b); }
  static QG_FN u32 key(float v) { return rising_key(v); }
  static QG_FN float from_key(u32 key) { return from_rising_key(key); }
};

struct Min {
  static constexpr bool ordered = false;
  static QG_FN float identity() { return infinity(); }
  static QG_FN float combine(float a, float b) { return hw::min(a, b); }
  template <class F> static QG_FN u32 pairs(u32 a, u32 b) { return F::is_bf16 ? hw::min_bf16x2(a, b) : hw::min_f16x2(a, b); }
  static QG_FN u32 key(float v) { return rising_key(-v); }
  static QG_FN float from_key(u32 key) { return -from_rising_key(key); }
};

struct Sum {
  static constexpr bool ordered = true;
  static QG_FN float identity() { return from_bits(sign_bit); }  // only -0 changes nothing
  static QG_FN float combine(float a, float b) { return __fadd_rn(a, b); }
};

struct Peak {
  static constexpr bool ordered = true;
  static QG_FN float identity() { return 0.0f; }
  static QG_FN float combine(float first, float second) { return Amax::key(second) > Amax::key(first) ? second : first; }
};

// The statistic of term(0) to term(N - 1): neighbouring pairs, then pairs of those.
template <class Op, int N, class Term>
QG_FN float fold(Term term) {
  float v[N];
  QG_UNROLL for (int i = 0; i < N; ++i) v[i] = term(i);
  QG_UNROLL for (int step = 1; step < N; step *= 2) {
    QG_UNROLL for (int i = 0; i < N; i += 2 * step) v[i] = Op::combine(v[i], v[i + step]);
  }
  return same<Op, Amax> ? fabsf(v[0]) : v[0];
}

// The statistic of all of chunk `u`.
template <class Op, int Chunk, int U, int W>
QG_FN float fold_chunk(const Many<float, U, W>& values, int u) {
  return fold<Op, Chunk>([&](int v) { return values(u, v); });
}

template <class Op, int Chunk, class Format, int Unroll>
QG_FN float fold_chunk(const Loaded<Format, Unroll, Chunk>& x, int u) {
  constexpr bool paired = Loaded<Format, Unroll, Chunk>::paired;
  if constexpr (paired && same<Op, Amax>) return x.amax[u];
  else if constexpr (paired && !Op::ordered) return fold_pairs<Format>(x.words[u], Op::template pairs<Format>);
  if constexpr (paired && same<Op, Peak>) {  // order matters only if both signs reach the largest magnitude
    const float high = fold_chunk<Max, Chunk>(x, u), low = fold_chunk<Min, Chunk>(x, u);
    if (high != -low) return high > -low ? high : low;
  }
  return fold<Op, Chunk>([&](int v) { return x(u, v); });
}

// Combines the lanes whose numbers differ only in the bits of `Mask`.
template <class Op, u32 Mask>
QG_FN float across_lanes(float v) {
  if constexpr (!Op::ordered && Mask == 31) return Op::from_key(__reduce_max_sync(~0u, Op::key(v)));
  QG_UNROLL for (u32 bit = 1; bit < 32; bit *= 2) {
    if (!(Mask & bit)) continue;
    const float other = __shfl_xor_sync(~0u, v, bit);
    v = same<Op, Peak> && threadIdx.x & bit ? Op::combine(other, v) : Op::combine(v, other);
  }
  return v;
}

// Spreads the low bits of `n` over the bits of `mask`, or with `Gather` does the inverse.
template <bool Gather = false>
QG_CONST u32 deposit(u32 n, u32 mask) {
  u32 result = 0, low = 1;
  QG_UNROLL for (u32 bit = 1; bit < 32; bit *= 2) {
    if (!(mask & bit)) continue;
    if (n & (Gather ? bit : low)) result |= Gather ? low : bit;
    low *= 2;
  }
  return result;
}

QG_CONST int combinations(u32 mask) { return deposit<true>(mask, mask) + 1; }

// Combines the warps whose numbers differ only in the bits of `Mask`. `Id` sets apart the shared memory of
// each use. With `Uniform`, a warp's lanes hold equal values.
template <int Id, class Op, u32 Mask, bool Uniform, class Tile, int U, int W>
QG_FN auto across_warps(const Many<float, U, W>& own) {
  constexpr int sharing = Uniform ? 32 : 1;
  __shared__ float shared[U][W][Tile::threads / sharing];
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  if (threadIdx.x % sharing == 0) {
    QG_UNROLL for (int i = 0; i < U * W; ++i) shared[i / W][i % W][threadIdx.x / sharing] = own(i / W, i % W);
  }
  __syncthreads();
  return tabulate<U, W>([&](int u, int v) {
    if constexpr (Uniform) {  // lanes stand in for warps
      const u32 other = (warp & ~Mask) | (lane & Mask);
      const float part = !Tile::partial_warps || other < blockDim.x / 32 ? shared[u][v][other] : Op::identity();
      return across_lanes<Op, Op::ordered ? Mask : 31>(part);
    } else {
      return fold<Op, combinations(Mask)>([&](int i) { return shared[u][v][((warp & ~Mask) | deposit(i, Mask)) * 32 + lane]; });
    }
  });
}

// Reduces values of level `Over` within patches of 2^RowBits by 2^ColumnBits slots.
// Every thread of a patch gets its result.
template <int Id, class Op, class Over, int RowBits, int ColumnBits, class Tile, class Value>
QG_FN auto reduce_patches(const Tile& tile, const Value& value) {
  constexpr int chunk = Tile::chunk, unroll = Tile::unroll, width = ColumnBits == 0 ? chunk : 1;
  constexpr u32 mask = (ones(ColumnBits) | ones(RowBits) << Tile::column_bits) / chunk;
  constexpr u32 lanes = mask % 32, chunks = mask / 32 % unroll, warps = mask / 32 / unroll;
  constexpr u32 other_chunks = (unroll - 1) & ~chunks;

  // A finer cell counts once, through its first element.
  const auto term = [&](int u, int v) {
    return v < tile.count[u] && tile.template leads<Over>(u, v) ? value(u, v) : Op::identity();
  };
  const auto of_chunk = [&](int u, int v) {
    if constexpr (width > 1 || Over::columns != 1) return term(u, v);
    else if constexpr (!Tile::aligned) return fold<Op, chunk>([&](int i) { return term(u, i); });
    else {
      const float whole = fold_chunk<Op, chunk>(value, u);
      return tile.count[u] && tile.template leads<Over>(u) ? whole : Op::identity();
    }
  };

  // Where order is free, a thread combines its own chunks first, which saves shuffles. A producer's is.
  constexpr bool in_order = Op::ordered && Id >= 0;
  auto patches = tabulate<combinations(other_chunks), width>([&](int patch, int v) {
    const float own = fold<Op, combinations(chunks)>([&](int i) {
      const float part = of_chunk(deposit(patch, other_chunks) | deposit(i, chunks), v);
      return in_order ? across_lanes<Op, lanes>(part) : part;
    });
    return in_order ? own : across_lanes<Op, lanes>(own);
  });
  if constexpr (warps != 0) patches = across_warps<Id, Op, warps, lanes == 31, Tile>(patches);
  return tabulate<other_chunks ? unroll : 1, width>([&](int u, int v) { return patches(deposit<true>(u, other_chunks), v); });
}

// How one pass treats one of the scheme's statistics.
struct Skip {
  template <int Id, class Op, class Tile, class Value>
  static QG_FN auto apply(const Tile&, const Value&) { return one(0.0f); }
};

template <class Over, int RowBits, int ColumnBits, bool InLoop>
struct InTile {
  template <int Id, class Op, class Tile, class Value>
  static QG_FN auto apply(const Tile& tile, const Value& value) {
    constexpr bool joins_warps = ((ones(ColumnBits) | ones(RowBits) << Tile::column_bits) / Tile::chunk / 32 / Tile::unroll) != 0;
    if constexpr (InLoop && joins_warps) __syncthreads();  // all have read what the turn before shared
    return reduce_patches<Id, Op, Over, RowBits, ColumnBits>(tile, value);
  }
};

// An ordered statistic leaves one part for each patch; the others meet in their cell's key.
template <class Reduce, class Patch, class Array>
struct Emit {
  template <int Id, class Op, class Tile, class Value>
  static QG_FN auto apply(const Tile& tile, const Value& value) {
    const auto parts = Reduce::template apply<Id, Op>(tile, value);
    QG_UNROLL for (int u = 0; u < Tile::template chunks<Patch>; ++u) {
      if (!tile.template leads<Patch>(u)) continue;
      QG_UNROLL for (int v = 0; v < Tile::template width<Patch>; ++v) {
        if (v >= tile.count[u]) continue;
        u32* cell = reinterpret_cast<u32*>(Array::address(tile, u, tile.template cell<typename Array::Level>(u, v)));
        if constexpr (Op::ordered) *cell = bits_of(parts(u, v));
        else if (tile.sizes.keys_meet) atomicMax(cell, Op::key(parts(u, v)));
        else *cell = Op::key(parts(u, v));
      }
    }
    return one(0.0f);
  }
};

template <class Array>
struct Fetch {
  template <int Id, class Op, class Tile, class Value>
  static QG_FN auto apply(const Tile& tile, const Value&) {
    const auto found = Array::load(tile);
    if constexpr (Op::ordered) return decode<F32>(found);
    else return each([](u32 key) { return Op::from_key(key); }, found);
  }
};

}  // namespace qg
