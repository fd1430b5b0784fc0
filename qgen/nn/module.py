"""What the quantized layers share: multiplying by their weights, and reading and writing those."""

from typing import Any

import torch
from torch import Tensor

from qgen import slabs
from qgen.dsl.ir.levels import ALL
from qgen.nn.holder import WeightHolder, flipped
from qgen.nn.weight import Weight
from qgen.runtime.core.archs import arch_of
from qgen.runtime.core.dtypes import codes_dtype
from qgen.runtime.core.prepared.tensor import unprepared
from qgen.runtime.core.scheme import resolve
from qgen.runtime.core.tracing import constant_when_traced, key_of
from qgen.runtime.ops.convert import dequantize, quantize
from qgen.runtime.ops.grouped import grouped_matmul
from qgen.runtime.ops.matmul import matmul


class QuantizedModule(WeightHolder):
    """Multiplies by its weights, and lets their values be read and written."""

    def _given(self, name: str, device: torch.device) -> dict[str, Any]:
        """Static scales are held for e4m3fn, so that a state means the same on every device."""
        static, scheme = self._static(name), self._slots[name].activations
        if "scale" in static and scheme is not None and _turns_fnuz(key_of(scheme), device):
            static["scale"] = static["scale"].float() * 2
        return static

    def _multiply(self, name: str, x: Tensor, bias: Tensor | None, counts: Tensor | None) -> Tensor:
        """With `counts`, each group of rows has its own matrix."""
        device = "cuda" if x.is_cuda else x.device.type  # which is slow to ask
        if autocasts(device):
            dtype = torch.get_autocast_dtype(device)
            with torch.autocast(device, enabled=False):
                return self._multiply(name, x.to(dtype), bias if bias is None else bias.to(dtype), counts)
        if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
            return _WithGradient.apply(x, bias, counts, self, name)  # type: ignore[no-any-return]
        return self._product(name, x, bias, counts)

    def _product(self, name: str, x: Tensor, bias: Tensor | None, counts: Tensor | None) -> Tensor:
        self._settle_before_use()
        order, slot = self._order(name), self._slots[name]
        rows: Any = x if order is None else x.index_select(-1, order)
        if (scheme := slot.activations) is not None:
            rows = quantize(rows, scheme, **(self._given(name, x.device) if slot.static else {}))
            if counts is not None and spans_tokens(key_of(scheme)):  # a group may end within a block
                rows = dequantize(rows, x.dtype)
        if counts is None:
            return matmul(rows, self._stored(name), bias, x.dtype)
        return grouped_matmul(rows, self._stored(name), counts, x.dtype)

    # Reading and writing the values.

    def _read(self, name: str) -> Tensor:
        q, transposed = self._quantized(name), self._slots[name].transposed
        if torch.compiler.is_dynamo_compiling():
            return dequantize(q, self.dtype).mT if transposed else dequantize(q, self.dtype)
        with torch.inference_mode(False), torch.no_grad():  # an inference tensor does not count its writes
            values = torch.empty(q.shape, dtype=self.dtype, device=q.device)
            if not values.is_meta:
                dequantize(q, out=values)
            return Weight.of(self, name, values.mT if transposed else values)

    def _write(self, name: str, values: Any) -> None:
        """Quantize them into the buffers. `name` may also be that of a prepared weight's part."""
        if name not in self._slots:
            return self._write_part(name, values)
        slot, old, order = self._slots[name], self._stored(name), self._order(name)
        if not isinstance(values, Tensor):
            raise TypeError(f"a quantized layer's {name} takes a tensor, not {type(values).__name__}")
        if values.shape != (shape := flipped(slot.shape, slot.transposed)):
            raise ValueError(f"the quantized {name} has shape {list(shape)}, not {list(values.shape)}")
        if old.device.type == "meta":
            if values.is_meta:
                return
            raise ValueError(f"the quantized {name} cannot be written: it is offloaded or on the meta device")
        if obstacle := old.variant.cannot_quantize:
            raise ValueError(f"{name} is quantized as {old.scheme}, and cannot be written: {obstacle}")
        values = values.detach().to(old.device)
        values = values.mT if slot.transposed else values
        values = values if order is None else values.index_select(-1, order)
        new = slabs.quantized(values, old.scheme, old.variant.arch or slabs.ARCH)
        self._fill(name, new)

    def _write_part(self, buffer: str, values: Tensor) -> None:
        name, part = self._prepared_parts[buffer]
        q = unprepared(self._stored(name))
        q.parts[part].copy_(values)
        self._fill(name, q)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name not in self.__dict__.get("_prepared_parts", ()):
                raise
        weight, part = self._prepared_parts[name]
        with torch.inference_mode(False):
            return Weight.of(self, name, unprepared(self._stored(weight)).parts[part])

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Weight) and value.is_all_of(self, name):
            return
        if name in self.__dict__.get("_slots", ()):
            return self._write(name, value)
        if name in self.__dict__.get("_prepared_parts", ()):
            self._unpack(self._prepared_parts[name][0])
        super().__setattr__(name, value)


@constant_when_traced
def _has_autocast(device: str) -> bool:
    return torch.amp.is_autocast_available(device)


def autocasts(device: str) -> bool:
    return (device == "cuda" or _has_autocast(device)) and torch.is_autocast_enabled(device)


@constant_when_traced
def _turns_fnuz(scheme: str, device: torch.device) -> bool:
    usual, own = (resolve(scheme).on(arch) for arch in (slabs.ARCH, arch_of(device)))
    dtypes = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
    return own is not usual and (codes_dtype(usual), codes_dtype(own)) == dtypes


@constant_when_traced
def spans_tokens(scheme: str) -> bool:
    """Whether blocks of rows share a scale."""
    return any(field.level.rows not in (1, ALL) for field in resolve(scheme).on(None).fields)


class _WithGradient(torch.autograd.Function):
    """Straight through the input's quantizer."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, bias: Tensor | None, counts: Tensor | None, layer: QuantizedModule, name: str
    ) -> Tensor:
        context.layer, context.writes, context.weight = layer, layer._writes, layer._quantized(name)
        context.save_for_backward(counts)
        return layer._product(name, x, bias, counts)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (counts,), of_input, of_bias = context.saved_tensors, None, None
        if context.needs_input_grad[0]:
            if context.writes != context.layer._writes:
                raise RuntimeError("a quantized weight was modified between the forward and backward passes")
            w = dequantize(context.weight, gradient.dtype)
            if counts is None:
                of_input = gradient @ w
            else:
                of_input = grouped_matmul(gradient.contiguous(), w.mT.contiguous(), counts)
        if context.needs_input_grad[1]:
            of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0)
        return of_input, of_bias, None, None, None
