"""Whole models: quantizing one, and loading one and its tokenizer from transformers."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qgen.checkpoints import Checkpoint, load
from qgen.extras import extra
from qgen.models.calibration import Calibration
from qgen.models.swap import Model, load_layers, quantize_layers
from qgen.runtime.core.scheme import Scheme, resolve

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tokenizer_config.json")


def quantize_model(
    model: Model,
    weights: Scheme | str | Checkpoint,
    activations: Scheme | str | None = None,
    *,
    calibration: Calibration | None = None,
    batches: Iterable[Any] | None = None,
    skip: Iterable[str] = (),
    include: Iterable[str] = (),
) -> Model:
    """Swap the model's linear layers and experts for quantized ones. A failure changes nothing.

    Args:
        weights: a scheme, or a checkpoint from `qgen.checkpoints.load`. A checkpoint gives every parameter,
            so the model's own may be on the meta device.
        activations: the scheme of the layers' inputs; by default none, or what the checkpoint says.
        calibration: static input scales, from `qgen.calibrate`.
        batches: inputs of the model, as for `qgen.calibrate`, for which the weights' rounding is calibrated.
        skip: patterns such as "*.down_proj", for layers to leave beside heads and routers.
        include: patterns for heads and routers to quantize after all.
    """
    inputs, plugin = None if activations is None else resolve(activations), _plugin(model)
    if calibration is not None and inputs is None:
        raise ValueError("calibration needs activations, the scheme that it is for")
    if isinstance(weights, Checkpoint):
        if skip or include or batches is not None:
            raise ValueError(
                "batches, skip and include are for a scheme: a checkpoint says itself how it is quantized"
            )
        if plugin:
            plugin.load_into(model, weights, inputs, calibration)
            return model
        return load_layers(model, weights, inputs, calibration)
    model = quantize_layers(model, weights, inputs, calibration, skip, include, batches)
    if plugin:
        plugin.attach(model)
    return model


def _plugin(model: torch.nn.Module) -> Any:
    """qgen's quantizer for transformers, if this is one of that library's models."""
    library = sys.modules.get("transformers.modeling_utils")
    if library is None or not isinstance(model, library.PreTrainedModel):
        return None
    from qgen.plugins import transformers

    return transformers


def load_model(
    path: str | os.PathLike[str] | Checkpoint,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str = "cpu",
) -> Any:
    """The transformers model of a checkpoint, whose quantized weights stay so.

    No code from the checkpoint's folder is run.

    Raises:
        ValueError: a tensor is missing, or would change the result and has no place in the model.
    """
    checkpoint = path if isinstance(path, Checkpoint) else load(path)
    from qgen.plugins.transformers import from_checkpoint

    return from_checkpoint(checkpoint, dtype or checkpoint.dtype, device)


def model_and_windows(
    checkpoint: Checkpoint, text: str, length: int, device: torch.device
) -> tuple[Any, list[Tensor]]:
    """Both on `device`, ready to run."""
    batches = [each.to(device) for each in windows(checkpoint, text, length)]
    return load_model(checkpoint, dtype=dtype_on(device), device=device), batches


def dtype_on(device: torch.device) -> torch.dtype | None:
    """Most CPUs are slow in 16 bits. None is the checkpoint's own."""
    return torch.float32 if device.type == "cpu" else None


def read_text(file: str | os.PathLike[str]) -> str:
    import webencodings  # running kernels needs only torch

    try:
        text: str = webencodings.decode(Path(file).read_bytes(), "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text ({error})") from None
    return text.replace("\r\n", "\n")


def windows(checkpoint: Checkpoint, text: str, length: int) -> list[Tensor]:
    """The text's tokens, as batches of one sequence of at most `length`, or what the model takes."""
    source = checkpoint.source
    if not any(map(source.find, TOKENIZER_FILES)):
        raise ValueError(f"{source.name} has no tokenizer, which a text needs")
    tokenizer = extra("transformers", "models").AutoTokenizer.from_pretrained(
        source.folder or source.name, trust_remote_code=False
    )
    limits = (checkpoint.config.get(key) for key in ("max_position_embeddings", "n_positions"))
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"], dtype=torch.int64)
    found = [each[None] for each in tokens.split(min([length, *filter(None, limits)])) if len(each) > 1]
    if not found:
        raise ValueError("the text and each window of it must have at least two tokens")
    return found
