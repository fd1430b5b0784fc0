// The matmul skeleton for 8-bit codes on sm90.
//
// Two blocks make a cluster. They take the same rows of a, which each loads half of for both, and 128 rows
// of b each. In a block, one thread keeps a ring of stages full, and two warpgroups multiply and scale them.

namespace qg {

// One operand's scales: what its scheme decodes a code of one to. `Plan` has tiles of one element.
template <class Plan, bool ByStep>
struct Scales {
  static constexpr bool by_step = ByStep;  // else one spans K

  struct Arguments { const Argument* operands; const Sizes<Plan::operands>& sizes; };

  static QG_FN float at(const Arguments& arguments, u32 row, u32 column) {
    Tile<Plan> tile(arguments.operands, arguments.sizes, 0);
    tile.row[0] = row, tile.column[0] = column;
    return Plan::Source::decode_one(tile)(0);
  }
};

struct NoBias {};

struct Result {
  u8* out;
  const u8* bias;
};

struct ProductSizes {
  u64 out_stride;  // in bytes
  u32 m, n, k, tiles_down, tiles_across;
};

// Each warpgroup has `Waves` times 64 rows. Where b has scales by step, a tile lies within one block of them.
template <class A, class B, class Product, class Format, class Bias, int Waves, int Stages, bool Promotes>
struct Matmul {
  using Sum = typename Product::Sum;
  using Barrier = hopper::Barrier;
  static constexpr u32 depth = 128, rows = 128 * Waves, columns = 128, band = 8;
  static constexpr u32 a_bytes = rows * depth, stage_bytes = a_bytes + columns * depth, staged_bytes = 16 * 2 * columns;

  const hopper::TensorMap &a_map, &b_map;
  typename A::Arguments a;
  typename B::Arguments b;
  const Result& result;
  const ProductSizes& sizes;

  struct Ring {
    u32 start, stage = 0, parity = 0;

    QG_FN u32 data() const { return start + stage * stage_bytes; }
    QG_FN Barrier full() const { return {start + Stages * stage_bytes + 8 * staged_bytes + 16 * stage}; }
    QG_FN Barrier empty() const { return {full().address + 8}; }
    QG_FN void advance() { if (++stage == Stages) stage = 0, parity ^= 1; }
  };

