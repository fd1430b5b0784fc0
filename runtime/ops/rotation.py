"""Bringing values under another operand's rotation, so that products never undo it on the large one."""

from dataclasses import replace

import torch
from torch import Tensor

from qgen.dsl.ir.rotation import Rotation
from qgen.runtime.core.archs import arch_of, check_arch
from qgen.runtime.core.batch import Batch
from qgen.runtime.core.operand import Matrix, Plain, Sizes, operand_of, parts_of, plain
from qgen.runtime.core.prepared.tensor import PreparedTensor, unprepared
from qgen.runtime.core.scheme import VARIANTS, Scheme, resolve
from qgen.runtime.core.tracing import constant_when_traced
from qgen.runtime.kernels.convert.problem import ConvertProblem
from qgen.runtime.ops import calls, launchers
from qgen.runtime.ops.library import op


def rotation_of(x: Matrix) -> Rotation | None:
    """That of its rows."""
    rotation = None if isinstance(x, Tensor) else x.variant.rotation
    return rotation and rotation.within(x.shape[-1])


def rotate(
    x: Matrix,
    out: Tensor,
    applied: Rotation | None,
    backend: str | None,
    arch: str | None,
    undone: Rotation | None = None,
) -> Tensor:
    """Fills `out`, which may be `x`. A quantized tensor's own rotation is undone, unless it is `applied`."""

    def bind() -> tuple[launchers.Resize, bool]:
        batch, input, output = Batch(x.shape), operand_of(x), replace(plain(out), rotation=applied)
        input = replace(input, rotation=undone) if isinstance(input, Plain) else input
        chosen = check_arch(arch) or arch_of(x.device)
        problem = ConvertProblem(batch.own, out.dtype, input, output, {}, device=x.device, arch=chosen)
        launcher, resizable = calls.bind(problem, backend), calls.is_resizable(batch, input, output)
        return lambda tokens, pitches: launcher(Sizes(batch.size(tokens), pitches)), resizable

    key = ("rotate", applied, undone, backend, arch), launchers.describe(x), launchers.describe(out)
    (launchers.find(key) or launchers.make(key, bind))([*parts_of(x), out])
    return out


@op("out")
def _rotate(x: Matrix, like: Scheme | str | None, backend: str | None, arch: str | None, out: Tensor) -> None:
    rotate(unprepared(x), out, resolve(like).variants[0].rotation if like else None, backend, arch)


@constant_when_traced
def _rotating(a: str | None, b: str | None) -> tuple[str | None, str | None]:
    """The schemes of those branches that rotate, unless both do so alike."""
    first, second = (key and VARIANTS[key].rotation for key in (a, b))
    if first == second:
        return None, None
    return VARIANTS[a].scheme.key if a and first else None, VARIANTS[b].scheme.key if b and second else None


def alike(
    a: Matrix, b: Matrix, keeps_b: bool, backend: str | None, arch: str | None
) -> tuple[Matrix, Matrix]:
    """A product's operands, under one rotation. Where one must be undone, it is the smaller one's."""
    of_a, of_b = _rotating(*(None if isinstance(x, Tensor) else x._key for x in (a, b)))
    if not (of_a or of_b):
        return a, b
    moves_b = of_a and not keeps_b and not isinstance(b, PreparedTensor) and b.shape.numel() < a.shape.numel()
    moved, kept = (b, a) if moves_b else (a, b)
    dtype = next((x.dtype for x in (moved, kept) if isinstance(x, Tensor)), torch.bfloat16)
    out = torch.empty(moved.shape, dtype=dtype, device=moved.device)
    _rotate(moved, of_a if moves_b else of_b, backend, arch, out)
    return (a, out) if moves_b else (out, b)
