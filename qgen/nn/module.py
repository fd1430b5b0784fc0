"""What the quantized layers share: holding quantized weights as buffers, and multiplying by them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from qgen import slabs
from qgen.dsl.ir.levels import ALL
from qgen.nn.weight import Weight
from qgen.runtime.core.archs import arch_of
from qgen.runtime.core.dtypes import SIGNED, codes_dtype
from qgen.runtime.core.reordered import ReorderedTensor
from qgen.runtime.core.scheme import VARIANTS, Scheme, resolve
from qgen.runtime.core.tensor import QuantizedTensor, assemble, laid_out
from qgen.runtime.core.tracing import constant_when_traced, key_of
from qgen.runtime.ops.convert import dequantize, quantize
from qgen.runtime.ops.grouped import grouped_matmul
from qgen.runtime.ops.matmul import matmul


class Activations(NamedTuple):
    """How a layer's input is quantized: a scheme, and what to give it."""

    scheme: Scheme
    given: dict[str, Tensor]


@dataclass(frozen=True)
class Slot:
    """All of a quantized weight but its tensors."""

    key: str
    parts: tuple[str, ...]
    shape: torch.Size
    scale_layout: str
    activations: Scheme | None
    static: tuple[str, ...]
    transposed: bool = False
    """The module's attribute is [..., K, N]."""

    @property
    def label(self) -> str:
        """What gives the buffers their meaning."""
        inputs = f", with static inputs of {self.activations.key}" if self.activations and self.static else ""
        return f"{self.key} in {self.scale_layout}{inputs}"


