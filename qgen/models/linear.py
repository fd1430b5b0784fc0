"""A linear layer with a quantized weight."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from qgen.runtime.dtypes import SIGNED
from qgen.runtime.matmul.op import matmul
from qgen.runtime.ops import dequantize, quantize
from qgen.runtime.reordered import ReorderedTensor
from qgen.runtime.scheme import Scheme, resolve
from qgen.runtime.tensor import QuantizedTensor, assemble


class QuantizedLinear(nn.Module):
    """`x @ weight.T + bias` by `qgen.matmul`. A gradient reaches the input, straight through its quantizer.

    The weight's parts are the buffers `weight_codes`, `weight_scale` and so on, and the input's static
    fields `input_scale` and so on. They follow the module to any device, but keep their dtypes.

    Args:
        activations: the input's scheme, if it is quantized too.
        static: what to give that scheme.
        dtype: that of `weight`.
    """

    column_order: Tensor | None

    def __init__(
        self,
        weight: QuantizedTensor,
        bias: Tensor | None = None,
        activations: Scheme | str | None = None,
        static: Mapping[str, Tensor] | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        super().__init__()
        if not isinstance(weight, QuantizedTensor) or len(weight.shape) != 2:
            raise TypeError(f"weight must be a 2-D QuantizedTensor, not {weight!r}")
        self.register_buffer("column_order", weight.order if isinstance(weight, ReorderedTensor) else None)
        weight = weight.stored if isinstance(weight, ReorderedTensor) else weight
        self.out_features, self.in_features = weight.shape
        self.activations = None if activations is None else resolve(activations)
        self._form, self._static = (
            (weight._key, weight._names, weight.shape, weight.scale_layout),
            tuple(static or ()),
        )
        for name, part in weight.parts.items():
            self.register_buffer(
                f"weight_{name}", part if weight.scale_layout != "row_major" else part.contiguous()
            )
        for name, value in (static or {}).items():
            self.register_buffer(f"input_{name}", value.to(weight.device, copy=True))
        self.bias = None if bias is None else nn.Parameter(bias.detach(), requires_grad=False)
        self.dtype = dtype

    def _stored(self) -> QuantizedTensor:
        key, names, shape, layout = self._form
        return assemble(key, names, [getattr(self, f"weight_{name}") for name in names], shape, layout)

    @property
    def quantized_weight(self) -> QuantizedTensor:
        return (
            self._stored()
            if self.column_order is None
            else ReorderedTensor(self._stored(), self.column_order)
        )

    @property
    def weight(self) -> Tensor:
        """Dequantized at each access, for code that reads a layer's weight instead of calling it."""
        return dequantize(self.quantized_weight, self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            return _WithGradient.apply(x, self)  # type: ignore[no-any-return]
        return self._product(x)

    def _product(self, x: Tensor) -> Tensor:
        rows = x if self.column_order is None else x.index_select(-1, self.column_order)
        if self.activations is None:
            return matmul(rows, self._stored(), self.bias, x.dtype)
        static = {name: getattr(self, f"input_{name}") for name in self._static}
        return matmul(quantize(rows, self.activations, **static), self._stored(), self.bias, x.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Casts such as `half()` leave integers alone, so the buffers pass as those."""
        dtypes = {name: buffer.dtype for name, buffer in self._buffers.items() if buffer is not None}
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=self._stored().device)).dtype
        try:
            self._buffers.update(
                {n: getattr(self, n).view(SIGNED[dtype.itemsize]) for n, dtype in dtypes.items()}
            )
            return super()._apply(fn, recurse)  # type: ignore[no-any-return]
        finally:
            self._buffers.update({name: getattr(self, name).view(dtype) for name, dtype in dtypes.items()})

    def __getstate__(self) -> dict[str, Any]:
        """A key means something only in this process, but a scheme brings its spec."""
        variant = self._stored().variant
        return {**super().__getstate__(), "_branch": (variant.scheme, variant.arch)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        scheme, arch = state.pop("_branch")
        super().__setstate__({**state, "_form": (scheme.on(arch).key, *state["_form"][1:])})

    def extra_repr(self) -> str:
        sizes = (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        )
        return f"{sizes}, weights={self._stored().scheme}, activations={self.activations}"


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, layer: QuantizedLinear) -> Tensor:
        context.layer = layer
        return layer._product(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ dequantize(context.layer.quantized_weight, gradient.dtype), None
