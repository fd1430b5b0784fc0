// How a matmul's blocks go from tile to tile, and the pipeline that brings them operands.

#pragma once

#include "arguments.cuh"

namespace qg {

// One tile. It may have no rows.
struct Work {
  u32 matrix, first_row, height, first_column;

  QG_FN u32 nearest_row(u32 place) const { return first_row + ::min(place, height - 1); }
};

// A block's tiles, and its steps along K in each. A cluster's blocks lie two `Beside` each other, or share out K.
template <u32 Rows, u32 Columns, u32 Depth, u32 Beside, bool Grouped>
struct TileScheduler {
  static constexpr bool is_grouped = Grouped;
  static constexpr u32 depth = Depth;

  const GemmSizes& sizes;
  const Result& result;
  u32 down, count, start, steps;

  QG_FN u32 cluster() const { return Beside > 1 ? blockIdx.x / Beside : sizes.splits.quotient(blockIdx.x); }
  QG_FN u32 split() const { return Beside > 1 ? 0 : blockIdx.x - cluster() * sizes.splits.value; }

  // After its blocks, a grouped product's table has how many of them belong to groups, and where the groups end.
  QG_FN const Block& totals() const { return result.blocks[sizes.tiles_down]; }

  QG_FN TileScheduler(const GemmSizes& sizes, const Result& result) : sizes(sizes), result(result) {
    down = Grouped ? __shfl_sync(~0u, totals().group, 0) : sizes.tiles_down;
    count = sizes.clusters.quotient(down * sizes.tiles_across + sizes.halved + sizes.clusters.value - 1 - cluster());
    const u32 all_steps = (sizes.k + Depth - 1) / Depth, first = sizes.splits.quotient(all_steps * split());
    start = first * Depth, steps = sizes.splits.quotient(all_steps * (split() + 1)) - first;
  }

  // Tiles go down bands, so that those in flight share operands in the L2 cache.
  QG_FN Work at(u32 number) const {
    const u32 whole = down * sizes.tiles_across - sizes.halved, turn = cluster() + number * sizes.clusters.value;
    const bool is_half = Beside > 1 && !Grouped && turn >= whole;
    const u32 tile = is_half ? whole + (turn - whole) / 2 : turn;
    const u32 top = sizes.band_tiles.quotient(tile) * sizes.band, within = tile - top * sizes.tiles_across;
    // Each column starts at another row, or a cluster could meet only the tall ones among a group's blocks.
    const u32 tall = ::min(down - top, sizes.band);
    u32 across = within, row = top;  // up to 8, a power of two needs no division
    if (tall & (tall - 1)) across = within / tall, row += (within + Grouped * across) % tall;
    else across >>= tall / 2 - tall / 8, row += (within + Grouped * across) & (tall - 1);
    const u32 first_column = (across * Beside + blockIdx.x % Beside) * Columns;
    if constexpr (Grouped) {
      const Block block = result.blocks[row];
      return {block.group, block.first_row, block.end - block.first_row, first_column};
    }
    const u32 first_row = ::min(row * Rows + (is_half ? (turn - whole) % 2 * (Rows / 2) : 0), sizes.m);
    return {0, first_row, ::min(is_half ? Rows / 2 : Rows, sizes.m - first_row), first_column};
  }

  QG_FN void copy_weights(const hopper::TensorMap& map, u32 byte, const Work& work, u32 to, hopper::Barrier done) const {
    if (sizes.streams) hopper::copy_once(map, byte, work.matrix * sizes.n + work.first_column, to, done);
    else hopper::copy(map, byte, work.matrix * sizes.n + work.first_column, to, done);
  }

  // The rows that belong to no group give zeros. Each block's first `Warps` take turns.
  template <u32 Warps>
  QG_FN void clear_the_rest() const {
    if constexpr (Grouped) {
      QG_ROLLED for (u32 row = totals().end + blockIdx.x * Warps + threadIdx.x / 32; row < sizes.m; row += gridDim.x * Warps) {
        auto* line = reinterpret_cast<Unit<16>*>(result.out + result.target<true>(row) * sizes.out_stride);
        QG_ROLLED for (u32 i = threadIdx.x % 32; i < sizes.n / 8; i += 32) line[i] = {};
      }
    }
  }
};

// In shared memory: the stages, `Spare` bytes for other uses, each stage's scales, and its two barriers.
template <int Stages, u32 StageBytes, u32 Spare, u32 ScaleBytes>
struct Pipeline {
  static constexpr u32 spare_offset = Stages * StageBytes, scales_offset = spare_offset + Spare;
  u32 start = hopper::shared_address(hopper::shared_memory()), stage = 0, parity = 0;

  static QG_FN u8* spare() { return hopper::shared_memory() + spare_offset; }
  QG_FN u32 offset() const { return stage * StageBytes; }
  QG_FN u32 data() const { return start + offset(); }
  QG_FN u64 descriptor(u32 row, u32 vector) const { return hopper::descriptor(start, stage * (StageBytes / 16) + 8 * row + vector); }
  QG_FN u8* scales() const { return hopper::shared_memory() + scales_offset + stage * ScaleBytes; }
  QG_FN hopper::Barrier full() const { return {start + scales_offset + Stages * ScaleBytes + 16 * stage}; }
  QG_FN hopper::Barrier empty() const { return {full().address + 8}; }
  QG_FN void advance() { if (++stage == Stages) stage = 0, parity ^= 1; }

  // One thread fills a stage through TMA, and so many `others` arrive when they have added to it.
  // Each thread arrives for itself: it costs no more than one for the warp, and compute-sanitizer can follow it.
  QG_FN void initialize(u32 others, u32 emptiers) const {
    const Pipeline own{start, threadIdx.x};
    if (threadIdx.x < Stages) own.full().initialize(1 + others), own.empty().initialize(emptiers);
  }
};

// Starts the product of 64 of a stage's rows of 128 codes, from `left`, by the `Mma`'s, from `right`.
template <class Mma, class Sums, class Pipeline>
QG_FN void start_step(Sums& sums, const Pipeline& pipeline, u32 left, u32 right, bool accumulate) {
  hopper::pin(sums), hopper::begin_products();
  QG_UNROLL for (int i = 0; i < 4; ++i) Mma::run(sums, {pipeline.descriptor(left, 2 * i)}, pipeline.descriptor(right, 2 * i), accumulate || i > 0);
  hopper::commit_products();
}

}  // namespace qg
