"""The ops as torch.compile sees them: opaque calls, so that no backend's roundings are optimised away.

An op's schema cannot hold a scheme or a quantized tensor, so they travel as keys and lists of tensors.
"""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from qgen.runtime import storage
from qgen.runtime.devices import arch_of, check_arch
from qgen.runtime.producer import Producer, resolve_producer
from qgen.runtime.scheme import VARIANTS, Scheme, resolve
from qgen.runtime.tensor import QuantizedTensor, assemble
from qgen.runtime.tracing import constant_when_traced, key_of

_COMMON = "Tensor[] source, SymInt[] shape, ScalarType dtype, str options"
_library = torch.library.Library("qgen", "DEF")
_library.define(f"quantize({_COMMON}, Tensor[] given) -> Tensor[]")
_library.define(f"quantize_into({_COMMON}, Tensor[] given, Tensor(a!)[] out, SymInt[] out_shape) -> ()")
_library.define(f"dequantize({_COMMON}) -> Tensor")
_library.define(f"dequantize_into({_COMMON}, Tensor(a!) out) -> ()")
_library.define("empty(Tensor like, SymInt[] shape, str options) -> Tensor[]")
_library.define(
    "call(str options, SymInt[] sizes, float[] numbers, Tensor[] read, Tensor(a!)[] written) -> ()"
)

CALLS: dict[str, Callable[..., Any]] = {}
"""Ops that only fill their arguments, by name."""


def quantize(
    source: torch.Tensor | QuantizedTensor,
    scheme: Scheme | str,
    dtype: torch.dtype,
    scale_layout: str,
    backend: str | None,
    arch: str | None,
    out: QuantizedTensor | None,
    given: Mapping[str, Any],
) -> QuantizedTensor:
    stored = None if isinstance(source, torch.Tensor) else (source._key, source.scale_layout)
    parts = [source] if isinstance(source, torch.Tensor) else source._parts
    key, names = _branch(key_of(scheme), source.device, arch)
    into = None if out is None else (out._key, out.scale_layout)
    options = _options(stored, backend, arch, key, scale_layout, into, tuple(given))
    values = [_as_tensor(value, source.device) for value in given.values()]
    if out is None:
        made = torch.ops.qgen.quantize(parts, source.shape, dtype, options, values)
        return assemble(key, names, made, source.shape, scale_layout)
    torch.ops.qgen.quantize_into(parts, source.shape, dtype, options, values, out._parts, out.shape)
    return out


def dequantize(
    q: QuantizedTensor, dtype: torch.dtype, backend: str | None, arch: str | None, out: torch.Tensor | None
) -> torch.Tensor:
    options = _options((q._key, q.scale_layout), backend, arch)
    if out is None:
        return torch.ops.qgen.dequantize(q._parts, q.shape, dtype, options)  # type: ignore[no-any-return]
    torch.ops.qgen.dequantize_into(q._parts, q.shape, dtype, options, out)
    return out


