"""The prepared tensor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qgen.runtime.core import shapes, storage
from qgen.runtime.core.layouts import Buffer
from qgen.runtime.core.prepared import repacking
from qgen.runtime.core.prepared.layout import DEPTH, ROWS, layout_of, spanning_fields
from qgen.runtime.core.scheme import Variant
from qgen.runtime.core.shapes import Shape, ceil_div
from qgen.runtime.core.tensor import QuantizedTensor, assemble, laid_out


class PreparedTensor(QuantizedTensor):
    """What `prepare` gives. Its `codes`, fields and `parts` are read-only copies, as they were stored."""

    _is_repacked = True
    _held: list[Tensor]
    """The chunks, each row's scale, and the fields that span K."""

    def __init__(self, *arguments: object, **named: object) -> None:
        raise TypeError("a PreparedTensor comes from qgen.prepare")

    def unpacked(self) -> QuantizedTensor:
        """A copy with the bytes that were prepared."""
        variant = self.variant
        parts = storage.allocate(storage.buffers(variant, tuple(self.shape), "row_major"), self.device)
        q = assemble(self._key, self._names, parts, self.shape, "row_major")
        if self.device.type != "meta":
            repacking.unpack(self._held[0], q)
        for field, held in zip(spanning_fields(variant), self._held[2:], strict=True):
            q.parts[field.name].copy_(held)
        return laid_out(q, self.scale_layout)

    def copy_(self, q: QuantizedTensor) -> "PreparedTensor":
        """Take other weights of this scheme and shape in place, so that a captured graph sees them."""
        if not isinstance(q, QuantizedTensor) or (q._key, q.shape) != (self._key, self.shape):
            raise ValueError(f"{self!r} takes only weights of its own scheme, branch and shape, not {q!r}")
        q = laid_out(q)
        with torch.inference_mode():  # which may write any tensor
            if self.device.type != "meta":
                repacking.repack(q, *self._held[:2])
            for field, held in zip(spanning_fields(self.variant), self._held[2:], strict=True):
                held.copy_(q.parts[field.name])
        return self

    @property
    def _parts(self) -> list[Tensor]:  # type: ignore[override]
        raise TypeError("this op cannot take a prepared tensor: pass its unpacked()")

    @property
    def parts(self) -> dict[str, Tensor]:
        with torch.inference_mode():  # a write to them would be lost, and so raises
            return self.unpacked().parts

    @property
    def codes(self) -> Tensor:
        return self.parts["codes"]

    @property
    def device(self) -> torch.device:
        return self._held[0].device

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._held)

    def _copy(self, scale_layout: str, device: torch.device) -> QuantizedTensor:
        return laid_out(self.unpacked(), scale_layout).to(device)

    def _field(self, name: str) -> Tensor | None:
        if all(field.name != name for field in self.variant.fields):
            return None
        with torch.inference_mode():
            return self.unpacked()._field(name)

    def __getstate__(self) -> tuple[Any, ...]:
        """As it was stored, since the chunks' layout may change with any release."""
        return self.unpacked().__getstate__()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.__class__ = QuantizedTensor  # type: ignore[assignment]
        self.__setstate__(state)

    def __deepcopy__(self, memo: Any) -> "PreparedTensor":
        return holding(
            [each.clone() for each in self._held], self._key, self._names, self.shape, self.scale_layout
        )

    def __repr__(self) -> str:
        return super().__repr__().replace("QuantizedTensor", "PreparedTensor", 1)


def buffers(variant: Variant, shape: Shape) -> list[Buffer]:
    """Those that a prepared tensor holds."""
    matrices, rows, columns = shapes.matrices_of(shape)
    tiles = ceil_div(rows, ROWS)
    own = {
        torch.uint8: (matrices, ceil_div(columns, DEPTH), tiles, layout_of(variant).size),
        torch.int32: (matrices, tiles * ROWS, 2),
    }
    stored = dict(zip(variant.names, storage.buffers(variant, shape, "row_major"), strict=True))
    found = [Buffer(size, shapes.contiguous_strides(size), dtype) for dtype, size in own.items()]
    return found + [stored[field.name] for field in spanning_fields(variant)]


def check_held(variant: Variant, shape: Shape, held: Sequence[Tensor]) -> None:
    """Kernels trust them."""
    found = [(tuple(each.shape), each.dtype) for each in held]
    wanted = [(each.shape, each.dtype) for each in buffers(variant, shape)]
    if found != wanted or not all(each.is_contiguous() and each.device == held[0].device for each in held):
        raise ValueError(
            f"a prepared {variant.scheme} of shape {list(shape)} holds contiguous {wanted}, not {found}"
        )


def holding(
    held: list[Tensor], key: str, names: tuple[str, ...], shape: torch.Size, scale_layout: str
) -> PreparedTensor:
    """From tensors that are known to be right."""
    w = object.__new__(PreparedTensor)
    w._held, w._key, w._names, w.shape, w.scale_layout = held, key, names, shape, scale_layout
    return w


def repacked(q: QuantizedTensor, device: torch.device) -> PreparedTensor:
    with torch.inference_mode(False):
        held = storage.zeros(buffers(q.variant, tuple(q.shape)), device)
    return holding(held, q._key, q._names, q.shape, q.scale_layout).copy_(q)


def unprepared(q: Any) -> Any:
    """Anything else is given back as it is."""
    return q.unpacked() if isinstance(q, PreparedTensor) else q