  // Tiles go down bands, so that those in flight share operands in the L2 cache.
  template <class Work>
  QG_FN void for_each_tile(Work work) const {
    for (u32 i = blockIdx.x / 2; i < sizes.tiles_down * sizes.tiles_across; i += gridDim.x / 2) {
      const u32 top = i / (band * sizes.tiles_across) * band, within = i % (band * sizes.tiles_across);
      const u32 height = ::min(sizes.tiles_down - top, band);
      work((top + within % height) * rows, (within / height * 2 + blockIdx.x % 2) * columns);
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

  static QG_FN void start_step(Sum (&sums)[64], const Ring& ring, u32 first_row, bool accumulate) {
    const u64 left = hopper::descriptor(ring.data() + first_row * depth), right = hopper::descriptor(ring.data() + a_bytes);
    QG_UNROLL for (int i = 0; i < 4; ++i) Product::run(sums, left + 2 * i, right + 2 * i, accumulate || i > 0);
  }

  static QG_FN void release(const Ring& ring) {
    if (threadIdx.x % 32 < 2) ring.empty().arrive_in(threadIdx.x % 32);
  }

  QG_FN void multiply(Ring ring, u8* staged) const {
    const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0), group_row = warp / 4 * 64 * Waves;
    for_each_tile([&](u32 first_row, u32 first_column) {
      const u32 warp_row = first_row + group_row + warp % 4 * 16, own_row = warp_row + threadIdx.x % 32 / 4;
      if constexpr (Promotes) {
        float totals[Waves][64] = {};
        Sum sums[64];
        float shared, own[2 * Waves];
        const auto load_scales = [&](u32 k) {
          shared = B::by_step ? B::at(b, first_column, k) : 1.0f;
          QG_UNROLL for (int i = 0; i < 2 * Waves; ++i) own[i] = A::by_step ? A::at(a, own_row + i / 2 * 64 + i % 2 * 8, k) : 1.0f;
        };
        load_scales(0);
        for (u32 k = 0; k < sizes.k; k += depth, ring.advance()) {
          ring.full().wait(ring.parity);
          QG_UNROLL for (int wave = 0; wave < Waves; ++wave) {
            hopper::pin(sums), hopper::begin_products();
            start_step(sums, ring, group_row + 64 * wave, false);
            hopper::commit_products();
            const float scales[] = {own[2 * wave] * shared, own[2 * wave + 1] * shared};
            if (wave == Waves - 1) load_scales(k + depth);  // while the tensor cores work
            hopper::await_products(), hopper::pin(sums);
            if (wave == Waves - 1) release(ring);
            QG_UNROLL for (int i = 0; i < 64; ++i) totals[wave][i] = __fmaf_rn(float(sums[i]), scales[i / 2 % 2], totals[wave][i]);
          }
        }
        finish(totals, warp_row, first_column, staged);
      } else {
        Sum totals[Waves][64];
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

  QG_FN float bias_at(u32 column) const {
    if constexpr (same<Bias, NoBias>) return -0.0f;
    else return column < sizes.n ? Bias::decode(reinterpret_cast<const Unit<Bias::bits / 8>*>(result.bias)[column].at[0]) : 0.0f;
  }

  // The scales that span K, and the bias. Each lane loads those of four columns, for all to share.
  template <class Total>
  QG_FN void finish(const Total (&totals)[Waves][64], u32 first_row, u32 first_column, u8* staged) const {
    float own[Waves][2], scales[4], biases[4];
    QG_UNROLL for (int i = 0; i < 2 * Waves; ++i) {
      own[i / 2][i % 2] = A::by_step ? 1.0f : A::at(a, first_row + i / 2 * 64 + i % 2 * 8 + threadIdx.x % 32 / 4, 0);
    }
    QG_UNROLL for (int i = 0; i < 4; ++i) {
      const u32 column = first_column + 32 * i + threadIdx.x % 32;
      scales[i] = B::by_step ? 1.0f : B::at(b, column, 0), biases[i] = bias_at(column);
    }
    QG_UNROLL for (int wave = 0; wave < Waves; ++wave) store(totals[wave], own[wave], scales, biases, first_row + 64 * wave, first_column, staged);
  }

  // A warp's 16 rows pass through shared memory, with their vectors swizzled, so that whole lines are stored.
  template <class Total>
  QG_FN void store(const Total* totals, const float* own, const float* scales, const float* biases, u32 first_row, u32 first_column, u8* staged) const {
    const u32 lane = threadIdx.x % 32, row = lane / 4;
    QG_UNROLL for (int vector = 0; vector < 16; ++vector) {
      float scale[2], bias[2];
      QG_UNROLL for (int i = 0; i < 2; ++i) {
        const u32 holder = vector % 4 * 8 + lane % 4 * 2 + i;
        scale[i] = B::by_step ? 1.0f : __shfl_sync(~0u, scales[vector / 4], holder);
        bias[i] = same<Bias, NoBias> ? -0.0f : __shfl_sync(~0u, biases[vector / 4], holder);
      }
      const auto value = [&](int i) { return __fmaf_rn(float(totals[4 * vector + i]) * scale[i % 2], own[i / 2], bias[i % 2]); };
      const u32 pairs[] = {Format::cast_pair(value(0), value(1)), Format::cast_pair(value(2), value(3))};
      QG_UNROLL for (int half = 0; half < 2; ++half) {
        reinterpret_cast<u32*>(staged)[(row + 8 * half) * 64 + (vector ^ row) * 4 + lane % 4] = pairs[half];
      }
    }
    __syncwarp();
    QG_UNROLL for (int pair = 0; pair < 8; ++pair) {
      const u32 line = 2 * pair + lane / 16, vector = lane % 16, column = first_column + 8 * vector;
      const Unit<16> values = reinterpret_cast<const Unit<16>*>(staged)[line * 16 + (vector ^ line % 8)];
      if (first_row + line < sizes.m && column < sizes.n) {
        *reinterpret_cast<Unit<16>*>(result.out + (first_row + line) * sizes.out_stride + 2 * u64(column)) = values;
      }
    }
    __syncwarp();
  }

  QG_FN void run() const {
    extern __shared__ u8 memory[];
    const u32 skipped = -hopper::shared_address(memory) % 1024;
    const Ring ring{hopper::shared_address(memory) + skipped};
    if (threadIdx.x < Stages) {
      const Ring own{ring.start, threadIdx.x};
      own.full().initialize(1), own.empty().initialize(16);  // each multiplying warp of both blocks
    }
    hopper::sync_cluster();
    hw::follow_stream();
    if (threadIdx.x >= 256) {
      hopper::give_up_registers<24>();
      if (threadIdx.x == 256) load(ring);
      __syncwarp();
      hopper::sync_cluster();  // the other block still arrives at this one's barriers
    } else {
      hopper::take_registers<240>();
      multiply(ring, memory + skipped + Stages * stage_bytes + threadIdx.x / 32 * staged_bytes);
      hopper::sync_cluster();
    }
  }
};

}  // namespace qg
