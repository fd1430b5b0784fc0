"""What a conversion will do with each tensor, decided from shapes alone so that every rank agrees."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from qgen import sharding, slabs
from qgen.checkpoints import structure
from qgen.checkpoints.checkpoint import Checkpoint, non_finite_field
from qgen.checkpoints.formats import compressed_limits, native, write_compressed
from qgen.checkpoints.formats.write_compressed import Form, form_of
from qgen.checkpoints.structure import Structure
from qgen.checkpoints.weights import Weights
from qgen.dsl.ir.levels import TENSOR, Level
from qgen.nn.holder import Activations
from qgen.nn.selection import check_patterns, is_skipped
from qgen.runtime.core.operand import Matrix
from qgen.runtime.core.scheme import Scheme
from qgen.runtime.core.tensor import QuantizedTensor, empty

Format = Literal["auto", "compressed-tensors", "qgen"]

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))
"""Engines join these layers, and then have room for one global scale."""
INPUT_FIELD = re.compile(r"\.input_(global_scale|scale|zero_point)$")
KV_SCALE = re.compile(r"\.(k|v|kv)_scale$")


@dataclass
class Plan:
    source: Checkpoint
    structure: Structure
    weights: Weights
    scheme: Scheme
    activations: Scheme | None
    static: bool
    form: Form | None
    """None for qgen's own format."""
    quantized: dict[str, None]
    notes: list[str]
    levels: dict[str, Level] = field(default_factory=dict)
    """In compressed-tensors, that of each quantized weight."""
    extra: dict[str, Tensor] = field(default_factory=dict)
    """KV scales, by the names that they are saved under."""
    inputs: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    """Static fields, by weight."""
    schemes: dict[str, Scheme] = field(default_factory=dict)
    """Those of a mix, by weight."""
    rounded: Mapping[str, QuantizedTensor] = field(default_factory=dict)
    """The weights that are quantized already."""
    _joined: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    """The fields that fused layers share, by the first of them."""

    @property
    def names(self) -> list[str]:
        """The source's input scales belong to its own activations, and so stay behind."""
        replaced = INPUT_FIELD if not self.extra else re.compile(f"{INPUT_FIELD.pattern}|{KV_SCALE.pattern}")
        return [name for name in self.weights.roles if not replaced.search(name)] + list(self.extra)

    def scheme_of(self, name: str) -> Scheme:
        return self.schemes.get(name, self.scheme)

    def size(self, name: str) -> int:
        """In bytes, nearly."""
        if name in self.extra:
            return self.extra[name].nbytes
        x, shape = self.source.meta(self.weights.origin(name)), self.weights.shape(name)
        if name in self.quantized:
            return empty(self.scheme_of(name), shape, device="meta").nbytes
        return shape.numel() * (x.dtype if isinstance(x, Tensor) else self.source.dtype).itemsize

    def converted(self, name: str, device: torch.device) -> Matrix:
        if name in self.extra:
            return self.extra[name]
        if name not in self.quantized:
            return self.weights.plain(name)
        if name in self.rounded:
            return self.rounded[name]
        x = self.weights.matrix(name).to(device)
        q = slabs.quantized(x, self.scheme_of(name), given=self.shared(name, device)).to("cpu")
        if not all(end.isfinite() for slab in slabs.slabs(x) for end in slab.aminmax()):
            raise ValueError(f"{name} holds NaN or Inf: mend it, or skip it")
        if bad := non_finite_field(q):
            raise ValueError(
                f"{name}: {q.scheme} gives it a {bad} that is not finite; `qgen verify` may say why"
            )
        return q

    def shared(self, name: str, device: torch.device) -> dict[str, Tensor]:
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
            present = (self.weights.matrix(each).to(device) for each in siblings if each in self.quantized)
            self._joined[siblings[0]] = sharding.tensor_scales(
                (slab for x in present for slab in slabs.slabs(x)), self.scheme, arch=slabs.ARCH
            )
        return self._joined[siblings[0]]

    def flatten(self, tensors: dict[str, Matrix]) -> tuple[dict[str, Tensor], dict[str, str]]:
        inputs = {
            name: Activations(self.activations, self.inputs.get(name, {}))
            for name in tensors
            if self.activations and name in self.quantized
        }
        if self.form is None:
            return native.flatten(tensors, inputs, self._transposed)
        flat, dtype = {}, self.source.dtype
        for name in list(tensors):
            if isinstance(value := tensors.pop(name), Tensor):
                flat[name] = value
            else:
                flat |= write_compressed.flatten(name, value, self.form, self.levels[name], dtype)
            if name in inputs and self.form.inputs:
                flat |= write_compressed.flatten_input(name, inputs[name], self.form.inputs, dtype)
        return flat, {"format": "pt"}

    @property
    def _transposed(self) -> set[str]:
        return {name for name in self.quantized if self.weights.roles[name].transposed}

    def config(self) -> dict[str, Any]:
        if self.form is None:
            return {"quant_method": native.KEY, "version": native.version_for(bool(self._transposed))}
        # transformers takes the first group for that of the experts.
        roles = self.weights.roles
        order = sorted(
            self.levels, key=lambda name: (roles[name].kind != "expert", -self.levels[name].columns)
        )
        groups: dict[Level, list[str]] = {}
        for name in order:
            groups.setdefault(self.levels[name], []).extend(self._modules(name))
        plain = [name for name in roles if name not in self.quantized and len(self.weights.shape(name)) == 2]
        ignored = {module for name in plain for module in self._modules(name)}
        ignored |= {alias for module in self.structure.linears for alias in self._aliases(module)}
        ignored = (ignored | {"lm_head"}).difference(*groups.values())
        if self.structure.whole:
            groups[self.levels[order[0]]] = ["Linear"]
        has_kv = any(re.search(r"(?<!_proj)\.[kv]_scale$", name) for name in self.names)
        return write_compressed.config(self.form, groups, self.static, sorted(ignored), has_kv)

    def _modules(self, name: str) -> list[str]:
        """A layer's name in the file, which vLLM goes by, and its names in transformers."""
        target = self.weights.roles[name].target
        loaded = self._aliases(target.removesuffix(".weight")) if target.endswith(".weight") else []
        return list(dict.fromkeys([name.removesuffix(".weight")] * name.endswith(".weight") + loaded))

    def _aliases(self, module: str) -> list[str]:
        """A model with a head loads into its base class too, and the other way round."""
        if not self.structure.prefix:
            return [module]
        prefix = f"{self.structure.prefix}."
        return [module, module.removeprefix(prefix) if self.structure.whole else prefix + module]


