"""What a conversion will do with each tensor, decided from shapes alone so that every rank agrees."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from qgen import sharding
from qgen.checkpoints import native, slabs, write_compressed
from qgen.checkpoints.checkpoint import Activations, Checkpoint, non_finite_field
from qgen.checkpoints.write_compressed import Form, form_of
from qgen.dsl.levels import TENSOR
from qgen.models.selection import check_patterns, is_skipped, is_usually_skipped
from qgen.runtime.matmul.product import Matrix
from qgen.runtime.scheme import Scheme
from qgen.runtime.tensor import QuantizedTensor, empty

Format = Literal["auto", "compressed-tensors", "qgen"]

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
TRANSPOSED_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
"""Their layers hold [K, N], and are not `Linear`."""
FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))
"""Engines join these layers, and then have room for one global scale."""
INPUT_FIELD = re.compile(r"\.input_(global_scale|scale|zero_point)$")
KV_SCALE = re.compile(r"\.(k|v|kv)_scale$")


@dataclass
class Plan:
    source: Checkpoint
    scheme: Scheme
    activations: Scheme | None
    static: bool
    form: Form | None
    """None for qgen's own format."""
    quantized: dict[str, None]
    notes: list[str]
    extra: dict[str, Tensor] = field(default_factory=dict)
    """KV scales, by the names that they are saved under."""
    inputs: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    """Static fields, by module."""
    _joined: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    """The fields that fused layers share, by the first of them."""

    @property
    def names(self) -> list[str]:
        """The source's input scales belong to its own activations, and so stay behind."""
        replaced = INPUT_FIELD if not self.extra else re.compile(f"{INPUT_FIELD.pattern}|{KV_SCALE.pattern}")
        return [name for name in self.source if not replaced.search(name)] + list(self.extra)

    def size(self, name: str) -> int:
        """In bytes, nearly."""
        x = self.extra[name] if name in self.extra else self.source.meta(name)
        if name in self.quantized:
            return empty(self.scheme, x.shape, device="meta").nbytes
        return x.nbytes if isinstance(x, Tensor) else x.shape.numel() * self.source.dtype.itemsize

    def converted(self, name: str, device: torch.device) -> Matrix:
        if name in self.extra:
            return self.extra[name]
        if name not in self.quantized:
            return slabs.values(self.source[name], self.source.dtype)
        x = self.source[name].to(device)
        q = slabs.quantized(x, self.scheme, given=self._shared(name, device)).to("cpu")
        if not all(end.isfinite() for slab in slabs.slabs(x) for end in slab.aminmax()):
            raise ValueError(f"{name} holds NaN or Inf: mend it, or skip it")
        if bad := non_finite_field(q):
            raise ValueError(
                f"{name}: {self.scheme} gives it a {bad} that is not finite; `qgen verify` may say why"
            )
        return q

    def _shared(self, name: str, device: torch.device) -> dict[str, Tensor]:
        parent, _, own = name.removesuffix(".weight").rpartition(".")
        siblings = [f"{parent}.{each}.weight" for names in FUSED if own in names for each in names]
        if (
            self.form is None
            or self.form.kind != "nvfp4"
            or not siblings
            or not slabs.parts_alone(self.scheme.variants[0])
        ):
            return {}
        if siblings[0] not in self._joined:
            present = (self.source[each].to(device) for each in siblings if each in self.quantized)
            self._joined[siblings[0]] = sharding.tensor_scales(
                (slab for x in present for slab in slabs.slabs(x)), self.scheme, arch=slabs.ARCH
            )
        return self._joined[siblings[0]]

    def flatten(self, tensors: dict[str, Matrix]) -> tuple[dict[str, Tensor], dict[str, str]]:
        inputs = {
            name: Activations(self.activations, self.inputs.get(name.removesuffix(".weight"), {}))
            for name in tensors
            if self.activations and name in self.quantized
        }
        if self.form is None:
            return native.flatten(tensors, inputs)
        flat, dtype = {}, self.source.dtype
        for name in list(tensors):
            if isinstance(value := tensors.pop(name), Tensor):
                flat[name] = value
            else:
                flat |= write_compressed.flatten(name, value, self.form, self._format, dtype)
            if name in inputs and self._input_form:
                flat |= write_compressed.flatten_input(name, inputs[name], self._input_form, dtype)
        return flat, {"format": "pt"}

    @property
    def _input_form(self) -> Form | None:
        return form_of(self.activations) if self.activations else None

    @property
    def _format(self) -> str:
        assert self.form is not None
        return write_compressed.format_of(self.form, self._input_form)

    def config(self) -> dict[str, Any]:
        if self.form is None:
            return {"quant_method": native.KEY, "version": native.VERSION}
        matrices = {name: self.source.meta(name).shape for name in self.source if name.endswith(".weight")}
        levels = {
            name[:-7]: level for name in self.quantized if (level := self.form.level_for(matrices[name][-1]))
        }
        ignored = {
            name[:-7] for name, shape in matrices.items() if len(shape) == 2 and name not in self.quantized
        }
        inputs = write_compressed.input_arguments(self._input_form, self.static) if self._input_form else None
        has_kv = any(re.search(r"(?<!_proj)\.[kv]_scale$", name) for name in self.names)
        return write_compressed.config(
            self.form, self._format, levels, inputs, sorted({*ignored, "lm_head"}), has_kv
        )


