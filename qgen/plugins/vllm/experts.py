"""vLLM's routed experts."""

import itertools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from qgen.experts import moe
from qgen.plugins.vllm.carrier import Piece
from qgen.plugins.vllm.weights import Method, Recipe, form_of, joined
from qgen.runtime.core import slicing

SHARDS = {"w1": "gate", "w3": "up", "w2": "down"}
ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


class ExpertsMethod(Method, FusedMoEMethodBase):  # type: ignore[misc]
    def __init__(self, config: Any, prefix: str, recipe: Recipe | None, is_dummy: bool) -> None:
        Method.__init__(self, prefix, recipe, is_dummy)
        FusedMoEMethodBase.__init__(self, config)

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **others: Any,
    ) -> None:
        self.activation = layer.activation.value
        clamps = any(each is not None for each in (layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta))
        if self.activation not in ACTIVATIONS or clamps or self.moe.has_bias:
            raise ValueError(
                f"{self.prefix}: in vLLM qgen's experts are gated by {', '.join(ACTIVATIONS)}, with no bias "
                "or clamp"
            )
        self.local, self.count = layer.expert_map_manager.map_global_to_local, num_experts
        self.hidden, self.inner = hidden_size, intermediate_size_per_partition
        self.attach(layer, params_dtype, {"w13_weight": self.load, "w2_weight": self.load})

    def load(
        self,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        """vLLM's own loader goes by the words in a tensor's name, so this one finds the rank's share."""
        if (expert := self.local(expert_id)) < 0:
            return False
        parallel, is_down = self.moe.moe_parallel_config, shard_id == "w2"
        wanted, start = self._shape(shard_id, parallel.tp_size), self.inner * parallel.tp_rank
        if loaded_weight.shape != wanted:
            found = list(loaded_weight.shape)
            raise ValueError(f"{self.prefix}: an expert's {SHARDS[shard_id]} is {found}, not {list(wanted)}")
        row, column = (0, start) if is_down else (start, 0)
        self.take((expert, shard_id), loaded_weight, row, column, torch.Size(self._shape(shard_id)))
        return True

    def _shape(self, shard: str, ranks: int = 1) -> tuple[int, int]:
        return (self.hidden, self.inner * ranks) if shard == "w2" else (self.inner * ranks, self.hidden)

    def shapes(self) -> list[tuple[Hashable, tuple[int, int]]]:
        return [((i, shard), self._shape(shard)) for i in range(self.count) for shard in SHARDS]

    def missing(self) -> str | None:
        for expert, shard in itertools.product(reversed(range(self.count)), SHARDS):
            if (expert, shard) not in self.pieces:
                return f"the {SHARDS[shard]} of this rank's expert {expert}"
        return None

    def join(self, pieces: dict[tuple[int, str], Piece]) -> None:
        inputs = {piece.inputs and piece.inputs.scheme for piece in pieces.values()}
        static = {name for piece in pieces.values() if piece.inputs for name in piece.inputs.given}
        if len(inputs) > 1 or static - {"scale"}:
            raise ValueError("its inputs must have one scheme, with no static field but a scale")
        for name, shards in (("w13", ("w1", "w3")), ("w2", ("w2",))):
            each = [[pieces.pop((expert, shard)) for shard in shards] for expert in range(self.count)]
            if len({form_of(piece) for own in each for piece in own}) > 1:
                raise ValueError(f"its {' and '.join(map(SHARDS.__getitem__, shards))} must have one scheme")
            stacks = [_as_stack(joined(own, 0)) for own in each]
            del each  # or the experts would be held three times
            self.held.put(name, joined(stacks, 0))

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any) -> Tensor:
        held = self.held
        scales: dict[str, Any] = {
            f"{name}_input_scale": held._given(name, x.device).get("scale") for name in held._slots
        }
        return moe(
            x,
            held.matrix("w13"),
            held.matrix("w2"),
            topk_weights,
            topk_ids,
            input_scheme=next((slot.activations for slot in held._slots.values()), None),
            activation=self.activation,
            weight_on_input=layer.apply_router_weight_on_input,
            expert_map=layer.expert_map,
            **scales,
        )


def _as_stack(piece: Piece) -> Piece:
    weight = piece.weight
    return piece._replace(weight=weight[None] if isinstance(weight, Tensor) else slicing.as_stack(weight))
