"""Quantized tensors whose groups are scattered along their rows, as GPTQ's activation order leaves them."""

import torch
from torch import Tensor

from qgen.runtime.core.storage import check_tensor
from qgen.runtime.core.tensor import QuantizedTensor


class ReorderedTensor(QuantizedTensor):
    """Column `j` of `stored` is column `order[j]` of this tensor. Codes and fields are those of `stored`.

    `dequantize`, `requantize` and `matmul` take it. Other ops refuse it.
    """

    def __init__(self, stored: QuantizedTensor, order: Tensor) -> None:
        check_tensor(order, "order")
        if order.shape != stored.shape[-1:] or order.dtype != torch.int64 or order.device != stored.device:
            raise ValueError(
                f"order must be an int64 permutation of {stored.shape[-1]} columns on {stored.device}"
            )
        self._hold(stored, order)

    def _hold(self, stored: QuantizedTensor, order: Tensor) -> "ReorderedTensor":
        self.stored, self.order, self._key, self._names = stored, order, stored._key, stored._names
        self.shape, self.scale_layout = stored.shape, stored.scale_layout
        return self

    @property
    def _parts(self) -> list[Tensor]:  # type: ignore[override]
        raise TypeError(
            "this op cannot take a tensor with reordered columns: requantize it, or use its `stored`"
        )

    @property
    def codes(self) -> Tensor:
        return self.stored.codes

    @property
    def device(self) -> torch.device:
        return self.stored.device

    @property
    def nbytes(self) -> int:
        return self.stored.nbytes + self.order.nbytes

    def _copy(self, scale_layout: str, device: torch.device) -> QuantizedTensor:
        return ReorderedTensor(self.stored._copy(scale_layout, device), self.order.to(device))

    def _field(self, name: str) -> Tensor | None:
        return self.stored._field(name)

    def __reduce__(self) -> tuple[object, ...]:
        return ReorderedTensor, (self.stored, self.order)
