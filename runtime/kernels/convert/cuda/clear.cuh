// Zeroes the keys that a statistics pass will raise. Unlike a memset, it overlaps with its neighbours.

#pragma once

#include "kernels/common/cuda/hardware.cuh"

namespace qg {

struct Keys { u32* first; u64 count; };

struct Clear {
  using Arguments = Keys;

  static QG_FN void run(const Keys& keys) {
    hw::follow_stream();
    const u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i < keys.count) keys.first[i] = 0;
  }
};

}  // namespace qg
