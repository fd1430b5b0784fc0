"""The built-in producers as ops. Each takes the options of `quantize`, and the scheme's own arguments."""

from typing import Any

from torch import Tensor

from qgen.runtime.fused import fused_quantize
from qgen.runtime.producer import Producer
from qgen.runtime.scheme import Scheme
from qgen.runtime.tensor import QuantizedTensor

ACTIVATIONS = {"silu": "silu_mul", "gelu": "gelu_mul", "gelu_tanh": "gelu_tanh_mul"}


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor | None,
    scheme: Scheme | str,
    *,
    eps: float | Tensor = 1e-6,
    residual: Tensor | None = None,
    **options: Any,
) -> QuantizedTensor:
    """Quantize the RMSNorm of `x` along its last dimension, rounded as transformers' Llama rounds it.

    Args:
        residual: added to `x` first, and overwritten with that sum.
    """
    producer = "rms_norm" if residual is None else "add_rms_norm"
    return fused_quantize(x, producer, scheme, residual=residual, weight=weight, eps=eps, **options)


def layer_norm_quantize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    scheme: Scheme | str,
    *,
    eps: float | Tensor = 1e-5,
    residual: Tensor | None = None,
    **options: Any,
) -> QuantizedTensor:
    """Quantize the LayerNorm of `x` along its last dimension. `residual` is as in `rms_norm_quantize`."""
    producer = "layer_norm" if residual is None else "add_layer_norm"
    return fused_quantize(
        x, producer, scheme, residual=residual, weight=weight, bias=bias, eps=eps, **options
    )


def gated_quantize(
    x: Tensor, scheme: Scheme | str, *, activation: Producer | str = "silu", **options: Any
) -> QuantizedTensor:
    """Quantize `activation(gate) * up`, where `x` is [..., 2d] with the gate first.

    Args:
        activation: "silu", "gelu", "gelu_tanh", or a gated producer from a spec.
    """
    if isinstance(activation, str) and activation in ACTIVATIONS:
        activation = ACTIVATIONS[activation]
    elif not isinstance(activation, Producer) or not activation.gated:
        raise ValueError(
            f"activation must be {', '.join(ACTIVATIONS)} or a gated producer, not {activation!r}"
        )
    return fused_quantize(x, activation, scheme, **options)
