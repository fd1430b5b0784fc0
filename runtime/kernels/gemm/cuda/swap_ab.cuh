// The matmul kernel template on sm90 whose weights are the tensor cores' left operand, so that a may have few rows.
//
// Each multiplying warpgroup has 64 rows of b, and `Mainloop` says how it takes them from a pipeline of stages, which the
// last warpgroup fills. The blocks of a cluster share out K for one tile, and add their sums in order.

#pragma once

#include "staging.cuh"

namespace qg {

// A thread's first row of b within its tile. It also has the eighth after that.
QG_FN u32 own_column() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }

template <class Mainloop, class Out, class Bias, bool Grouped>
struct SwapAB {
  static constexpr u32 rows = Mainloop::rows, columns = Mainloop::columns, depth = Mainloop::depth;
  static constexpr u32 multipliers = 2 * columns, warps = multipliers / 32, most_splits = 4;
  static constexpr u32 a_boxes = depth * Mainloop::a_bits / 1024, a_bytes = a_boxes * rows * 128;
  using Pipeline = typename Mainloop::Pipeline;
  using TileScheduler = qg::TileScheduler<rows, columns, depth, 1, Grouped>;
  static_assert(rows * columns * 4 <= Pipeline::scales_offset, "a split's sums take the stages' place");

  const hopper::TensorMap &a_map, &b_map;
  Mainloop mainloop;
  const Result& result;
  const GemmSizes& sizes;

  template <class A, class B>
  static QG_FN SwapAB of(const TensorMap& a_map, const TensorMap& b_map, A a, B b, const Result& result, const GemmSizes& sizes) {
    if constexpr (same<typename Mainloop::A, A>) return {a_map, b_map, {a, b}, result, sizes};
    else return {a_map, b_map, {{}, b}, result, sizes};
  }

  QG_FN void load(Pipeline pipeline, const TileScheduler& scheduler) const {
    QG_ROLLED for (u32 number = 0; number < scheduler.count; ++number) {
      const Work work = scheduler.at(number);
      QG_ROLLED for (u32 step = 0, k = scheduler.start; step < scheduler.steps; ++step, k += depth, pipeline.advance()) {
        pipeline.empty().wait(pipeline.parity ^ 1);
        pipeline.full().arrive_expecting(a_boxes * 128 * ::min(rows, sizes.m) + columns * depth * Mainloop::b_bits / 8);
        scheduler.copy_weights(b_map, k / (8 / Mainloop::b_bits), work, pipeline.data() + a_bytes, pipeline.full());
        QG_UNROLL for (u32 i = 0; i < a_boxes; ++i) {
          hopper::copy(a_map, k * (Mainloop::a_bits / 8) + 128 * i, work.first_row, pipeline.data() + i * rows * 128, pipeline.full());
        }
      }
    }
  }

  // The first weights, while the kernel before still runs.
  QG_FN void prefetch(const TileScheduler& scheduler) const {
    const u32 first_column = scheduler.at(0).first_column;
    QG_ROLLED for (u32 step = 0; step < ::min(scheduler.steps, 512 / depth); ++step) {
      hopper::prefetch(b_map, (scheduler.start + step * depth) / (8 / Mainloop::b_bits), first_column);
    }
  }

  // What is left for a tile's end. Each lane loads that of its own columns, and of a few rows for all to share.
  struct EpilogueOperands { Line lines[(rows + 31) / 32]; float scales[2], biases[2]; };

  QG_FN EpilogueOperands epilogue_of(const Work& work) const {
    EpilogueOperands epilogue;
    QG_UNROLL for (u32 i = 0; 32 * i < rows; ++i) epilogue.lines[i] = result.line<Grouped>(mainloop.a, work.nearest_row(32 * i + threadIdx.x % 32));
    QG_UNROLL for (u32 i = 0; i < 2; ++i) {
      const u32 column = work.first_column + own_column() + 8 * i;
      epilogue.scales[i] = mainloop.spanning(work.matrix, column), epilogue.biases[i] = result.template bias_at<Bias>(column, sizes.n);
    }
    return epilogue;
  }

  // Eight rows by a warp's sixteen columns, turned so that a thread stores four neighbours.
  QG_FN void store(const float (&sums)[4], const EpilogueOperands& epilogue, const Work& work, u32 top) const {
    const u32 lane = threadIdx.x % 32, row = top + lane / 4, is_odd = lane % 2;
    const Line& line = epilogue.lines[top / 32];
    float own[2];
    QG_UNROLL for (u32 i = 0; i < 2; ++i) own[i] = Mainloop::A::spans || Grouped ? __shfl_sync(~0u, line.scale, top % 32 + lane % 4 * 2 + i) : 1.0f;
    const auto value = [&](int i) { return __fmaf_rn(sums[i] * epilogue.scales[i / 2], own[i % 2], epilogue.biases[i / 2]); };
    const u32 near = hopper::transposed(Out::cast_pair(value(0), value(1))), far = hopper::transposed(Out::cast_pair(value(2), value(3)));
    const u32 other = __shfl_sync(~0u, is_odd ? near : far, lane ^ 1);
    const u32 target = Grouped ? __shfl_sync(~0u, line.target, row % 32) : work.first_row + row;
    const u32 column = work.first_column + threadIdx.x / 32 * 16 + is_odd * 8 + (lane & 2) * 2;
    if (row < work.height && column < sizes.n) {
      *reinterpret_cast<Unit<8>*>(result.out + target * sizes.out_stride + 2 * u64(column)) = {{is_odd ? other : near, is_odd ? far : other}};
    }
  }

