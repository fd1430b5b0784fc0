// What a launch tells a matmul. The host fills these structs by the names of their members.

#pragma once

#include "epilogue.cuh"
#include "kernels/common/cuda/hopper.cuh"

namespace qg {

using hopper::TensorMap;

struct GemmSizes {
  u64 out_stride;  // in bytes
  u32 a_pitch;  // likewise, where the kernel gathers its rows
  u32 m, n, k, tiles_down, tiles_across;
  u32 halved;  // so many of the last tiles are cut into an upper and a lower half, to fill the last round
  u32 band, streams;  // the rows of tiles that go together, and whether b is read about once
  Divisor splits, clusters, band_tiles;
};

template <int A, int B>
struct alignas(64) GemmArguments {
  TensorMap a_map, b_map;
  Result result;
  TileArguments<A, A> a;
  TileArguments<B, B> b;
  GemmSizes sizes;
};

// `Main` multiplies, and `A` and `B` are the operands' `Scales`.
template <class Main, class A, class B>
struct Gemm {
  using Arguments = GemmArguments<A::count, B::count>;

  static QG_FN void run(const Arguments& arguments) {
    const auto& [a_map, b_map, result, a, b, sizes] = arguments;
    Main::of(a_map, b_map, A{a.arrays, a.sizes}, B{b.arrays, b.sizes}, result, sizes).run();
  }
};

}  // namespace qg