def produce(
    x: torch.Tensor,
    producer: Producer | str,
    scheme: Scheme | str,
    scale_layout: str,
    backend: str | None,
    arch: str | None,
    out: QuantizedTensor | None,
    given: Mapping[str, Any],
) -> QuantizedTensor:
    producer = producer.key if isinstance(producer, Producer) else producer
    (gated, writes_back), (key, names) = _form(producer), _branch(key_of(scheme), x.device, arch)
    written = {name: v for name, v in given.items() if name == "residual" and writes_back}
    read = {name: v for name, v in given.items() if name not in written}
    if out is None:  # an op cannot both write the residual and return a list
        shape = torch.Size((*x.shape[:-1], x.shape[-1] // 2)) if gated else x.shape
        parts = torch.ops.qgen.empty(x, shape, _options(key, scale_layout))
        out = assemble(key, names, parts, shape, scale_layout)
    settings = {"scheme": key_of(scheme), "scale_layout": scale_layout, "backend": backend, "arch": arch}
    call("produce", {"x": x, **read}, {"out": out, **written}, producer=producer, **settings)
    return out


def call(
    name: str, read: Mapping[str, Any], written: Mapping[str, Any], **settings: str | bool | None
) -> None:
    """`CALLS[name]`, with these as its keyword arguments: tensors, quantized tensors, numbers or None."""
    forms: list[tuple[Any, ...]] = []
    sizes: list[int] = []
    numbers: list[float] = []
    lists: tuple[list[torch.Tensor], list[torch.Tensor]] = [], []
    for arguments, tensors in zip((read, written), lists, strict=True):
        for argument, value in arguments.items():
            if isinstance(value, QuantizedTensor):
                forms.append((argument, "quantized", value._key, value.scale_layout, len(value.shape)))
                sizes.extend(value.shape)
                tensors.extend(value._parts)
            elif isinstance(value, torch.Tensor):
                forms.append((argument, "tensor"))
                tensors.append(value)
            else:
                forms.append((argument, "none" if value is None else "number"))
                numbers.extend(() if value is None else (float(value),))
    torch.ops.qgen.call(_options(name, tuple(forms), tuple(settings.items())), sizes, numbers, *lists)


def _as_tensor(value: Any, device: torch.device) -> torch.Tensor:
    return (
        value
        if isinstance(value, torch.Tensor)
        else torch.full((), value, dtype=torch.float32, device=device)
    )


@constant_when_traced
def _form(producer: str) -> tuple[bool, bool]:
    found = resolve_producer(producer)
    return found.gated, found.writes_back


@constant_when_traced
def _branch(scheme: str, device: torch.device, arch: str | None) -> tuple[str, tuple[str, ...]]:
    variant = resolve(scheme).on(check_arch(arch) or arch_of(device))
    return variant.key, variant.names


@constant_when_traced
def _options(*values: object) -> str:
    return json.dumps(values)


def _wrap(stored: Sequence[str], parts: Sequence[torch.Tensor], shape: Sequence[int]) -> QuantizedTensor:
    key, scale_layout = stored
    variant = VARIANTS[key]
    checked = storage.adopt(variant, tuple(shape), scale_layout, dict(zip(variant.names, parts, strict=True)))
    return assemble(key, variant.names, checked, torch.Size(shape), scale_layout)


def register(
    quantize: Callable[..., QuantizedTensor],
    requantize: Callable[..., QuantizedTensor],
    dequantize: Callable[..., torch.Tensor],
) -> None:
    """Give the opaque ops their eager bodies."""

    def encode(source: Any, shape: Any, dtype: torch.dtype, options: str, given: Any, *out: Any) -> Any:
        stored, backend, arch, key, scale_layout, into, names = json.loads(options)
        rest = dict(zip(names, given, strict=True), scale_layout=scale_layout, backend=backend, arch=arch)
        rest["out"] = _wrap(into, *out) if into else None
        scheme = VARIANTS[key].scheme
        if stored:
            q = requantize(_wrap(stored, source, shape), scheme, dtype=dtype, **rest)
        else:
            q = quantize(source[0], scheme, **rest)
        return None if into else q._parts

    def decode(source: Any, shape: Any, dtype: torch.dtype, options: str, out: Any = None) -> Any:
        stored, backend, arch = json.loads(options)
        values = dequantize(_wrap(stored, source, shape), dtype, backend=backend, arch=arch, out=out)
        return values if out is None else None

    def fake_encode(source: Any, shape: Any, dtype: torch.dtype, options: str, given: Any) -> Any:
        return _empty(source[0], shape, json.dumps(json.loads(options)[3:5]))

    def fake_decode(source: Any, shape: Any, dtype: torch.dtype, options: str) -> Any:
        return source[0].new_empty(shape, dtype=dtype)

    _define("quantize", encode, fake_encode)
    _define("quantize_into", encode)
    _define("dequantize", decode, fake_decode)
    _define("dequantize_into", decode)


def _call(options: str, sizes: list[int], numbers: list[float], read: Any, written: Any) -> None:
    name, forms, settings = json.loads(options)
    extents, tensors, arguments = iter(sizes), iter((*read, *written)), dict(settings)
    plain: dict[str, Iterator[Any]] = {
        "tensor": tensors,
        "number": iter(numbers),
        "none": itertools.repeat(None),
    }
    for argument, kind, *stored in forms:
        if kind in plain:
            arguments[argument] = next(plain[kind])
        else:
            parts = [next(tensors) for _ in VARIANTS[stored[0]].names]
            arguments[argument] = _wrap(stored[:2], parts, [next(extents) for _ in range(stored[2])])
    CALLS[name](**arguments)


def _empty(like: torch.Tensor, shape: Sequence[int], options: str) -> list[torch.Tensor]:
    key, scale_layout = json.loads(options)
    return storage.allocate(storage.buffers(VARIANTS[key], tuple(shape), scale_layout), like.device)


def _define(name: str, body: Callable[..., Any], fake: Callable[..., Any] = lambda *_: None) -> None:
    _library.impl(name, body, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"qgen::{name}", fake, lib=_library)


_define("empty", _empty, _empty)
_define("call", _call)
