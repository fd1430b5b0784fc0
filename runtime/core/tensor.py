"""The quantized tensor."""

from collections.abc import Sequence
from typing import Any

import torch

from qgen.runtime.core import packing, shapes, storage
from qgen.runtime.core.archs import arch_of, check_arch
from qgen.runtime.core.dtypes import field_dtype
from qgen.runtime.core.layouts import field_layouts
from qgen.runtime.core.scheme import VARIANTS, Scheme, Variant, resolve
from qgen.runtime.core.tracing import constant_when_traced, is_tracing, key_of


class QuantizedTensor:
    """Codes and stored fields, with the scheme, shape and layout that give them meaning.

    The constructor wraps bytes from elsewhere, without copying, once they are checked against the scheme.
    The dtype of `codes` picks the scheme's branch; for raw bytes, `arch` or else the device does.
    Each stored field is an attribute.
    """

    _is_repacked = False
    _key: str
    _names: tuple[str, ...]
    _parts: list[torch.Tensor]
    shape: torch.Size
    scale_layout: str

    def __init__(
        self,
        scheme: Scheme | str,
        shape: Sequence[int],
        *,
        scale_layout: str = "row_major",
        arch: str | None = None,
        **parts: torch.Tensor | None,
    ) -> None:
        present = {name: tensor for name, tensor in parts.items() if tensor is not None}
        if "codes" not in present:
            raise TypeError("codes is missing")
        codes = present["codes"]
        storage.check_tensor(codes, "codes")
        self._key, self._names = branch_of(key_of(scheme), codes.device, arch, codes.dtype)
        self.scale_layout = scale_layout
        if is_tracing():  # the op that uses them checks their shapes
            self.shape, self._parts = torch.Size(shape), [present[name] for name in self._names]
            if mismatch := _dtype_mismatch(self._key, scale_layout, *[part.dtype for part in self._parts]):
                raise TypeError(mismatch)
        else:
            self.shape = checked_shape(shape)
            self._parts = storage.adopt(self.variant, tuple(self.shape), scale_layout, present)

    @property
    def variant(self) -> Variant:
        """The scheme's branch that made this tensor. It decodes by that branch on every device."""
        return VARIANTS[self._key]

    @property
    def scheme(self) -> Scheme:
        return self.variant.scheme

    @property
    def codes(self) -> torch.Tensor:
        return self._parts[0]

    @property
    def scale(self) -> Any:
        """The field of this name, or None if the scheme has none. Likewise zero_point and global_scale."""
        return self._field("scale")

    @property
    def zero_point(self) -> Any:
        return self._field("zero_point")

    @property
    def global_scale(self) -> Any:
        return self._field("global_scale")

    @property
    def parts(self) -> dict[str, torch.Tensor]:
        """The tensors that hold everything, by the names that the constructor takes."""
        return dict(zip(self._names, self._parts, strict=True))

    @property
    def device(self) -> torch.device:
        return self._parts[0].device

    @property
    def nbytes(self) -> int:
        return sum(part.numel() * part.element_size() for part in self._parts)

    def to(self, device: torch.device | str) -> "QuantizedTensor":
        """A copy on `device`, or this tensor if it is there already."""
        device = torch.empty(0, device=device).device
        return self if device == self.device else self._copy(self.scale_layout, device)

    def with_layout(self, scale_layout: str) -> "QuantizedTensor":
        """The same codes, with the fields copied into another layout."""
        return self._copy(scale_layout, self.device)

    def _copy(self, scale_layout: str, device: torch.device) -> "QuantizedTensor":
        variant, size = self.variant, shapes.matrices_of(self.shape)
        fields = storage.allocate(storage.buffers(variant, tuple(self.shape), scale_layout)[1:], device)
        layouts = zip(
            field_layouts(variant, self.scale_layout), field_layouts(variant, scale_layout), strict=True
        )
        for field, (old, new), source, target in zip(
            variant.separate_fields, layouts, self._parts[1:], fields, strict=True
        ):
            packing.write_field(target, field, new, packing.read_field(source, field, old, size).to(device))
        return assemble(self._key, self._names, [self.codes.to(device), *fields], self.shape, scale_layout)

    def _field(self, name: str) -> torch.Tensor | None:
        if name in self._names:
            return self._parts[self._names.index(name)]
        if not _in_record(self._key, name):
            return None
        field = next(field for field in self.variant.fields if field.name == name)
        bits = packing.read_from_records(self.codes, self.variant, field, shapes.matrices_of(self.shape))
        stored = packing.narrowed(bits, field.format).view(field_dtype(field.format))
        return stored.reshape(shapes.cells_shape(self.shape, field.level))

    def __getattr__(self, name: str) -> torch.Tensor:
        found = None if name.startswith("_") else self._field(name)
        if found is None:
            raise AttributeError(f"this quantized tensor has no field or attribute {name!r}")
        return found

    def __getstate__(self) -> tuple[Any, ...]:
        """A pickle cannot hold torch's 8-bit floats, nor `torch.save` two views of different dtypes."""
        parts = [
            (part.view(torch.uint8).clone() if part.itemsize == 1 else part, part.dtype)
            for part in self._parts
        ]
        return self.scheme, self.variant.arch, parts, self.shape, self.scale_layout

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        restore_tensor(self, *state)

    def __repr__(self) -> str:
        where = f"scale_layout={self.scale_layout!r}, device='{self.device}'"
        return f"QuantizedTensor({self.scheme.name!r}, {list(self.shape)}, {where})"


