// The matmul kernel template for prepared weights. They are the tensor cores' left operand, decoded in registers.
//
// Each multiplying warp has some tiles of 16 rows of b, and all of the block's rows of a. The last warps load. K may be
// shared out among `ways` of warps, or among a cluster's blocks; either adds its sums in order.

#pragma once

#include "pairs.cuh"
#include "products.cuh"
#include "quads.cuh"
#include "stages.cuh"

namespace qg {

enum class Groups { none, runs, masked };

template <class Shape, class Decoder, template <class, class> class Loading, class Products, class A, class Out, class Bias, bool Paired, Groups Grouping>
struct PreparedGemm {
  static constexpr bool grouped = Grouping != Groups::none, promotes = Decoder::operand_bits == 8;
  static constexpr u32 rows = larger(8, Shape::rows), held = rows / 2, lines = (rows + 31) / 32;
  static constexpr u32 across = Shape::warps / Shape::ways, tiles = Shape::columns / chunk_rows / across;
  static constexpr u32 multipliers = 32 * Shape::warps, most_splits = 4;
  static constexpr bool looks_ahead = rows <= 32;  // where there are registers, and tiles may be short
  static constexpr bool lags = Products::is_async && !promotes;
  using Arguments = PreparedArguments<A::count>;
  using Stages = qg::Stages<Shape, Decoder>;
  using Loader = Loading<Shape, Stages>;
  using TileScheduler = qg::TileScheduler<Shape::rows, Shape::columns, chunk_depth, 1, grouped>;
  using Sums = float[tiles][held];

  const Arguments& arguments;
  const Result& result;
  const GemmSizes& sizes;
  const u32 warp;

  QG_FN u32 way() const { return Shape::ways > 1 ? warp / across : 0; }
  QG_FN u32 first_tile() const { return (Shape::ways > 1 ? warp % across : warp) * tiles; }
  QG_FN u32 column_of(const Work& work, u32 tile) const { return work.first_column + (first_tile() + tile) * chunk_rows + threadIdx.x % 32 / 4 * 2; }
  QG_FN A a() const { return {arguments.a.arrays, arguments.a.sizes}; }

  QG_FN Work work_at(const TileScheduler& scheduler, u32 number) const {
    Work work = scheduler.at(number);
    if constexpr (Grouping == Groups::masked) work.first_row += work.matrix * sizes.m;
    return work;
  }

  // What a tile needs beside its stages. Each lane loads that of its own columns, and of a few rows for all to share.
  struct Tile {
    Work work;
    RowScale scales[tiles][2];
    Line lines[PreparedGemm::lines];
    float biases[tiles][2];
  };

  QG_FN Tile tile_at(const TileScheduler& scheduler, u32 number) const {
    Tile tile{work_at(scheduler, number)};
    QG_UNROLL for (u32 i = 0; i < tiles; ++i) {
      const u64 padded = arguments.tiles * chunk_rows, row = tile.work.matrix * padded + ::min(column_of(tile.work, i), u32(padded) - 2);
      const Unit<16> both = *reinterpret_cast<const Unit<16>*>(arguments.row_scales + sizeof(RowScale) * row);
      QG_UNROLL for (u32 j = 0; j < 2; ++j) tile.scales[i][j] = {from_bits(both.at[2 * j]), int(both.at[2 * j + 1])};
    }
    if constexpr (looks_ahead) load_epilogue(tile);
    return tile;
  }

  QG_FN void load_epilogue(Tile& tile) const {
    QG_UNROLL for (u32 i = 0; i < lines; ++i) tile.lines[i] = result.template line<grouped>(a(), tile.work.nearest_row(32 * i + threadIdx.x % 32));
    QG_UNROLL for (u32 i = 0; i < 2 * tiles; ++i) tile.biases[i / 2][i % 2] = result.template bias_at<Bias>(column_of(tile.work, i / 2) + i % 2, sizes.n);
  }

