// The matmul skeleton for many rows of 8-bit codes on sm90.
//
// Two blocks make a cluster. They take the same rows of a, which each loads half of for both, and their own rows
// of b. A block's last warpgroup keeps a ring of stages full, and the other `Groups` multiply and scale them.

namespace qg {

template <bool Promotes, class Sum> struct Totals { using Number = float; };
template <class Sum> struct Totals<false, Sum> { using Number = Sum; };

// In each of `Waves`, a warpgroup takes 64 rows, unless the tile ends before them.
// Where it `Gathers` the rows of a, which TMA cannot, each block loads them all.
template <class A, class B, class Product, class Out, class Bias, int Groups, int Waves, int Stages, bool Promotes, bool Grouped, bool Gathers>
struct DirectMatmul {
  using Sum = typename Product::Sum;
  using Total = typename Totals<Promotes, Sum>::Number;
  static constexpr u32 depth = 128, wave_rows = 64 * Groups, rows = wave_rows * Waves, columns = Product::width, held = columns / 2;
  static constexpr u32 warps = 4 * Groups, a_bytes = rows * depth, b_bytes = columns * depth, staged_bytes = 16 * 128;
  static constexpr u32 scalers = Gathers ? 2 : 3;  // of the last four warps
  using StepScales = qg::StepScales<A, B, rows, columns, scalers>;
  using Ring = qg::Ring<Stages, a_bytes + b_bytes, warps * staged_bytes, StepScales::bytes>;
  using Walk = qg::Walk<rows, columns, depth, 2, Grouped>;

  const hopper::TensorMap &a_map, &b_map;
  A a;
  B b;
  const Result& result;
  const ProductSizes& sizes;

  QG_FN void load(Ring ring, const Walk& walk) const {
    const u32 half = blockIdx.x % 2;
    QG_ROLLED for (u32 number = 0; number < walk.count; ++number) {
      const Work work = walk.at(number);
      const u32 halves = work.height > rows / 2 ? 2 : 1;
      QG_ROLLED for (u32 k = 0; k < sizes.k; k += depth, ring.advance()) {
        ring.empty().wait(ring.parity ^ 1);
        ring.full().arrive_expecting(halves * (a_bytes / 2) + b_bytes);
        if (half < halves) hopper::copy_to_both(a_map, k, work.first_row + half * (rows / 2), ring.data() + half * (a_bytes / 2), ring.full());
        walk.copy_weights(b_map, k, work, ring.data() + a_bytes, ring.full());
      }
    }
  }

  // Two whole warps run this instead. They take turns at 32 rows, and copy four at a time.
  QG_FN void gather(Ring ring, const Walk& walk, u32 turn) const {
    const u32 lane = threadIdx.x % 32;
    QG_ROLLED for (u32 number = 0; number < walk.count; ++number) {
      const Work work = walk.at(number);
      u32 offsets[rows / 64];
      QG_UNROLL for (u32 i = 0; i < rows / 64; ++i) offsets[i] = result.sources[work.nearest_row(64 * i + 32 * turn + lane)] * sizes.a_pitch;
      QG_ROLLED for (u32 k = 0; k < sizes.k; k += depth, ring.advance()) {
        ring.empty().wait(ring.parity ^ 1);
        if (turn && hopper::is_elected()) ring.full().arrive_expecting(b_bytes), walk.copy_weights(b_map, k, work, ring.data() + a_bytes, ring.full());
        const u32 byte = ::min(k + lane % 8 * 16, sizes.k - 16);
        QG_UNROLL for (u32 slab = 0; slab < rows / 64; ++slab) {
          if (64 * slab + 32 * turn >= work.height) break;
          u32 from[8];
          QG_UNROLL for (u32 i = 0; i < 8; ++i) from[i] = __shfl_sync(~0u, offsets[slab], 4 * i + lane / 8) + byte;
          QG_UNROLL for (u32 i = 0; i < 8; ++i) {
            const u32 row = i % 2 * 4 + lane / 8, to = ring.data() + (32 * turn + row) * depth + (lane % 8 ^ row) * 16;
            hopper::copy_vector(a.operands[0].pointer + from[i], to + (64 * slab + i / 2 * 8) * depth, k + lane % 8 * 16 < sizes.k);
          }
        }
        ring.full().arrive_after_vectors();
      }
    }
  }

  static QG_FN void release(const Ring& ring) {
    ring.empty().arrive();
    if (threadIdx.x % 32 == 0) ring.empty().arrive_in(blockIdx.x % 2 ^ 1);
  }

