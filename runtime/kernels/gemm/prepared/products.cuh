// Multiplying a slice of decoded weights by a stage's rows of a, through mma.sync or wgmma.

#pragma once

#include "kernels/common/cuda/hopper.cuh"

namespace qg {

template <class Mma, int Rows>
struct WarpProducts {
  using Sum = typename Mma::Sum;
  static constexpr bool is_async = false;

  u32 places[2];  // of this lane's row in a box, for each half of its width

  QG_FN WarpProducts() {
    const u32 lane = threadIdx.x % 32, row = lane % smaller(8, Rows);
    QG_UNROLL for (u32 i = 0; i < 2; ++i) places[i] = ampere::kept(128 * row + 16 * ((4 * i + lane / 8) ^ row));
  }

  // The slice starts at `vector` in the box at `offset`.
  template <int Tiles, int Held, int Steps>
  QG_FN void start(Sum (&sums)[Tiles][Held], u32 (&left)[Tiles][Steps][4], u32 start, u32 offset, u32 vector, bool accumulate) const {
    QG_UNROLL for (int i = 0; i < Tiles * Held * !accumulate; ++i) sums[i / Held][i % Held] = 0;
    QG_UNROLL for (int step = 0; step < Steps; step += 2) {
      QG_UNROLL for (int top = 0; top < 2 * Held; top += 8) {
        u32 right[4];
        ampere::load_matrices(right, ampere::shared_pointer(start + offset) + places[vector / 4 + step / 2] + 128 * top);
        QG_UNROLL for (int i = 0; i < 2 * Tiles; ++i) Mma::run(sums[i % Tiles] + top / 2, left[i % Tiles][step + i / Tiles], right[i / Tiles * 2], right[i / Tiles * 2 + 1]);
      }
    }
  }

  template <int Pending> static QG_FN void await() {}
  template <class Sums> static QG_FN void pin(Sums&) {}
};

template <class Mma, int Rows>
struct WarpgroupProducts {
  using Sum = typename Mma::Sum;
  static constexpr bool is_async = true;

  QG_FN WarpgroupProducts() {}

  template <int Tiles, int Held, int Steps>
  QG_FN void start(Sum (&sums)[Tiles][Held], u32 (&left)[Tiles][Steps][4], u32 start, u32 offset, u32 vector, bool accumulate) const {
    QG_UNROLL for (auto& own : left) pin(own);
    hopper::begin_products();
    QG_UNROLL for (int i = 0; i < Tiles * Steps; ++i) {
      const auto& own = left[i % Tiles][i / Tiles];
      Mma::run(sums[i % Tiles], {0, {own[0], own[1], own[2], own[3]}}, hopper::descriptor(start, offset / 16 + vector + i / Tiles * 2), accumulate || i >= Tiles);
    }
    hopper::commit_products();
  }

  template <int Pending> static QG_FN void await() { hopper::await_products<Pending>(); }
  template <class Sums> static QG_FN void pin(Sums& sums) { QG_UNROLL for (auto& own : sums) hopper::pin(own); }
};

}  // namespace qg
