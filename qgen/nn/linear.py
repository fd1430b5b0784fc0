"""A linear layer with a quantized weight."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qgen.nn.module import QuantizedModule
from qgen.runtime.core.scheme import Scheme
from qgen.runtime.core.tensor import QuantizedTensor


class QuantizedLinear(QuantizedModule, nn.Linear):
    """`x @ weight.T + bias` by `qgen.matmul`. Gradients reach the bias and the input, but not the weight.

    The weight's parts are the buffers `weight_codes`, `weight_scale` and so on, and the input's static
    fields `input_scale` and so on. They follow the module to any device, but keep their dtypes.

    Args:
        activations: the input's scheme, if it is quantized too.
        static: what to give that scheme. An FP8 scale is that for e4m3fn, and is doubled for e4m3fnuz.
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
        super().__init__(dtype)
        if not isinstance(weight, QuantizedTensor) or len(weight.shape) != 2:
            raise TypeError(f"weight must be a 2-D QuantizedTensor, not {weight!r}")
        self.out_features, self.in_features = weight.shape
        self._hold("weight", weight, activations, static)
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias.detach(), bias.requires_grad)
        self.register_parameter("bias", bias)

    @property
    def quantized_weight(self) -> QuantizedTensor:
        return self._quantized("weight")

    @property
    def activations(self) -> Scheme | None:
        return self._slots["weight"].activations

    @activations.setter
    def activations(self, scheme: Scheme | str | None) -> None:
        self._set_activations("weight", scheme)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Dequantized at each access. Writing to it quantizes the new values into the layer."""
        return self._read("weight")

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply("weight", x, self.bias, None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_form" in state:  # the first format of its pickle
            form = (*state.pop("_branch"), *state.pop("_form")[1:])
            slot = *form, state.pop("activations"), state.pop("_static")
            state |= {"_slots": {"weight": slot}, "_writes": 0}
            state["_parameters"].setdefault("bias", state.pop("bias", None))
        super().__setstate__(state)
        if "weight_scheme" not in self._buffers:
            self.register_buffer("weight_scheme", self._label("weight"))

    def extra_repr(self) -> str:
        schemes = f"weights={self.quantized_weight.scheme}, activations={self.activations}"
        return f"{super().extra_repr()}, {schemes}"
