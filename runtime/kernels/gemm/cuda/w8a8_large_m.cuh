// The matmul kernel template for many rows of 8-bit codes on sm90.
//
// Two blocks make a cluster. They take the same rows of a, which each loads half of for both, and their own rows
// of b. A block's last warpgroup keeps a pipeline of stages full, and the other `Groups` multiply and scale them.

#pragma once

#include "staging.cuh"

namespace qg {

template <bool Promotes, class Sum> struct Totals { using Number = float; };
template <class Sum> struct Totals<false, Sum> { using Number = Sum; };

// In each of `Waves`, a warpgroup takes 64 rows, unless the tile ends before them.
// Where it `Gathers` the rows of a, which TMA cannot, each block loads them all.
template <class A, class B, class Mma, class Out, class Bias, int Groups, int Waves, int Stages, bool Promotes, bool Grouped, bool Gathers>
struct W8A8LargeM {
  using Sum = typename Mma::Sum;
  using Total = typename Totals<Promotes, Sum>::Number;
  static constexpr u32 depth = 128, wave_rows = 64 * Groups, rows = wave_rows * Waves, columns = Mma::width, held = columns / 2;
  static constexpr u32 warps = 4 * Groups, a_bytes = rows * depth, b_bytes = columns * depth, staged_bytes = 16 * 128;
  static constexpr u32 scalers = Gathers ? 2 : 3;  // of the last four warps
  using StepScales = qg::StepScales<A, B, rows, columns, scalers>;
  using Pipeline = qg::Pipeline<Stages, a_bytes + b_bytes, warps * staged_bytes, StepScales::bytes>;
  using TileScheduler = qg::TileScheduler<rows, columns, depth, 2, Grouped>;

  const hopper::TensorMap &a_map, &b_map;
  A a;
  B b;
  const Result& result;
  const GemmSizes& sizes;

  template <class... Member> static QG_FN W8A8LargeM of(const Member&... members) { return {members...}; }

  QG_FN void load(Pipeline pipeline, const TileScheduler& scheduler) const {
    const u32 half = blockIdx.x % 2;
    QG_ROLLED for (u32 number = 0; number < scheduler.count; ++number) {
      const Work work = scheduler.at(number);
      const u32 halves = work.height > rows / 2 ? 2 : 1;
      QG_ROLLED for (u32 k = 0; k < sizes.k; k += depth, pipeline.advance()) {
        pipeline.empty().wait(pipeline.parity ^ 1);
        pipeline.full().arrive_expecting(halves * (a_bytes / 2) + b_bytes);
        if (half < halves) hopper::copy_to_both(a_map, k, work.first_row + half * (rows / 2), pipeline.data() + half * (a_bytes / 2), pipeline.full());
        scheduler.copy_weights(b_map, k, work, pipeline.data() + a_bytes, pipeline.full());
      }
    }
  }

  // Two whole warps run this instead. They take turns at 32 rows, and copy four at a time.
  QG_FN void gather(Pipeline pipeline, const TileScheduler& scheduler, u32 turn) const {
    const u32 lane = threadIdx.x % 32;
    QG_ROLLED for (u32 number = 0; number < scheduler.count; ++number) {
      const Work work = scheduler.at(number);
      u32 offsets[rows / 64];
      QG_UNROLL for (u32 i = 0; i < rows / 64; ++i) offsets[i] = result.sources[work.nearest_row(64 * i + 32 * turn + lane)] * sizes.a_pitch;
      QG_ROLLED for (u32 k = 0; k < sizes.k; k += depth, pipeline.advance()) {
        pipeline.empty().wait(pipeline.parity ^ 1);
        if (turn && hopper::is_elected()) pipeline.full().arrive_expecting(b_bytes), scheduler.copy_weights(b_map, k, work, pipeline.data() + a_bytes, pipeline.full());
        const u32 byte = ::min(k + lane % 8 * 16, sizes.k - 16);
        QG_UNROLL for (u32 slab = 0; slab < rows / 64; ++slab) {
          if (64 * slab + 32 * turn >= work.height) break;
          u32 from[8];
          QG_UNROLL for (u32 i = 0; i < 8; ++i) from[i] = __shfl_sync(~0u, offsets[slab], 4 * i + lane / 8) + byte;
          QG_UNROLL for (u32 i = 0; i < 8; ++i) {
            const u32 row = i % 2 * 4 + lane / 8, to = pipeline.data() + (32 * turn + row) * depth + (lane % 8 ^ row) * 16;
            hopper::copy_vector(a.arrays[0].pointer + from[i], to + (64 * slab + i / 2 * 8) * depth, k + lane % 8 * 16 < sizes.k ? 16 : 0);
          }
        }
        pipeline.full().arrive_after_vectors();
      }
    }
  }

