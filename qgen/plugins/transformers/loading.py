"""Models from checkpoints of any format that qgen reads."""

import copy
from typing import Any

import torch
import transformers
from torch import nn

from qgen.checkpoints import Checkpoint, CheckpointError
from qgen.models.calibration import Calibration
from qgen.models.swap import check_plain, swap
from qgen.nn.module import QuantizedModule
from qgen.plugins.transformers import cache_scales
from qgen.plugins.transformers.config import Request
from qgen.plugins.transformers.extras import ScaledActivation
from qgen.plugins.transformers.quantizer import Order, attach, listed
from qgen.runtime.core.scheme import Scheme, resolve

HEADS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM")


def from_checkpoint(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device | str) -> Any:
    """The model that the checkpoint's config describes."""
    config = _config(checkpoint)
    model = _loaded(_class_of(config), config, Order(checkpoint), dtype)
    model.name_or_path = model.config.name_or_path = checkpoint.source.name
    if model.can_generate() and (generation := checkpoint.source.settings("generation_config.json")):
        model.generation_config = transformers.GenerationConfig.from_dict(generation)
    return model.to(device)


def load_into(
    model: Any,
    checkpoint: Checkpoint,
    activations: Scheme | str | None = None,
    calibration: Calibration | None = None,
) -> Any:
    """Give a model the checkpoint's tensors and quantized layers. A failure changes nothing."""
    check_plain(model)
    order = Order(checkpoint, None if activations is None else resolve(activations), calibration)
    cache_scales.forget(config := copy.deepcopy(model.config))  # they were for other weights
    loaded = _loaded(type(model), config, order, model.dtype)
    ours, theirs = (dict(each.named_modules(remove_duplicate=False)) for each in (model, loaded))
    swapped: dict[str, Any] = {
        path: module
        for path, module in theirs.items()
        if isinstance(module, QuantizedModule | ScaledActivation)
    }
    tensors = dict(loaded.named_parameters(remove_duplicate=False))
    tensors |= dict(loaded.named_buffers(remove_duplicate=False))
    state = model.state_dict(keep_vars=True)
    state |= {name: x for name, x in model.named_buffers(remove_duplicate=False) if x.is_meta}
    state = {name: x for name, x in state.items() if name.rpartition(".")[0] not in swapped}
    if lacking := sorted((state.keys() - tensors.keys()) | (swapped.keys() - ours.keys())):
        raise CheckpointError(f"{checkpoint.source.name} lacks {listed(lacking)}")
    for name, old in state.items():
        if tensors[name].shape != old.shape:
            raise CheckpointError(
                f"{name} has shape {list(tensors[name].shape)}, but the model's has {list(old.shape)}"
            )
        tensors[name].data = tensors[name].data.to("cpu" if old.is_meta else old.device, old.dtype)
        tensors[name].requires_grad_(old.requires_grad)
    for path, module in swapped.items():
        module.to(_device(ours[path]) or _device(ours[path.rpartition(".")[0]]) or "cpu")
    for name in state:
        path, _, own = name.rpartition(".")
        setattr(ours[path], own, tensors[name])
    swap(model, {path: module.train(ours[path].training) for path, module in swapped.items()})
    cache_scales.hand_over(loaded.config, model.config)
    if swapped:
        attach(model)
    return model


def _device(module: nn.Module) -> torch.device | None:
    return next((x.device for x in (*module.parameters(), *module.buffers()) if not x.is_meta), None)


def _config(checkpoint: Checkpoint) -> Any:
    name = checkpoint.source.name
    if (kind := checkpoint.config.get("model_type")) is None:
        raise ValueError(f"{name} has no config.json with a model_type, which a model is built from")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers does not know the model_type {kind!r} of {name}")
    settings = transformers.PreTrainedConfig._decode_special_floats(checkpoint.config)
    # A config could otherwise name a kernel on the hub, which transformers would fetch and run.
    return transformers.CONFIG_MAPPING[kind].from_dict(_without_implementations(settings))


def _without_implementations(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_implementations(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not key.lstrip("_").startswith(("attn_implementation", "experts_implementation"))
    }


def _class_of(config: Any) -> Any:
    """The one that saved the checkpoint. A language model's tied head is added to a bare one."""
    kind = type(config)
    mappings = [getattr(transformers, f"MODEL_FOR_{each}_MAPPING") for each in HEADS]
    usual = [each[kind] for each in mappings[bool(config.is_encoder_decoder) :] if kind in each]
    bare = transformers.MODEL_MAPPING.get(kind, None)
    named = (getattr(transformers, str(name), None) for name in config.architectures or ())
    fitting = [
        each
        for each in named
        if isinstance(each, type)
        and issubclass(each, transformers.PreTrainedModel)
        and each.config_class is kind  # type: ignore[attr-defined]
    ]
    is_decoder = kind in mappings[0] and kind not in transformers.MODEL_FOR_MASKED_LM_MAPPING
    tied = getattr(config, "tie_word_embeddings", False) and is_decoder and not config.is_encoder_decoder
    if found := [each for each in (*(() if tied and fitting == [bare] else fitting), *usual, bare) if each]:
        return found[0][0] if isinstance(found[0], tuple) else found[0]
    raise ValueError(f"transformers has no model class for the model_type {config.model_type!r}")


def _loaded(kind: Any, config: Any, order: Order, dtype: torch.dtype) -> Any:
    for each in (config, config.get_text_config(decoder=True), getattr(config, "text_config", config)):
        for key in ("quantization_config", "compression_config"):  # qgen's readers have dealt with them
            vars(each).pop(key, None)
    model, report = kind.from_pretrained(
        None,
        config=config,
        state_dict=order.state,
        quantization_config=Request(lambda: order),
        dtype=dtype,
        use_kernels=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(f"{order.checkpoint.source.name} lacks {listed(missing)}")
    for name, found, wanted in sorted(report["mismatched_keys"]):
        raise CheckpointError(f"{name} has shape {list(found)}, but the model's has {list(wanted)}")
    quantizer = model.hf_quantizer
    quantizer.remove_quantization_config(model)  # the mark bars casts, which qgen's layers take
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            for key in ("quantization_config", "_is_quantized"):
                vars(module.config).pop(key, None)
    if any(isinstance(module, QuantizedModule) for module in model.modules()):
        attach(model)
    return model
