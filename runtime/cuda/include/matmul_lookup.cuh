// The matmul skeleton for 16-bit activations and 4-bit weights of any format on sm90.
//
// The weights are the tensor cores' left operand, which may come from registers. A byte of codes is just the pair
// that one register holds, so a table of 256 pairs decodes it, with no repacking.
//
// Each multiplying warpgroup has 64 rows of b. In the last warpgroup, one thread has TMA fill a ring of stages,
// and three warps add each stage's scales. The blocks of a cluster share out K, and add their sums in order.

namespace qg {

// One of sixteen half words, which come four to a constant.
QG_FN u32 among(u32 i, u64 a, u64 b, u64 c, u64 d) { return u16((i < 8 ? i < 4 ? a : b : i < 12 ? c : d) >> i % 4 * 16); }

// `Codes` has the 16 values in `Format`, the `group` that shares a scale, and the fields of b as three functions:
// a group's `scale` and `offset`, and the `factor` that spans K and is left to the sums.
template <class B, class Codes, class Product, class Format, class Out, class Bias, int Groups, int Depth, int Stages, bool Grouped>
struct LookupMatmul {
  static constexpr u32 rows = Product::width, columns = 64 * Groups, multipliers = 128 * Groups, scalers = 96;
  static constexpr bool is_crowded = Groups == 4 && rows == 128;  // it starts with 96 registers a thread
  static constexpr u32 slice = is_crowded ? 32 : 64, slices = Depth / slice;  // along K, multiplied at once
  static constexpr u32 group = smaller(Codes::group, Depth), per_slice = larger(1, slice / group), per_stage = Depth / group;
  static constexpr u32 entry = Codes::has_offset ? 4 : 2, code_pitch = Depth / 2;
  static constexpr u32 a_bytes = rows * Depth * 2, copied_bytes = a_bytes + columns * code_pitch;
  static constexpr u32 stage_bytes = (copied_bytes + columns * per_stage * entry + 1023) / 1024 * 1024;
  static constexpr u32 table_bytes = 256 * 32 * 4, sum_pitch = columns + 4;
  using Ring = qg::Ring<Stages, stage_bytes, table_bytes>;
  static_assert(rows * sum_pitch * 4 <= Stages * stage_bytes + table_bytes, "the sums take the stages' place");

  const hopper::TensorMap &a_map, &b_map;
  B b;
  const Result& result;
  const ProductSizes& sizes;

  struct Work { u32 first_row, end_row, first_column, split, start, end; };

  // Each lane has a copy in its own bank.
  static QG_FN void fill_table() {
    for (u32 i = threadIdx.x; i < table_bytes / 16; i += multipliers + 128) {
      const u32 pair = Codes::value(i / 8 % 16) | Codes::value(i / 128) << 16;
      reinterpret_cast<Unit<16>*>(hopper::shared_memory() + Stages * stage_bytes)[i] = {{pair, pair, pair, pair}};
    }
  }

  // Where a row's scale for the stage's group `index` lies. Those of one slice are together.
  static QG_FN u8* scale_place(const Ring& ring, u32 row, u32 index) {
    return hopper::shared_memory() + ring.offset() + copied_bytes + ((index / per_slice * columns + row) * per_slice + index % per_slice) * entry;
  }

  QG_FN void load(Ring ring, const Work& work) const {
    QG_ROLLED for (u32 k = work.start; k < work.end; k += Depth, ring.advance()) {
      ring.empty().wait(ring.parity ^ 1);
      ring.full().arrive_expecting(copied_bytes);
      hopper::copy(b_map, k / 2, b.matrix * sizes.n + work.first_column, ring.data() + a_bytes, ring.full());
      QG_UNROLL for (u32 i = 0; i < Depth / 64; ++i) {
        hopper::copy(a_map, 2 * k + 128 * i, work.first_row, ring.data() + i * rows * 128, ring.full());
      }
    }
  }

