"""Models and their tokenizers, from transformers."""

import os
from pathlib import Path
from typing import Any

import torch
import webencodings
from torch import Tensor

from qgen.checkpoints import Checkpoint, load
from qgen.extras import extra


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
    dtype = torch.float32 if device.type == "cpu" else None  # most CPUs are slow in 16 bits
    return load_model(checkpoint, dtype=dtype, device=device), batches


def read_text(file: str | os.PathLike[str]) -> str:
    try:
        text: str = webencodings.decode(Path(file).read_bytes(), "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text ({error})") from None
    return text.replace("\r\n", "\n")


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
    tokenizer = extra("transformers", "models").AutoTokenizer.from_pretrained(
        source.folder or source.name, trust_remote_code=False
    )
    limits = (checkpoint.config.get(key) for key in ("max_position_embeddings", "n_positions"))
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"], dtype=torch.int64)
    found = [each[None] for each in tokens.split(min([length, *filter(None, limits)])) if len(each) > 1]
    if not found:
        raise ValueError("the text and each window of it must have at least two tokens")
    return found