  // The tensor cores idle unless one warpgroup's work between two products is shorter than the other's product.
  template <u32 Live>
  static QG_FN void multiply(Total (&totals)[Waves][held], Ring& ring, u32 steps, u32 warp) {
    constexpr bool early = Promotes && !Gathers && Groups == 2 && rows * columns > 128 * 128;  // waits for the next stage meanwhile
    if (early && Live) ring.full().wait(ring.parity);
    QG_ROLLED for (; steps; --steps) {
      const Ring now = ring;
      ring.advance();
      if (!early || !Live) now.full().wait(now.parity);
      if (Live == 0) release(now);
      else if (Gathers) hopper::fence_vectors();
      QG_UNROLL for (int wave = 0; wave < int(Live); ++wave) {
        const u32 left = wave * wave_rows + warp / 4 * 64;
        if constexpr (Promotes) {
          Sum sums[held];
          float scales[columns / 64][2];
          start_step<Product>(sums, now, left, rows, false);
          QG_UNROLL for (u32 i = 0; i < columns / 32; ++i) {
            const u32 row = wave * wave_rows + warp * 16 + i % 2 * 8 + threadIdx.x % 32 / 4;
            scales[i / 2][i % 2] = reinterpret_cast<const StepScales*>(now.scales())->at(row, i / 2 * 64);
          }
          if (early && wave + 1 == Live && steps > 1) ring.full().wait(ring.parity);
          hopper::await_products(), hopper::pin(sums);
          if (wave + 1 == Live) release(now);
          QG_UNROLL for (u32 i = 0; i < held; ++i) totals[wave][i] = __fmaf_rn(float(sums[i]), scales[i / 32][i / 2 % 2], totals[wave][i]);
        } else {
          start_step<Product>(totals[wave], now, left, rows, true);
          if (wave + 1 < Live) continue;
          hopper::await_products();
          QG_UNROLL for (int i = 0; i <= wave; ++i) hopper::pin(totals[i]);
          release(now);
        }
      }
    }
  }

  // What is left for a tile's end. Each lane loads that of one row and a few columns, for all to share.
  struct Edges { Line line; float scales[columns / 32], biases[columns / 32]; };

  QG_FN Edges edges_of(const Work& work, u32 warp) const {
    const u32 lane = threadIdx.x % 32;
    Edges edges{result.line<Grouped>(a, work.nearest_row(lane / 16 * wave_rows + warp * 16 + lane % 16))};
    QG_UNROLL for (u32 i = 0; i < columns / 32; ++i) {
      const u32 column = work.first_column + 32 * i + lane;
      edges.scales[i] = B::spans ? b.of(work.matrix).at(column, 0) : 1.0f, edges.biases[i] = result.template bias_at<Bias>(column, sizes.n);
    }
    return edges;
  }

  // A warp's 16 rows pass through shared memory 64 columns at a time, swizzled, so that whole lines are stored.
  QG_FN void store(const Total (&totals)[held], const Edges& edges, const Work& work, u32 warp, u32 wave) const {
    const u32 lane = threadIdx.x % 32, top = wave * wave_rows + warp * 16;
    Unit<16>* staged = reinterpret_cast<Unit<16>*>(Ring::spare() + warp * staged_bytes);
    float own[2];
    u32 targets[4];
    QG_UNROLL for (u32 i = 0; i < 2; ++i) own[i] = A::spans || Grouped ? __shfl_sync(~0u, edges.line.scale, 16 * wave + 8 * i + lane / 4) : 1.0f;
    QG_UNROLL for (u32 i = 0; i < 4; ++i) {
      targets[i] = Grouped ? __shfl_sync(~0u, edges.line.target, 16 * wave + 4 * i + lane / 8) : work.first_row + top + 4 * i + lane / 8;
    }
    QG_UNROLL for (u32 chunk = 0; chunk < columns / 64; ++chunk) {
      QG_UNROLL for (u32 part = 0; part < 4; ++part) {
        u32 pairs[4];
        QG_UNROLL for (u32 side = 0; side < 2; ++side) {
          const u32 vector = 8 * chunk + 2 * part + side;
          float scale[2], bias[2];
          QG_UNROLL for (u32 i = 0; i < 2; ++i) {
            const u32 holder = vector % 4 * 8 + lane % 4 * 2 + i;
            scale[i] = B::spans ? __shfl_sync(~0u, edges.scales[vector / 4], holder) : 1.0f;
            bias[i] = same<Bias, NoBias> ? -0.0f : __shfl_sync(~0u, edges.biases[vector / 4], holder);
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

  QG_FN void consume(Ring ring, const Walk& walk, u32 warp) const {
    walk.template clear_the_rest<warps>();
    QG_ROLLED for (u32 number = 0; number < walk.count; ++number) {
      const Work work = walk.at(number);
      const u32 waves = __shfl_sync(~0u, (work.height + wave_rows - 1 - warp / 4 * 64) / wave_rows, 0);
      const Edges edges = edges_of(work, warp);
      Total totals[Waves][held] = {};
      if (waves == Waves) multiply<Waves>(totals, ring, walk.steps, warp);
      else if (Waves > 1 && waves) multiply<1>(totals, ring, walk.steps, warp);
      else multiply<0>(totals, ring, walk.steps, warp);
      QG_UNROLL for (u32 wave = 0; wave < Waves; ++wave) {
        if (wave < waves) store(totals[wave], edges, work, warp, wave);
      }
    }
  }

  QG_FN void run() const {
    const Ring ring;
    const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (threadIdx.x == 32) hopper::prefetch(a_map), hopper::prefetch(b_map);
    ring.initialize(32 * StepScales::warps + 64 * Gathers, 33 * warps);  // each multiplying warp of the other block too
    hopper::sync_cluster();
    hw::follow_stream();
    if (warp >= warps) {
      hopper::give_up_registers<56>();
      const Walk walk(sizes, result);
      if (warp < warps + scalers) StepScales::stage(ring, walk, a, b);
      else if (Gathers) gather(ring, walk, warp % 2);
      else if (hopper::is_elected()) load(ring, walk);
      __syncwarp();
      hopper::sync_cluster();  // the other block still arrives at this one's barriers
    } else {
      hopper::take_registers<Groups == 2 ? 224 : 152>();
      consume(ring, Walk(sizes, result), warp);
      hopper::sync_cluster();
    }
  }
};

}  // namespace qg