  // Where a has scales along K, the last warp adds them to each stage.
  QG_FN void load_scales(Stages& stages, const Work& work, u32 step, u32 end) const {
    u32 sources[lines];
    QG_UNROLL for (u32 i = 0; i < lines; ++i) sources[i] = result.template source<grouped>(work.nearest_row(32 * i + threadIdx.x % 32));
    QG_ROLLED for (; step < end; step += Shape::ways, stages.advance()) {
      float scales[Shape::ways * lines];
      QG_UNROLL for (u32 i = 0; i < Shape::ways * lines; ++i) scales[i] = a().at(sources[i % lines], (step + i / lines) * chunk_depth);
      Stages::await(stages.empty(), stages.parity ^ 1);
      QG_UNROLL for (u32 i = 0; i < Shape::ways * lines; ++i) {
        if (const u32 row = i % lines * 32 + threadIdx.x % 32; row < rows) stages.scales(i / lines)[row] = scales[i];
      }
      stages.full().arrive();
    }
  }

  using Left = u32[tiles][Decoder::steps][4];

  // A slice is decoded while the one before is multiplied, whose barrier is therefore released a slice late.
  QG_FN void add_pairs(Sums& sums, const Decoder (&decoders)[tiles], const Products& products, const Stages& stages, ampere::Barrier late, bool is_first) const {
    QG_UNROLL for (int slice = 0; slice < 2; ++slice) {
      Left left;
      QG_UNROLL for (u32 i = 0; i < tiles; ++i) decoders[i].decode(left[i], slice, ampere::shared_pointer(stages.start) + Stages::table_offset);
      if (slice && Stages::halves > 1) Stages::await(stages.full(1), stages.parity);
      products.start(sums, left, stages.start, stages.a_offset(way(), slice), 0, true);
      Products::template await<1>();
      if (lags && (slice ? Stages::halves > 1 : !is_first)) (slice ? stages.empty() : late).arrive();
    }
  }

  // The 8-bit tensor cores' sums of one group are scaled, and added in fp32. Meanwhile another warpgroup must keep them
  // busy, so the warpgroups take turns.
  QG_FN void add_quads(Sums& sums, const Decoder (&decoders)[tiles], const Products& products, const Stages& stages) const {
    constexpr int slices = Decoder::group / slice_depth;
    QG_UNROLL for (int group = 0; group < 2 / slices; ++group) {
      Left left[slices];
      typename Products::Sum partial[tiles][held];
      QG_UNROLL for (u32 i = 0; i < slices * tiles; ++i) decoders[i % tiles].decode(left[i / tiles][i % tiles], group + i / tiles, nullptr);
      if constexpr (Shape::turns) ampere::await_turn(warp / 4);
      QG_UNROLL for (int i = 0; i < slices; ++i) products.start(partial, left[i], stages.start, stages.a_offset(way(), 0), 4 * (group + i), i > 0);
      if constexpr (Shape::turns) ampere::give_turn((warp / 4 + 1) % (Shape::warps / 4));
      Products::template await<0>(), Products::pin(partial);
      QG_UNROLL for (u32 top = 0; top < rows; top += 8) {
        Unit<8> own{};
        if constexpr (A::by_step) own = reinterpret_cast<const Unit<8>*>(stages.scales(way()) + top)[threadIdx.x % 4];
        QG_UNROLL for (u32 i = 0; i < 4 * tiles; ++i) {
          const float scale = decoders[i / 4].scales[group][i / 2 % 2] * (A::by_step ? from_bits(own.at[i % 2]) : 1.0f);
          float& sum = sums[i / 4][top / 2 + i % 4];
          sum = __fmaf_rn(float(partial[i / 4][top / 2 + i % 4]), scale, sum);
        }
      }
    }
  }

