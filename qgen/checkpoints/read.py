"""Telling a checkpoint's format, and opening it."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from qgen.checkpoints import files, native, read_compressed, read_floats, read_gptq
from qgen.checkpoints.checkpoint import Checkpoint, Entry
from qgen.checkpoints.files import CheckpointError, Source, Weight
from qgen.checkpoints.settings import setting

READERS: dict[str, Callable[[dict[str, Any], Mapping[str, Weight]], dict[str, Entry]]] = {
    "compressed-tensors": read_compressed.entries,
    "fp8": read_floats.fp8_entries,
    "modelopt": read_floats.modelopt_entries,
    "awq": read_gptq.awq_entries,
    "gptq": read_gptq.gptq_entries,
}
OWN_CONFIGS = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
PACKED = (".qweight", ".weight_packed", ".weight_scale_2")


def load(path: str | os.PathLike[str]) -> Checkpoint:
    """Open a folder, a safetensors or GGUF file, or a model on the Hugging Face hub.

    Raises:
        CheckpointError: a `ValueError` that names the tensor and the cause. A weight's scales
            are checked for NaN and Inf when it is read.
    """
    source = files.locate(path)
    if all(name.endswith(".gguf") for name in source.files):
        from qgen.checkpoints import read_gguf

        return Checkpoint(source, {}, "gguf", {}, _merged(map(read_gguf.entries, source.files.values())))
    stored, config = (
        {weight.name: weight for weight in files.weights_of(source)},
        source.settings("config.json"),
    )
    if repeated := [weight.key for weight in stored.values() if weight.name != weight.key]:
        raise CheckpointError(f"{repeated[0]} is in two files of {source.name}: name one of them")
    if missing := [name for name in files.indexed(source) if name not in stored]:
        raise CheckpointError(f"{missing[0]} is in the index of {source.name}, but in none of its files")
    if own := [found for file in source.files.values() if (found := native.entries(file)) is not None]:
        return Checkpoint(source, config, native.KEY, stored, _merged(own))
    try:
        method, settings = _method(source, config, stored)
        entries = READERS[method](settings, stored) if method else {}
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
    narrow = [
        name
        for name, weight in stored.items()
        if name.endswith(PACKED) or weight.dtype in ("F8_E4M3", "I8", "U8")
    ]
    if settings is not None:
        method = setting(
            settings, "quant_method", str, "modelopt" if "quant_algo" in settings else ...
        ).lower()
        if (method := method.removesuffix("_fp4").replace("_", "-")) not in READERS:
            named = (
                f"the quant_method of {narrow[0] if narrow else 'its weights'}, {settings['quant_method']}"
            )
            raise ValueError(f"{named}, is unknown; qgen reads {', '.join(READERS)}")
        return method, settings
    for name, method in OWN_CONFIGS.items() if narrow else ():
        if settings := source.settings(name):
            return method, settings
    if packed := [name for name in narrow if name.endswith(PACKED)]:
        raise ValueError(f"{packed[0]} is quantized, but there is no config beside it to say how")
    # Only one scale for a whole tensor needs no config to explain it.
    scaled = any(f"{name}_scale{end}" in stored for name in narrow for end in ("", "_inv"))
    if scaled and (
        other := [name for name in narrow if stored[name].dtype != "F8_E4M3" and f"{name}_scale" in stored]
    ):
        raise ValueError(f"{other[0]} is quantized, but there is no config beside it to say how")
    static = any(name.endswith(".input_scale") for name in stored)
    return ("fp8", {"activation_scheme": "static" if static else "dynamic"}) if scaled else (None, {})
