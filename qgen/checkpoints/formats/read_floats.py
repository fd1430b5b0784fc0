"""Reading the FP8 method's checkpoints. Their scales multiply, even those named as inverses."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from qgen.checkpoints.checkpoint import Entry, Parts
from qgen.checkpoints.codes import may_be_codes
from qgen.checkpoints.formats.settings import FLOATS, block_level, family, setting
from qgen.checkpoints.stored import Weight
from qgen.compiler.catalog import scheme
from qgen.dsl.ir.levels import TENSOR, Level
from qgen.nn.holder import Activations
from qgen.runtime.core.shapes import cells_shape
from qgen.runtime.core.tensor import QuantizedTensor

FP8 = torch.float8_e4m3fn


def entries(config: dict[str, Any], stored: Mapping[str, Weight]) -> dict[str, Entry]:
    sizes = config.get("weight_block_size")
    inputs = setting(config, "activation_scheme", str, "dynamic").lower()
    if inputs not in ("static", "dynamic", "none"):
        raise ValueError(f"its activation_scheme, {inputs}, is unknown")
    level = TENSOR if sizes is None else block_level(sizes, "weight_block_size")
    exponents, found = config.get("scale_fmt") == "ue8m0", {}
    for name, weight in stored.items():
        if weight.dtype == "F8_E4M3" and may_be_codes(weight):
            build = functools.partial(fp8_weight, name, level)
            activations = functools.partial(fp8_input, name, level, inputs == "static", exponents)
            found[name] = Entry(build) if inputs == "none" else Entry(build, activations)
    return found


def fp8_weight(name: str, level: Level, parts: Parts) -> QuantizedTensor:
    codes = parts.matrix(name, FP8)
    usual, other = (f"{name}_scale", f"{name}_scale_inv")[:: 1 if level.columns == 0 else -1]
    stored = other if other in parts and usual not in parts else usual
    scale = parts.get(stored, cells_shape(codes.shape, level), (*FLOATS, torch.float8_e8m0fnu))
    return QuantizedTensor(family("fp8", level), codes.shape, codes=codes, scale=scale.float())


def fp8_input(name: str, level: Level, static: bool, exponents: bool, parts: Parts) -> Activations:
    if static:
        return Activations(scheme("fp8_tensor"), {"scale": input_scale(name, parts)})
    if exponents and level.columns != 128:
        raise ValueError("its scale_fmt, ue8m0, has a scheme for inputs only in groups of 128")
    return Activations(
        scheme("fp8_group128_ue8m0") if exponents else family("fp8", Level(1, 1, level.columns)), {}
    )


def input_scale(name: str, parts: Parts) -> torch.Tensor:
    """transformers has a name of its own for it."""
    usual, other = (f"{name.rpartition('.')[0]}.{kind}_scale" for kind in ("input", "activation"))
    return parts.get(other if other in parts and usual not in parts else usual, (1,), FLOATS).float()