  QG_FN void multiply(Sums& sums, Stages& stages, const Tile& tile, u32 first, u32 end) const {
    float lifts[tiles][2];
    QG_UNROLL for (u32 i = 0; i < 2 * tiles; ++i) lifts[i / 2][i % 2] = from_bits(ampere::kept((127 + Decoder::lift(tile.scales[i / 2][i % 2])) << 23));
    const typename Decoder::Reader reader(first_tile() * Decoder::chunk_bytes, threadIdx.x % 32);
    const Products products;
    ampere::Barrier late{};
    Products::pin(sums);
    QG_ROLLED for (u32 step = first; step < end; step += Shape::ways, stages.advance()) {
      Stages::await(stages.full(), stages.parity);
      if (Shape::ways == 1 || step + way() < end) {
        Decoder decoders[tiles];
        QG_UNROLL for (u32 i = 0; i < tiles; ++i) decoders[i].load(reader, ampere::shared_pointer(stages.start + stages.b_offset(way())) + i * Decoder::chunk_bytes, lifts[i]);
        if constexpr (promotes) add_quads(sums, decoders, products, stages);
        else add_pairs(sums, decoders, products, stages, late, step == first);
      }
      if constexpr (lags) late = stages.empty(Stages::halves - 1);
      else stages.empty().arrive();
    }
    if constexpr (lags) {
      Products::template await<0>(), Products::pin(sums);
      if (first < end) late.arrive();
    }
  }

  // Cut and added as a cluster's are.
  QG_FN void multiply_parts(Sums& totals, Stages& stages, const Tile& tile) const {
    QG_ROLLED for (u32 part = 0; part < arguments.parts.value; ++part) {
      Sums sums = {};
      multiply(sums, stages, tile, arguments.parts.quotient(arguments.depth * part), arguments.parts.quotient(arguments.depth * (part + 1)));
      QG_UNROLL for (u32 i = 0; i < tiles * held; ++i) totals[i / held][i % held] += sums[i / held][i % held];
    }
  }

  static QG_FN Unit<16> four_of(const float* v) { return {{bits_of(v[0]), bits_of(v[1]), bits_of(v[2]), bits_of(v[3])}}; }

  // The first way's warps add the others' sums to their own.
  QG_FN void join_ways(Sums& sums, bool again) const {
    constexpr u32 threads = 32 * across, count = tiles * held / 4;
    Unit<16>* parts = reinterpret_cast<Unit<16>*>(ampere::shared_memory() + Stages::sums_offset) + threadIdx.x % threads;
    if (again) ampere::sync_first<multipliers>();
    QG_UNROLL for (u32 i = 0; i < count; ++i) {
      if (way()) parts[((way() - 1) * count + i) * threads] = four_of(sums[4 * i / held] + 4 * i % held);
    }
    ampere::sync_first<multipliers>();
    if (way()) return;
    QG_UNROLL for (u32 i = 0; i < (Shape::ways - 1) * count; ++i) {
      const Unit<16> part = parts[i * threads];
      QG_UNROLL for (u32 j = 0; j < 4; ++j) sums[i % count * 4 / held][i * 4 % held + j] += from_bits(part.at[j]);
    }
  }

  // Through the stages' place, as a cluster that shares out K has one tile.
  QG_FN Unit<16>* part_of(u32 tile, u32 top) const {
    static_assert(!Shape::splits || Shape::columns * rows * 4 <= Stages::table_offset);
    return reinterpret_cast<Unit<16>*>(ampere::shared_memory()) + (tile * rows + top) / 8 * multipliers + threadIdx.x;
  }

  QG_FN void join_blocks(float (&totals)[4], u32 tile, u32 top) const {
    Unit<16> found[most_splits] = {};
    QG_UNROLL for (u32 block = 0; block < most_splits; ++block) {
      if (block < sizes.splits.value) found[block] = hopper::load_from(block, part_of(tile, top));
    }
    QG_UNROLL for (u32 i = 0; i < 4 * most_splits; ++i) totals[i % 4] = (i < 4 ? -0.0f : totals[i % 4]) + from_bits(found[i / 4].at[i % 4]);
  }

