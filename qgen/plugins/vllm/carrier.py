"""A quantized weight on its way through vLLM's loaders, which know only plain tensors and their names."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from qgen import slabs
from qgen.nn.holder import Activations
from qgen.runtime.core import slicing
from qgen.runtime.core.operand import Matrix
from qgen.runtime.core.tensor import QuantizedTensor


class Piece(NamedTuple):
    """A matrix, and how the input that meets it is quantized."""

    weight: Matrix
    inputs: Activations | None = None


class Carrier(Tensor):
    """It has the plain weight's shape. Views stay carriers, and anything else sees the dequantized values."""

    whole: Piece
    place: Tensor
    """The same view of a meta tensor."""

    def __new__(cls, whole: Piece, place: Tensor) -> "Carrier":
        self = Tensor._make_wrapper_subclass(
            cls, *_form(place), dtype=place.dtype, device=whole.weight.device
        )
        self.whole, self.place = whole, place
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op.is_view and op is not torch.ops.aten.view.dtype:
            places = op(args[0].place, *args[1:], **kwargs or {})
            return tree_map_only(Tensor, lambda place: cls(args[0].whole, place), places)
        args, kwargs = tree_map_only(cls, cls.values, (args, kwargs or {}))
        return op(*args, **kwargs)

    def values(self) -> Tensor:  # type: ignore[override]
        return slabs.values(self.whole.weight, self.dtype).as_strided(*_form(self.place))

    def piece(self) -> Piece:
        """Quantized, if this view is a rectangle of one matrix."""
        q = self.whole.weight
        assert isinstance(q, QuantizedTensor)
        if self.ndim != 2 or self.stride() != (q.shape[-1], 1):
            return Piece(self.values())
        matrix, offset = divmod(int(self.storage_offset()), q.shape[-2:].numel())
        q = slicing.matrix_of(q, matrix) if len(q.shape) == 3 else q
        return Piece(cut(q, *divmod(offset, q.shape[-1]), self.shape), self.whole.inputs)


def _form(place: Tensor) -> tuple[torch.Size, tuple[int, ...], int]:
    return place.shape, place.stride(), int(place.storage_offset())


def cut(weight: Matrix, row: int, column: int, shape: torch.Size) -> Matrix:
    """A rectangle of a matrix, between its blocks."""
    if isinstance(weight, Tensor):
        return weight[row : row + shape[0], column : column + shape[1]]
    for dim, start, what in ((-2, row, "rows"), (-1, column, "columns")):
        whole, size, unit = weight.shape[dim], shape[dim], slicing.boundary(weight.variant, dim)
        if size != whole and (start % unit or size % unit):
            ranks = max(n for n in range(1, whole // size + 1) if n == 1 or whole % (n * unit) == 0)
            raise ValueError(
                f"{size} of its {whole} {what} would cut a block of {weight.scheme}, which parts only at "
                f"multiples of {unit}. A tensor-parallel size of {ranks} works here"
            )
        weight = slicing.narrow(weight, dim, start, start + size)
    return weight
