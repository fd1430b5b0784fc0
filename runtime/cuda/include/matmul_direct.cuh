// The matmul skeleton for 8-bit codes on sm90.
//
// Two blocks make a cluster. They take the same rows of a, which each loads half of for both, and their own rows
// of b. In a block, one thread keeps a ring of stages full, and two warpgroups multiply and scale them.

namespace qg {

// Each warpgroup has `Waves` times 64 rows. Where b has scales by step, a tile lies within one block of them.
template <class A, class B, class Product, class Format, class Bias, int Waves, int Stages, bool Promotes>
struct DirectMatmul {
  using Sum = typename Product::Sum;
  static constexpr u32 depth = 128, rows = 128 * Waves, columns = Product::width, held = columns / 2;
  static constexpr u32 a_bytes = rows * depth, stage_bytes = a_bytes + columns * depth, staged_bytes = 16 * 2 * columns;
  using Ring = qg::Ring<Stages, stage_bytes, 8 * staged_bytes>;

  const hopper::TensorMap &a_map, &b_map;
  A a;
  B b;
  const Result& result;
  const ProductSizes& sizes;

  template <class Work>
  QG_FN void for_each_tile(Work work) const {
    for (u32 i = blockIdx.x / 2; i < sizes.tiles_down * sizes.tiles_across; i += gridDim.x / 2) {
      const auto [down, across] = sizes.tile(i);
      work(down * rows, (2 * across + blockIdx.x % 2) * columns);
    }
  }

  QG_FN void load(Ring ring) const {
    const u32 half = blockIdx.x % 2;
    for_each_tile([&](u32 first_row, u32 first_column) {
      for (u32 k = 0; k < sizes.k; k += depth, ring.advance()) {
        ring.empty().wait(ring.parity ^ 1);
        ring.full().arrive_expecting(stage_bytes);
        hopper::copy_to_both(a_map, k, first_row + half * (rows / 2), ring.data() + half * (a_bytes / 2), ring.full());
        hopper::copy(b_map, k, first_column, ring.data() + a_bytes, ring.full());
      }
    });
  }

  static QG_FN void start_step(Sum (&sums)[held], const Ring& ring, u32 first_row, bool accumulate) {
    const u64 left = hopper::descriptor(ring.data() + first_row * depth), right = hopper::descriptor(ring.data() + a_bytes);
    QG_UNROLL for (int i = 0; i < 4; ++i) Product::run(sums, {left + 2 * i}, right + 2 * i, accumulate || i > 0);
  }

  static QG_FN void release(const Ring& ring) {
    if (threadIdx.x % 32 < 2) ring.empty().arrive_in(threadIdx.x % 32);
  }

  QG_FN void multiply(Ring ring, u8* staged) const {
    const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0), group_row = warp / 4 * 64 * Waves;
    for_each_tile([&](u32 first_row, u32 first_column) {
      const u32 warp_row = first_row + group_row + warp % 4 * 16, own_row = warp_row + threadIdx.x % 32 / 4;
      if constexpr (Promotes) {
        float totals[Waves][held] = {};
        Sum sums[held];
        float shared, own[2 * Waves];
        const auto load_scales = [&](u32 k) {
          shared = B::by_step ? b.at(first_column, k) : 1.0f;
          QG_UNROLL for (int i = 0; i < 2 * Waves; ++i) own[i] = A::by_step ? a.at(own_row + i / 2 * 64 + i % 2 * 8, k) : 1.0f;
        };
        load_scales(0);
        for (u32 k = 0; k < sizes.k; k += depth, ring.advance()) {
          float scales[2 * Waves];
          QG_UNROLL for (int i = 0; i < 2 * Waves; ++i) scales[i] = own[i] * shared;
          ring.full().wait(ring.parity);
          QG_UNROLL for (int wave = 0; wave < Waves; ++wave) {
            hopper::pin(sums), hopper::begin_products();
            start_step(sums, ring, group_row + 64 * wave, false);
            hopper::commit_products();
            if (wave == 0) load_scales(k + depth);  // while the tensor cores work
            hopper::await_products(), hopper::pin(sums);
            if (wave == Waves - 1) release(ring);
            QG_UNROLL for (int i = 0; i < held; ++i) totals[wave][i] = __fmaf_rn(float(sums[i]), scales[2 * wave + i / 2 % 2], totals[wave][i]);
          }
        }
        finish(totals, warp_row, first_column, staged);
      } else {
        Sum totals[Waves][held];
        for (u32 k = 0; k < sizes.k; k += depth, ring.advance()) {
          ring.full().wait(ring.parity);
          QG_UNROLL for (int wave = 0; wave < Waves; ++wave) hopper::pin(totals[wave]);
          hopper::begin_products();
          QG_UNROLL for (int wave = 0; wave < Waves; ++wave) start_step(totals[wave], ring, group_row + 64 * wave, k > 0);
          hopper::commit_products(), hopper::await_products();
          QG_UNROLL for (int wave = 0; wave < Waves; ++wave) hopper::pin(totals[wave]);
          release(ring);
        }
        finish(totals, warp_row, first_column, staged);
      }
    });
  }