def make(
    source: Checkpoint,
    scheme: Scheme,
    activations: Scheme | None,
    calibrated: bool,
    skip: Iterable[str],
    format: Format,
) -> Plan:
    for each in filter(None, (scheme, activations)):
        if reason := each.variants[0].cannot_quantize:
            raise ValueError(f"cannot convert with {each}: {reason}")
    skip, notes, found = list(skip), list[str](), structure.of(source)
    check_patterns(skip, [*source, *(role.target for role in found.roles.values())])
    roles = {
        name: role
        for name, role in found.roles.items()
        if not (is_skipped(name, skip) or is_skipped(role.target, skip))
    }
    wanted = {name for name, role in roles.items() if role.kind != "other" and _has_floats(source, name)}
    static = (
        calibrated
        and activations is not None
        and any(f.level == TENSOR for f in activations.variants[0].fields)
    )
    if not wanted:
        raise ValueError(f"{source.source.name} has no weights to quantize")
    form, reason = (
        _form(source, found, wanted, scheme, activations, static) if format != "qgen" else (None, "")
    )
    if form is None and format == "compressed-tensors":
        raise ValueError(f"cannot write compressed-tensors: {reason}")
    weights, levels = Weights(source, found.roles), {}
    if form is None:
        notes += [f"The format is qgen's own, as {reason}."] * bool(reason)
        if "model_type" in source.config:
            notes.append(
                "Load it with qgen.load_model, or import qgen.plugins.transformers before from_pretrained."
            )
    else:
        scheme = write_compressed.in_dtype(scheme, source.dtype)
        apart = [n for n, role in found.roles.items() if role.pieces and (n in wanted or role.needs_pieces)]
        weights = Weights(source, found.roles, apart)
        levels = _levels(
            weights, [name for name in weights.roles if weights.origin(name) in wanted], form, notes
        )
        if not (wanted := set(levels)):
            raise ValueError(f"{source.source.name} has no weights to quantize. {' '.join(notes)}")
        # Nor does "auto" turn to qgen's format: transformers alone would load that with random weights.
        if obstacle := found.doubt or compressed_limits.obstacle(weights.roles, wanted, form):
            raise ValueError(
                f"cannot write compressed-tensors: {obstacle}. "
                "`--format qgen` writes any scheme, for `qgen.load_model`"
            )
    if missed := [name for name, role in roles.items() if _is_missed(source, name, role)]:
        notes.append(
            f"{len(missed)} tensors of experts stay plain, as their layout is not known: {missed[0]}, ..."
        )
    if activations is None and any(INPUT_FIELD.search(name) for name in source):
        notes.append("The source's input scales are left out, as no activation scheme was named.")
    quantized = dict.fromkeys(name for name in weights.roles if name in wanted)
    return Plan(source, found, weights, scheme, activations, static, form, quantized, notes, levels)