  QG_FN void store(u8* row, u32 column, float low, float high) const {
    constexpr u32 size = Out::bits / 8;
    if constexpr (Paired) {
      if constexpr (Out::is_f32) *reinterpret_cast<Unit<8>*>(row + size * u64(column)) = {{bits_of(low), bits_of(high)}};
      else *reinterpret_cast<u32*>(row + size * u64(column)) = Out::cast_pair(low, high);
    } else {
      QG_UNROLL for (u32 i = 0; i < 2; ++i) {
        const u32 bits = Out::is_f32 ? bits_of(i ? high : low) : Out::cast_pair(i ? high : low, 0.0f);
        if (column + i < sizes.n) reinterpret_cast<Unit<size>*>(row + (column + i) * arguments.out_column)->at[0] = bits;
      }
    }
  }

  // Where a cluster shares out K, its blocks take turns at eight rows. This one's are the bits of `turns`.
  template <bool Split>
  QG_FN void finish(const Sums& sums, const Tile& tile, u32 turns) const {
    if constexpr (Split) {
      ampere::sync_first<multipliers>();  // all have done with the stages
      QG_UNROLL for (u32 i = 0; i < tiles * held; i += 4) *part_of(i / held, i % held * 2) = four_of(sums[i / held] + i % held);
      hopper::sync_cluster<true>();
    }
    // The weights' unit and lift come out in two factors, as one could overflow.
    float early[tiles][2], factors[tiles][2];
    QG_UNROLL for (u32 i = 0; i < 2 * tiles; ++i) {
      const RowScale& row = tile.scales[i / 2][i % 2];
      const int exponent = Decoder::unit - Decoder::lift(row), some = larger(-126, smaller(exponent, 127));
      early[i / 2][i % 2] = from_bits((127 + some) << 23), factors[i / 2][i % 2] = row.factor * from_bits((127 + exponent - some) << 23);
    }
    QG_UNROLL for (u32 top = 0; top < rows; top += 8) {
      if (top >= tile.work.height) break;
      if (Split && !(turns >> top / 8 & 1)) continue;
      float totals[tiles][4];
      QG_UNROLL for (u32 i = 0; i < 4 * tiles; ++i) totals[i / 4][i % 4] = sums[i / 4][top / 2 + i % 4];
      if constexpr (Split) QG_UNROLL for (u32 i = 0; i < tiles; ++i) join_blocks(totals[i], i, top);
      QG_UNROLL for (u32 j = 0; j < 2; ++j) {
        const u32 place = top + threadIdx.x % 4 * 2 + j;
        const float scale = A::spans || grouped ? __shfl_sync(~0u, tile.lines[top / 32].scale, place % 32) : 1.0f;
        const u32 target = grouped ? __shfl_sync(~0u, tile.lines[top / 32].target, place % 32) : tile.work.first_row + place;
        QG_UNROLL for (u32 i = 0; i < tiles; ++i) {
          const auto value = [&](int row) { return __fmaf_rn(totals[i][2 * row + j] * early[i][row] * scale, factors[i][row], tile.biases[i][row]); };
          if (const u32 column = column_of(tile.work, i); place < tile.work.height && column < sizes.n) store(result.out + target * sizes.out_stride, column, value(0), value(1));
        }
      }
    }
    if constexpr (Split) hopper::sync_cluster();  // the other blocks still read this one's sums
  }

  // The rows that belong to no group give zeros. Each block's warps take turns.
  QG_FN void clear_the_rest(const TileScheduler& scheduler) const {
    QG_ROLLED for (u32 row = scheduler.totals().end + blockIdx.x * Shape::warps + warp; row < sizes.m; row += gridDim.x * Shape::warps) {
      QG_ROLLED for (u32 column = threadIdx.x % 32 * 2; column < sizes.n; column += 64) store(result.out + result.template target<true>(row) * sizes.out_stride, column, 0, 0);
    }
  }

