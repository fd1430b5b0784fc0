// Attention's kernel template for sequences with a few query tokens.
//
// A block has some rows, each a query token and one of a KV head's query heads, and one split of the keys. Keys and
// values are the left operands, so that each byte is decoded once, in registers. A block's warps take turns at tiles, each
// with a pipeline of its own; or where a head is too wide for one, so many `ways` share out its columns. Scores are in base 2.

#pragma once

#include "cache.cuh"

namespace qg {

template <int Arrays>
struct AttentionArguments {
  CacheArray arrays[Arrays];
  const u8* query;
  const u8* table;
  const u8* lengths;
  const u8* starts;
  const float* sinks;
  u8* out;
  float* log_sums;
  float* parts;
  float* part_sums;
  u64 token_stride, head_stride, table_stride;  // in items
  u32 tokens, capacity, blocks, window, splits;
  float scale, cap;
};

struct NoRotary { static constexpr int width = 0, steps = 1, code_bytes = 0, term_bytes = 0; struct Loaded {}; };

template <class Shape, class Format, class Key, class Rotary, class Value>
struct Decoding {
  static constexpr u32 tiles = Shape::rows / 8, turns = Shape::warps / Shape::ways, stages = 2;
  static constexpr u32 rotary_offset = Key::code_bytes, value_offset = Shape::shares_keys ? 0 : rotary_offset + Rotary::code_bytes;
  static constexpr u32 stage_bytes = Key::code_bytes + Rotary::code_bytes + !Shape::shares_keys * Value::code_bytes;
  static constexpr u32 terms_offset = stages * stage_bytes, result_pitch = Value::width + 4;
  // In shared memory: each warp's stages and terms, and later its result; the ways' scores; the tables.
  static constexpr u32 warp_bytes = larger(terms_offset + Key::term_bytes + Rotary::term_bytes + Value::term_bytes, 4 * Shape::rows * result_pitch);
  static constexpr u32 scores_offset = Shape::warps * warp_bytes, tables_offset = scores_offset + (Shape::ways > 1) * stages * Shape::warps * tiles * 512;
  static constexpr u32 value_table = tables_offset + !Shape::shares_table * Key::Kind::table_bytes;
  static_assert(value_table + Value::Kind::table_bytes == Shape::shared_bytes);
  static constexpr float log2_e = 1.44269504f, least = -1e30f;
  using Arguments = AttentionArguments<Shape::arrays>;

  const Arguments& arguments;
  const u32 warp, kv_head, first_row, split, sequence;
  u32 first_token, count, start, end;  // of the query; and the keys that any row sees
  int before;  // so many of the sequence's tokens precede the query's
  float sums[tiles][Value::steps][4], most[tiles][2], total[tiles][2];

  template <class Index> static QG_FN u32 clamped(const u8* indices, u64 i, u32 most) {
    const Index index = reinterpret_cast<const Index*>(indices)[i];
    return index < 0 ? 0 : u64(index) < most ? u32(index) : most;
  }

  QG_FN u32 way() const { return warp % Shape::ways; }
  QG_FN u8* memory(u32 offset) const { return ampere::shared_memory() + warp * warp_bytes + offset; }
  QG_FN u32 head_of(u32 row) const { return kv_head * Shape::group + row % Shape::group; }

  // A side's share of the query, as the right operand; and what its products with it are to be multiplied by.
  template <class Side>
  struct Query {
    u32 pairs[tiles][2 * Side::steps];
    float factors[tiles][2];
  };

