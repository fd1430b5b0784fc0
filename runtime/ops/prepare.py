"""Preparing weights for the matmul, and meeting calls that its kernels cannot take as they come."""

from collections.abc import Callable

import torch
from torch import Tensor

from qgen.runtime.core.archs import arch_of, check_arch, features
from qgen.runtime.core.operand import Matrix
from qgen.runtime.core.prepared import layout
from qgen.runtime.core.prepared.tensor import PreparedTensor, repacked
from qgen.runtime.core.reordered import ReorderedTensor
from qgen.runtime.core.scheme import Scheme, resolve
from qgen.runtime.core.shapes import round_up
from qgen.runtime.core.tensor import QuantizedTensor
from qgen.runtime.jit import backends, dispatch
from qgen.runtime.kernels.gemm import method
from qgen.runtime.kernels.gemm.problem import GemmProblem
from qgen.runtime.ops.rotation import rotate

Adapter = Callable[[Matrix, PreparedTensor], tuple[Matrix, Matrix]]


def prepare(
    q: QuantizedTensor,
    activations: Scheme | str | None = None,
    *,
    backend: str | None = None,
    arch: str | None = None,
) -> QuantizedTensor:
    """The same tensor, repacked to be `b` of `matmul`, `grouped_matmul` or `moe` on its device.

    It dequantizes and saves as before. Where repacking gains nothing, `q` itself is given back.

    Args:
        q: [N, K], or [experts, N, K].
        activations: the scheme of what it will be multiplied by, if that is quantized.
        backend: the one that will multiply; by default the fastest that the device has.
        arch: the architecture that will multiply; by default the device's.
    """
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"q must be a QuantizedTensor, not {type(q).__name__}")
    if isinstance(q, ReorderedTensor):
        stored = prepare(q.stored, activations, backend=backend, arch=arch)
        return q if stored is q.stored else ReorderedTensor(stored, q.order)
    return repacked(q, q.device) if gains(q, activations, backend, arch) and not q._is_repacked else q


def gains(
    q: QuantizedTensor, activations: Scheme | str | None, backend: str | None = None, arch: str | None = None
) -> bool:
    """Whether the matmul is faster with it repacked."""
    backends.check(backend, q.device)
    arch, inputs = check_arch(arch) or arch_of(q.device), activations and resolve(activations)
    if len(q.shape) not in (2, 3) or 0 in q.shape or layout.unsupported(q.variant):
        return False
    if _backend(backend, q.device, arch) != "cuda" or not features(arch).ptx:
        return False
    return not (isinstance(inputs, Scheme) and method.multiplies_as_stored(inputs.on(arch), q.variant, arch))


def _backend(named: str | None, device: torch.device, target: str | None) -> str:
    return named or (backends.preference(target)[0] if dispatch.is_dry() else backends.default(device))


def adapter(problem: GemmProblem, backend: str | None) -> Adapter | None:
    """For a prepared b: what turns the operands into some that a kernel takes, unless they are so already."""
    from qgen.runtime.kernels.gemm.prepared import impl

    if _backend(backend, problem.device, problem.target) != "cuda" or impl.unsupported_rest(problem):
        return lambda a, b: (a, b.unpacked())
    if impl.takes_as_it_is(problem):
        return None
    if problem.gathers and problem.k % 8:
        return lambda a, b: (a, b.unpacked())
    width = round_up(problem.k, 8)

    def in_aligned_rows(a: Matrix, b: PreparedTensor) -> tuple[Matrix, Matrix]:
        dtype = a.dtype if isinstance(a, Tensor) else torch.bfloat16
        rows = torch.empty((*a.shape[:-1], width), dtype=dtype, device=a.device)[..., : a.shape[-1]]
        rows.copy_(a.detach()) if isinstance(a, Tensor) else rotate(
            a, rows, a.variant.rotation, None, problem.arch
        )
        return rows if rows.ndim > 1 else rows.as_strided((1, problem.k), (width, 1)), b

    return in_aligned_rows
