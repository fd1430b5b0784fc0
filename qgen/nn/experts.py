"""A mixture's experts with quantized weights, in place of transformers' modules of 3-D parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qgen.experts import moe
from qgen.nn.module import QuantizedModule, autocasts, spans_tokens
from qgen.nn.structure import expert_weights, is_experts, is_transposed, weight_of
from qgen.runtime.core.scheme import Scheme
from qgen.runtime.core.tensor import QuantizedTensor
from qgen.runtime.ops.grouped import grouped_matmul

Inputs = Mapping[str, tuple[Scheme | str | None, Mapping[str, Tensor]] | None]
"""By weight: the scheme of its input, and what to give that scheme."""
Multiply = Callable[[str, Tensor, Tensor], Tensor]
"""Takes a weight's name, rows in the order of their experts, and how many each expert has."""

GATES = {
    "SiLU": "silu", "SiLUActivation": "silu", "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh", "NewGELUActivation": "gelu_tanh",
}  # fmt: skip
"""`qgen.moe`'s names for transformers' activations."""


class QuantizedExperts(QuantizedModule):
    """Takes the arguments of the module that it replaces, and shares its biases, settings and submodules.

    A weight's parts are buffers such as `down_proj_codes`, and its input's static fields buffers such as
    `down_proj_input_scale`. `down_proj` itself has the values, in the shape that the plain module has.

    Args:
        module: the plain experts, which may be on the meta device. They are left as they are.
        weights: by parameter, as [experts, N, K] even where the parameter is transposed.
        inputs: by parameter, the scheme of its input and the static fields, which all experts share.
    """

    def __init__(
        self, module: nn.Module, weights: Mapping[str, QuantizedTensor], inputs: Inputs | None = None
    ) -> None:
        if not is_experts(module):
            raise TypeError(f"{type(module).__name__} is not a module of experts in 3-D parameters")
        names = expert_weights(module)
        if not weights or not set(weights) <= set(names):
            raise ValueError(f"weights must hold {' or '.join(names)}, not {list(weights)}")
        super().__init__(weight_of(module, names[0]).dtype)
        placement = ("forward", "_old_forward", "_hf_hook")
        vars(self).update({k: v for k, v in vars(module).items() if k not in (*vars(self), *placement)})
        self._modules.update(module._modules)
        self._buffers.update(module._buffers)
        self._non_persistent_buffers_set.update(module._non_persistent_buffers_set)
        self._parameters.update({k: v for k, v in module._parameters.items() if k not in weights})
        self._kind, self.is_transposed, self.training = type(module), is_transposed(module), module.training
        for name in names:
            plain = weight_of(module, name)
            if name not in weights:  # the grouped matmul has no gradient for it
                self._parameters[name] = nn.Parameter(getattr(module, name).detach(), requires_grad=False)
            elif not isinstance(q := weights[name], QuantizedTensor) or q.shape != plain.shape:
                raise ValueError(f"{name} must be a QuantizedTensor of shape {list(plain.shape)}, not {q!r}")
            else:
                scheme, static = (inputs or {}).get(name) or (None, None)
                self._hold(name, q, scheme, static, self.is_transposed)
        self._gate = self._fused_gate()

    def _fused_gate(self) -> str | None:
        """The activation with which `qgen.moe` does all that the module does, if there is one."""
        gate = getattr(getattr(self._kind, "_apply_gate", None), "__name__", None)
        more = getattr(self, "has_bias", False) or getattr(self, "has_post_expert_norm", False)
        if more or gate != "_default_apply_gate" or list(self._slots) != ["gate_up_proj", "down_proj"]:
            return None
        first, second = self._slots.values()
        if first.activations != second.activations or {*first.static, *second.static} - {"scale"}:
            return None
        if first.activations and spans_tokens(first.activations.key):
            return None
        if any(self._order(name) is not None for name in self._slots):
            return None
        return GATES.get(type(self.act_fn).__name__)

    def __getattr__(self, name: str) -> Any:
        if name in ("gate_up_proj", "up_proj", "down_proj") and name in self._slots:
            return self._read(name)
        return super().__getattr__(name)

    def forward(self, hidden_states: Tensor, *arguments: Tensor, **named: Tensor) -> Tensor:
        x, routing = hidden_states, _routing(arguments, named)
        learns = torch.is_grad_enabled() and any(each.requires_grad for each in (x, *routing))
        if self._gate is None or learns or autocasts(x.device.type):
            return run_experts(self, self._kind, self._grouped, x, *routing)
        self._settle_before_use()
        return moe(
            x,
            self._stored("gate_up_proj"),
            self._stored("down_proj"),
            routing[1],
            routing[0],
            input_scheme=self._slots["down_proj"].activations,
            w13_input_scale=self._given("gate_up_proj", x.device).get("scale"),
            w2_input_scale=self._given("down_proj", x.device).get("scale"),
            activation=self._gate,
        )

    def _grouped(self, name: str, rows: Tensor, counts: Tensor) -> Tensor:
        if name in self._slots:
            return self._multiply(name, rows, None, counts)
        return plain_product(rows, weight_of(self, name), counts)

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}={q.scheme}{list(q.shape)}, activations={self._slots[name].activations}"
            for name, q in self.quantized_weights.items()
        )