  QG_FN void load_scales(Ring ring, const Work& work) const {
    constexpr u32 apart = scalers / per_stage, count = (columns + apart - 1) / apart;
    const u32 first = (threadIdx.x - multipliers) / per_stage, index = (threadIdx.x - multipliers) % per_stage;
    QG_ROLLED for (u32 k = work.start; k < work.end; k += Depth, ring.advance()) {
      u32 entries[count];
      QG_UNROLL for (u32 i = 0; i < count; ++i) {
        const u32 row = work.first_column + first + i * apart, column = k + index * group;
        entries[i] = Format::cast_pair(Codes::scale(b, row, column), -Codes::offset(b, row, column));
      }
      ring.empty().wait(ring.parity ^ 1);
      QG_UNROLL for (u32 i = 0; i < count; ++i) {
        const u32 row = first + i * apart;
        if ((i + 1) * apart <= columns || row < columns) reinterpret_cast<Unit<entry>*>(scale_place(ring, row, index))->at[0] = entries[i];
      }
      __syncwarp();
      if (threadIdx.x % 32 == 0) ring.full().arrive();
    }
  }

  static QG_FN u32 fma(u32 x, u32 y, u32 z) { return Format::is_bf16 ? hw::fma_bf16x2(x, y, z) : hw::fma_f16x2(x, y, z); }

  // This thread's pairs of one slice of a row. Each lane of a quad reads every word, and takes its own byte.
  static QG_FN void decode_slice(u32 (&pairs)[slice / 8], const Ring& ring, u32 row, u32 number) {
    constexpr u32 ones = Format::is_bf16 ? 0x3f803f80 : 0x3c003c00, minus_zeros = 0x80008000;
    const u8* codes = hopper::shared_memory() + ring.offset() + a_bytes + row * code_pitch;
    const u32 swizzle = row * code_pitch / 128 % (code_pitch / 16), lane = threadIdx.x % 32;
    Words<8 * entry * per_slice> entries;
    load_aligned(entries, scale_place(ring, row, number * slice / group));
    QG_UNROLL for (u32 half = 0; half < slice / 32; ++half) {
      const Unit<16> words = reinterpret_cast<const Unit<16>*>(codes)[(slice / 32 * number + half) ^ swizzle];
      QG_UNROLL for (u32 i = 0; i < 4; ++i) {
        const u32 place = __dp4a(words.at[i], 128u << lane % 4 * 8, 4 * lane), byte = (32 * half + 8 * i) / group * entry;
        u32 pair = *reinterpret_cast<const u32*>(hopper::shared_memory() + Stages * stage_bytes + place);
        if constexpr (Codes::has_offset) pair = fma(pair, ones, hopper::twice(entries.at[byte / 4], true));
        pairs[4 * half + i] = fma(pair, hopper::twice(entries.at[byte / 4], byte % 4), minus_zeros);
      }
    }
  }

  static QG_FN u32 own_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }

  static QG_FN void multiply(float (&sums)[rows / 2], Ring ring, const Work& work) {
    QG_ROLLED for (u32 k = work.start; k < work.end; k += Depth, ring.advance()) {
      ring.full().wait(ring.parity);
      QG_UNROLL for (u32 number = 0; number < slices; ++number) {
        u32 upper[slice / 8], lower[slice / 8];
        decode_slice(upper, ring, own_row(), number), decode_slice(lower, ring, own_row() + 8, number);
        hopper::pin(upper), hopper::pin(lower), hopper::pin(sums), hopper::begin_products();
        const u64 right = hopper::descriptor(ring.data() + number * slice / 64 * rows * 128) + number * slice % 64 / 8;
        QG_UNROLL for (u32 i = 0; i < slice / 8; i += 2) Product::run(sums, {0, {upper[i], lower[i], upper[i + 1], lower[i + 1]}}, right + i, true);
        hopper::commit_products(), hopper::await_products(), hopper::pin(sums);
      }
      if (threadIdx.x % 32 == 0) ring.empty().arrive();
    }
  }

