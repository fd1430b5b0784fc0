"""Choosing each layer's method, and turning a checkpoint's parts into one tensor for each weight."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import huggingface_hub
import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.models.utils import WeightsMapper
from vllm.utils.torch_utils import set_default_torch_dtype

from qgen import checkpoints
from qgen.checkpoints.checkpoint import non_finite_field
from qgen.checkpoints.formats import native
from qgen.nn import selection
from qgen.nn.holder import Activations
from qgen.plugins.vllm.carrier import Carrier, Piece
from qgen.plugins.vllm.experts import ExpertsMethod
from qgen.plugins.vllm.linear import LinearMethod
from qgen.plugins.vllm.settings import check_features, settings_of
from qgen.plugins.vllm.weights import Recipe
from qgen.runtime.core.reordered import ReorderedTensor
from qgen.runtime.core.tensor import QuantizedTensor, assemble

Weights = Iterable[tuple[str, Tensor]]


class CacheScales(BaseKVCacheMethod):  # type: ignore[misc]
    def create_weights(self, layer: nn.Module) -> None:
        """vLLM would round them to the model's dtype as it starts, but not as it reloads."""
        with set_default_torch_dtype(torch.float32):
            super().create_weights(layer)


class Loading:
    """One model's. A stored checkpoint's layers learn their schemes from the weights that reach them."""

    def __init__(self, is_stored: bool) -> None:
        self.config, self.is_stored = get_current_vllm_config(), is_stored
        self.settings = settings = settings_of(self.config)
        check_features(self.config)
        if is_stored and (settings.weights or settings.activations or settings.skip):
            raise ValueError(
                "the checkpoint is quantized, and takes no qgen_weights, qgen_activations or qgen_skip"
            )
        if not is_stored and settings.weights is None:
            raise ValueError(
                "--quantization qgen needs a scheme for this plain checkpoint: "
                "pass --additional-config.qgen_weights SCHEME"
            )
        self.is_dummy = self.config.load_config.load_format == "dummy"
        if is_stored and self.is_dummy:
            raise ValueError("--load-format dummy needs a plain model and a scheme, as qgen_weights")
        self._names: set[str] = set()
        self._waiting: dict[str, Tensor] = {}
        self._is_joining = False

    def method(self, config: Any, layer: nn.Module, prefix: str) -> Any:
        settings, names = self.settings, _aliases(prefix, config)
        self._names.update(names)
        skipped = selection.is_usually_skipped(prefix) or any(
            selection.is_skipped(name, settings.skip) for name in names
        )
        inputs = Activations(settings.activations, {}) if settings.activations else None
        recipe = Recipe(settings.weights, inputs) if settings.weights else None
        if isinstance(layer, LinearBase):
            is_plain = skipped or getattr(layer, "padding_size", 0) > 0  # no tensor brings its padding
            return UnquantizedLinearMethod() if is_plain else LinearMethod(prefix, recipe, self.is_dummy)
        if isinstance(layer, RoutedExperts) and not skipped:
            return ExpertsMethod(layer.moe_config, prefix, recipe, self.is_dummy)
        return CacheScales(config) if isinstance(layer, Attention) else None

    def mapper(self) -> Any:
        if self.config.parallel_config.pipeline_parallel_size == 1:  # or the layer may be another rank's
            selection.check_patterns(self.settings.skip, self._names)
        return WeightsMapper(weights_transforms=[self._joined])

    def _joined(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """Each of a model's loaders applies it, but only the outermost sees the checkpoint's names."""
        if self._is_joining or not self.is_stored:
            yield from weights
            return
        self._is_joining = True
        try:
            yield from self._join(checkpoints.load(self._folder()), weights)
        finally:
            self._is_joining = False

    def _folder(self) -> str:
        """Asked for anew, as a reload may name another."""
        model = self.config.model_config
        if os.path.exists(model.model):
            return str(model.model)
        patterns, cache = ["*.json", "*.safetensors"], self.config.load_config.download_dir
        return huggingface_hub.snapshot_download(
            model.model, revision=model.revision, cache_dir=cache, allow_patterns=patterns
        )

    def _join(self, checkpoint: checkpoints.Checkpoint, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """The file says what the parts mean, but the bytes are those that vLLM brings."""
        forms = {name: q for name in checkpoint if isinstance(q := checkpoint.meta(name), QuantizedTensor)}
        inputs = {name: checkpoint.activations(name) for name in forms}
        parts = {name: [f"{name}.{part}" for part in q.parts] for name, q in forms.items()}
        static = {name: _static_names(name, own) for name, own in inputs.items()}
        owners = {each: name for name in forms for each in (*parts[name], *static[name].values())}
        for name, tensor in weights:
            if name in forms and not tensor.numel():  # it is there to stop other loaders
                continue
            if (owner := owners.get(name)) is None:
                yield name, tensor
                continue
            self._waiting[name] = tensor.to("cpu", copy=True)  # a trainer reuses its buffers
            if all(each in self._waiting for each in (*parts[owner], *static[owner].values())):
                q = _assembled(owner, forms[owner], [self._waiting.pop(each) for each in parts[owner]])
                given = {field: self._waiting.pop(each) for field, each in static[owner].items()}
                whole = Piece(q, (own := inputs[owner]) and Activations(own.scheme, given))
                place = torch.empty(q.shape, dtype=self.config.model_config.dtype, device="meta")
                yield owner, Carrier(whole, place.mT if checkpoint.transposed(owner) else place)


def _aliases(prefix: str, config: Any) -> list[str]:
    """A merged layer also answers to the names of its parts."""
    parent, _, own = prefix.rpartition(".")
    return [prefix, *(f"{parent}.{part}" for part in config.packed_modules_mapping.get(own, ()))]


def _static_names(weight: str, inputs: Activations | None) -> dict[str, str]:
    return {field: native.input_name(weight, field) for field in (inputs.given if inputs else ())}


def _assembled(name: str, form: QuantizedTensor, parts: list[Tensor]) -> QuantizedTensor:
    if isinstance(form, ReorderedTensor) or len(form.shape) > 3:
        raise ValueError(
            f"{name} has reordered columns or over three dimensions: pass it through qgen convert"
        )
    for part, (own, wanted) in zip(parts, form.parts.items(), strict=True):
        if part.nbytes != wanted.nbytes or part.dtype not in (wanted.dtype, torch.uint8):
            raise ValueError(f"{name}.{own} is not the {wanted.dtype}{list(wanted.shape)} of {form.scheme}")
    typed = [part.view(own.dtype).view(own.shape) for part, own in zip(parts, form._parts, strict=True)]
    q = assemble(form._key, form._names, typed, form.shape, "row_major")
    if bad := non_finite_field(q):
        raise checkpoints.CheckpointError(f"{name}: its {bad} is not finite: it holds NaN or Inf")
    return q
