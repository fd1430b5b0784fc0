"""Reading the FP8 method's checkpoints, and ModelOpt's. All their scales multiply."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from qgen.catalog import scheme
from qgen.checkpoints.checkpoint import Activations, Entry, Parts
from qgen.checkpoints.files import Weight
from qgen.checkpoints.settings import FLOATS, block_level, family, setting
from qgen.dsl.levels import ROW, TENSOR, Level
from qgen.runtime.shapes import cells_shape
from qgen.runtime.tensor import QuantizedTensor

FP8 = torch.float8_e4m3fn
MODELOPT_LEVELS = {"FP8": TENSOR, "FP8_PER_CHANNEL_PER_TOKEN": ROW}


def fp8_entries(config: dict[str, Any], stored: Mapping[str, Weight]) -> dict[str, Entry]:
    sizes, static = (
        config.get("weight_block_size"),
        setting(config, "activation_scheme", str, "dynamic") == "static",
    )
    level = TENSOR if sizes is None else block_level(sizes, "weight_block_size")
    exponents = config.get("scale_fmt") == "ue8m0" and level.columns == 128
    return {
        name: Entry(
            functools.partial(_fp8, name, level),
            functools.partial(_fp8_input, name, level, static, exponents),
        )
        for name, weight in stored.items()
        if weight.dtype == "F8_E4M3"
    }


def _fp8(name: str, level: Level, parts: Parts) -> QuantizedTensor:
    codes = parts.matrix(name, FP8)
    usual, other = (f"{name}_scale", f"{name}_scale_inv")[:: 1 if level.columns == 0 else -1]
    stored = other if other in parts and usual not in parts else usual
    scale = parts.get(stored, cells_shape(codes.shape, level), (*FLOATS, torch.float8_e8m0fnu))
    return QuantizedTensor(family("fp8", level), codes.shape, codes=codes, scale=scale.float())


def _fp8_input(name: str, level: Level, static: bool, exponents: bool, parts: Parts) -> Activations:
    if static:
        return Activations(scheme("fp8_tensor"), {"scale": _input_scale(name, parts)})
    return Activations(
        scheme("fp8_group128_ue8m0") if exponents else family("fp8", Level(1, 1, level.columns)), {}
    )


def _input_scale(name: str, parts: Parts) -> torch.Tensor:
    return parts.get(f"{name.rpartition('.')[0]}.input_scale", (1,), FLOATS).float()


def modelopt_entries(config: dict[str, Any], stored: Mapping[str, Weight]) -> dict[str, Entry]:
    config = setting(config, "quantization", dict, config)
    algorithm = setting(config, "quant_algo", str, None)
    if algorithm in MODELOPT_LEVELS:
        level, names = (
            MODELOPT_LEVELS[algorithm],
            [name for name in stored if stored[name].dtype == "F8_E4M3"],
        )
        return {
            name: Entry(
                functools.partial(_fp8, name, level),
                functools.partial(_fp8_input, name, level, level == TENSOR, False),
            )
            for name in names
        }
    names = [name for name, weight in stored.items() if weight.dtype == "U8" and name.endswith("weight")]
    if names and (algorithm not in ("NVFP4", "W4A16_NVFP4") or setting(config, "group_size", int, 16) != 16):
        known = ", ".join(("NVFP4 in groups of 16", *MODELOPT_LEVELS))
        raise ValueError(f"{names[0]}: its quant_algo, {algorithm}, is unknown; qgen reads {known}")
    if algorithm not in (None, "NVFP4", "W4A16_NVFP4"):
        raise ValueError(f"its quant_algo, {algorithm}, is unknown")
    return {
        name: Entry(functools.partial(_nvfp4, name), functools.partial(_nvfp4_input, name)) for name in names
    }


def _nvfp4(name: str, parts: Parts) -> QuantizedTensor:
    codes = parts.matrix(name, torch.uint8)
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    scale = parts.get(f"{name}_scale", cells_shape(shape, Level(1, 1, 16)), FP8)
    whole = parts.get(f"{name}_scale_2", (1,), FLOATS).float()
    return QuantizedTensor("nvfp4", shape, codes=codes, scale=scale, global_scale=whole)


def _nvfp4_input(name: str, parts: Parts) -> Activations | None:
    present = f"{name.rpartition('.')[0]}.input_scale" in parts
    return Activations(scheme("nvfp4"), {"global_scale": _input_scale(name, parts)}) if present else None
