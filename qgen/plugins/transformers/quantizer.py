"""The steps that `from_pretrained` and `save_pretrained` ask of a quantization method."""

import re
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightRenaming
from transformers.quantizers import HfQuantizer, register_quantizer

from qgen import slabs
from qgen.checkpoints import Activations, Checkpoint, CheckpointError, load
from qgen.checkpoints.formats import native
from qgen.models.calibration import Calibration
from qgen.models.swap import calibrated
from qgen.nn import offload
from qgen.nn.holder import flipped
from qgen.nn.structure import is_transposed, targets
from qgen.plugins.transformers import cache_scales, extras, reading, routing, saving
from qgen.plugins.transformers.config import QgenConfig, Request, scheme_of
from qgen.plugins.transformers.staging import Quantized, Stage
from qgen.runtime.core.scheme import Scheme
from qgen.runtime.core.tensor import empty

CODES = re.compile(r"(\.q?weight(_packed)?|\.codes|_proj(_blocks)?)$")
OWN_NAMES = "model"
"""As a config's `names`: the tensors are named and shaped as in the model, so nothing converts them."""


@dataclass
class Order:
    """A checkpoint of any format to load, all of whose tensors must find a place."""

    checkpoint: Checkpoint
    activations: Scheme | None = None
    """How the layers' inputs are quantized, instead of what the checkpoint says."""
    calibration: Calibration | None = None
    state: dict[str, Any] = field(default_factory=dict)
    """The `state_dict` that transformers reads. It gets the plain tensors."""


@dataclass
class _Unread:
    checkpoint: Checkpoint
    name: str

    def __getitem__(self, index: Any) -> Any:
        return self.checkpoint[self.name]


@register_quantizer(native.KEY)
class QgenQuantizer(HfQuantizer):  # type: ignore[misc]
    def __init__(self, quantization_config: QgenConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.quantization_config: Any
        self._stage: Stage | None = None
        self._files: list[str] = []
        self._chosen: dict[str, bool] = {}
        """The parameters to quantize as they load, and whether each is transposed."""

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._stage, self._files = Stage(model), kwargs.get("checkpoint_files") or []

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        """The first step that knows how names change, and that runs off the meta device."""
        if self._stage is None:  # an adapter is loading
            return weight_conversions
        model = self._stage.model  # the releases that vLLM allows pass none
        if isinstance(config := self.quantization_config, Request):
            self.quantization_config = QgenConfig.from_dict({})
            return self._read(model, weight_conversions, config.loader(), strict=True)
        if self.pre_quantized:
            return self._read(model, weight_conversions, Order(_opened(self._files)), strict=False)
        _check_plain(self._files)
        if config.weights is None:
            raise ValueError("the quantization_config names no scheme for the weights")
        self._chosen = {
            f"{path}.{own}": is_transposed(model.get_submodule(path))
            for path, names in targets(model, config.skip).items()
            for own in names
        }
        for pair in model.all_tied_weights_keys.items():
            if not all(name in self._chosen for name in pair):  # such as a head
                self._chosen = {name: each for name, each in self._chosen.items() if name not in pair}
        return weight_conversions

    def _read(self, model: Any, conversions: list[Any], order: Order, strict: bool) -> list[Any]:
        checkpoint, stage = order.checkpoint, self._stage
        assert stage is not None
        conversions = [*conversions, *routing.joining_experts(model)]
        if (checkpoint.config.get("quantization_config") or {}).get("names") == OWN_NAMES:
            # Another class of the same family, such as the model without its head, still has other names.
            same = checkpoint.config.get("architectures") == [type(model).__name__]
            conversions = [] if same else [each for each in conversions if isinstance(each, WeightRenaming)]
        routes, left = routing.routes(model, conversions, checkpoint)
        if extras.make_room(model, checkpoint, left):
            routes, left = routing.routes(model, conversions, checkpoint)
        harmless = extras.harmless(model, checkpoint, left)
        if strict and (unused := sorted(left.keys() - harmless)):
            raise CheckpointError(
                f"{type(model).__name__} has no place for {listed(unused)} of {checkpoint.source.name}"
            )
        cache_scales.record(model, checkpoint, left)
        kept, decoded = reading.read(model, checkpoint, routes)
        for name, value in kept.items():
            if order.activations:
                path, _, own = name.rpartition(".")
                inputs: Any = calibrated(path, [own], order.activations, order.calibration)
                value = value._replace(inputs=inputs[own])
            stage.keep(name, value)
        for name, tensor in decoded.items():
            stage.give(name, tensor)
        done = kept.keys() | decoded.keys()
        plain = (name for route in routes if route.target not in done for name in route.sources)
        order.state.update({name: _Unread(checkpoint, name) for name in plain})
        if not strict:  # transformers sees the files' codes and fields too, and would report them
            seen = {rf"{re.escape(name)}(\.[\w-]+)?$" for name in done} | {extras.HARMLESS.pattern}
            seen |= {re.escape(left[name]) for name in harmless if not extras.HARMLESS.search(name)}
            model._keys_to_ignore_on_load_unexpected = seen.union(
                model._keys_to_ignore_on_load_unexpected or ()
            )
        return conversions

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        """Tied weights wait until transformers has tied them."""
        ties = model.all_tied_weights_keys
        return param_name in self._chosen and param_name not in ties and param_name not in ties.values()

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if param_name not in self._chosen:
            return param.element_size()
        shape = flipped(param.shape, self._chosen[param_name])
        return empty(self._schemes()[0], shape, device="meta").nbytes / max(1, param.numel())

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self)

    def _schemes(self) -> tuple[Any, Any]:
        return scheme_of(self.quantization_config.weights), scheme_of(self.quantization_config.activations)

    def quantize(self, model: Any, name: str, tensor: Tensor) -> None:
        assert self._stage is not None
        if tensor.shape != (wanted := attrgetter(name)(model).shape):
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but the model's has {list(wanted)}")
        (weights, activations), transposed = self._schemes(), self._chosen[name]
        q = slabs.quantized(tensor.detach().mT if transposed else tensor.detach(), weights, None)
        inputs = None if activations is None else Activations(activations, {})
        self._stage.keep(name, Quantized(q, transposed, inputs), reserve=False)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        assert self._stage is not None
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for name in self._chosen.keys() & parameters.keys():
            with offload.onloaded(model.get_submodule(name.rpartition(".")[0])):
                tensor = attrgetter(name)(model)
            self.quantize(model, name, tensor)
        self._stage.finish()
        self._stage, self._chosen = None, {}
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        state, metadata, version = saving.flatten(model)
        described = self.quantization_config.to_dict() | {"version": version, "names": OWN_NAMES}
        model.config.quantization_config = QgenConfig.from_dict(described)
        model._weight_conversions = []  # or transformers would split and rename codes as if they were values
        return state, metadata

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        """Through adapters."""
        return True

    @property
    def is_compileable(self) -> bool:
        return True