def make(
    source: Checkpoint,
    scheme: Scheme,
    activations: Scheme | None,
    calibrated: bool,
    skip: Iterable[str],
    format: Format,
) -> Plan:
    for each in filter(None, (scheme, activations)):
        if reason := each.variants[0].obstacle:
            raise ValueError(f"cannot convert with {each}: {reason}")
    skip, notes = list(skip), []
    check_patterns(skip, source)
    floats = {
        name: x.shape
        for name in source
        if isinstance(x := source.meta(name), QuantizedTensor) or x.dtype in FLOATS
    }
    named = any(name.endswith(".weight") for name in floats)
    wanted = [
        name
        for name, shape in floats.items()
        if 0 not in shape
        and not (is_usually_skipped(name) or is_skipped(name, skip))
        and (len(shape) == 2 and name.endswith(".weight") if named else len(shape) > 1)
    ]
    static = (
        calibrated
        and activations is not None
        and any(f.level == TENSOR for f in activations.variants[0].fields)
    )
    form, reason = _form(source, scheme, activations, static, named) if format != "qgen" else (None, "")
    if form is None and format == "compressed-tensors":
        raise ValueError(f"cannot write compressed-tensors: {reason}")
    if form is None:
        notes += [f"The format is qgen's own, as {reason}."] * bool(reason)
        wanted += [
            n
            for n, shape in floats.items()
            if named and len(shape) == 3 and ".experts." in n and not is_skipped(n, skip)
        ]
    else:
        scheme = write_compressed.in_dtype(scheme, source.dtype)
        if ragged := [name for name in wanted if form.level_for(floats[name][-1]) is None]:
            notes.append(
                f"{len(ragged)} weights stay plain, as their rows are not whole groups: {ragged[0]}, ..."
            )
            wanted = [name for name in wanted if name not in ragged]
    if not wanted:
        raise ValueError(f"{source.source.name} has no weights to quantize. {' '.join(notes)}".strip())
    if activations is None and any(INPUT_FIELD.search(name) for name in source):
        notes.append("The source's input scales are left out, as no activation scheme was named.")
    return Plan(source, scheme, activations, static, form, dict.fromkeys(wanted), notes)


def _form(
    source: Checkpoint, scheme: Scheme, activations: Scheme | None, static: bool, named: bool
) -> tuple[Form | None, str]:
    """Or why there is none."""
    if (form := form_of(scheme)) is None:
        return None, f"compressed-tensors has nothing like {scheme}"
    if activations and not ((own := form_of(activations)) and write_compressed.input_arguments(own, static)):
        return (
            None,
            f"compressed-tensors has no {'' if static else 'uncalibrated '}activations like {activations}",
        )
    if not named or source.method == "gguf" or source.config.get("model_type") in TRANSPOSED_MODELS:
        return None, "the weights are not those of transformers' linear layers"
    return form, ""


def shards(plan: Plan, most_bytes: float) -> list[list[str]]:
    found: list[list[str]] = []
    room = -1.0
    for name in plan.names:
        if (size := plan.size(name)) > room:
            found.append([])
            room = most_bytes
        found[-1].append(name)
        room -= size
    return found
