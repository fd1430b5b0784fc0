"""A quantized layer's weight as a tensor of values, whose changes reach the layer."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

UNSEEN = {"resize_", "resize_as_", "t_", "transpose_", "broadcast", "all_reduce", "reduce", "recv", "irecv"}
"""These change a tensor's shape, or write it without counting that in its version."""


@dataclass(eq=False)
class _Source:
    layer: Any
    name: str
    values: Tensor
    writes: int
    """How often the layer had been written when `values` were its own."""

    def store(self) -> None:
        if self.writes != self.layer._writes:
            raise RuntimeError(
                f"the quantized layer has changed since this {self.name} was read: read it again"
            )
        self.layer._write(self.name, self.values)
        self.writes = self.layer._writes


class Weight(Tensor):
    """Dequantized values, or a view of them. Writing to either quantizes all the values into the layer again.

    Anything computed from it is a plain tensor.
    """

    _source: _Source
    _is_hf_initialized = True  # or transformers would fill it with random values

    @staticmethod
    def of(layer: Any, name: str, values: Tensor) -> "Weight":
        return _following(values.detach(), _Source(layer, name, values, layer._writes))

    def is_all_of(self, layer: Any, name: str) -> bool:
        source = self._source
        current = source.layer is layer and source.name == name and source.writes == layer._writes
        with torch._C.DisableTorchFunctionSubclass():
            return current and (self.is_meta or self.is_set_to(source.values))

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        source = self._source
        if not (isinstance(values, Weight) and values.is_all_of(source.layer, source.name)):
            if values.shape != self.shape:
                found = f"{list(self.shape)}, not {list(values.shape)}"
                raise ValueError(f"the quantized {source.name} has shape {found}")
            self.detach().copy_(values.detach())

    def set_(self, *arguments: Any, **named: Any) -> NoReturn:
        """Torch does not pass this one through `__torch_function__`."""
        raise _refusal("set_")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            weights = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Weight)]
            name = getattr(func, "__name__", "")
            if name in UNSEEN and args and isinstance(args[0], Weight):
                raise _refusal(name)
            versions = [x._version for x in weights]
            result = func(*args, **(kwargs or {}))
            for source in {x._source for x, old in zip(weights, versions, strict=True) if x._version != old}:
                source.store()
            if name in ("numpy", "__array__"):  # nothing would tell of a write to it
                result.flags.writeable = False

            def follow(y: Tensor) -> Tensor:
                if isinstance(y, Weight) or y.layout != torch.strided:
                    return y
                base = next((x for x in weights if torch._C._is_alias_of(x, y)), None)  # type: ignore[attr-defined]
                return y if base is None else _following(y, base._source)

            return (
                tree_map_only(Tensor, follow, result)
                if isinstance(result, Tensor | list) or type(result) is tuple
                else result
            )

    def _plain(self) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self.detach().clone()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._plain()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._plain())


def _refusal(name: str) -> ValueError:
    return ValueError(f"{name} cannot change a quantized weight: apply it to a clone, and assign that")


def _following(values: Tensor, source: _Source) -> Weight:
    weight: Weight = values.as_subclass(Weight)
    weight._source = source
    return weight