  // bf16 values fit fp16 once their row is brought into its range.
  template <class Side>
  QG_FN Query<Side> load_query(u32 column) const {
    Query<Side> query;
    QG_UNROLL for (u32 tile = 0; tile < tiles; ++tile) {
      const u32 row = ::min(first_row + 8 * tile + threadIdx.x % 32 / 4, count * Shape::group - 1);
      const u16* own = reinterpret_cast<const u16*>(arguments.query) + (first_token + row / Shape::group) * arguments.token_stride + head_of(row) * arguments.head_stride + column;
      u32 exponent = 141;
      QG_UNROLL for (int p = 0; p < 2 * Side::steps; ++p) query.pairs[tile][p] = own[Side::key_column(p, 0)] | own[Side::key_column(p, 1)] << 16;
      if constexpr (!same<Format, typename Side::Format>) {
        u32 largest = 0;
        QG_UNROLL for (u32 pair : query.pairs[tile]) largest = larger_pair<Format>(largest, pair);
        exponent = ::max(::max(largest >> 7 & 255, largest >> 23 & 255), 20u);
        QG_UNROLL for (u32 bit = 1; bit < 4; bit *= 2) exponent = ::max(exponent, __shfl_sync(~0u, exponent, threadIdx.x % 32 ^ bit));
        const float lift = from_bits((268 - exponent) << 23);
        QG_UNROLL for (u32& pair : query.pairs[tile]) pair = F16::cast_pair(Format::decode(pair & 0xffff) * lift, Format::decode(pair >> 16) * lift);
      }
      const float scale = arguments.scale * (Shape::caps ? 1 / arguments.cap : log2_e) * Side::unit * from_bits((exponent - 14) << 23);
      QG_UNROLL for (u32 i = 0; i < 2; ++i) query.factors[tile][i] = __shfl_sync(~0u, scale, (threadIdx.x % 4 * 2 + i) * 4);
    }
    return query;
  }

  // Of this lane's token in a tile; or with pages of whole tiles, of the tile.
  QG_FN typename Shape::Table block_at(u32 tile) const {
    const u32 token = tile_tokens * tile + (Shape::block_size % tile_tokens ? threadIdx.x % tile_tokens : 0);
    return reinterpret_cast<const typename Shape::Table*>(arguments.table)[sequence * arguments.table_stride + ::min(token, end - 1) / Shape::block_size];
  }

  struct Fetched {
    typename Key::Loaded key;
    typename Rotary::Loaded rotary;
    typename Value::Loaded value;
    bool is_live;
  };

  template <class Side, class PlaceOf>
  QG_FN typename Side::Loaded fetch_side(u32 to, Place own, PlaceOf place_of) const {
    const u32 column = Side::first + way() * Side::width;
    Side::copy(arguments.arrays, kv_head, column, to, place_of);
    return Side::load_fields(arguments.arrays, own, kv_head, column);
  }

  QG_FN Fetched fetch(u32 stage, u32 tile, typename Shape::Table listed) const {
    const u32 block = sizeof listed > 4 && u64(listed) >> 32 ? ~0u : u32(listed);
    const auto place_of = [&](u32 index) {
      const u32 token = tile_tokens * tile + index, own = Shape::block_size % tile_tokens ? __shfl_sync(~0u, block, index) : block;
      const u32 slot = Shape::block_size % tile_tokens ? token % Shape::block_size : tile_tokens * tile % Shape::block_size + index;
      return Place{own < arguments.blocks ? own : 0, slot, own < arguments.blocks && token - start < end - start};
    };
    const u32 to = ampere::shared_address(memory(stage * stage_bytes));
    const Place own = place_of(threadIdx.x % tile_tokens);
    Fetched fetched;
    fetched.key = fetch_side<Key>(to, own, place_of), fetched.is_live = own.is_live;
    if constexpr (!Shape::shares_keys) fetched.value = fetch_side<Value>(to + value_offset, own, place_of);
    if constexpr (Rotary::width > 0) fetched.rotary = fetch_side<Rotary>(to + rotary_offset, own, place_of);
    ampere::commit_vectors();
    return fetched;
  }

  // Score i of a tile of rows is that of token lane / 4 + i / 2 * 8, and of row lane % 4 * 2 + i % 2.
  template <class Side>
  QG_FN void add_scores(float (&scores)[tiles][4], const Query<Side>& query, const u8* codes, const u8* terms, float factor) const {
    float own[tiles][4] = {};
    Side::decode(codes, terms, ampere::shared_memory() + tables_offset, [&](int step, const u32 (&left)[4]) {
      QG_UNROLL for (u32 tile = 0; tile < tiles; ++tile) Side::Mma::run(own[tile], left, query.pairs[tile][2 * step], query.pairs[tile][2 * step + 1]);
    });
    QG_UNROLL for (u32 half = 0; half < 2; ++half) {
      const float of_token = Side::bits == 16 ? 1.0f : __shfl_sync(~0u, factor, threadIdx.x % 32 / 4 + 8 * half);
      QG_UNROLL for (u32 i = 0; i < 2 * tiles; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = __fmaf_rn(own[i / 2][2 * half + i % 2] * query.factors[i / 2][i % 2], of_token, score);
      }
    }
  }

