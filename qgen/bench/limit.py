"""The limit: how long a bare cast from bf16 to FP8 takes to move a given number of bytes."""

import functools
import struct
from typing import Any

import torch

from qgen.bench import timing
from qgen.runtime.cuda import driver, source

THREADS, ELEMENTS = 128, 16

# Written apart from the skeleton, so that the skeleton's overheads cannot hide in it.
CAST = """
struct Cast { const uint4* from; uint4* to; qg::u64 count; };

__device__ qg::u32 narrow(qg::u32 a, qg::u32 b) {
  const auto pair = [](qg::u32 v) -> qg::u32 {
#if __CUDA_ARCH__ >= 890
    return qg::hw::to_e4m3x2(__uint_as_float(v << 16), __uint_as_float(v & 0xffff0000));
#else
    return __byte_perm(v, 0, 0x4431);  // no FP8 here, and any byte moves as fast
#endif
  };
  return pair(a) | pair(b) << 16;
}

extern "C" __global__ void bare_cast(const Cast cast) {
  const qg::u64 i = qg::u64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= cast.count) return;
  const uint4 a = cast.from[2 * i], b = cast.from[2 * i + 1];
  cast.to[i] = {narrow(a.x, a.y), narrow(a.z, a.w), narrow(b.x, b.y), narrow(b.z, b.w)};
}
"""


@functools.cache
def _kernel(device: torch.device) -> Any:
    return driver.load(source.header("hardware"), CAST, "bare_cast", device)


@functools.cache
def limit(moved_bytes: int, device: torch.device) -> float | None:
    """In microseconds, with an ordinary launch. None where CUDA kernels cannot be compiled."""
    if driver.obstacle(device):
        return None
    count = -(-moved_bytes // (3 * ELEMENTS))
    with timing.environment(QGEN_DEPENDENT_LAUNCH="0"):
        layout, fixed = struct.Struct("=QQ"), struct.pack("=Q", count)
        launch = driver.launcher(_kernel(device), -(-count // THREADS), THREADS, layout, fixed, device)

    def cast(x: torch.Tensor) -> torch.Tensor:
        codes = torch.empty_like(x, dtype=torch.float8_e4m3fn)
        launch(x.data_ptr(), codes.data_ptr())
        return codes

    sets = timing.set_count(2 * ELEMENTS * count)
    inputs = [torch.randn(count * ELEMENTS, dtype=torch.bfloat16, device=device) for _ in range(sets)]
    return timing.device_time(cast, inputs, moved_bytes)
