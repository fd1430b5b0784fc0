"""qgen's own format: safetensors whose metadata holds the specs of their schemes."""

import functools
import json
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qgen.checkpoints.checkpoint import Entry, Parts
from qgen.checkpoints.errors import CheckpointError
from qgen.checkpoints.formats.settings import setting
from qgen.checkpoints.stored import metadata_of
from qgen.nn.holder import Activations
from qgen.runtime.core import storage
from qgen.runtime.core.operand import Matrix
from qgen.runtime.core.reordered import ReorderedTensor
from qgen.runtime.core.scheme import Scheme, restore
from qgen.runtime.core.tensor import QuantizedTensor, assemble, checked_shape, laid_out

KEY, VERSION = "qgen", 2
"""Version 2 has `transposed`, which a reader of version 1 would overlook. A file without it says 1."""
PORTABLE = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8)
"""The other one-byte dtypes are stored as uint8, as older versions of safetensors lack them."""


def _stored_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype.itemsize == 1 and dtype not in PORTABLE else dtype


def flatten(
    tensors: Mapping[str, Matrix], inputs: Mapping[str, Activations], transposed: Container[str] = ()
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors and its metadata. That has one key, as safetensors writes several in any order."""
    flat, described, specs = [], {}, dict[Scheme, int]()
    for name, value in tensors.items():
        if not isinstance(value, QuantizedTensor):
            storage.check_tensor(value, name)
            flat.append((name, value))
            continue
        q = value.stored if isinstance(value, ReorderedTensor) else value
        described[name] = own = {
            "scheme": specs.setdefault(q.scheme, len(specs)),
            "shape": list(q.shape),
            "scale_layout": q.scale_layout,
        }
        own["arch"], own["reordered"] = q.variant.arch, q is not value
        if name in transposed:
            own["transposed"] = True
        parts = laid_out(q).parts
        flat += [(f"{name}.{part}", each.view(_stored_dtype(each.dtype))) for part, each in parts.items()]
        flat += [(f"{name}.column-order", value.order)] if q is not value else []
        if name in inputs:
            scheme, given = inputs[name]
            own["input"] = {"scheme": specs.setdefault(scheme, len(specs)), "given": list(given)}
            flat += [(input_name(name, field), each) for field, each in given.items()]
    # A loader without qgen would find no weights, and leave them random. It stops at one of the wrong shape.
    flat += [(name, torch.empty(0, device="cpu")) for name in list(described)[:1]]
    if len(found := dict(flat)) < len(flat):
        names = [name for name, _ in flat]
        raise ValueError(
            f"two tensors would be stored as {next(name for name in names if names.count(name) > 1)}"
        )
    listed = [{"name": scheme.name, "spec": scheme.text} for scheme in specs]
    version = version_for(any("transposed" in own for own in described.values()))
    return found, {KEY: json.dumps({"version": version, "schemes": listed, "tensors": described})}


def version_for(any_transposed: bool) -> int:
    return VERSION if any_transposed else 1


def input_name(weight: str, field: str) -> str:
    return f"{weight.removesuffix('.weight')}.input_{field}"


def entries(file: Path) -> dict[str, Entry] | None:
    """None for a file of another format."""
    if (text := metadata_of(file).get(KEY)) is None:
        return None
    try:
        header = json.loads(text)
        if not 1 <= (version := setting(header, "version", int)) <= VERSION:
            raise ValueError(
                f"its version is {version}, and this qgen reads 1 to {VERSION}: a later qgen wrote it"
            )
        specs = setting(header, "schemes", list)
        return {
            name: Entry(
                functools.partial(_read, name, own, specs),
                functools.partial(_input, name, own, specs),
                transposed=setting(own, "transposed", bool, False),
            )
            for name, own in setting(header, "tensors", dict).items()
        }
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot read the metadata of {file}: {error}") from None


def _scheme(own: Any, specs: list[Any]) -> Scheme:
    if not 0 <= (number := setting(own, "scheme", int)) < len(specs):
        raise ValueError(f"the file has no scheme {number}")
    return restore(setting(specs[number], "name", str), setting(specs[number], "spec", str))


def _read(name: str, own: Any, specs: list[Any], parts: Parts) -> QuantizedTensor:
    variant = _scheme(own, specs).on(setting(own, "arch", str, None))
    shape = checked_shape(setting(own, "shape", list))
    buffers = zip(variant.names, storage.buffers(variant, tuple(shape), "row_major"), strict=True)
    found = [
        parts.get(f"{name}.{part}", b.shape, _stored_dtype(b.dtype)).view(b.dtype) for part, b in buffers
    ]
    q = assemble(variant.key, variant.names, found, shape, "row_major")
    layout = setting(own, "scale_layout", str)
    q = q if parts.dry else laid_out(q, layout)
    if not setting(own, "reordered", bool, False):
        return q
    order = parts.get(f"{name}.column-order", tuple(shape[-1:]), torch.int64)
    if not parts.dry and not torch.equal(order.sort().values, torch.arange(shape[-1])):
        raise ValueError(f"{name}.column-order is not a permutation")
    return ReorderedTensor(q, order)


def _input(name: str, own: Any, specs: list[Any], parts: Parts) -> Activations | None:
    if (described := setting(own, "input", dict, None)) is None:
        return None
    given = {str(field): parts.get(input_name(name, field)) for field in setting(described, "given", list)}
    return Activations(_scheme(described, specs), given)