def _has_floats(source: Checkpoint, name: str) -> bool:
    x = source.meta(name)
    return 0 not in x.shape and (isinstance(x, QuantizedTensor) or x.dtype in FLOATS)


def _is_missed(source: Checkpoint, name: str, role: structure.Role) -> bool:
    of_experts = ".experts." in name and not name.endswith("bias")
    return role.kind == "other" and of_experts and len(source.meta(name).shape) > 1


def _levels(weights: Weights, wanted: list[str], form: Form, notes: list[str]) -> dict[str, Level]:
    """The granularity of each weight that compressed-tensors can hold."""
    # transformers decodes all experts with one group size.
    experts = math.gcd(*(weights.shape(name)[-1] for name in wanted if weights.roles[name].kind == "expert"))
    levels, left = {}, dict[str, list[str]]()
    for name in wanted:
        role = weights.roles[name]
        if role.kind == "linear" and role.reworked:
            left.setdefault("transformers rearranges them as it loads", []).append(name)
        elif level := form.level_for(experts if role.kind == "expert" else weights.shape(name)[-1]):
            levels[name] = level
        else:
            left.setdefault("their rows are not whole groups", []).append(name)
    notes += [f"{len(names)} weights stay plain, as {why}: {names[0]}, ..." for why, names in left.items()]
    return levels


def _form(
    source: Checkpoint,
    found: Structure,
    wanted: set[str],
    scheme: Scheme,
    activations: Scheme | None,
    static: bool,
) -> tuple[Form | None, str]:
    """Or why there is none."""
    if (form := form_of(scheme)) is None:
        return None, f"compressed-tensors has nothing like {scheme}"
    inputs = form_of(activations) if activations else None
    if activations and not (inputs and write_compressed.input_arguments(inputs, static)):
        kind = "activations" if static else "uncalibrated activations"
        return None, f"compressed-tensors has no {kind} like {activations}"
    linears = [
        (name, role) for name in wanted if (role := found.roles[name]).kind == "linear" and not role.reworked
    ]
    if source.method == "gguf" or any(
        role.transposed or not name.endswith(".weight") for name, role in linears
    ):
        return None, "the weights are not those of transformers' linear layers"
    return replace(form, inputs=inputs), ""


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
