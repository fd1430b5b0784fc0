// The pipeline that brings a block its operands, and the two ways to fill it.
//
// A stage has 128 columns for each of the `ways` among which the warps share out K: boxes of a's rows, 128 bytes wide
// and swizzled, and a chunk for each 16 rows of b.

#pragma once

#include "chunk.cuh"
#include "kernels/gemm/cuda/pipeline.cuh"

namespace qg {

template <int A>
struct alignas(64) PreparedArguments {
  TensorMap a_map;
  Result result;
  TileArguments<A, A> a;
  GemmSizes sizes;
  const u8* chunks;
  const u8* row_scales;
  u64 out_column;  // the stride, in bytes
  u32 tiles, depth;  // of b, in chunks
  Divisor parts;  // of K, where one block sums them in turn
  u32 box_rows;  // TMA is slow to fill in rows that do not exist
};

// In shared memory: all boxes, all chunks, the decoder's table, the ways' sums, a's scales and the barriers.
template <class Shape, class Decoder>
struct Stages {
  static constexpr u32 tiles = Shape::columns / chunk_rows, boxes = Decoder::operand_bits / 8, box_bytes = Shape::rows * 128;
  static constexpr u32 halves = Shape::halves;  // large boxes have barriers of their own
  static constexpr u32 way_a = boxes * box_bytes, way_b = tiles * Decoder::chunk_bytes;
  static constexpr u32 chunks_offset = Shape::stages * Shape::ways * way_a, table_offset = chunks_offset + Shape::stages * Shape::ways * way_b;
  static constexpr u32 sums_offset = table_offset + Decoder::table_bytes;
  static constexpr u32 scales_offset = sums_offset + (Shape::ways - 1) * Shape::columns * larger(8, Shape::rows) * 4;
  static constexpr u32 way_scales = Shape::scalers * larger(8, Shape::rows) * 4, barriers_offset = scales_offset + Shape::stages * Shape::ways * way_scales;
  static_assert(barriers_offset + 16 * halves * Shape::stages == Shape::shared_bytes);

  // Through a shuffle, or the compiler would find it anew at every step.
  u32 start = __shfl_sync(~0u, ampere::shared_address(ampere::shared_memory()), 0), stage = 0, parity = 0;

  QG_FN u32 a_offset(u32 way, u32 box) const { return (stage * Shape::ways + way) * way_a + box * box_bytes; }
  QG_FN u32 b_offset(u32 way) const { return chunks_offset + (stage * Shape::ways + way) * way_b; }
  QG_FN float* scales(u32 way) const { return reinterpret_cast<float*>(ampere::shared_pointer(start + scales_offset + (stage * Shape::ways + way) * way_scales)); }
  QG_FN ampere::Barrier full(u32 half = 0) const { return {start + barriers_offset + 16 * (halves * stage + half)}; }
  QG_FN ampere::Barrier empty(u32 half = 0) const { return {full(half).address + 8}; }
  QG_FN void advance() { if (++stage == Shape::stages) stage = 0, parity ^= 1; }

  static QG_FN void await(ampere::Barrier barrier, u32 parity) {
    if constexpr (Shape::polls) barrier.poll(parity);
    else barrier.wait(parity);
  }

  QG_FN void initialize(u32 fillers) const {
    if (threadIdx.x < halves * Shape::stages) full(threadIdx.x).initialize(fillers + 32 * Shape::scalers), empty(threadIdx.x).initialize(32 * Shape::warps);
  }
};

// A tile's chunks for one step along K.
struct Source {
  const u8* first;
  u64 stride;
  u32 size;

  template <class Arguments>
  QG_FN Source(const Arguments& arguments, const Work& work, u32 step, u32 tiles, u32 chunk_bytes) {
    const u32 tile = work.first_column / chunk_rows;
    stride = u64(arguments.tiles) * chunk_bytes, size = ::min(tiles, arguments.tiles - tile) * chunk_bytes;
    first = arguments.chunks + (u64(work.matrix) * arguments.depth + step) * stride + u64(tile) * chunk_bytes;
  }
};

// One thread copies through TMA.
template <class Shape, class Stages>
struct BulkLoader {
  static constexpr u32 fillers = 1;

