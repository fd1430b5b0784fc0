// Statistics over a level's cells: within a tile, or across tiles through memory in an earlier pass.

namespace qg {

// Where order does not matter, a statistic has a key that rises with it from zero, for atomic maxima.
QG_FN u32 rising_key(float v) { return v != v ? ~0u : bits_of(v) ^ (bits_of(v) & sign_bit ? ~0u : sign_bit); }
QG_FN float from_rising_key(u32 key) { return from_bits(key ^ (key & sign_bit ? sign_bit : ~0u)); }

struct Amax {
  static constexpr bool ordered = false;
  static QG_FN float identity() { return 0.0f; }
  static QG_FN float combine(float a, float b) { return hw::max(fabsf(a), fabsf(b)); }
  template <class F> static QG_FN u32 pairs(u32 a, u32 b) { return larger_pair<F>(a, b); }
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

template <class Op, int N>
QG_FN float fold(Many<float, N> v) {
  QG_UNROLL for (int step = 1; step < N; step *= 2) {
    QG_UNROLL for (int i = 0; i < N; i += 2 * step) v.at[i] = Op::combine(v.at[i], v.at[i + step]);
  }
  return same<Op, Amax> ? fabsf(v.at[0]) : v.at[0];
}

// The statistic of all of chunk `u`.
template <class Op, int Unroll, int Chunk, int N>
QG_FN float fold_chunk(const Many<float, N>& v, int u) {
  return fold<Op>(tabulate<Chunk>([&](int i) { return pick<Unroll * Chunk>(v, u * Chunk + i); }));
}

template <class Op, int Unroll, int Chunk, class Format>
QG_FN float fold_chunk(const Loaded<Format, Unroll, Chunk>& x, int u) {
  constexpr bool paired = Loaded<Format, Unroll, Chunk>::paired;
  if constexpr (paired && !Op::ordered) {
    const float found = fold_pairs<Format>(x.words[u], Op::template pairs<Format>);
    return same<Op, Amax> ? fabsf(found) : found;
  }
  if constexpr (paired && same<Op, Peak>) {  // order matters only if both signs reach the largest magnitude
    const float high = fold_chunk<Max, Unroll, Chunk>(x, u), low = fold_chunk<Min, Unroll, Chunk>(x, u);
    if (high != -low) return high > -low ? high : low;
  }
  return fold_chunk<Op, Unroll, Chunk>(static_cast<const Many<float, Unroll * Chunk>&>(x), u);
}

// Combines the lanes whose numbers differ only in the bits of `Mask`.
template <class Op, u32 Mask>
QG_FN float across_lanes(float v) {
  if constexpr (same<Op, Amax> && Mask == 31) return from_bits(__reduce_max_sync(~0u, Amax::key(v)));
  QG_UNROLL for (u32 bit = 1; bit < 32; bit *= 2) {
    if (!(Mask & bit)) continue;
    const float other = __shfl_xor_sync(~0u, v, bit);
    v = same<Op, Peak> && threadIdx.x & bit ? Op::combine(other, v) : Op::combine(v, other);
  }
  return v;
}

// The `i`th number made of the bits of `mask`.
QG_CONST u32 deposit(u32 i, u32 mask) { return mask ? (i & 1 ? mask & -mask : 0) | deposit(i >> 1, mask & (mask - 1)) : 0; }
QG_CONST int bits_set(u32 mask) { return mask ? 1 + bits_set(mask & (mask - 1)) : 0; }

// Reduces values of level `Over` within patches of 2^RowBits by 2^ColumnBits slots.
// Every thread of a patch gets its result. `Id` gives each statistic its own shared memory.
template <int Id, class Op, class Over, int RowBits, int ColumnBits, class Tile, class Value>
QG_FN auto reduce_patches(const Tile& tile, const Value& value) {
  constexpr int chunk = Tile::chunk, unroll = Tile::unroll, width = ColumnBits == 0 ? chunk : 1;
  constexpr u32 mask = (ones(ColumnBits) | ones(RowBits) << Tile::column_bits) / chunk;
  constexpr u32 lanes = mask % 32, chunks = mask / 32 % unroll, warps = mask / 32 / unroll;

  // A finer cell counts once, through its first element.
  const auto term = [&](int u, int v) {
    const bool counts = v < tile.count[u] && tile.template leads<Over>(u, v);
    return counts ? pick<Tile::elements>(value, u * chunk + v) : Op::identity();
  };
  auto r = tabulate<unroll * width>([&](int i) {
    if constexpr (width > 1 || Over::columns != 1) return fold<Op>(one(term(i / width, i % width)));
    else if constexpr (!Tile::aligned) return fold<Op>(tabulate<chunk>([&](int v) { return term(i, v); }));
    else {
      const float whole = fold_chunk<Op, unroll, chunk>(value, i);
      return tile.count[i] && tile.template leads<Over>(i) ? whole : Op::identity();
    }
  });

  // Each patch's result gathers in the first of the thread's chunks that lies in it.
  constexpr int patches = unroll >> bits_set(chunks), results = patches * width;
  auto own = tabulate<results>([&](int i) {
    const u32 first = deposit(i / width, ones(log2(unroll)) & ~chunks);
    const float v = fold<Op>(tabulate<1 << bits_set(chunks)>([&](int j) {
      const float part = r.at[(first | deposit(j, chunks)) * width + i % width];
      return Op::ordered ? across_lanes<Op, lanes>(part) : part;
    }));
    return Op::ordered ? v : across_lanes<Op, lanes>(v);
  });

  if constexpr (warps != 0) {
    constexpr int sharing = lanes == 31 ? 32 : 1;  // threads with equal results
    __shared__ float shared[results][Tile::threads / sharing];
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    QG_UNROLL for (int i = 0; i < results; ++i) {
      if (threadIdx.x % sharing == 0) shared[i][threadIdx.x / sharing] = own.at[i];
    }
    __syncthreads();
    QG_UNROLL for (int i = 0; i < results; ++i) {
      if constexpr (sharing == 32) {  // lanes stand in for warps
        const u32 other = (warp & ~warps) | (lane & warps);
        const float part = !Tile::partial_warps || other < blockDim.x / 32 ? shared[i][other] : Op::identity();
        own.at[i] = across_lanes<Op, same<Op, Amax> ? 31 : warps>(part);
      } else {
        own.at[i] = fold<Op>(tabulate<1 << bits_set(warps)>([&](int j) {
          return shared[i][((warp & ~warps) | deposit(j, warps)) * 32 + lane];
        }));
      }
    }
  }

  QG_UNROLL for (int i = 0; i < results; ++i) {
    QG_UNROLL for (int j = 0; j < 1 << bits_set(chunks); ++j) {
      r.at[(deposit(i / width, ones(log2(unroll)) & ~chunks) | deposit(j, chunks)) * width + i % width] = own.at[i];
    }
  }
  return r;
}

// How one pass treats one of the scheme's statistics.
struct Skip {
  template <int Id, class Op, class Tile, class Value>
  static QG_FN auto apply(const Tile&, const Value&) { return one(0.0f); }
};

template <class Over, int RowBits, int ColumnBits>
struct InTile {
  template <int Id, class Op, class Tile, class Value>
  static QG_FN auto apply(const Tile& tile, const Value& value) {
    return reduce_patches<Id, Op, Over, RowBits, ColumnBits>(tile, value);
  }
};

// An ordered statistic leaves one part for each patch; the others meet in their cell's key.
template <class Reduce, class Patch, class Array>
struct Emit {
  template <int Id, class Op, class Tile, class Value>
  static QG_FN auto apply(const Tile& tile, const Value& value) {
    const auto parts = Reduce::template apply<Id, Op>(tile, value);
    constexpr int width = decltype(parts)::size / Tile::unroll;
    QG_UNROLL for (int i = 0; i < parts.size; ++i) {
      const int u = i / width, v = i % width;
      if (v >= tile.count[u] || !tile.template leads<Patch>(u, v)) continue;
      u32* cell = reinterpret_cast<u32*>(Array::address(tile, tile.template cell<typename Array::Level>(u, v)));
      if constexpr (Op::ordered) *cell = bits_of(parts.at[i]);
      else atomicMax(cell, Op::key(parts.at[i]));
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
    else return tabulate<decltype(found)::size>([&](int i) { return Op::from_key(found.at[i]); });
  }
};

}  // namespace qg
