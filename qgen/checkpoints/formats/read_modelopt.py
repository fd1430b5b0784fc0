"""Reading ModelOpt's checkpoints. All their scales multiply."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from qgen.checkpoints.checkpoint import Entry, Parts
from qgen.checkpoints.codes import may_be_codes
from qgen.checkpoints.formats.read_floats import FP8, fp8_input, fp8_weight, input_scale
from qgen.checkpoints.formats.settings import FLOATS, setting
from qgen.checkpoints.stored import Weight
from qgen.compiler.catalog import scheme
from qgen.dsl.ir.levels import ROW, TENSOR, Level
from qgen.nn.holder import Activations
from qgen.runtime.core.shapes import cells_shape
from qgen.runtime.core.tensor import QuantizedTensor

FP8_LEVELS = {"FP8": TENSOR, "FP8_PER_CHANNEL_PER_TOKEN": ROW, "FP8_PB_WO": Level(1, 128, 128)}
WEIGHT_ONLY = ("W4A16_NVFP4", "FP8_PB_WO")
MIXED = "MIXED_PRECISION"


def entries(config: dict[str, Any], stored: Mapping[str, Weight]) -> dict[str, Entry]:
    config = setting(config, "quantization", dict, config)
    groups = setting(config, "config_groups", dict, {}).values()
    if any(setting(group, "output_activations", dict, None) for group in groups):
        raise ValueError("its config has output_activations, which qgen does not apply")
    inputs = not groups or any(setting(group, "input_activations", dict, None) for group in groups)
    # Older versions call weight-only NVFP4 just NVFP4, and store no input scale for any layer.
    calibrated = any(name.endswith(".input_scale") for name in stored)
    found = {}
    for name, weight in stored.items():
        if weight.dtype in ("F8_E4M3", "U8") and may_be_codes(weight):
            own = _settings_of(config, name)
            algorithm = setting(own, "quant_algo", str, "none").upper()
            entry = _entry(name, algorithm, setting(own, "group_size", int, 16))
            plain = not inputs or algorithm in WEIGHT_ONLY or (algorithm == "NVFP4" and not calibrated)
            found[name] = Entry(entry.build) if plain else entry
    if not found and (algorithm := setting(config, "quant_algo", str, None)):
        _entry("its weights", "FP8" if algorithm.upper() == MIXED else algorithm.upper(), 16)
    return found


def _settings_of(config: dict[str, Any], name: str) -> Any:
    """In mixed precision the layer is listed, or a module that holds it, as with experts."""
    if setting(config, "quant_algo", str, "").upper() != MIXED:
        return config
    layers, module = setting(config, "quantized_layers", dict), name
    while module and module not in layers:
        module = module.rpartition(".")[0]
    if not module:
        raise ValueError(f"{name} is stored quantized, but the config's quantized_layers does not list it")
    return layers[module]


def _entry(name: str, algorithm: str, group_size: int) -> Entry:
    if level := FP8_LEVELS.get(algorithm):
        return Entry(
            functools.partial(fp8_weight, name, level),
            functools.partial(fp8_input, name, level, level == TENSOR, False),
        )
    if algorithm == "MXFP8":
        return Entry(functools.partial(_mxfp8, name), lambda parts: Activations(scheme("mxfp8"), {}))
    if algorithm not in ("NVFP4", "W4A16_NVFP4") or group_size != 16:
        known = ", ".join(("NVFP4 and W4A16_NVFP4 in groups of 16", "MXFP8", *FP8_LEVELS, MIXED))
        raise ValueError(f"{name}: its quant_algo, {algorithm}, is unknown; qgen reads {known}")
    return Entry(functools.partial(_nvfp4, name), functools.partial(_nvfp4_input, name))


def _mxfp8(name: str, parts: Parts) -> QuantizedTensor:
    codes = parts.matrix(name, FP8)
    cells = cells_shape(codes.shape, Level(1, 1, 32))
    scale = parts.get(f"{name}_scale", cells, (torch.uint8, torch.float8_e8m0fnu))
    return QuantizedTensor("mxfp8", codes.shape, codes=codes, scale=scale)


def _nvfp4(name: str, parts: Parts) -> QuantizedTensor:
    codes = parts.matrix(name, torch.uint8)
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    scale = parts.get(f"{name}_scale", cells_shape(shape, Level(1, 1, 16)), FP8)
    whole = parts.get(f"{name}_scale_2", (1,), FLOATS).float()
    return QuantizedTensor("nvfp4", shape, codes=codes, scale=scale, global_scale=whole)


def _nvfp4_input(name: str, parts: Parts) -> Activations:
    return Activations(scheme("nvfp4"), {"global_scale": input_scale(name, parts)})
