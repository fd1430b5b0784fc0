// SwapAB's main loop for 16-bit activations and 4-bit weights of any format.
//
// The tensor cores' left operand may come from registers. A byte of codes is just the pair that one register
// holds, so a table of 256 pairs decodes it, with no repacking.

#pragma once

#include "swap_ab.cuh"

namespace qg {

// Codes that decode as (value - offset) * scale. Their sixteen values, less a constant offset, come four to a word.
// `Offset` is the field that holds any other, and the `Spanning` fields span K and are left to the sums.
template <class B, int Group, u32 LargestBits, u64 V0, u64 V1, u64 V2, u64 V3, int Offset, int... Spanning>
struct LinearCodes {
  static constexpr int group = Group, spanning = (0 | ... | (1 << Spanning));
  static constexpr bool has_offset = Offset >= 0;

  static QG_FN float largest() { return from_bits(LargestBits); }
  static QG_FN u32 value(u32 i) { return u16((i < 8 ? i < 4 ? V0 : V1 : i < 12 ? V2 : V3) >> i % 4 * 16); }
  static QG_FN float scale(const B& b, u32 row, u32 column) { return b.template at<spanning>(row, column); }
  static QG_FN float factor(const B& b, u32 row, u32 column) { return (1.0f * ... * b.template field<Spanning>(row, column)); }

  static QG_FN float offset(const B& b, u32 row, u32 column) {
    if constexpr (has_offset) return b.template field<Offset>(row, column);
    else return 0.0f;
  }
};

template <class B, class Codes, class Mma, class Format, int Groups, int Depth, int Slice, int Stages>
struct MixedInputMainloop {
  using A = NoScales;
  static constexpr u32 rows = Mma::width, columns = 64 * Groups, depth = Depth, a_bits = 16, b_bits = 4, scalers = 3;
  static constexpr bool is_crowded = Groups == 4 && rows == 128;
  static constexpr u32 slice = Slice, slices = Depth / slice;  // along K, multiplied at once
  static constexpr u32 group = smaller(Codes::group, Depth), per_slice = larger(1, slice / group), per_stage = Depth / group;
  static constexpr u32 entry = Codes::has_offset ? 4 : 2, code_pitch = Depth / 2, a_bytes = rows * Depth * 2, table_bytes = 256 * 32 * 4;
  using Pipeline = qg::Pipeline<Stages, a_bytes + columns * code_pitch, table_bytes, columns * per_stage * entry>;

  A a;
  B b;

  // Each lane has a copy of the table in its own bank.
  static QG_FN void prepare() {
    for (u32 i = threadIdx.x; i < table_bytes / 16; i += 128 * Groups + 128) {
      const u32 pair = Codes::value(i / 8 % 16) | Codes::value(i / 128) << 16;
      reinterpret_cast<Unit<16>*>(Pipeline::spare())[i] = {{pair, pair, pair, pair}};
    }
  }

  // Where a row's scale for the stage's group `index` lies. Those of one slice are together.
  static QG_FN u32 scale_offset(u32 row, u32 index) { return ((index / per_slice * columns + row) * per_slice + index % per_slice) * entry; }

  template <class TileScheduler>
  QG_FN void stage(const Pipeline& pipeline, const TileScheduler& scheduler) const {
    constexpr u32 batch = larger(1, smaller(4, 1024 / (columns * per_stage)));
    constexpr u32 apart = 32 * scalers / batch / per_stage, count = (columns + apart - 1) / apart;
    struct Fetched { u32 entries[count]; };
    const auto fetch = [&](const Work& work, u32 k, u32 slot) {
      Fetched fetched;
      QG_UNROLL for (u32 i = 0; i < count; ++i) {
        const u32 row = work.first_column + slot / per_stage + i * apart, column = k + slot % per_stage * group;
        fetched.entries[i] = Format::cast_pair(Codes::scale(b.of(work.matrix), row, column), -Codes::offset(b.of(work.matrix), row, column));
      }
      // Fine scales allow only short batches, which would each wait for memory.
      QG_UNROLL for (u32 row = 0; row < columns * (per_stage > 2); row += 32 * scalers) {
        const u32 own = row + threadIdx.x % 128;
        if (own < columns) b.of(work.matrix).template prefetch<Codes::spanning>(work.first_column + own, k + 3 * batch * Depth + slot % per_stage * group);
      }
      return fetched;
    };
    const auto put = [](u8* scales, const Fetched& fetched, u32 slot) {
      QG_UNROLL for (u32 i = 0; i < count; ++i) {
        const u32 row = slot / per_stage + i * apart;
        if ((i + 1) * apart <= columns || row < columns) reinterpret_cast<Unit<entry>*>(scales + scale_offset(row, slot % per_stage))->at[0] = fetched.entries[i];
      }
    };
    stage_scales<batch>(pipeline, scheduler, [](const Work& work, u32) { return work; }, fetch, put);
  }

  QG_FN float spanning(u32 matrix, u32 column) const { return Codes::factor(b.of(matrix), column, 0); }

  // fp16 cannot hold every weight. A warp finds whether a row of b has such a one, and multiplies it in fp32.
  static constexpr bool may_overflow = !Format::is_bf16;

  QG_FN float weight(const B& own, u32 row, u32 k) const {
    const auto& strides = own.sizes.strides[0];
    const u32 code = own.arrays[0].pointer[own.matrix * strides.matrix + row * strides.row + k / 2] >> k % 2 * 4 & 15;
    return (Format::decode(Codes::value(code)) - Codes::offset(own, row, k)) * Codes::scale(own, row, k);
  }