  static QG_FN void release(const Pipeline& pipeline) {
    pipeline.empty().arrive();
    if (threadIdx.x % 32 == 0) pipeline.empty().arrive_in(blockIdx.x % 2 ^ 1);
  }

  // The tensor cores idle unless one warpgroup's work between two products is shorter than the other's product.
  template <u32 Live>
  static QG_FN void multiply(Total (&totals)[Waves][held], Pipeline& pipeline, u32 steps, u32 warp) {
    constexpr bool early = Promotes && !Gathers && Groups == 2 && rows * columns > 128 * 128;  // waits for the next stage meanwhile
    if (early && Live) pipeline.full().wait(pipeline.parity);
    QG_ROLLED for (; steps; --steps) {
      const Pipeline now = pipeline;
      pipeline.advance();
      if (!early || !Live) now.full().wait(now.parity);
      if (Live == 0) release(now);
      else if (Gathers) hopper::fence_vectors();
      QG_UNROLL for (int wave = 0; wave < int(Live); ++wave) {
        const u32 left = wave * wave_rows + warp / 4 * 64;
        if constexpr (Promotes) {
          Sum sums[held];
          float scales[columns / 64][2];
          start_step<Mma>(sums, now, left, rows, false);
          QG_UNROLL for (u32 i = 0; i < columns / 32; ++i) {
            const u32 row = wave * wave_rows + warp * 16 + i % 2 * 8 + threadIdx.x % 32 / 4;
            scales[i / 2][i % 2] = reinterpret_cast<const StepScales*>(now.scales())->at(row, i / 2 * 64);
          }
          if (early && wave + 1 == Live && steps > 1) pipeline.full().wait(pipeline.parity);
          hopper::await_products(), hopper::pin(sums);
          if constexpr (is_by_row<B>) {
            const Unit<8>* pairs = reinterpret_cast<const Unit<8>*>(reinterpret_cast<const StepScales*>(now.scales())->of_b()) + threadIdx.x % 4;
            QG_UNROLL for (u32 first = 0; first < held; first += 4) {
              const Unit<8> pair = pairs[first];
              QG_UNROLL for (u32 i = first; i < first + 4; ++i) totals[wave][i] = __fmaf_rn(float(sums[i]), scales[0][i / 2 % 2] * from_bits(pair.at[i % 2]), totals[wave][i]);
            }
            if (wave + 1 == Live) release(now);
          } else {
            if (wave + 1 == Live) release(now);
            QG_UNROLL for (u32 i = 0; i < held; ++i) totals[wave][i] = __fmaf_rn(float(sums[i]), scales[i / 32][i / 2 % 2], totals[wave][i]);
          }
        } else {
          start_step<Mma>(totals[wave], now, left, rows, true);
          if (wave + 1 < Live) continue;
          hopper::await_products();
          QG_UNROLL for (int i = 0; i <= wave; ++i) hopper::pin(totals[i]);
          release(now);
        }
      }
    }
  }

  // What is left for a tile's end. Each lane loads that of one row and a few columns, for all to share.
  struct EpilogueOperands { Line line; float scales[columns / 32], biases[columns / 32]; };

  QG_FN EpilogueOperands epilogue_of(const Work& work, u32 warp) const {
    const u32 lane = threadIdx.x % 32;
    EpilogueOperands epilogue{result.line<Grouped>(a, work.nearest_row(lane / 16 * wave_rows + warp * 16 + lane % 16))};
    QG_UNROLL for (u32 i = 0; i < columns / 32; ++i) {
      const u32 column = work.first_column + 32 * i + lane;
      epilogue.scales[i] = B::spans ? b.of(work.matrix).at(column, 0) : 1.0f, epilogue.biases[i] = result.template bias_at<Bias>(column, sizes.n);
    }
    return epilogue;
  }