  QG_FN void join_ways(float (&scores)[tiles][4], u32 stage) const {
    Unit<16>* shared = reinterpret_cast<Unit<16>*>(ampere::shared_memory() + scores_offset) + stage * Shape::warps * tiles * 32 + threadIdx.x % 32;
    QG_UNROLL for (u32 i = 0; i < tiles; ++i) shared[(warp * tiles + i) * 32] = {{bits_of(scores[i][0]), bits_of(scores[i][1]), bits_of(scores[i][2]), bits_of(scores[i][3])}};
    __syncthreads();
    QG_UNROLL for (u32 i = 0; i < Shape::ways * tiles; ++i) {
      const Unit<16> part = shared[i * 32];
      QG_UNROLL for (u32 j = 0; j < 4; ++j) scores[i % tiles][j] = (i < tiles ? -0.0f : scores[i % tiles][j]) + from_bits(part.at[j]);
    }
  }

  // It cannot overflow. Near zero a series spares the cancellation.
  static QG_FN float tanh_of(float x) {
    const float small = hw::exp2(fabsf(x) * (-2 * log2_e)), square = x * x;
    return square < 0.01f ? x * (1 + square * (square * (2.0f / 15) - 1.0f / 3)) : copysignf((1 - small) * hw::rough_reciprocal(1 + small), x);
  }

  QG_FN void mask(float (&scores)[tiles][4], u32 first) const {
    if constexpr (Shape::caps) {
      QG_UNROLL for (u32 i = 0; i < 4 * tiles; ++i) scores[i / 4][i % 4] = tanh_of(scores[i / 4][i % 4]) * (arguments.cap * log2_e);
    }
    if (int(first + tile_tokens) <= before + int(first_row / Shape::group) + 1 && first + arguments.window >= end) return;
    QG_UNROLL for (u32 i = 0; i < 4 * tiles; ++i) {
      const u32 row = first_row + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, token = first + threadIdx.x % 32 / 4 + i % 4 / 2 * 8;
      if (u32(before + row / Shape::group - token) >= arguments.window) scores[i / 4][i % 4] = -infinity();
    }
  }

  // A weight is times its token's `factor`. `most` keeps the largest such between 2^7 and 2^15, where fp16 has room
  // below it, and so needs raising only now and then.
  QG_FN void weigh(u32 (&weights)[tiles][2], const float (&scores)[tiles][4], float factor) {
    float factors[2], sizes[tiles][2];
    bool raises = false;
    QG_UNROLL for (u32 half = 0; half < 2; ++half) {
      factors[half] = Value::bits == 16 ? 1.0f : __shfl_sync(~0u, factor, threadIdx.x % 32 / 4 + 8 * half);
      const float exponent = fmaxf(from_bits(0x4b000000 | (bits_of(factors[half]) >> 23 & 255)) - (0x1p23f + 127), -90.0f);
      QG_UNROLL for (u32 i = 0; i < 2 * tiles; ++i) sizes[i / 2][i % 2] = fmaxf(half ? sizes[i / 2][i % 2] : least, scores[i / 2][2 * half + i % 2] + exponent);
    }
    QG_UNROLL for (u32 i = 0; i < 2 * tiles; ++i) raises |= sizes[i / 2][i % 2] - most[i / 2][i % 2] > 14;
    if (ampere::any(raises)) {
      QG_UNROLL for (u32 i = 0; i < 2 * tiles; ++i) {
        float size = sizes[i / 2][i % 2], &own = most[i / 2][i % 2];
        QG_UNROLL for (u32 bit = 4; bit < 32; bit *= 2) size = fmaxf(size, __shfl_sync(~0u, size, threadIdx.x % 32 ^ bit));
        const float raised = fmaxf(own, size - 7), fading = hw::exp2(own - raised);
        own = raised, total[i / 2][i % 2] *= fading;
        QG_UNROLL for (u32 j = 0; j < 2 * Value::steps; ++j) sums[i / 2][j / 2][j % 2 * 2 + i % 2] *= fading;
      }
    }
    QG_UNROLL for (u32 i = 0; i < 2 * tiles; ++i) {
      float own[2];
      QG_UNROLL for (u32 j = 0; j < 2; ++j) total[i / 2][j] += own[j] = hw::exp2(scores[i / 2][i % 2 * 2 + j] - most[i / 2][j]);
      weights[i / 2][i % 2] = ampere::transposed(Value::Format::cast_pair(own[0] * factors[i % 2], own[1] * factors[i % 2]));
    }
  }