  QG_FN bool overflows(const B& own, u32 row, u32 width) const {
    float most = 0;
    QG_ROLLED for (u32 k = threadIdx.x % 32 * group; k < width; k += 32 * group) {
      most = fmaxf(most, fabsf(Codes::scale(own, row, k)) * (Codes::largest() + fabsf(Codes::offset(own, row, k))));
    }
    return hopper::any(most > 65000.0f);
  }

  QG_FN float exact_sum(const B& own, u32 row, const u8* values, u32 width) const {
    float sum = 0;
    QG_ROLLED for (u32 k = threadIdx.x % 32; k < width; k += 32) sum = __fmaf_rn(Format::decode(reinterpret_cast<const u16*>(values)[k]), weight(own, row, k), sum);
    QG_UNROLL for (u32 bit = 1; bit < 32; bit *= 2) sum += __shfl_sync(~0u, sum, threadIdx.x % 32 ^ bit);
    return sum;
  }

  static QG_FN u32 fma(u32 x, u32 y, u32 z) { return Format::is_bf16 ? hw::fma_bf16x2(x, y, z) : hw::fma_f16x2(x, y, z); }

  // Where in the table this thread's pairs of 64 codes lie, for its two rows. It needs one byte of each word.
  // Where the tensor cores have time, they pick those out, which spares each lane reading every word.
  static QG_FN void find_places(u32 (&places)[4][4], const Pipeline& pipeline, u32 first_vector) {
    const u32 lane = threadIdx.x % 32;
    const auto vector = [&](u32 row, u32 index) {
      const u32 swizzle = row * code_pitch / 128 % (code_pitch / 16);
      return reinterpret_cast<const Unit<16>*>(hopper::shared_memory() + pipeline.offset() + a_bytes + row * code_pitch) + ((first_vector + index) ^ swizzle);
    };
    if constexpr (rows <= 32) {
      u32 words[4];
      hopper::load_matrices(words, vector(threadIdx.x / 32 * 16 + lane % 16, lane / 16));
      QG_UNROLL for (u32 i = 0; i < 4; ++i) {
        const u32 picks = lane % 4 == i % 2 * 2 + lane / 4 % 2 ? 128u << lane / 8 * 8 : 0;
        QG_UNROLL for (u32 j = 0; j < 4; ++j) places[i][j] = 4 * (lane ^ j);  // four that differ are kept, not made anew
        hopper::multiply_bytes(places[i], words[i / 2 * 2], words[i / 2 * 2 + 1], picks);
      }
    } else {
      QG_UNROLL for (u32 i = 0; i < 4; ++i) {
        const Unit<16> words = *vector(own_column() + i % 2 * 8, i / 2);
        QG_UNROLL for (u32 j = 0; j < 4; ++j) places[i / 2 * 2 + j / 2][i % 2 * 2 + j % 2] = __dp4a(words.at[j], 128u << lane % 4 * 8, 4 * lane);
      }
    }
  }

  // One slice, as the left operands of products of 16 codes each.
  static QG_FN void decode_slice(u32 (&pairs)[slice / 16][4], const Pipeline& pipeline, u32 number) {
    constexpr u32 ones = Format::is_bf16 ? 0x3f803f80 : 0x3c003c00, minus_zeros = 0x80008000;
    Words<8 * entry * per_slice> entries[2];
    QG_UNROLL for (u32 i = 0; i < 2; ++i) load_aligned(entries[i], pipeline.scales() + scale_offset(own_column() + 8 * i, number * slice / group));
    QG_UNROLL for (u32 first = 0; first < slice / 16; first += 4) {
      u32 places[4][4];
      find_places(places, pipeline, number * slice / 32 + first / 2);
      QG_UNROLL for (u32 i = 0; i < smaller(16, slice / 4); ++i) {
        const u32 product = first + i / 4, lower = i % 2, byte = 16 * product / group * entry, scales = entries[lower].at[byte / 4];
        u32 pair = *reinterpret_cast<const u32*>(Pipeline::spare() + places[i / 4][2 * lower + i / 2 % 2]);
        if constexpr (Codes::has_offset) pair = fma(pair, ones, hopper::twice(scales, true));
        pairs[product][i % 4] = fma(pair, hopper::twice(scales, byte % 4), minus_zeros);
      }
    }
  }

  // Where there are registers for both, a slice is decoded while the one before is multiplied.
  static QG_FN void multiply(float (&sums)[rows / 2], Pipeline& pipeline, u32 steps) {
    QG_ROLLED for (; steps; --steps, pipeline.advance()) {
      pipeline.full().wait(pipeline.parity);
      hopper::pin(sums);
      QG_UNROLL for (u32 number = 0; number < slices; ++number) {
        u32 pairs[slice / 16][4];
        decode_slice(pairs, pipeline, number);
        QG_UNROLL for (auto& left : pairs) hopper::pin(left);
        hopper::begin_products();
        QG_UNROLL for (u32 i = 0; i < slice / 16; ++i) {
          const u32 k = number * slice + 16 * i;
          Mma::run(sums, {0, {pairs[i][0], pairs[i][1], pairs[i][2], pairs[i][3]}}, pipeline.descriptor(k / 64 * rows, k % 64 / 8), true);
        }
        hopper::commit_products();
        if (!is_crowded && number + 1 < slices) hopper::await_products<1>();
        else hopper::await_products();
      }
      hopper::pin(sums);
      pipeline.empty().arrive();
    }
  }
};

}  // namespace qg