  // The scales that span K, and the bias. Each lane loads those of a few columns, for all to share.
  template <class Total>
  QG_FN void finish(const Total (&totals)[Waves][held], u32 first_row, u32 first_column, u8* staged) const {
    float own[Waves][2], scales[columns / 32], biases[columns / 32];
    QG_UNROLL for (int i = 0; i < 2 * Waves; ++i) {
      own[i / 2][i % 2] = A::by_step ? 1.0f : a.at(first_row + i / 2 * 64 + i % 2 * 8 + threadIdx.x % 32 / 4, 0);
    }
    QG_UNROLL for (int i = 0; i < columns / 32; ++i) {
      const u32 column = first_column + 32 * i + threadIdx.x % 32;
      scales[i] = B::by_step ? 1.0f : b.at(column, 0), biases[i] = result.template bias_at<Bias>(column, sizes.n);
    }
    QG_UNROLL for (int wave = 0; wave < Waves; ++wave) store(totals[wave], own[wave], scales, biases, first_row + 64 * wave, first_column, staged);
  }

  // A warp's 16 rows pass through shared memory, with their vectors swizzled, so that whole lines are stored.
  template <class Total>
  QG_FN void store(const Total* totals, const float* own, const float* scales, const float* biases, u32 first_row, u32 first_column, u8* staged) const {
    constexpr u32 vectors = columns / 8;
    const u32 lane = threadIdx.x % 32, row = lane / 4;
    QG_UNROLL for (int vector = 0; vector < vectors; ++vector) {
      float scale[2], bias[2];
      QG_UNROLL for (int i = 0; i < 2; ++i) {
        const u32 holder = vector % 4 * 8 + lane % 4 * 2 + i;
        scale[i] = B::by_step ? 1.0f : __shfl_sync(~0u, scales[vector / 4], holder);
        bias[i] = same<Bias, NoBias> ? -0.0f : __shfl_sync(~0u, biases[vector / 4], holder);
      }
      const auto value = [&](int i) { return __fmaf_rn(float(totals[4 * vector + i]) * scale[i % 2], own[i / 2], bias[i % 2]); };
      const u32 pairs[] = {Format::cast_pair(value(0), value(1)), Format::cast_pair(value(2), value(3))};
      QG_UNROLL for (int half = 0; half < 2; ++half) {
        reinterpret_cast<u32*>(staged)[((row + 8 * half) * vectors + (vector ^ row)) * 4 + lane % 4] = pairs[half];
      }
    }
    __syncwarp();
    QG_UNROLL for (int i = 0; i < vectors / 2; ++i) {
      const u32 line = (32 * i + lane) / vectors, vector = lane % vectors, column = first_column + 8 * vector;
      const Unit<16> values = reinterpret_cast<const Unit<16>*>(staged)[line * vectors + (vector ^ line % 8)];
      if (first_row + line < sizes.m && column < sizes.n) {
        *reinterpret_cast<Unit<16>*>(result.out + (first_row + line) * sizes.out_stride + 2 * u64(column)) = values;
      }
    }
    __syncwarp();
  }

  QG_FN void run() const {
    const Ring ring{hopper::shared_address(hopper::shared_memory())};
    ring.initialize(1, 16);  // each multiplying warp of both blocks empties a stage
    hopper::sync_cluster();
    hw::follow_stream();
    if (threadIdx.x >= 256) {
      hopper::give_up_registers<24>();
      if (threadIdx.x == 256) load(ring);
      __syncwarp();
      hopper::sync_cluster();  // the other block still arrives at this one's barriers
    } else {
      hopper::take_registers<240>();
      multiply(ring, hopper::shared_memory() + Stages * stage_bytes + threadIdx.x / 32 * staged_bytes);
      hopper::sync_cluster();
    }
  }
};

}  // namespace qg