  // Loads into registers share one scoreboard, so that waiting for any waits for all. Each turn therefore uses up the
  // last one's before it starts its own.
  QG_FN void attend(u32 first, u32 last) {
    if (first >= last) return;
    auto block = block_at(first + turns);
    Fetched fetched = fetch(0, first, block_at(first));
    const Query<Key> query = load_query<Key>(way() * Key::width);
    Query<Rotary> rotary_query;
    if constexpr (Rotary::width > 0) rotary_query = load_query<Rotary>(Shape::ways * Key::width + way() * Rotary::width);
    u8 *key_terms = memory(terms_offset), *rotary_terms = key_terms + Key::term_bytes, *value_terms = rotary_terms + Rotary::term_bytes;
    QG_ROLLED for (u32 tile = first, stage = 0; tile < last; tile += turns, stage ^= 1) {
      __syncwarp();  // all have done with the other stage, and with the terms
      float of_key = Key::share_terms(fetched.key.bits, fetched.is_live, key_terms), of_rotary, of_value, scores[tiles][4] = {};
      if constexpr (Shape::shares_keys) of_value = Value::share_terms(fetched.key.bits, fetched.is_live, value_terms);
      else of_value = Value::share_terms(fetched.value.bits, fetched.is_live, value_terms);
      if constexpr (Rotary::width > 0) of_rotary = Rotary::share_terms(fetched.rotary.bits, fetched.is_live, rotary_terms);
      if (tile + turns < last) fetched = fetch(stage ^ 1, tile + turns, block), block = block_at(tile + 2 * turns);
      else ampere::commit_vectors();
      ampere::await_vector_groups<1>(), __syncwarp();
      const u8* codes = memory(stage * stage_bytes);
      add_scores(scores, query, codes, key_terms, of_key);
      if constexpr (Rotary::width > 0) add_scores(scores, rotary_query, codes + rotary_offset, rotary_terms, of_rotary);
      if constexpr (Shape::ways > 1) join_ways(scores, stage);
      u32 weights[tiles][2];
      mask(scores, tile_tokens * tile), weigh(weights, scores, of_value);
      Value::decode(codes + value_offset, value_terms, ampere::shared_memory() + value_table, [&](int step, const u32 (&left)[4]) {
        QG_UNROLL for (u32 i = 0; i < tiles; ++i) Value::Mma::run(sums[i][step], left, weights[i][0], weights[i][1]);
      });
    }
    __syncwarp();
  }

  // Each row of a warp's result, then its log-sum-exp.
  QG_FN void leave_result() {
    QG_UNROLL for (u32 i = 0; i < 2 * tiles; ++i) {
      float own = total[i / 2][i % 2], *row = reinterpret_cast<float*>(memory(0)) + (i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2) * result_pitch;
      QG_UNROLL for (u32 bit = 4; bit < 32; bit *= 2) own += __shfl_sync(~0u, own, threadIdx.x % 32 ^ bit);
      const float share = own == 0 ? 0.0f : 1 / own;
      QG_UNROLL for (u32 p = 0; p < 2 * Value::steps; ++p) row[Value::value_column(p)] = sums[i / 2][p / 2][p % 2 * 2 + i % 2] * Value::unit * share;
      if (threadIdx.x % 32 < 4) row[Value::width] = most[i / 2][i % 2] + log2f(own);
    }
  }

