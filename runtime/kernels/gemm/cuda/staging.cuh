// Bringing each step's scales into the pipeline of stages, beside its operands.

#pragma once

#include "pipeline.cuh"

namespace qg {

// The first warps of the last warpgroup run this. To wait for memory less often, they fetch the scales of `Batch`
// steps at once, which need not be of one tile. A thread serves one step, in its `slot` among those that do.
// What it can `locate` from the tile alone, it keeps.
template <u32 Batch, class Pipeline, class TileScheduler, class Locate, class Fetch, class Put>
QG_FN void stage_scales(Pipeline pipeline, const TileScheduler& scheduler, Locate locate, Fetch fetch, Put put) {
  const u32 total = scheduler.count * scheduler.steps, own = threadIdx.x % Batch, slot = threadIdx.x % 128 / Batch;
  decltype(locate(Work{}, slot)) located;
  QG_ROLLED for (u32 first = 0, number = ~0u, step = own + scheduler.steps; first < total; first += Batch, step += Batch) {
    if (step >= scheduler.steps) {
      QG_ROLLED for (; step >= scheduler.steps; step -= scheduler.steps) ++number;
      located = locate(scheduler.at(::min(number, scheduler.count - 1)), slot);
    }
    const auto fetched = fetch(located, scheduler.start + step * TileScheduler::depth, slot);
    QG_ROLLED for (u32 i = 0; i < ::min(Batch, total - first); ++i, pipeline.advance()) {
      pipeline.empty().wait(pipeline.parity ^ 1);
      if (i == own) put(pipeline.scales(), fetched, slot);
      pipeline.full().arrive();
    }
  }
}

// An operand b whose scales along K differ from row to row.
template <class Scales> struct ByRow : Scales {
  QG_FN ByRow(const Argument* arrays, const Sizes<Scales::count>& sizes) : Scales{arrays, sizes} {}
};

template <class B> constexpr bool is_by_row = false;
template <class Scales> constexpr bool is_by_row<ByRow<Scales>> = true;

// The scales of one step of 8-bit codes: that of each of a's rows, times that of each chunk of b's.
// Where b's are by row, they follow on their own.
template <class A, class B, u32 Rows, u32 Columns, u32 Warps = 3>
struct StepScales {
  static constexpr bool by_chunk = B::by_step && !is_by_row<B>;
  static constexpr u32 chunk = by_chunk && Columns == 192 ? 64 : Columns, chunks = Columns / chunk, own = is_by_row<B> ? Columns : 0;
  static constexpr u32 bytes = A::by_step || B::by_step ? 4 * (Rows * chunks + own) : 0, warps = bytes ? Warps : 0;
  static constexpr u32 batch = Rows * chunks + own > 128 || Warps < 3 ? 4 : 8, apart = 32 * Warps / batch, count = (Rows + apart - 1) / apart;

  alignas(16) float products[chunks][Rows];

  QG_FN float at(u32 row, u32 column) const { return bytes ? products[column / chunk][row] : 1.0f; }
  QG_FN const float* of_b() const { return reinterpret_cast<const float*>(this + 1); }

  template <class Pipeline, class TileScheduler>
  static QG_FN void stage(const Pipeline& pipeline, const TileScheduler& scheduler, const A& a, const B& b) {
    struct Located { u32 matrix, first_column, rows[count]; };
    constexpr u32 more = (own + apart - 1) / apart;
    struct Fetched { float of_a[count], of_b[chunks + more]; };
    const auto locate = [&](const Work& work, u32 slot) {
      Located located{work.matrix, work.first_column};
      QG_UNROLL for (u32 i = 0; i < count; ++i) located.rows[i] = scheduler.result.template source<TileScheduler::is_grouped>(work.nearest_row(slot + i * apart));
      return located;
    };
    const auto fetch = [&](const Located& located, u32 k, u32 slot) {
      Fetched fetched;
      QG_UNROLL for (u32 i = 0; i < chunks; ++i) fetched.of_b[i] = by_chunk ? b.of(located.matrix).at(located.first_column + i * chunk, k) : 1.0f;
      QG_UNROLL for (int i = 0; i < int(more); ++i) fetched.of_b[chunks + i] = b.of(located.matrix).at(located.first_column + slot + i * apart, k);
      QG_UNROLL for (u32 i = 0; i < count; ++i) fetched.of_a[i] = A::by_step ? a.at(located.rows[i], k) : 1.0f;
      return fetched;
    };
    const auto put = [](u8* place, const Fetched& fetched, u32 slot) {
      QG_UNROLL for (u32 i = 0; i < count * chunks; ++i) {
        const u32 row = slot + i / chunks * apart;
        if ((i / chunks + 1) * apart > Rows && row >= Rows) continue;
        reinterpret_cast<StepScales*>(place)->products[i % chunks][row] = fetched.of_a[i / chunks] * fetched.of_b[i % chunks];
      }
      QG_UNROLL for (int i = 0; i < int(more); ++i) {
        if (slot + i * apart < own) reinterpret_cast<float*>(place + sizeof(StepScales))[slot + i * apart] = fetched.of_b[chunks + i];
      }
    };
    if constexpr (bytes > 0) stage_scales<batch>(pipeline, scheduler, locate, fetch, put);
  }
};

}  // namespace qg
