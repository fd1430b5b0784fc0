"""transformers' own Llama 8B with random weights at batch 1: a step in a graph, and of eager `generate`."""

import contextlib
import copy
import functools
import gc
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import qgen
from qgen.bench import timing
from qgen.bench.matmuls import TOLERANCE
from qgen.bench.measure import Result, check_errors, relative_error

SHAPE = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
CONTEXT, GENERATED = 256, 16


@dataclass(frozen=True)
class Case:
    weights: str
    activations: str | None
    tolerance: float
    """Of each linear layer's result on its own input. A model of random weights magnifies any error."""
    op: str = "decode"

    @property
    def label(self) -> str:
        return f"Llama, {self.activations or 'bf16'} x {self.weights}"


def cases() -> list[Case]:
    in_graphs = [
        Case("int4_group128", None, TOLERANCE),
        Case("fp8_token", None, TOLERANCE),
        Case("fp8_token", "fp8_token", 0.04),
    ]
    return [replace(case, op=op) for op in ("decode", "generate") for case in in_graphs]


def stepper(model: Any) -> Callable[[Tensor], Tensor]:
    """A ready mask keeps transformers from waiting for the device."""
    from transformers import StaticCache

    cache = StaticCache(config=model.config, max_cache_len=CONTEXT)
    mask = torch.ones(1, 1, 1, CONTEXT, dtype=torch.bool, device=model.device)
    place = torch.zeros(1, 1, dtype=torch.int64, device=model.device)
    return lambda token: model(token, attention_mask=mask, position_ids=place, past_key_values=cache).logits  # type: ignore[no-any-return]


def generating(models: dict[str, Any], token: Tensor) -> dict[str, float]:
    """Microseconds a token. The models take turns, as the host's speed drifts."""
    options = {
        "min_new_tokens": GENERATED,
        "max_new_tokens": GENERATED,
        "do_sample": False,
        "pad_token_id": 0,
    }
    calls = {name: functools.partial(model.generate, token, **options) for name, model in models.items()}
    rounds = [{name: timing.host_time(call, 1, 1) for name, call in calls.items()} for _ in range(7)]
    return {name: statistics.median(each[name] for each in rounds) / GENERATED for name in models}


@torch.no_grad()
def measure(case: Case, device: torch.device, with_peers: bool = True) -> Result:
    from transformers import AutoModelForCausalLM, LlamaConfig

    gc.collect()  # the last case's models take 25 GB
    with device:
        plain = AutoModelForCausalLM.from_config(LlamaConfig(**SHAPE), dtype=torch.bfloat16).eval()  # type: ignore[no-untyped-call, arg-type]
    quantized = qgen.quantize_model(copy.deepcopy(plain), case.weights, case.activations)
    steps, token = {"qgen": stepper(quantized), "bf16": stepper(plain)}, torch.tensor([[1]], device=device)
    by_layer: list[float] = []

    def check(layer: Any, inputs: tuple[Tensor], found: Tensor) -> None:
        expected = inputs[0].float() @ qgen.dequantize(layer.quantized_weight).T
        by_layer.append(relative_error(found, expected))

    with contextlib.ExitStack() as hooks:
        for layer in (each for each in quantized.modules() if isinstance(each, qgen.QuantizedLinear)):
            hooks.enter_context(layer.register_forward_hook(check))
        steps["qgen"](token)
    errors = {"qgen": float(torch.tensor(by_layer).max())}
    check_errors(case.label, errors, case.tolerance)
    moved = sum(tensor.nbytes for tensor in (*quantized.parameters(), *quantized.buffers()))
    if case.op == "generate":
        times = generating({"qgen": quantized, "bf16": plain}, token)
    else:
        times = {name: timing.device_time(step, [token], moved) for name, step in steps.items()}
    return Result(case.label, case.op, (1, SHAPE["hidden_size"]), moved, None, times, errors, "qgen")