  // The warps' results are added in order. A sink is one more weight with no value, unless splits are merged later.
  QG_FN void finish() const {
    constexpr u32 width = Shape::ways * Value::width;
    QG_ROLLED for (u32 i = 4 * threadIdx.x; i < width * ::min(Shape::rows, count * Shape::group - first_row); i += 128 * Shape::warps) {
      const u32 row = first_row + i / width, column = i % width, head = head_of(row);
      const auto result = [&](u32 turn) {
        return reinterpret_cast<const float*>(ampere::shared_memory() + (turn * Shape::ways + column / Value::width) * warp_bytes) + i / width * result_pitch;
      };
      const float sink = arguments.sinks && arguments.splits == 1 ? arguments.sinks[head] * log2_e : -infinity();
      float top = fmaxf(sink, least), values[4] = {};
      QG_UNROLL for (u32 turn = 0; turn < turns; ++turn) top = fmaxf(top, result(turn)[Value::width]);
      float weights = hw::exp2(sink - top);
      QG_UNROLL for (u32 turn = 0; turn < turns; ++turn) {
        const float weight = hw::exp2(result(turn)[Value::width] - top);
        const Unit<16> own = *reinterpret_cast<const Unit<16>*>(result(turn) + column % Value::width);
        weights += weight;
        QG_UNROLL for (u32 j = 0; j < 4; ++j) values[j] = __fmaf_rn(weight, from_bits(own.at[j]), values[j]);
      }
      const float share = weights == 0 ? 0.0f : 1 / weights, log_sum = top + log2f(weights);
      QG_UNROLL for (float& value : values) value *= share;
      if (arguments.splits > 1) {
        const u64 part = (u64(sequence * Shape::short_tokens + row / Shape::group) * Shape::heads + head) * arguments.splits + split;
        *reinterpret_cast<Unit<16>*>(arguments.parts + part * width + column) = {{bits_of(values[0]), bits_of(values[1]), bits_of(values[2]), bits_of(values[3])}};
        if (column == 0) arguments.part_sums[part] = log_sum;
      } else {
        const u64 place = u64(first_token + row / Shape::group) * Shape::heads + head;
        *reinterpret_cast<Unit<8>*>(arguments.out + 2 * (place * width + column)) = {{Format::cast_pair(values[0], values[1]), Format::cast_pair(values[2], values[3])}};
        if (column == 0 && arguments.log_sums) arguments.log_sums[place] = log_sum * (1 / log2_e);
      }
    }
  }

  QG_FN void run_block() {
    first_token = sequence, count = 1;
    if constexpr (Shape::has_starts) {
      first_token = clamped<typename Shape::Starts>(arguments.starts, sequence, arguments.tokens);
      count = ::max(clamped<typename Shape::Starts>(arguments.starts, sequence + 1, arguments.tokens), first_token) - first_token;
    }
    if (count > Shape::short_tokens || first_row >= count * Shape::group) return;
    before = clamped<typename Shape::Lengths>(arguments.lengths, sequence, arguments.capacity) - count;
    end = larger(0, before + int(::min((first_row + Shape::rows - 1) / Shape::group + 1, count)));
    start = larger(0, before + int(first_row / Shape::group) + 1 - int(arguments.window));
    const u32 first = start / tile_tokens, last = (end + tile_tokens - 1) / tile_tokens, each = (last - first + arguments.splits - 1) / arguments.splits;
    QG_UNROLL for (u32 i = 0; i < 2 * tiles; ++i) most[i / 2][i % 2] = least;
    attend(first + split * each + warp / Shape::ways, ::min(first + (split + 1) * each, last));
    leave_result(), __syncthreads(), finish();
  }

  static QG_FN void run(const Arguments& arguments) {
    constexpr u32 threads = 32 * Shape::warps, kv_heads = Shape::heads / Shape::group;
    if constexpr (Key::Kind::table_bytes > 0) Key::Kind::template prepare<threads>(ampere::shared_memory() + tables_offset);
    if constexpr (Value::Kind::table_bytes > 0 && !Shape::shares_table) Value::Kind::template prepare<threads>(ampere::shared_memory() + value_table);
    if constexpr (Shape::shared_bytes > tables_offset) __syncthreads();
    hw::follow_stream();
    const u32 number = blockIdx.x / kv_heads, pair = number / Shape::row_blocks;
    Decoding{arguments, __shfl_sync(~0u, threadIdx.x / 32, 0), blockIdx.x % kv_heads, number % Shape::row_blocks * Shape::rows, pair % arguments.splits, pair / arguments.splits}.run_block();
  }
};

}  // namespace qg