  template <class Arguments>
  static QG_FN void prefetch(const Arguments& arguments, const Source& b, u32 steps) {
    if (threadIdx.x == 32 * Shape::warps) hopper::prefetch(arguments.a_map);
    if (const u32 step = threadIdx.x - 32 * Shape::warps; step < steps) hopper::prefetch_bytes(b.first + step * b.stride, b.size);
  }

  static QG_FN bool takes_part(u32 warp) { return warp == Shape::warps && hopper::is_elected(); }
  static QG_FN void finish() {}

  template <class Arguments>
  static QG_FN void load(const Arguments& arguments, Stages& stages, const Work& work, Source b, u32 step, u32 end) {
    const u32 box_bytes = 128 * arguments.box_rows;
    QG_ROLLED for (; step < end; step += Shape::ways, b.first += Shape::ways * b.stride, stages.advance()) {
      const u32 ways = Shape::ways > 1 ? ::min(Shape::ways, end - step) : 1;
      QG_UNROLL for (u32 half = 0; half < Stages::halves; ++half) {
        const ampere::Barrier full = stages.full(half);
        Stages::await(stages.empty(half), stages.parity ^ 1);
        full.arrive_expecting(ways * (Stages::boxes / Stages::halves * box_bytes + (half ? 0 : b.size)));
        QG_ROLLED for (u32 way = 0; way < ways; ++way) {
          if (!half) hopper::copy_bytes(b.first + way * b.stride, b.size, stages.start + stages.b_offset(way), full, arguments.sizes.streams);
          QG_UNROLL for (u32 box = half; box < Stages::boxes; box += Stages::halves) {
            hopper::copy(arguments.a_map, ((step + way) * Stages::boxes + box) * 128, work.first_row, stages.start + stages.a_offset(way, box), full);
          }
        }
      }
    }
  }
};

// Each thread of a few warps copies 16 bytes at a time, through cp.async.
template <class Shape, class Stages>
struct VectorLoader {
  static constexpr u32 fillers = 32 * (Shape::loaders - Shape::scalers), b_vectors = Stages::way_b / 16, row_vectors = 8 * Shape::ways * Stages::boxes;

  template <class Arguments>
  static QG_FN void prefetch(const Arguments&, const Source& b, u32 steps) {
    constexpr u32 lines = (Stages::way_b + 127) / 128;
    QG_ROLLED for (u32 i = threadIdx.x - 32 * Shape::warps; !Shape::polls && i < steps * lines; i += fillers) {
      if (i % lines * 128 < b.size) hw::prefetch(b.first + i / lines * b.stride + i % lines * 128);
    }
  }

  static QG_FN bool takes_part(u32) { return true; }
  static QG_FN void finish() { ampere::await_vectors(); }

  template <class Arguments>
  static QG_FN void load(const Arguments& arguments, Stages& stages, const Work& work, Source b, u32 step, u32 end) {
    const u32 thread = threadIdx.x - 32 * Shape::warps, width = arguments.sizes.k * Stages::boxes;
    const u8* rows = arguments.result.rows + work.first_row * arguments.result.pitch;
    QG_ROLLED for (; step < end; step += Shape::ways, b.first += Shape::ways * b.stride, stages.advance()) {
      Stages::await(stages.empty(), stages.parity ^ 1);
      QG_UNROLL for (u32 first = 0; first < Shape::ways * b_vectors; first += fillers) {
        const u32 i = first + thread, way = Shape::ways > 1 ? i / b_vectors : 0, byte = 16 * (i - way * b_vectors);
        if (way < ::min(Shape::ways, end - step) && byte < b.size) ampere::copy_vector(b.first + way * b.stride + byte, stages.start + stages.b_offset(0) + 16 * i, 16);
      }
      QG_UNROLL for (u32 first = 0; first < Shape::rows * row_vectors; first += fillers) {
        const u32 i = first + thread, row = i / row_vectors, vector = i % row_vectors, byte = 128 * Stages::boxes * step + 16 * vector;
        const u32 size = byte < width ? ::min(16u, width - byte) : 0, to = stages.a_offset(0, vector / 8) + 128 * row + 16 * ((vector ^ row) % 8);
        if (row < work.height) ampere::copy_vector(rows + row * arguments.result.pitch + (size ? byte : 0), stages.start + to, size);
      }
      stages.full().arrive_after_vectors();
    }
  }
};

}  // namespace qg
