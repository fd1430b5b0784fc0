"""The product in plain PyTorch: the dequantized operands, multiplied in float64 where the device has it."""

import torch
from torch import Tensor

from qgen.runtime.devices import has_float64
from qgen.runtime.matmul.product import Matrix
from qgen.runtime.ops import dequantize
from qgen.runtime.tensor import QuantizedTensor, assemble


@torch.no_grad()
def multiply(a: Matrix, b: Matrix, bias: Tensor | None, sums: Tensor | None, out: Tensor) -> None:
    exact = values(a) @ values(b).mT
    if sums is not None and a.shape[-1]:
        assert isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor)
        exact += _of_code(a, 0) * (_of_code(b, 1).flatten() * (sums - b.codes.sum(1)))
    out.copy_(exact if bias is None else exact + bias)


def values(x: Matrix) -> Tensor:
    plain = x if isinstance(x, Tensor) else dequantize(x, backend="torch")
    return plain.double() if has_float64(x.device) else plain.float()


def _of_code(q: QuantizedTensor, code: int) -> Tensor:
    """What one code means in each row."""
    shape = torch.Size((*q.shape[:-1], 1))
    return values(
        assemble(q._key, q._names, [q.codes.new_full(shape, code), *q._parts[1:]], shape, q.scale_layout)
    )