  // Stores again the results of this warp's columns whose weights overflowed.
  QG_FN void mend(const Work& work, u32 turns) const {
    const auto b = mainloop.b.of(work.matrix);
    const u32 first = work.first_column + threadIdx.x / 32 * 16;
    QG_ROLLED for (u32 column = first; column < ::min(first + 16, sizes.n); ++column) {
      if (!mainloop.overflows(b, column, sizes.k)) continue;
      QG_ROLLED for (u32 place = 0; place < work.height; ++place) {
        if (!(turns >> place / 8 & 1)) continue;
        const u32 row = work.first_row + place;
        const float sum = mainloop.exact_sum(b, column, result.rows + row * result.pitch, sizes.k);
        const Line line = result.line<Grouped>(mainloop.a, row);
        const float value = __fmaf_rn(sum * mainloop.spanning(work.matrix, column), line.scale, result.template bias_at<Bias>(column, sizes.n));
        if (threadIdx.x % 32 == 0) reinterpret_cast<u16*>(result.out + line.target * sizes.out_stride)[column] = Out::cast_pair(value, 0);
      }
    }
  }

  // Where K is split, the cluster's blocks take turns at eight rows. This one's are the bits of `turns`.
  QG_FN void finish(const float (&sums)[rows / 2], const EpilogueOperands& epilogue, const Work& work, u32 turns) const {
    Unit<16>* parts = reinterpret_cast<Unit<16>*>(hopper::shared_memory()) + threadIdx.x;
    if (sizes.splits.value > 1) {
      hopper::sync_first<multipliers>();  // all have done with the stages
      QG_UNROLL for (u32 i = 0; i < rows / 2; i += 4) {
        parts[i / 4 * multipliers] = {{bits_of(sums[i]), bits_of(sums[i + 1]), bits_of(sums[i + 2]), bits_of(sums[i + 3])}};
      }
      hopper::sync_cluster<true>();
    }
    float checked = 0;  // NaN after a sum that is not finite
    QG_UNROLL for (u32 top = 0; top < rows; top += 8) {
      if (!(turns >> top / 8 & 1) || top >= work.height) continue;
      float totals[4] = {sums[top / 2], sums[top / 2 + 1], sums[top / 2 + 2], sums[top / 2 + 3]};
      if (sizes.splits.value > 1) {
        Unit<16> found[most_splits] = {};
        QG_UNROLL for (u32 block = 0; block < most_splits; ++block) {
          if (block < sizes.splits.value) found[block] = hopper::load_from(block, parts + top / 8 * multipliers);
        }
        QG_UNROLL for (u32 i = 0; i < 4 * most_splits; ++i) totals[i % 4] = (i < 4 ? -0.0f : totals[i % 4]) + from_bits(found[i / 4].at[i % 4]);
      }
      store(totals, epilogue, work, top);
      QG_UNROLL for (u32 i = 0; i < 4 * Mainloop::may_overflow; ++i) checked = __fmaf_rn(top + threadIdx.x % 4 * 2 + i % 2 < work.height ? totals[i] : 0.0f, 0.0f, checked);
    }
    if constexpr (Mainloop::may_overflow) {
      if (hopper::any(checked != 0)) __syncwarp(), mend(work, turns);
    }
    if (sizes.splits.value > 1) hopper::sync_cluster();  // the other blocks still read this one's sums
  }

  QG_FN void consume(Pipeline pipeline, const TileScheduler& scheduler) const {
    // The blocks of a cluster take turns to add up eight rows. Here is a 16-bit mask for each number of blocks.
    const u32 turns = u32(0x1111'9249'5555'ffff >> 16 * (sizes.splits.value - 1)) << scheduler.split();
    scheduler.template clear_the_rest<warps>();
    QG_ROLLED for (u32 number = 0; number < scheduler.count; ++number) {
      const Work work = scheduler.at(number);
      EpilogueOperands epilogue;
      float sums[rows / 2] = {};
      if constexpr (rows < 128) epilogue = epilogue_of(work);  // where registers can be spared
      Mainloop::multiply(sums, pipeline, scheduler.steps);
      if constexpr (rows >= 128) epilogue = epilogue_of(work);
      finish(sums, epilogue, work, turns);
    }
  }

  QG_FN void run() const {
    constexpr bool is_crowded = columns == 256 && rows == 128;  // it starts with 96 registers a thread
    const Pipeline pipeline;
    const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (threadIdx.x == multipliers + 96) {
      hopper::prefetch(a_map), hopper::prefetch(b_map);
      if constexpr (!Grouped) prefetch(TileScheduler(sizes, result));
    }
    pipeline.initialize(32 * Mainloop::scalers, multipliers);
    Mainloop::prepare();
    __syncthreads();
    hw::follow_stream();
    const TileScheduler scheduler(sizes, result);
    if (warp < warps) {
      if constexpr (is_crowded) hopper::take_registers<104>();
      consume(pipeline, scheduler);
    } else {
      if constexpr (is_crowded) hopper::give_up_registers<64>();
      if (warp < warps + 3) mainloop.stage(pipeline, scheduler);
      else if (hopper::is_elected()) load(pipeline, scheduler);
      __syncwarp();
      if (sizes.splits.value > 1 && scheduler.count) hopper::sync_cluster(), hopper::sync_cluster();
    }
  }
};

}  // namespace qg
