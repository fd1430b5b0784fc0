"""Language models and their tokenizers, from transformers."""

import os
import threading
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from qgen.checkpoints import Checkpoint, load
from qgen.extras import extra
from qgen.models.swap import quantize_model


def _transformers() -> ModuleType:
    return extra("transformers", "models")


def load_model(
    path: str | os.PathLike[str] | Checkpoint,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str = "cpu",
) -> Any:
    """A causal language model from a checkpoint, whose quantized weights stay so.

    No code from the checkpoint's folder is run.
    """
    checkpoint, library = path if isinstance(path, Checkpoint) else load(path), _transformers()
    settings = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
    if (kind := settings.pop("model_type", None)) is None:
        raise ValueError(
            f"{checkpoint.source.name} has no config.json with a model_type, which a model is built from"
        )
    if not isinstance(kind, str) or kind not in library.CONFIG_MAPPING:
        raise ValueError(f"transformers does not know the model_type {kind!r} of {checkpoint.source.name}")
    thread = threading.current_thread()

    def without_memory(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        """Buffers that no checkpoint holds, such as rotary frequencies, must still be computed."""
        ours = threading.current_thread() is thread and not parameter.is_meta
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad) if ours else None

    config = library.AutoConfig.for_model(kind, **settings)
    with nn.modules.module.register_module_parameter_registration_hook(without_memory):
        model = library.AutoModelForCausalLM.from_config(
            config, dtype=dtype or checkpoint.dtype, trust_remote_code=False
        )
    if generation := checkpoint.source.settings("generation_config.json"):
        model.generation_config = library.GenerationConfig.from_dict(generation)
    return quantize_model(model, checkpoint).to(device).eval()


def model_and_windows(
    checkpoint: Checkpoint, text: str, length: int, device: torch.device
) -> tuple[Any, list[Tensor]]:
    """Both on `device`, ready to run."""
    batches = [each.to(device) for each in windows(checkpoint, text, length)]
    dtype = torch.float32 if device.type == "cpu" else None  # most CPUs are slow in 16 bits
    return load_model(checkpoint, dtype=dtype, device=device), batches


def read_text(file: str | os.PathLike[str]) -> str:
    data = Path(file).read_bytes()
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").replace(
            "\r\n", "\n"
        )
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text ({error})") from None


def windows(checkpoint: Checkpoint, text: str, length: int) -> list[Tensor]:
    """The text's tokens, as batches of one sequence of at most `length`, or what the model takes."""
    source = checkpoint.source
    if not any(
        map(
            source.find,
            ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tokenizer_config.json"),
        )
    ):
        raise ValueError(f"{source.name} has no tokenizer, which a text needs")
    tokenizer = _transformers().AutoTokenizer.from_pretrained(
        source.folder or source.name, trust_remote_code=False
    )
    limits = (checkpoint.config.get(key) for key in ("max_position_embeddings", "n_positions"))
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"], dtype=torch.int64)
    found = [each[None] for each in tokens.split(min([length, *filter(None, limits)])) if len(each) > 1]
    if not found:
        raise ValueError("the text and each window of it must have at least two tokens")
    return found