class _Quantize(ConversionOps):  # type: ignore[misc]
    def __init__(self, quantizer: QgenQuantizer) -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], model: Any, missing_keys: set[str], **kwargs: Any) -> Any:
        for name in [name for name in input_dict if self.quantizer.param_needs_quantization(model, name)]:
            tensor = input_dict.pop(name)
            self.quantizer.quantize(model, name, tensor[0] if isinstance(tensor, list) else tensor)
            missing_keys.discard(name)
        return input_dict


def attach(model: Any) -> None:
    """Let `save_pretrained` write a model whose layers were swapped."""
    model.config._is_quantized = True  # Mamba's layers then call their projections, and do not read weights
    if not isinstance(getattr(model, "hf_quantizer", None), QgenQuantizer):
        model.hf_quantizer = QgenQuantizer(QgenConfig.from_dict({}))


def listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _opened(paths: list[str]) -> Checkpoint:
    if not paths:
        raise ValueError("a model that qgen quantized loads from its folder, not from a state_dict")
    checkpoint = load(paths[0] if len(paths) == 1 else Path(paths[0]).parent)
    if {file.name for file in checkpoint.source.files.values()} != {Path(each).name for each in paths}:
        raise CheckpointError(f"{paths[0]} is a shard of a variant: put that variant in a folder of its own")
    return checkpoint


def _check_plain(paths: list[str]) -> None:
    """transformers passes over a quant_method that it does not know, and would take codes for values."""
    for path in (each for each in map(str, paths) if each.endswith(".safetensors")):
        with safe_open(path, framework="pt") as tensors:
            for name in filter(CODES.search, tensors.keys()):
                if tensors.get_slice(name).get_dtype() not in ("F64", "F32", "F16", "BF16"):
                    raise CheckpointError(f"{name} is quantized already: open the model with qgen.load_model")
