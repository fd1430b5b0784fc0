"""The limit: how long a bare cast from bf16 to FP8 takes to move a given number of bytes."""

import functools
from pathlib import Path

import torch

from qgen.bench import timing
from qgen.runtime.core.archs import arch_of
from qgen.runtime.core.shapes import ceil_div
from qgen.runtime.jit import cuda_program, headers
from qgen.runtime.jit.backends import BACKENDS
from qgen.runtime.jit.cuda_program import CudaProgram

THREADS, ELEMENTS = 128, 16

HEADER = Path(__file__).with_name("cast.cuh")


@functools.cache
def limit(moved_bytes: int, device: torch.device) -> float | None:
    """In microseconds, with an ordinary launch. None where CUDA kernels cannot be compiled."""
    if BACKENDS["cuda"].unavailable(device):
        return None
    count, arguments = ceil_div(moved_bytes, 3 * ELEMENTS), headers.struct(HEADER, "Cast")
    program = CudaProgram(
        name="bare_cast",
        includes=(HEADER,),
        declarations="using Kernel = BareCast;",
        arguments=arguments,
        threads=THREADS,
        arch=arch_of(device),
    )
    with timing.environment(QGEN_DEPENDENT_LAUNCH="0"):
        launch = cuda_program.load(program, device).launcher()

    def cast(x: torch.Tensor) -> torch.Tensor:
        codes = torch.empty_like(x, dtype=torch.float8_e4m3fn)
        launch(ceil_div(count, THREADS), arguments(values=x.data_ptr(), codes=codes.data_ptr(), count=count))
        return codes

    sets = timing.set_count(2 * ELEMENTS * count)
    inputs = [torch.randn(count * ELEMENTS, dtype=torch.bfloat16, device=device) for _ in range(sets)]
    return timing.device_time(cast, inputs, moved_bytes)
