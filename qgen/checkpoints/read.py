"""Telling a checkpoint's format, and opening it."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from qgen.checkpoints import files
from qgen.checkpoints.checkpoint import Checkpoint, Entry
from qgen.checkpoints.codes import may_be_codes
from qgen.checkpoints.errors import CheckpointError
from qgen.checkpoints.files import Source
from qgen.checkpoints.formats import (
    native,
    read_compressed,
    read_floats,
    read_gptq,
    read_modelopt,
    read_mxfp4,
)
from qgen.checkpoints.formats.settings import setting
from qgen.checkpoints.stored import Weight

READERS: dict[str, Callable[[dict[str, Any], Mapping[str, Weight]], dict[str, Entry]]] = {
    "compressed-tensors": read_compressed.entries,
    "fp8": read_floats.entries,
    "modelopt": read_modelopt.entries,
    "mxfp4": read_mxfp4.entries,
    "awq": read_gptq.awq_entries,
    "gptq": read_gptq.gptq_entries,
}
OWN_CONFIGS = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}


def load(path: str | os.PathLike[str]) -> Checkpoint:
    """Open a folder, a safetensors or GGUF file, or a model on the Hugging Face hub.

    Raises:
        CheckpointError: a `ValueError` that names the tensor and the cause. A weight's scales
            are checked for NaN and Inf when it is read.
    """
    return opened(files.locate(path))


def opened(source: Source, repeats: bool = False) -> Checkpoint:
    """`repeats` lets the files of an unquantized model share names, as those of a pipeline's parts do."""
    if all(name.endswith(".gguf") for name in source.files):
        from qgen.checkpoints.formats import read_gguf

        return Checkpoint(source, {}, "gguf", {}, _merged(map(read_gguf.entries, source.files.values())))
    stored, config = files.weights_of(source), source.settings("config.json")
    own = [found for file in source.files.values() if (found := native.entries(file)) is not None]
    try:
        method, settings = (native.KEY, {}) if own else _method(source, config, stored)
        repeated = [weight.key for weight in stored.values() if weight.name != weight.key]
        if repeated and (method or not repeats):
            raise CheckpointError(f"{repeated[0]} is in two files of {source.name}: name one of them")
        entries = READERS[method](settings, stored) if method and not own else _merged(own)
    except CheckpointError:
        raise
    except ValueError as error:
        raise CheckpointError(f"cannot read {source.name}: {error}") from None
    return Checkpoint(source, config, method, stored, entries)


def _merged(each: Iterable[dict[str, Entry]]) -> dict[str, Entry]:
    return {name: entry for entries in each for name, entry in entries.items()}


def _method(
    source: Source, config: dict[str, Any], stored: dict[str, Weight]
) -> tuple[str | None, dict[str, Any]]:
    places = [(config, "quantization_config"), (config, "compression_config")]
    places.append((setting(config, "text_config", dict, {}), "quantization_config"))
    settings = next((found for place in places if (found := setting(*place, dict, None))), None)
    codes = [name for name, weight in stored.items() if may_be_codes(weight)]
    if settings is not None:
        modelopt = "quant_algo" in settings or "quantization" in settings
        named = setting(settings, "quant_method", str, "modelopt" if modelopt else ...)
        method = "modelopt" if named.lower().startswith("modelopt") else named.lower().replace("_", "-")
        if method not in READERS:
            of = codes[0] if codes else "its weights"
            raise ValueError(
                f"the quant_method of {of}, {named}, is unknown; qgen reads {', '.join(READERS)}"
            )
        if method == "modelopt" and not modelopt:
            settings = source.settings("hf_quant_config.json") or settings
        return method, settings
    for name, method in OWN_CONFIGS.items() if codes else ():
        if settings := source.settings(name):
            return method, settings
    # Only FP8 with one scale for a whole tensor needs no config to explain it.
    fp8 = [name for name in codes if stored[name].dtype == "F8_E4M3"]
    if not any(f"{name}_scale{end}" in stored for name in fp8 for end in ("", "_inv")):
        return None, {}
    static = any(name.endswith((".input_scale", ".activation_scale")) for name in stored)
    return "fp8", {"activation_scheme": "static" if static else "none"}
