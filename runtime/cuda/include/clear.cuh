// Zeroes the keys that a statistics pass will raise. Unlike a memset, it overlaps with its neighbours.

struct Keys {
  qg::u32* first;
  qg::u64 count;
};

extern "C" __global__ void qgen_clear(const Keys keys) {
  qg::hw::follow_stream();
  const qg::u64 i = qg::u64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < keys.count) keys.first[i] = 0;
}