  // A warp's 16 rows pass through shared memory 64 columns at a time, swizzled, so that whole lines are stored.
  QG_FN void store(const Total (&totals)[held], const EpilogueOperands& epilogue, const Work& work, u32 warp, u32 wave) const {
    const u32 lane = threadIdx.x % 32, top = wave * wave_rows + warp * 16;
    Unit<16>* staged = reinterpret_cast<Unit<16>*>(Pipeline::spare() + warp * staged_bytes);
    float own[2];
    u32 targets[4];
    QG_UNROLL for (u32 i = 0; i < 2; ++i) own[i] = A::spans || Grouped ? __shfl_sync(~0u, epilogue.line.scale, 16 * wave + 8 * i + lane / 4) : 1.0f;
    QG_UNROLL for (u32 i = 0; i < 4; ++i) {
      targets[i] = Grouped ? __shfl_sync(~0u, epilogue.line.target, 16 * wave + 4 * i + lane / 8) : work.first_row + top + 4 * i + lane / 8;
    }
    QG_UNROLL for (u32 chunk = 0; chunk < columns / 64; ++chunk) {
      QG_UNROLL for (u32 part = 0; part < 4; ++part) {
        u32 pairs[4];
        QG_UNROLL for (u32 side = 0; side < 2; ++side) {
          const u32 vector = 8 * chunk + 2 * part + side;
          float scale[2], bias[2];
          QG_UNROLL for (u32 i = 0; i < 2; ++i) {
            const u32 holder = vector % 4 * 8 + lane % 4 * 2 + i;
            scale[i] = B::spans ? __shfl_sync(~0u, epilogue.scales[vector / 4], holder) : 1.0f;
            bias[i] = same<Bias, NoBias> ? -0.0f : __shfl_sync(~0u, epilogue.biases[vector / 4], holder);
          }
          const auto value = [&](int i) { return __fmaf_rn(float(totals[4 * vector + i]) * scale[i % 2], own[i / 2], bias[i % 2]); };
          pairs[2 * side] = Out::cast_pair(value(0), value(1)), pairs[2 * side + 1] = Out::cast_pair(value(2), value(3));
        }
        hopper::store_matrices(staged + lane % 16 * 8 + ((2 * part + lane / 16) ^ lane % 8), pairs);
      }
      __syncwarp();
      const u32 column = work.first_column + 64 * chunk + lane % 8 * 8;
      QG_UNROLL for (u32 i = 0; i < 4; ++i) {
        const u32 row = 4 * i + lane / 8;
        const Unit<16> values = staged[row * 8 + (lane % 8 ^ row % 8)];
        if (top + row < work.height && column < sizes.n) {
          *reinterpret_cast<Unit<16>*>(result.out + targets[i] * sizes.out_stride + 2 * u64(column)) = values;
        }
      }
      __syncwarp();
    }
  }

  QG_FN void consume(Pipeline pipeline, const TileScheduler& scheduler, u32 warp) const {
    scheduler.template clear_the_rest<warps>();
    QG_ROLLED for (u32 number = 0; number < scheduler.count; ++number) {
      const Work work = scheduler.at(number);
      const u32 waves = __shfl_sync(~0u, (work.height + wave_rows - 1 - warp / 4 * 64) / wave_rows, 0);
      const EpilogueOperands epilogue = epilogue_of(work, warp);
      Total totals[Waves][held] = {};
      if (waves == Waves) multiply<Waves>(totals, pipeline, scheduler.steps, warp);
      else if (Waves > 1 && waves) multiply<1>(totals, pipeline, scheduler.steps, warp);
      else multiply<0>(totals, pipeline, scheduler.steps, warp);
      QG_UNROLL for (u32 wave = 0; wave < Waves; ++wave) {
        if (wave < waves) store(totals[wave], epilogue, work, warp, wave);
      }
    }
  }

  QG_FN void run() const {
    const Pipeline pipeline;
    const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (threadIdx.x == 32) hopper::prefetch(a_map), hopper::prefetch(b_map);
    pipeline.initialize(32 * StepScales::warps + 64 * Gathers, 33 * warps);  // each multiplying warp of the other block too
    hopper::sync_cluster();
    hw::follow_stream();
    if (warp >= warps) {
      hopper::give_up_registers<56>();
      const TileScheduler scheduler(sizes, result);
      if (warp < warps + scalers) StepScales::stage(pipeline, scheduler, a, b);
      else if (Gathers) gather(pipeline, scheduler, warp % 2);
      else if (hopper::is_elected()) load(pipeline, scheduler);
      __syncwarp();
      hopper::sync_cluster();  // the other block still arrives at this one's barriers
    } else {
      hopper::take_registers<Groups == 2 ? 224 : 152>();
      consume(pipeline, TileScheduler(sizes, result), warp);
      hopper::sync_cluster();
    }
  }
};

}  // namespace qg
