// SwapAB's main loop for 8-bit codes in both operands, which the tensor cores take as they lie.

#pragma once

#include "swap_ab.cuh"

namespace qg {

template <class ScalesA, class B, class Mma, int Groups, int Stages, bool Promotes>
struct W8A8Mainloop {
  using A = ScalesA;
  using Sum = typename Mma::Sum;
  static constexpr u32 rows = Mma::width, columns = 64 * Groups, depth = 128, a_bits = 8, b_bits = 8;
  using StepScales = qg::StepScales<A, B, rows, columns>;
  static constexpr u32 scalers = StepScales::warps;
  using Pipeline = qg::Pipeline<Stages, (rows + columns) * depth, 0, StepScales::bytes>;

  A a;
  B b;

  static constexpr bool may_overflow = false;
  static QG_FN void prepare() {}
  template <class TileScheduler> QG_FN void stage(const Pipeline& pipeline, const TileScheduler& scheduler) const { StepScales::stage(pipeline, scheduler, a, b); }
  QG_FN float spanning(u32 matrix, u32 column) const { return B::spans ? b.of(matrix).at(column, 0) : 1.0f; }

  static QG_FN void multiply(float (&totals)[rows / 2], Pipeline& pipeline, u32 steps) {
    const u32 first_column = __shfl_sync(~0u, threadIdx.x / 128 * 64, 0);
    Sum sums[rows / 2] = {};
    QG_ROLLED for (; steps; --steps, pipeline.advance()) {
      pipeline.full().wait(pipeline.parity);
      start_step<Mma>(sums, pipeline, rows + first_column, 0, !Promotes);
      hopper::await_products(), hopper::pin(sums);
      const auto& scales = *reinterpret_cast<const StepScales*>(pipeline.scales());
      QG_UNROLL for (u32 i = 0; i < rows / 2 * Promotes; ++i) {
        const float of_b = is_by_row<B> ? scales.of_b()[threadIdx.x / 32 * 16 + i / 2 % 2 * 8 + threadIdx.x % 32 / 4] : 1.0f;
        totals[i] = __fmaf_rn(float(sums[i]), scales.at(i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, first_column) * of_b, totals[i]);
      }
      pipeline.empty().arrive();
    }
    QG_UNROLL for (u32 i = 0; i < rows / 2 * !Promotes; ++i) totals[i] = float(sums[i]);
  }
};

}  // namespace qg
