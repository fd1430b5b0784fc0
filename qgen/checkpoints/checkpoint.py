"""A checkpoint as a lazy mapping, and what each format's reader tells it."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from qgen.checkpoints.codes import STATIC_SCALE, check_plain
from qgen.checkpoints.errors import CheckpointError
from qgen.checkpoints.files import Source
from qgen.checkpoints.stored import DTYPES, Weight
from qgen.dsl.ir.formats import FloatFormat
from qgen.kv.scales import Scales, checked_scales, resolve_scales
from qgen.nn.holder import Activations
from qgen.runtime.core.operand import Matrix
from qgen.runtime.core.shapes import squeezed
from qgen.runtime.core.tensor import QuantizedTensor

Result = TypeVar("Result")


class Parts:
    """What a reader may ask of the stored tensors. In a dry run it gets them on the meta device."""

    def __init__(self, stored: Mapping[str, Weight], dry: bool) -> None:
        self.stored, self.dry, self.used = stored, dry, set[str]()

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def get(
        self, name: str, shape: tuple[int, ...] | None = None, dtype: Any = None, now: bool = False
    ) -> Tensor:
        """`dtype` may be several. `now` reads it even in a dry run."""
        if name not in self.stored:
            raise ValueError(f"{name} is missing")
        weight, found = self.stored[name], DTYPES.get(self.stored[name].dtype)
        dtypes = dtype if isinstance(dtype, tuple) else (dtype or found,)
        if found is None or found not in dtypes:
            wanted = " or ".join(map(str, dtypes)) if dtype else "one that torch has"
            raise ValueError(f"{name} has dtype {found or weight.dtype}, not {wanted}")
        if shape is not None and squeezed(weight.shape) != squeezed(shape):
            raise ValueError(f"{name} has shape {list(weight.shape)}, where the config implies {list(shape)}")
        self.used.add(name)
        tensor = (
            torch.empty(weight.shape, dtype=found, device="meta") if self.dry and not now else weight.read()
        )
        return tensor if shape is None else tensor.view(shape)

    def matrix(self, name: str, dtype: Any) -> Tensor:
        tensor = self.get(name, None, dtype)
        if tensor.ndim < 2:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, which is not a matrix's")
        return tensor


@dataclass(frozen=True)
class Entry:
    build: Callable[[Parts], Matrix]
    activations: Callable[[Parts], Activations | None] = lambda parts: None
    to_run: Callable[[Any], Matrix] = lambda weight: weight
    """The same weight in the form that multiplies fastest."""
    transposed: bool = False


class Checkpoint(Mapping[str, Matrix]):
    """Parameters by name, as tensors or quantized tensors on the CPU. Each is read when it is asked for.

    Attributes:
        config: the model's config.json, or nothing.
        method: the format, such as "compressed-tensors"; None where nothing is quantized.
    """

    def __init__(
        self,
        source: Source,
        config: dict[str, Any],
        method: str | None,
        stored: dict[str, Weight],
        entries: dict[str, Entry],
    ) -> None:
        self.source, self.config, self.method, self._stored = source, config, method, stored
        dry = Parts(stored, dry=True)
        self._layouts = {name: _naming(name, entry.build, dry) for name, entry in entries.items()}
        self._entries = dict(entries)
        left = {name: stored[name] for name in sorted(stored.keys() - dry.used)}
        if method != "qgen":  # which says of each tensor whether it is quantized
            check_plain(left, method)
        for name in left:
            if name in entries and method == "qgen" and left[name].shape == (0,):
                continue  # it is there to stop other loaders
            if name in entries:
                raise CheckpointError(f"{name} is stored both plain and quantized")
            self._entries[name] = Entry(lambda parts, name=name: parts.get(name))  # type: ignore[misc]
            self._layouts[name] = _naming(name, self._entries[name].build, dry)
        self._names = sorted(self._entries)
        for name in filter(STATIC_SCALE.search, self._names):
            _naming(name, self._check_static_scale, name)

    def _check_static_scale(self, name: str) -> None:
        """Attention may have one for each head."""
        if not isinstance(scale := self[name], Tensor):
            return
        text = self.config.get("text_config")
        sizes = text if isinstance(text, dict) else self.config
        heads = [sizes.get(f"num_{kind}_heads") for kind in ("key_value", "attention")]
        several = self.method in ("compressed-tensors", "qgen") or scale.numel() in heads
        for each in scale.flatten() if several else [scale]:
            checked_scales("sm90", **{name: each})

    def __getitem__(self, name: str) -> Matrix:
        found = _naming(name, self._entries[name].build, Parts(self._stored, dry=False))
        if isinstance(found, QuantizedTensor) and (bad := non_finite_field(found)):
            raise CheckpointError(f"{name}: its {bad} is not finite: it holds NaN or Inf")
        return found

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<checkpoint {self.source.name}: {len(self)} tensors, {self.method or 'not quantized'}>"

    def meta(self, name: str) -> Matrix:
        """A parameter's shape, dtype or scheme, on the meta device and without reading it."""
        return self._layouts[name]

    def to_run(self, name: str) -> Matrix:
        """A weight in the form that multiplies fastest. Its values may lack a last rounding to 16 bits."""
        return self._entries[name].to_run(self[name])

    def transposed(self, name: str, conv1d: bool = False) -> bool:
        """Whether this weight is the transpose, in its last two dimensions, of the model's parameter.

        GPTQ and AWQ store a Conv1D as the Linear that does the same, and do not say so.
        `conv1d` tells whether the model's layer is one.
        """
        packed = self.method in ("gptq", "awq") and isinstance(self.meta(name), QuantizedTensor)
        return self._entries[name].transposed or (packed and conv1d)

    def activations(self, name: str) -> Activations | None:
        """How the input of this weight's layer is quantized, if it is."""
        return _naming(name, self._entries[name].activations, Parts(self._stored, dry=False))

    def kv_scales(self, arch: str | None = None) -> dict[str, Scales]:
        """By attention module, as `qgen.kv.resolve_scales` would give them.

        Where each head has its own scales, they are fp32 tensors of shape [heads].
        """
        found: dict[str, dict[str, Any]] = {}
        for name in self:
            if match := re.fullmatch(r"(.*?)(?:\.[kv]_proj)?\.(k|v|kv)_scale", name):
                found.setdefault(match[1], {"k": None, "v": None})[match[2][0]] = self[name]
        return {module: _resolved(own["k"], own["v"], arch) for module, own in found.items()}

    @property
    def dtype(self) -> torch.dtype:
        """The model's: as its config says, or else that of most of its plain values."""
        sizes = dict.fromkeys((torch.bfloat16, torch.float16, torch.float32), 0)
        source = (self.config.get("quantization_config") or {}).get("source_dtype")
        named = getattr(
            torch, str(source or self.config.get("dtype") or self.config.get("torch_dtype")), None
        )
        if isinstance(named, torch.dtype) and named in sizes:
            return named
        for each in self._layouts.values():
            if isinstance(each, Tensor) and each.dtype in sizes and each.ndim > 1:
                sizes[each.dtype] += each.numel()
        return max(sizes, key=sizes.__getitem__)


def _resolved(k: Tensor | None, v: Tensor | None, arch: str | None) -> Scales:
    keys, values = ([None] if each is None else each.flatten().tolist() for each in (k, v))
    heads = max(len(keys), len(values))
    pairs = zip(*(each * heads if len(each) == 1 else each for each in (keys, values)), strict=True)
    found = [resolve_scales(a, b, arch, cache_dtype="auto") for a, b in pairs]  # no cache yet to warn of
    each_head: Any = torch.tensor(found, dtype=torch.float32).T.contiguous()
    return found[0] if heads == 1 else Scales(*each_head)


def non_finite_field(q: QuantizedTensor) -> str | None:
    floats = (field.name for field in q.variant.fields if isinstance(field.format, FloatFormat))
    return next((name for name in floats if not getattr(q, name).float().isfinite().all()), None)


def _naming(name: str, call: Callable[[Any], Result], argument: Any) -> Result:
    try:
        return call(argument)
    except CheckpointError:
        raise
    except (ValueError, TypeError) as error:
        raise CheckpointError(
            str(error) if str(error).startswith(f"{name} ") else f"{name}: {error}"
        ) from None