  QG_FN void consume(Stages stages) const {
    Decoder::template prepare<multipliers>(ampere::shared_memory() + Stages::table_offset);
    if constexpr (Decoder::table_bytes > 0) ampere::sync_first<multipliers>();
    hw::follow_stream();
    const TileScheduler scheduler(sizes, result);
    const u32 first = scheduler.start / chunk_depth;
    if constexpr (Grouping == Groups::runs) clear_the_rest(scheduler);
    Tile next;
    if (looks_ahead && scheduler.count) next = tile_at(scheduler, 0);
    QG_ROLLED for (u32 number = 0; number < scheduler.count; ++number) {
      Tile tile = looks_ahead ? next : tile_at(scheduler, number);
      if (looks_ahead && number + 1 < scheduler.count) next = tile_at(scheduler, number + 1);
      Sums sums = {};
      if constexpr (Shape::in_turn) multiply_parts(sums, stages, tile);
      else multiply(sums, stages, tile, first, first + scheduler.steps);
      if constexpr (!looks_ahead) load_epilogue(tile);
      if constexpr (Shape::ways > 1) join_ways(sums, number > 0);
      if constexpr (Shape::splits) {
        constexpr u32 turns[] = {0x55555555, 0x49249249, 0x11111111};
        if (const u32 count = sizes.splits.value; count > 1) return finish<true>(sums, tile, (count == 2 ? turns[0] : count == 3 ? turns[1] : turns[2]) << scheduler.split());
      }
      if (way() == 0) finish<false>(sums, tile, 0);
    }
  }

  QG_FN Source source_of(const Work& work, u32 step) const { return {arguments, work, step, Stages::tiles, Decoder::chunk_bytes}; }

  QG_FN void produce(Stages stages) const {
    hw::follow_stream();
    const TileScheduler scheduler(sizes, result);
    const u32 first = scheduler.start / chunk_depth;
    if (Shape::scalers && warp == Shape::warps + Shape::loaders - 1) {
      if constexpr (A::by_step) {
        QG_ROLLED for (u32 number = 0; number < scheduler.count; ++number) load_scales(stages, work_at(scheduler, number), first, first + scheduler.steps);
      }
    } else if (Loader::takes_part(warp)) {
      QG_ROLLED for (u32 number = 0; number < scheduler.count; ++number) {
        const Work work = work_at(scheduler, number);
        Loader::load(arguments, stages, work, source_of(work, first), first, first + scheduler.steps);
      }
      Loader::finish();
    }
    __syncwarp();
    if constexpr (Shape::splits) if (sizes.splits.value > 1 && scheduler.count) hopper::sync_cluster(), hopper::sync_cluster();
  }

  // The first weights go to the L2 cache, while the kernel before still runs.
  QG_FN void prefetch() const {
    const TileScheduler scheduler(sizes, result);
    const u32 steps = ::min(scheduler.steps, u32(smaller(32, Shape::prefetched / Stages::way_b)));
    Loader::prefetch(arguments, source_of(scheduler.at(0), scheduler.start / chunk_depth), steps);
  }

  static QG_FN void run(const Arguments& arguments) {
    const PreparedGemm self{arguments, arguments.result, arguments.sizes, __shfl_sync(~0u, threadIdx.x / 32, 0)};
    const Stages stages;
    if constexpr (!grouped) if (self.warp >= Shape::warps) self.prefetch();
    stages.initialize(Loader::fillers);
    Decoder::Fields::prepare();
    __syncthreads();
    if (self.warp < Shape::warps) {
      if constexpr (Shape::registers) hopper::take_registers<Shape::registers>();
      if constexpr (Shape::turns) if (self.warp / 4 + 1 == Shape::warps / 4) ampere::give_turn(0);
      self.consume(stages);
      if constexpr (Shape::turns) if (self.warp < 4) ampere::await_turn(0);
    } else {
      if constexpr (Shape::registers) hopper::give_up_registers<Shape::warps == 8 ? 40 : 32>();
      self.produce(stages);
    }
  }
};

// Plain rows have no scales.
struct PlainRows : NoScales {
  static constexpr int count = 1;
  template <class... Unused> QG_FN PlainRows(const Unused&...) {}
};

}  // namespace qg
