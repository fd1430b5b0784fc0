"""The calls that a build stands for, made on the meta device."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch

import qgen
from qgen.runtime.core.archs import as_option
from qgen.runtime.core.producer import Producer
from qgen.runtime.core.scheme import Scheme
from qgen.runtime.core.shapes import cells_shape
from qgen.runtime.jit.dispatch import Noted
from qgen.runtime.ops import launchers
from qgen.verify.compiling import required_inputs, stand_ins

OPS = ("quantize", "dequantize", "kv", "matmul", "moe")
TOKENS, HEADS = 256, 8
"""No kernel depends on these."""


@dataclass(frozen=True)
class Use:
    """One way in which a scheme will be called."""

    op: str | Producer
    width: int
    dtype: torch.dtype = torch.bfloat16
    layout: str = "row_major"
    given: tuple[str, ...] = ()
    """The fields and inputs that come as fp32 tensors."""
    activations: Scheme | None = None
    experts: tuple[int, int] = (8, 1024)
    """Their number, and their inner size."""


def dry_run(scheme: Scheme, use: Use, arch: str) -> list[Noted]:
    """What the runtime would bind."""
    with launchers.dry_run() as noted:
        calls = _Calls(scheme, use, arch)
        calls.fused(use.op) if isinstance(use.op, Producer) else getattr(calls, use.op)()
    return noted


class _Calls:
    """Integer tensors have the dtypes that engines give them."""

    def __init__(self, scheme: Scheme, use: Use, arch: str) -> None:
        self.scheme, self.use, self.arch = scheme, use, as_option(arch)
        self.x = torch.empty(TOKENS, use.width, dtype=use.dtype)

    def _empty(self, *shape: int, layout: str = "row_major") -> qgen.QuantizedTensor:
        return qgen.empty(self.scheme, shape, scale_layout=layout, arch=self.arch)

    def _given(self, scheme: Scheme, shape: torch.Size) -> dict[str, Any]:
        variant = scheme.on(self.arch)
        names = dict.fromkeys((*self.use.given, *required_inputs(variant)))
        levels = {name: each.level for name, each in variant.arguments.items()}
        return {
            name: torch.empty(cells_shape(shape, levels[name]) if name in levels else 1) for name in names
        }

    def _options(self, scheme: Scheme) -> dict[str, Any]:
        return {"scale_layout": self.use.layout, "arch": self.arch, **self._given(scheme, self.x.shape)}

    def quantize(self) -> None:
        qgen.quantize(self.x, self.scheme, **self._options(self.scheme))

    def dequantize(self) -> None:
        qgen.dequantize(self._empty(*self.x.shape, layout=self.use.layout), self.use.dtype, arch=self.arch)

    def fused(self, producer: Producer) -> None:
        arguments = self._options(self.scheme) | stand_ins(producer, self.x)
        qgen.fused_quantize(producer=producer, scheme=self.scheme, **arguments)

    def kv(self) -> None:
        cache, x = self._empty(4, 16, HEADS, self.use.width), self.x.new_empty(TOKENS, HEADS, self.use.width)
        qgen.kv.store(x, x, cache, cache, torch.empty(TOKENS, dtype=torch.int64), arch=self.arch)
        table, lengths = torch.empty(2, 2, dtype=torch.int32), torch.empty(2, dtype=torch.int32)
        qgen.kv.gather(cache, cache, table, lengths, dtype=self.use.dtype, arch=self.arch)

    def _forms(self, q: qgen.QuantizedTensor) -> list[qgen.QuantizedTensor]:
        """As it is stored, and as layers prepare it."""
        return list(dict.fromkeys([q, qgen.prepare(q, self.use.activations, arch=self.arch)]))

    def matmul(self) -> None:
        """With a bias and without. Any N that is a multiple of 16 has the same kernels."""
        inputs, weights = self.use.activations, self._empty(1024, self.use.width)
        a = qgen.quantize(self.x, inputs, **self._options(inputs)) if inputs else self.x
        for b, bias in itertools.product(self._forms(weights), (None, self.x.new_empty(1024))):
            qgen.matmul(a, b, bias, self.use.dtype, arch=self.arch)

    def moe(self) -> None:
        (count, inner), hidden = self.use.experts, self.use.width
        w13, w2 = self._empty(count, 2 * inner, hidden), self._empty(count, hidden, inner)
        pairs = zip(self._forms(w13), self._forms(w2), strict=True)
        scale = torch.empty(1) if "scale" in self.use.given else None
        options: dict[str, Any] = {"w13_input_scale": scale, "w2_input_scale": scale, "arch": self.arch}
        for pair, dtype in itertools.product(pairs, (torch.int32, torch.int64)):
            routes = torch.empty(TOKENS, 2), torch.empty(TOKENS, 2, dtype=dtype)
            qgen.moe(self.x, *pair, *routes, input_scheme=self.use.activations, **options)
