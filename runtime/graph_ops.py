"""The ops as torch.compile sees them: opaque calls, so that no backend's roundings are optimised away.

An op's schema cannot hold a scheme or a quantized tensor, so they travel as keys and lists of tensors.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from qgen.runtime import storage
from qgen.runtime.devices import arch_of, check_arch
from qgen.runtime.scheme import VARIANTS, Scheme, resolve
from qgen.runtime.tensor import QuantizedTensor, assemble
from qgen.runtime.tracing import constant_when_traced, key_of

_COMMON = "Tensor[] source, SymInt[] shape, ScalarType dtype, str options"
_library = torch.library.Library("qgen", "DEF")
_library.define(f"quantize({_COMMON}, Tensor[] given) -> Tensor[]")
_library.define(f"quantize_into({_COMMON}, Tensor[] given, Tensor(a!)[] out, SymInt[] out_shape) -> ()")
_library.define(f"dequantize({_COMMON}) -> Tensor")
_library.define(f"dequantize_into({_COMMON}, Tensor(a!) out) -> ()")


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
    values = [
        v if isinstance(v, torch.Tensor) else torch.full((), v, dtype=torch.float32, device=source.device)
        for v in given.values()
    ]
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
        key, scale_layout = json.loads(options)[3:5]
        return storage.allocate(storage.buffers(VARIANTS[key], tuple(shape), scale_layout), source[0].device)

    def fake_decode(source: Any, shape: Any, dtype: torch.dtype, options: str) -> Any:
        return source[0].new_empty(shape, dtype=dtype)

    bodies: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
        "quantize": (encode, fake_encode),
        "quantize_into": (encode, lambda *_: None),
        "dequantize": (decode, fake_decode),
        "dequantize_into": (decode, lambda *_: None),
    }
    for name, (body, fake) in bodies.items():
        _library.impl(name, body, "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"qgen::{name}", fake, lib=_library)
