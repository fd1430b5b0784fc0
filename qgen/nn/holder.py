"""Holding quantized weights as buffers: as they are stored, or prepared for their device's matmul."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from qgen.nn.offload import is_offloaded
from qgen.runtime.core.dtypes import SIGNED
from qgen.runtime.core.prepared.tensor import PreparedTensor, holding, repacked, unprepared
from qgen.runtime.core.reordered import ReorderedTensor
from qgen.runtime.core.scheme import VARIANTS, Scheme, resolve
from qgen.runtime.core.tensor import QuantizedTensor, assemble, laid_out
from qgen.runtime.core.tracing import is_tracing
from qgen.runtime.ops.prepare import gains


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


class WeightHolder(nn.Module):
    """A weight's parts are the buffers `<name>_codes`, `<name>_scale` and so on, and `<name>_scheme` says
    what they mean. They follow the module to any device, but keep their dtypes.

    Where the matmul gains by it, buffers `<name>_prepared_0` and so on take the parts' place. A state
    has the parts all the same.

    Attributes:
        dtype: that of the dequantized weights.
    """

    _is_hf_initialized = True  # or transformers would fill the weights with random values

    def __init__(self, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)  # a Linear's would allocate a plain weight
        self._slots: dict[str, Slot] = {}
        self._prepared: dict[str, tuple[str, ...]] = {}  # the buffers of each prepared weight
        self._prepared_parts: dict[str, tuple[str, str]] = {}  # each absent buffer's weight and part
        self._writes, self.dtype, self._is_settled = 0, dtype, False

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
        self._settle()

    def _label(self, name: str) -> Tensor:
        device = self._stored(name).device
        return torch.tensor(list(self._slots[name].label.encode()), dtype=torch.uint8, device=device)

    def _stored(self, name: str) -> QuantizedTensor:
        slot, buffers = self._slots[name], self._buffers
        if name in self._prepared:
            held: list[Any] = [buffers[each] for each in self._prepared[name]]
            return holding(held, slot.key, slot.parts, slot.shape, slot.scale_layout)
        parts: list[Any] = [buffers[f"{name}_{part}"] for part in slot.parts]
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

    def _fill(self, name: str, q: QuantizedTensor) -> None:
        """In place, so that a captured graph sees it."""
        if isinstance(old := self._stored(name), PreparedTensor):
            old.copy_(q)
        else:
            with torch.inference_mode():  # which may write any tensor
                for part, x in laid_out(q, old.scale_layout).parts.items():
                    old.parts[part].copy_(x)
        self._writes += 1

    # Preparing.

    def _settle(self) -> None:
        """Prepares what gains by it. Accelerate fetches offloaded buffers by their stored names."""
        for name, slot in self._slots.items():
            if (
                name not in self._prepared
                and gains(self._stored(name), slot.activations)
                and not is_offloaded(self)
            ):
                self._prepare(name)

    def _settle_before_use(self) -> None:
        """Loaders move buffers themselves. A graph that is being captured needs them to stay put."""
        if not self._is_settled and not is_tracing():
            device, self._is_settled = self._stored(next(iter(self._slots))).device, True
            if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
                self._unpack_where_slower()
                self._settle()

    def _unpack_where_slower(self) -> None:
        for name in list(self._prepared):
            if not gains(self._stored(name), self._slots[name].activations):
                self._unpack(name)

    def _prepare(self, name: str) -> None:
        device = self._stored(name).device
        try:
            if len(self._slots[name].shape) > 2:  # experts are too large to hold twice
                self._put(name, self._stored(name).to("cpu"))
            self._put(name, repacked(self._stored(name), device))
        except BaseException:
            self._put(name, self._stored(name).to(device))
            raise

    def _unpack(self, name: str) -> None:
        with torch.inference_mode(False):
            self._put(name, unprepared(self._stored(name)))
        self._is_settled = False

    def _put(self, name: str, q: QuantizedTensor) -> None:
        """In place of the buffers that the weight has."""
        parts = {f"{name}_{part}": (name, part) for part in self._slots[name].parts}
        for buffer in self._prepared.pop(name, parts):
            delattr(self, buffer)
        self._prepared_parts = {each: own for each, own in self._prepared_parts.items() if each not in parts}
        if isinstance(q, PreparedTensor):
            held = {f"{name}_prepared_{i}": each for i, each in enumerate(q._held)}
            self._prepared[name] = tuple(held)
            self._prepared_parts |= parts
        else:
            held = dict(zip(parts, q._parts, strict=True))
        for buffer, x in held.items():
            self.register_buffer(buffer, x, persistent=name not in self._prepared)

    def _unpacked_parts(self) -> dict[str, Tensor]:
        """Copies. Those that the device has no room for are made on the CPU."""
        found: dict[str, Tensor] = {}
        for name in self._prepared:
            w: Any = self._stored(name)
            try:
                q = w.unpacked()
            except torch.OutOfMemoryError:
                q = holding(
                    [each.cpu() for each in w._held], w._key, w._names, w.shape, w.scale_layout
                ).unpacked()
            found |= {f"{name}_{part}": x for part, x in q.parts.items()}
        return found

    # State.

    def __getstate__(self) -> dict[str, Any]:
        """A key means something only in this process, but a scheme brings its spec. Pickles hold no FP8."""
        slots = {
            name: (VARIANTS[slot.key].scheme, VARIANTS[slot.key].arch, *list(vars(slot).values())[1:])
            for name, slot in self._slots.items()
        }
        held = {buffer for own in self._prepared.values() for buffer in own}
        buffers = {name: x for name, x in self._buffers.items() if name not in held} | self._unpacked_parts()
        floats = {}
        for name, x in buffers.items():
            if x is not None and x.itemsize == 1 and x.is_floating_point():
                floats[name], buffers[name] = x.dtype, x.view(torch.uint8).clone()
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state = {name: each for name, each in state.items() if name not in _unprepared()}
        return state | {
            "_slots": slots,
            "_buffers": buffers,
            "_floats": floats,
            "_non_persistent_buffers_set": self._non_persistent_buffers_set - held,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        slots = {
            name: Slot(scheme.on(arch).key, *rest) for name, (scheme, arch, *rest) in state["_slots"].items()
        }
        for name, dtype in state.pop("_floats", {}).items():
            state["_buffers"][name] = state["_buffers"][name].view(dtype)
        super().__setstate__(state | {"_slots": slots} | _unprepared())  # type: ignore[no-untyped-call]
        self._settle()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Casts such as `half()` leave integers alone, so the buffers pass as those."""
        dtypes = {name: buffer.dtype for name, buffer in self._own_buffers().items()}
        device = getattr(self, next(iter(dtypes))).device
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=device)).dtype
        try:
            self._buffers.update(
                {n: getattr(self, n).view(SIGNED[dtype.itemsize]) for n, dtype in dtypes.items()}
            )
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._buffers.update({name: getattr(self, name).view(dtype) for name, dtype in dtypes.items()})
        if (moved := getattr(self, next(iter(dtypes))).device) != device:
            self._is_settled = False
            if moved.type == "meta":  # a loader will fill the parts
                self._unpack_where_slower()
            self._settle()
        return self

    def _state_names(self) -> list[str]:
        held = {buffer for own in self._prepared.values() for buffer in own}
        return [*self._prepared_parts, *(name for name in self._own_buffers() if name not in held)]

    def _own_buffers(self) -> dict[str, Tensor]:
        names: list[str] = []
        for name, slot in self._slots.items():
            names += [*self._prepared.get(name, [f"{name}_{part}" for part in slot.parts]), f"{name}_scheme"]
            names += [_beside(name, own) for own in ("column_order", *(f"input_{f}" for f in slot.static))]
        return {name: buffer for name in names if (buffer := self._buffers[name]) is not None}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[no-untyped-call]
        destination.update({prefix + name: x for name, x in self._unpacked_parts().items()})
        if not keep_vars:  # `to_empty` leaves anything in the buffers
            destination.update({f"{prefix}{name}_scheme": self._label(name) for name in self._slots})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        """Prepared weights are unpacked meanwhile, and then take the new ones in place."""
        prepared: dict[str, Any] = {name: self._stored(name) for name in self._prepared}
        for name in prepared:
            self._unpack(name)
        self._load_parts(state, prefix, *rest)
        for name, w in prepared.items():
            if not rest[0].get("assign_to_params_buffers"):
                self._put(name, w.copy_(self._stored(name)))
        self._is_settled = False

    def _load_parts(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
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
        self._buffers[f"{name}_scheme"], self._is_settled = self._label(name), False


def flipped(shape: torch.Size, transposed: bool) -> torch.Size:
    return torch.Size((*shape[:-2], shape[-1], shape[-2])) if transposed else shape


def _unprepared() -> dict[str, Any]:
    return {"_prepared": {}, "_prepared_parts": {}, "_is_settled": False}


def _beside(name: str, buffer: str) -> str:
    return buffer if name == "weight" else f"{name}_{buffer}"