class QuantizedModule(nn.Module):
    """A weight's parts are the buffers `<name>_codes`, `<name>_scale` and so on, and `<name>_scheme` says
    what they mean. They follow the module to any device, but keep their dtypes.

    Attributes:
        dtype: that of the dequantized weights.
    """

    _is_hf_initialized = True  # or transformers would fill the weights with random values

    def __init__(self, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)  # a Linear's would allocate a plain weight
        self._slots: dict[str, Slot] = {}
        self._writes, self.dtype = 0, dtype

    def _hold(
        self,
        name: str,
        q: QuantizedTensor,
        activations: Scheme | str | None,
        static: Mapping[str, Tensor] | None,
        transposed: bool = False,
    ) -> None:
        order, q = (q.order, q.stored) if isinstance(q, ReorderedTensor) else (None, q)
        scheme, static = None if activations is None else resolve(activations), static or {}
        self.register_buffer(_beside(name, "column_order"), order)
        for part, x in q.parts.items():
            self.register_buffer(f"{name}_{part}", x.contiguous() if q.scale_layout == "row_major" else x)
        for field, x in static.items():
            self.register_buffer(_beside(name, f"input_{field}"), x.detach().to(q.device, copy=True))
        form = (q.variant.key, tuple(q.parts), q.shape, q.scale_layout)
        self._slots[name] = Slot(*form, scheme, tuple(static), transposed)
        self.register_buffer(f"{name}_scheme", self._label(name))

    def _label(self, name: str) -> Tensor:
        device = getattr(self, f"{name}_codes").device
        return torch.tensor(list(self._slots[name].label.encode()), dtype=torch.uint8, device=device)

    def _stored(self, name: str) -> QuantizedTensor:
        slot = self._slots[name]
        parts = [getattr(self, f"{name}_{part}") for part in slot.parts]
        return assemble(slot.key, slot.parts, parts, slot.shape, slot.scale_layout)

    def _order(self, name: str) -> Tensor | None:
        return self._buffers[_beside(name, "column_order")]

    def _quantized(self, name: str) -> QuantizedTensor:
        order = self._order(name)
        return self._stored(name) if order is None else ReorderedTensor(self._stored(name), order)

    def _static(self, name: str) -> dict[str, Tensor]:
        return {field: getattr(self, _beside(name, f"input_{field}")) for field in self._slots[name].static}

    @property
    def quantized_weights(self) -> dict[str, QuantizedTensor]:
        """By the name of the parameter that each replaces, as [..., N, K]."""
        return {name: self._quantized(name) for name in self._slots}

    @property
    def quantized_inputs(self) -> dict[str, Activations]:
        """Likewise, for the weights whose inputs are quantized."""
        slots = self._slots.items()
        return {name: Activations(s.activations, self._static(name)) for name, s in slots if s.activations}

    # Multiplying.

    def _given(self, name: str, device: torch.device) -> dict[str, Any]:
        """Static scales are held for e4m3fn, so that a state means the same on every device."""
        static, scheme = self._static(name), self._slots[name].activations
        if "scale" in static and scheme is not None and _turns_fnuz(key_of(scheme), device):
            static["scale"] = static["scale"].float() * 2
        return static

    def _multiply(self, name: str, x: Tensor, bias: Tensor | None, counts: Tensor | None) -> Tensor:
        """With `counts`, each group of rows has its own matrix."""
        device = x.device.type
        if autocasts(device):
            dtype = torch.get_autocast_dtype(device)
            with torch.autocast(device, enabled=False):
                return self._multiply(name, x.to(dtype), bias if bias is None else bias.to(dtype), counts)
        if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
            return _WithGradient.apply(x, bias, counts, self, name)  # type: ignore[no-any-return]
        return self._product(name, x, bias, counts)

    def _product(self, name: str, x: Tensor, bias: Tensor | None, counts: Tensor | None) -> Tensor:
        order, scheme = self._order(name), self._slots[name].activations
        rows: Any = x if order is None else x.index_select(-1, order)
        if scheme is not None:
            rows = quantize(rows, scheme, **self._given(name, x.device))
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
        """Quantize them into the buffers."""
        slot, old, order = self._slots[name], self._stored(name), self._order(name)
        if not isinstance(values, Tensor):
            raise TypeError(f"a quantized layer's {name} takes a tensor, not {type(values).__name__}")
        shape = (*slot.shape[:-2], slot.shape[-1], slot.shape[-2]) if slot.transposed else tuple(slot.shape)
        if values.shape != shape:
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
        with torch.inference_mode():  # which may write any tensor
            for part, x in laid_out(new, slot.scale_layout).parts.items():
                old.parts[part].copy_(x)
        self._writes += 1

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dict__.get("_slots", ()):
            super().__setattr__(name, value)
        elif not (isinstance(value, Weight) and value.is_all_of(self, name)):
            self._write(name, value)

    # State.

    def __getstate__(self) -> dict[str, Any]:
        """A key means something only in this process, but a scheme brings its spec."""
        slots = {
            name: (VARIANTS[slot.key].scheme, VARIANTS[slot.key].arch, *list(vars(slot).values())[1:])
            for name, slot in self._slots.items()
        }
        return super().__getstate__() | {"_slots": slots}  # type: ignore[no-any-return, no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        slots = {
            name: Slot(scheme.on(arch).key, *rest) for name, (scheme, arch, *rest) in state["_slots"].items()
        }
        super().__setstate__(state | {"_slots": slots})  # type: ignore[no-untyped-call]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Casts such as `half()` leave integers alone, so the buffers pass as those."""
        dtypes = {name: buffer.dtype for name, buffer in self._own_buffers().items()}
        device = getattr(self, next(iter(dtypes))).device
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=device)).dtype
        try:
            self._buffers.update(
                {n: getattr(self, n).view(SIGNED[dtype.itemsize]) for n, dtype in dtypes.items()}
            )
            return super()._apply(fn, recurse)  # type: ignore[no-any-return]
        finally:
            self._buffers.update({name: getattr(self, name).view(dtype) for name, dtype in dtypes.items()})

    def _own_buffers(self) -> dict[str, Tensor]:
        names = []
        for name, slot in self._slots.items():
            names += [f"{name}_{part}" for part in (*slot.parts, "scheme")]
            names += [_beside(name, own) for own in ("column_order", *(f"input_{f}" for f in slot.static))]
        return {name: buffer for name in names if (buffer := self._buffers[name]) is not None}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[no-untyped-call]
        if not keep_vars:  # `to_empty` leaves anything in the buffers
            destination.update({f"{prefix}{name}_scheme": self._label(name) for name in self._slots})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        """Torch would cast codes as if they were values, and take any bytes that fit."""
        if problem := self._mismatch(state, prefix):
            rest[-1].append(f"{problem}. Load a state into a model with the same schemes.")
            return
        labels = {f"{prefix}{name}_scheme": self._label(name) for name in self._slots}
        for name in self._slots:  # a label is optional, and follows its codes where they are assigned
            if isinstance(codes := state.get(f"{prefix}{name}_codes"), Tensor):
                label = list(self._slots[name].label.encode())
                labels[f"{prefix}{name}_scheme"] = codes.new_tensor(label, dtype=torch.uint8)
        super()._load_from_state_dict({**labels, **state}, prefix, *rest)  # type: ignore[no-untyped-call]
        self._writes += 1

    def _mismatch(self, state: dict[str, Any], prefix: str) -> str | None:
        for name, own in self._own_buffers().items():
            if isinstance(x := state.get(prefix + name), Tensor):
                if x.dtype != own.dtype:
                    return f"{prefix}{name} is {x.dtype} in the state, but {own.dtype} in the quantized layer"
                if x.shape != own.shape and not name.endswith("_scheme"):
                    return f"{prefix}{name} has shape {list(x.shape)} in the state, not {list(own.shape)}"
        for name, slot in self._slots.items():
            label = state.get(f"{prefix}{name}_scheme")
            if isinstance(label, Tensor) and not label.is_meta:
                found = bytes(label.tolist()).decode(errors="replace")
                if found != slot.label:
                    return f"{prefix}{name} is {found} in the state, but {slot.label} in the quantized layer"
            if (order := prefix + _beside(name, "column_order")) in state and self._order(name) is None:
                return f"{order} is in the state, but the quantized layer's columns are not reordered"
        return None

    def _set_activations(self, name: str, scheme: Scheme | str | None) -> None:
        self._slots[name] = replace(self._slots[name], activations=scheme and resolve(scheme))  # type: ignore[arg-type]
        self._buffers[f"{name}_scheme"] = self._label(name)


def _beside(name: str, buffer: str) -> str:
    return buffer if name == "weight" else f"{name}_{buffer}"


@constant_when_traced
def _has_autocast(device: str) -> bool:
    return torch.amp.is_autocast_available(device)


def autocasts(device: str) -> bool:
    return _has_autocast(device) and torch.is_autocast_enabled(device)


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
