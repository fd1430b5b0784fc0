// A bare cast from bf16 to FP8. It is written apart from qgen's kernels, so that their overheads cannot hide in it.

#pragma once

#include "kernels/common/cuda/hardware.cuh"

namespace qg {

struct Cast { const uint4* values; uint4* codes; u64 count; };

struct BareCast {
  using Arguments = Cast;

  static QG_FN u32 narrow(u32 a, u32 b) {
    const auto pair = [](u32 v) -> u32 {
      if constexpr (hw::has_fp8) return hw::to_e4m3x2(__uint_as_float(v << 16), __uint_as_float(v & 0xffff0000));
      else return __byte_perm(v, 0, 0x4431);  // any byte moves as fast
    };
    return pair(a) | pair(b) << 16;
  }

  static QG_FN void run(const Cast& cast) {
    const u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i >= cast.count) return;
    const uint4 a = cast.values[2 * i], b = cast.values[2 * i + 1];
    cast.codes[i] = {narrow(a.x, a.y), narrow(a.z, a.w), narrow(b.x, b.y), narrow(b.z, b.w)};
  }
};

}  // namespace qg