def assemble(
    key: str, names: tuple[str, ...], parts: list[torch.Tensor], shape: torch.Size, scale_layout: str
) -> QuantizedTensor:
    """A tensor from parts that are known to be right."""
    q = object.__new__(QuantizedTensor)
    q._key, q._names, q._parts, q.shape, q.scale_layout = key, names, parts, shape, scale_layout
    return q


def laid_out(q: QuantizedTensor, scale_layout: str = "row_major") -> QuantizedTensor:
    """As `with_layout`, but itself if its bytes lie so."""
    return q if q.scale_layout == scale_layout and not q._is_repacked else q.with_layout(scale_layout)


def restore_tensor(
    q: QuantizedTensor,
    scheme: Scheme,
    arch: str | None,
    parts: list[Any],
    shape: torch.Size,
    scale_layout: str,
) -> QuantizedTensor:
    """Fills a blank one from a pickle, whose parts are checked like any caller's."""
    variant = scheme.on(arch)
    named = {name: bits.view(dtype) for name, (bits, dtype) in zip(variant.names, parts, strict=True)}
    q._key, q._names, q.shape, q.scale_layout = variant.key, variant.names, checked_shape(shape), scale_layout
    q._parts = storage.adopt(variant, tuple(q.shape), scale_layout, named)
    return q


def empty(
    scheme: Scheme | str,
    shape: Sequence[int],
    *,
    scale_layout: str = "row_major",
    device: torch.device | str | None = None,
    arch: str | None = None,
) -> QuantizedTensor:
    """An uninitialised quantized tensor, to pass as `out`."""
    device, size = torch.empty(0, device=device).device, checked_shape(shape)
    variant = resolve(scheme).on(check_arch(arch) or arch_of(device))
    parts = storage.allocate(storage.buffers(variant, tuple(size), scale_layout), device)
    return assemble(variant.key, variant.names, parts, size, scale_layout)


def checked_shape(shape: Sequence[int]) -> torch.Size:
    try:
        size = torch.Size(shape)
    except TypeError:
        raise TypeError(f"shape must be a sequence of integers, not {shape!r}") from None
    if any(extent < 0 for extent in size):
        raise ValueError(f"shape must not be negative: {list(size)}")
    return size


@constant_when_traced
def branch_of(
    scheme: str, device: torch.device, arch: str | None, codes: torch.dtype | None = None
) -> tuple[str, tuple[str, ...]]:
    """Its key, and the names of its parts."""
    variant = storage.variant_of_codes(resolve(scheme), codes, check_arch(arch) or arch_of(device))
    return variant.key, variant.names


@constant_when_traced
def _dtype_mismatch(key: str, scale_layout: str, *dtypes: torch.dtype) -> str | None:
    variant = VARIANTS[key]
    parts = zip(variant.names, dtypes, storage.buffers(variant, (1, 1), scale_layout), strict=True)
    found = (storage.dtype_mismatch(name, own, buffer.dtype, variant.scheme) for name, own, buffer in parts)
    return next(filter(None, found), None)


@constant_when_traced
def _in_record(key: str, name: str) -> bool:
    return any(field.name == name for field in VARIANTS[key].fields)
