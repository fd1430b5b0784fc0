"""One decode step of a Llama-8B-shaped model with random weights, in bf16 and quantized."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import qgen
from qgen.bench import peers, timing
from qgen.bench.measure import Result, check_errors, relative_error


@dataclass(frozen=True)
class Shape:
    layers: int = 32
    hidden: int = 4096
    inner: int = 14336
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256
    context: int = 256


@dataclass(frozen=True)
class Case:
    weights: str
    activations: str | None
    batch: int
    tolerance: float
    """Of the logits' relative error, which grows through the layers."""
    shape: Shape = Shape()

    @property
    def label(self) -> str:
        return f"{self.activations or 'bf16'} x {self.weights}"


class Layer(nn.Module):
    """With the projections joined, as serving engines have them. Rotating keys is left out, for all alike."""

    def __init__(self, shape: Shape, batch: int) -> None:
        super().__init__()
        self.shape, size = shape, shape.hidden // shape.heads
        linear = functools.partial(nn.Linear, bias=False, dtype=torch.bfloat16)
        self.qkv = linear(shape.hidden, shape.hidden + 2 * shape.kv_heads * size)
        self.out = linear(shape.hidden, shape.hidden)
        self.gate_up, self.down = linear(shape.hidden, 2 * shape.inner), linear(shape.inner, shape.hidden)
        self.cache = nn.Buffer(
            torch.randn(2, batch, shape.kv_heads, shape.context, size, dtype=torch.bfloat16)
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(F.rms_norm(x, x.shape[1:])).unflatten(1, (-1, self.cache.shape[-1]))
        self.cache[:, :, :, -1] = qkv[:, self.shape.heads :].unflatten(1, (2, -1)).transpose(0, 1)
        queries = qkv[:, : self.shape.heads].unflatten(1, (self.shape.kv_heads, -1))
        x = x + self.out(F.scaled_dot_product_attention(queries, *self.cache).flatten(1))
        gate, up = self.gate_up(F.rms_norm(x, x.shape[1:])).chunk(2, 1)
        return x + self.down(F.silu(gate) * up)  # type: ignore[no-any-return]


def cases() -> list[Case]:
    schemes = ("fp8_token", "fp8_token", 0.15), ("int4_group128", None, 0.4), ("nvfp4", None, 0.4)
    return [
        Case(weights, inputs, batch, tolerance) for weights, inputs, tolerance in schemes for batch in (1, 16)
    ]


def models(case: Case, device: torch.device, with_peers: bool) -> dict[str, nn.Module]:
    """The head stays bf16 in all."""
    with device:
        layers = nn.Sequential(*(Layer(case.shape, case.batch) for _ in range(case.shape.layers)))
        head = nn.Linear(case.shape.hidden, case.shape.vocabulary, bias=False, dtype=torch.bfloat16)
    found = {
        "qgen": qgen.quantize_model(copy.deepcopy(layers), case.weights, case.activations),
        "bf16": layers,
    }
    if with_peers and (theirs := _torchao(case)):
        theirs(found.setdefault("torchao", copy.deepcopy(layers)))
    return {name: nn.Sequential(each, head) for name, each in found.items()}


def _torchao(case: Case) -> Callable[[nn.Module], None] | None:
    library = peers.optional("torchao.quantization")
    if library is None or case.weights == "nvfp4":
        return None
    if case.activations:
        config = library.Float8DynamicActivationFloat8WeightConfig(granularity=library.PerRow())
    else:
        config = library.Int4WeightOnlyConfig(group_size=128, int4_packing_format="tile_packed_to_4d")
    return functools.partial(library.quantize_, config=config)


@torch.no_grad()
def measure(case: Case, device: torch.device, with_peers: bool = True) -> Result:
    runs = models(case, device, with_peers)
    x = torch.randn(case.batch, case.shape.hidden, dtype=torch.bfloat16, device=device)
    expected = runs["bf16"](x).float()
    errors = {name: relative_error(model(x), expected) for name, model in runs.items()}
    check_errors(case.label, errors, case.tolerance)
    moved = sum(tensor.nbytes for tensor in (*runs["qgen"].parameters(), *runs["qgen"].buffers()))
    times = {name: timing.device_time(model, [x], moved) for name, model in runs.items()}
    return Result(case.label, "decode", (case.batch, case.shape.hidden), moved, None, times, errors, "qgen")