def plain_product(rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """By experts of [experts, N, K] that are not quantized."""
    if not (torch.is_grad_enabled() and rows.requires_grad):
        return grouped_matmul(rows.to(weight.dtype), weight.contiguous(), counts)
    *groups, rest = rows.tensor_split(counts.cumsum(0).tolist())
    products = [group @ matrix.T for group, matrix in zip(groups, weight, strict=True)]
    return torch.cat([*products, products[0].new_zeros(len(rest), weight.shape[1])])


def _routing(arguments: tuple[Tensor, ...], named: dict[str, Tensor]) -> list[Tensor]:
    """Each token's experts, and then their weights. Models have their own names for the two."""
    return [*arguments, *(x for x in named.values() if not x.is_floating_point()),
            *(x for x in named.values() if x.is_floating_point())]  # fmt: skip


def run_experts(
    module: Any, kind: Any, multiply: Multiply, hidden_states: Tensor, *arguments: Tensor, **named: Tensor
) -> Tensor:
    """What experts of the class `kind` compute, with the module's own gate, biases and norm."""
    x, routing = hidden_states.reshape(-1, hidden_states.shape[-1]), _routing(arguments, named)
    first, second = expert_weights(module)
    experts = (getattr(module, "_slots", {}).get(second) or module.down_proj).shape[0]
    if not routing:  # each expert has an equal run of the rows
        counts = torch.full((experts,), x.shape[0] // experts, device=x.device)
        gate, up = multiply(first, x, counts).chunk(2, -1)
        return multiply(second, up * module.act_fn(gate), counts)
    ids, weights = routing
    choices, ids = ids.shape[-1], ids.reshape(-1).long()
    ids, order = ids.masked_fill((ids < 0) | (ids > experts), experts).sort(stable=True)
    counts = ids.new_zeros(experts + 1).scatter_add(0, ids, torch.ones_like(ids))[:experts]
    elsewhere, ids = (ids == experts)[:, None], ids.clamp(max=experts - 1)

    def project(name: str, rows: Tensor) -> Tensor:
        y = multiply(name, rows.masked_fill(elsewhere, 0), counts)
        return y + getattr(module, f"{name}_bias")[ids] if getattr(module, "has_bias", False) else y

    y = project(first, x[order // choices])
    y = project(second, kind._apply_gate(module, y) if first == "gate_up_proj" else module.act_fn(y))
    if getattr(module, "has_post_expert_norm", False):
        y = kind._apply_post_expert_norm(module, y, ids)
    y = torch.empty_like(y).index_copy(0, order, y.masked_fill(elsewhere, 0))
    y = (y.view(-1, choices, y.shape[-1]) * weights.reshape(-1, choices, 1)).sum(1)
    return y.to(x.dtype).view(hidden_states.shape)