  // A thread takes four columns of every eighth row, and the cluster's blocks take turns.
  QG_FN void finish(const float (&sums)[rows / 2], const Work& work, bool present) const {
    float* shared = reinterpret_cast<float*>(hopper::shared_memory());
    QG_UNROLL for (u32 i = 0; i < rows / 2; ++i) shared[(i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2) * sum_pitch + own_row() + i / 2 % 2 * 8] = sums[i];
    const u32 own = threadIdx.x % (columns / 4) * 4, column = work.first_column + own;
    float factors[4], biases[4];
    QG_UNROLL for (u32 i = 0; i < 4; ++i) factors[i] = Codes::factor(b, column + i, 0), biases[i] = result.template bias_at<Bias>(column + i, sizes.n);
    hopper::sync_cluster<true>();
    const u32 height = column < sizes.n ? ::min(work.end_row - work.first_row, rows) : 0;
    for (u32 row = threadIdx.x / (columns / 4) + 8 * work.split; row < height; row += 8 * sizes.splits) {
      float totals[4] = {};
      for (u32 block = 0; block < sizes.splits; ++block) {
        const Unit<16> part = hopper::load_from(block, shared + row * sum_pitch + own);
        QG_UNROLL for (u32 i = 0; i < 4; ++i) totals[i] += from_bits(part.at[i]);
      }
      QG_UNROLL for (u32 i = 0; i < 4; ++i) totals[i] = __fmaf_rn(totals[i], factors[i], biases[i]);
      u32 target = work.first_row + row;
      if constexpr (Grouped) {
        const float factor = result.factors ? result.factors[target] : 1.0f;
        QG_UNROLL for (u32 i = 0; i < 4; ++i) totals[i] = present ? totals[i] * factor : 0.0f;
        if (result.targets) target = result.targets[target];
      }
      u8* place = result.out + target * sizes.out_stride + 2 * u64(column);
      *reinterpret_cast<Unit<8>*>(place) = {{Out::cast_pair(totals[0], totals[1]), Out::cast_pair(totals[2], totals[3])}};
    }
  }

  QG_FN void run() {
    const auto [down, across] = sizes.tile(blockIdx.x / sizes.splits);
    const u32 split = blockIdx.x % sizes.splits, steps = (sizes.k + Depth - 1) / Depth;
    Work work{down * rows, sizes.m, across * columns, split, steps * split / sizes.splits * Depth, steps * (split + 1) / sizes.splits * Depth};
    const Ring ring{hopper::shared_address(hopper::shared_memory())};
    const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    bool present = true;
    if constexpr (Grouped) {
      hw::follow_stream();
      const Block block = result.blocks[down];
      if (block.first_row == block.end) return;
      present = block.group >= 0, b.matrix = present ? block.group : 0;
      work.first_row = block.first_row, work.end_row = block.end, work.end *= present;
    } else if (threadIdx.x == multipliers + scalers) {
      QG_ROLLED for (u32 k = work.start; k < ::min(work.end, work.start + 1024); k += Depth) hopper::prefetch(b_map, k / 2, work.first_column);
    }
    ring.initialize(1 + scalers / 32, multipliers / 32);
    fill_table();
    __syncthreads();
    if constexpr (!Grouped) hw::follow_stream();
    if (warp < multipliers / 32) {
      if constexpr (is_crowded) hopper::take_registers<104>();
      float sums[rows / 2] = {};
      multiply(sums, ring, work);
      hopper::sync_first<multipliers>();  // all have done with the stages
      finish(sums, work, present);
      hopper::sync_cluster();  // the other blocks still read this one's sums
    } else {
      if constexpr (is_crowded) hopper::give_up_registers<64>();
      if (warp < (multipliers + scalers) / 32) load_scales(ring, work);
      else if (threadIdx.x % 32 == 0) load(ring, work);
      __syncwarp();
      hopper::sync_cluster(), hopper::sync_cluster();
    }
  }
};

}  // namespace qg
