"""The built-in producers as ops. Each takes the options of `quantize`, and the scheme's own arguments."""

from typing import Any

from torch import Tensor

from qgen.compiler.catalog import producer, producers
from qgen.runtime.core.producer import Producer
from qgen.runtime.core.scheme import Scheme
from qgen.runtime.core.tensor import QuantizedTensor
from qgen.runtime.core.tracing import constant_when_traced
from qgen.runtime.ops.fused import fused_quantize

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
    name = "rms_norm" if residual is None else "add_rms_norm"
    return fused_quantize(x, name, scheme, residual=residual, weight=weight, eps=eps, **options)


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
    name = "layer_norm" if residual is None else "add_layer_norm"
    return fused_quantize(x, name, scheme, residual=residual, weight=weight, bias=bias, eps=eps, **options)


def gated_quantize(
    x: Tensor, scheme: Scheme | str, *, activation: Producer | str = "silu", **options: Any
) -> QuantizedTensor:
    """Quantize `activation(gate) * up`, where `x` is [..., 2d] with the gate first.

    Args:
        activation: "silu", "gelu", "gelu_tanh", or any gated producer.
    """
    return fused_quantize(x, gate_of(activation), scheme, **options)


def gate_of(activation: Producer | str) -> Producer | str:
    if isinstance(activation, str) and (activation in ACTIVATIONS or _is_gate(activation)):
        return ACTIVATIONS.get(activation, activation)
    if isinstance(activation, Producer) and activation.gated:
        return activation
    raise ValueError(f"activation must be {', '.join(ACTIVATIONS)} or a gated producer, not {activation!r}")


@constant_when_traced
def _is_gate(name: str) -> bool:
    return name in producers() and producer(name).gated
