"""Reading compressed-tensors checkpoints."""

import functools
import itertools
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qgen.checkpoints.checkpoint import Entry, Parts
from qgen.checkpoints.formats import words
from qgen.checkpoints.formats.read_gptq import in_group_order
from qgen.checkpoints.formats.settings import FLOATS, block_level, compiled, family, group_level, setting
from qgen.checkpoints.stored import Weight
from qgen.compiler.catalog import scheme
from qgen.dsl.ir.levels import ROW, TENSOR, Level
from qgen.nn.holder import Activations
from qgen.runtime.core.dtypes import VALUE_FORMATS
from qgen.runtime.core.reordered import ReorderedTensor
from qgen.runtime.core.shapes import cells_shape
from qgen.runtime.core.tensor import QuantizedTensor

FP8 = torch.float8_e4m3fn
FORMATS = (
    "float-quantized", "int-quantized", "naive-quantized", "pack-quantized",
    "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized",
)  # fmt: skip
ATTENTION = re.compile(r"(attention|attn)\w*\W*$", re.IGNORECASE)


class _Groups:
    """Finds a module's group as compressed-tensors does.

    A name comes before the patterns, in alphabetical order, and those before a class. A target that
    two groups list is the last one's. The model is not at hand to tell classes.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        self.format, groups = config.get("format"), setting(config, "config_groups", dict, {}).values()
        self.by_target = {str(each): group for group in groups for each in setting(group, "targets", list)}
        self.patterns = [(compiled(each[3:]), each) for each in sorted(self.by_target) if each[:3] == "re:"]
        classes = (each for each in sorted(self.by_target) if each.isidentifier() and each[0].isupper())
        self.classes = [each for each in classes if self.by_target[each].get("weights")]
        for target, group in self.by_target.items():
            # Attention's own scales, like the KV cache's, are for whoever keeps a cache.
            if not group.get("weights") and not ATTENTION.search(target):
                for key in filter(group.get, ("input_activations", "output_activations")):
                    raise ValueError(f"{target} has {key} beside plain weights, which qgen does not apply")

    def of(self, module: str) -> dict[str, Any]:
        kind = "Embedding" if "embed" in module.rpartition(".")[2] else "Linear"
        matching = (target for pattern, target in self.patterns if pattern.match(module))
        for target in itertools.chain([module], matching, [kind], self.classes):
            if target in self.by_target:
                return dict(self.by_target[target])
        raise ValueError("it is stored quantized, but no group of the config targets it")


def entries(config: dict[str, Any], stored: Mapping[str, Weight]) -> dict[str, Entry]:
    if setting(setting(config, "sparsity_config", dict, {}), "format", str, "dense") != "dense":
        raise ValueError("its weights are stored sparse, which qgen does not read")
    if setting(config, "transform_config", dict, {}):
        raise ValueError("its layers need transforms, which qgen does not apply")
    if config.get("moe_sparsity_config"):
        raise ValueError("its config has a moe_sparsity_config, which qgen does not apply")
    found, groups = {}, _Groups(config)
    for name, weight in stored.items():
        module, _, kind = name.rpartition(".")
        if kind == "weight_packed" or (kind == "weight" and weight.dtype in ("F8_E4M3", "I8")):
            found[f"{module}.weight"] = Entry(
                functools.partial(_weight, groups, module),
                functools.partial(_activations, groups, module),
                _to_run,
            )
    return found


def level_of(arguments: dict[str, Any]) -> Level:
    size = setting(arguments, "group_size", int, None)
    strategy = setting(arguments, "strategy", str, "tensor" if size is None else "group").lower()
    if strategy in ("group", "tensor_group"):
        return group_level(setting(arguments, "group_size", int))
    if strategy == "block":
        sizes = arguments.get("block_structure")
        spelled = isinstance(sizes, str) and sizes.replace("x", "", 1).isdecimal()
        return block_level([int(n) for n in str(sizes).split("x")] if spelled else sizes, "block_structure")
    if strategy not in ("tensor", "channel", "token"):
        raise ValueError(f"its strategy, {strategy}, is unknown")
    return TENSOR if strategy == "tensor" else ROW


def _kind(arguments: dict[str, Any]) -> tuple[str, int, bool]:
    kind, bits = setting(arguments, "type", str, "int").lower(), setting(arguments, "num_bits", int, 8)
    if bits not in {"int": range(1, 9), "float": (4, 8)}.get(kind, ()):
        raise ValueError(f"its type, {bits}-bit {kind}, is unknown")
    return kind, bits, setting(arguments, "symmetric", bool, True)


def _weight(groups: _Groups, module: str, parts: Parts) -> QuantizedTensor:
    group = groups.of(module)
    if group.get("output_activations"):
        raise ValueError("its group has output_activations, which qgen does not apply")
    format = setting(group, "format", str, groups.format)
    if format not in (*FORMATS, "mixed-precision"):
        raise ValueError(f"its format, {format}, is unknown; qgen reads {', '.join(FORMATS)}")
    arguments, name = setting(group, "weights", dict), f"{module}.weight"
    (kind, bits, symmetric), level = _kind(arguments), level_of(arguments)
    if kind == "float" and not symmetric:
        raise ValueError("its floats are not symmetric, which qgen does not read")
    if symmetric and f"{name}_zero_point" in parts:  # older versions save zeros
        zeros = parts.get(f"{name}_zero_point")
        if not parts.dry and zeros.dtype != torch.int32 and zeros.float().any():
            raise ValueError(f"{name}_zero_point is not zero, though the config says symmetric")
    if (kind, bits) == ("float", 4):
        q = _four_bit_floats(name, level, parts)
    else:
        q = _coded(arguments, name, parts)
    if f"{name}_g_idx" in parts or arguments.get("actorder") in (True, "group", "dynamic"):
        return in_group_order(q, f"{name}_g_idx", parts)
    return q


def _coded(arguments: dict[str, Any], name: str, parts: Parts) -> QuantizedTensor:
    (kind, bits, symmetric), level = _kind(arguments), level_of(arguments)
    packed = kind == "int" and f"{name}_packed" in parts
    if packed:
        shape = tuple(
            parts.get(f"{name}_shape", None, (torch.int64, torch.int32), now=True).flatten().tolist()
        )
        if len(shape) < 2 or min(shape) < 0:
            raise ValueError(f"{name}_shape holds {list(shape)}, which is not a matrix's")
        stream = parts.get(f"{name}_packed", (*shape[:-1], words.count(shape[-1], bits)), torch.int32)
        codes = words.as_bytes(stream, shape[-1], bits)
    else:
        codes = parts.matrix(name, FP8 if kind == "float" else torch.int8)
        shape = tuple(codes.shape)
    cells = cells_shape(shape, level)
    if kind == "float" and arguments.get("scale_dtype") == "torch.uint8" and level == Level(1, 1, 32):
        return QuantizedTensor(
            "mxfp8", shape, codes=codes, scale=parts.get(f"{name}_scale", cells, torch.uint8)
        )
    fields = {"scale": parts.get(f"{name}_scale", cells, FLOATS)}
    format, precision = f"uint{bits}" if packed else "int8", VALUE_FORMATS[fields["scale"].dtype].name
    if kind == "float":
        found = family("ct_fp8", level, precision=precision)
    elif not symmetric:
        found = family("ct_asym", level, format=format, precision=precision)
        fields["zero_point"] = _zero_points(f"{name}_zero_point", cells, bits if packed else 0, parts)
    elif packed:
        found = family("ct_packed", level, format=format, precision=precision)
    else:
        found = family("ct", level, format=format, divisor=127.5, precision=precision)
    return QuantizedTensor(found, shape, codes=codes, **fields)  # type: ignore[arg-type]


def _zero_points(name: str, cells: tuple[int, ...], packed_bits: int, parts: Parts) -> Tensor:
    """Beside packed codes they are offset as those are, and in most versions packed down the rows."""
    if not packed_bits:
        return parts.get(name, cells, torch.int8)
    if name in parts and parts.stored[name].dtype == "I8":
        return parts.get(name, cells).view(torch.uint8) + (1 << packed_bits - 1)
    rows, columns = (1, *cells)[-2:]
    stream = parts.get(name, (*cells[:-2], words.count(rows, packed_bits), columns), torch.int32)
    return words.unpack(stream.mT, rows, packed_bits).mT.contiguous()


def _four_bit_floats(name: str, level: Level, parts: Parts) -> QuantizedTensor:
    codes = parts.matrix(f"{name}_packed", torch.uint8)
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    if level not in (Level(1, 1, 16), Level(1, 1, 32)):
        raise ValueError(f"4-bit floats come in groups of 16 or 32, not per {level}")
    scale = parts.get(f"{name}_scale", cells_shape(shape, level), FP8 if level.columns == 16 else torch.uint8)
    if level.columns == 32:
        return QuantizedTensor("mxfp4", shape, codes=codes, scale=scale)
    divisor = parts.get(f"{name}_global_scale", (1,), FLOATS).float()
    if not parts.dry and divisor == 0:
        raise ValueError(f"{name}_global_scale is zero, and it divides")
    return QuantizedTensor("ct_nvfp4", shape, codes=codes, scale=scale, global_scale=divisor)


def _to_run(q: QuantizedTensor) -> QuantizedTensor:
    if q.scheme.name != "ct_nvfp4" or isinstance(q, ReorderedTensor):
        return q
    return QuantizedTensor("nvfp4", q.shape, codes=q.codes, scale=q.scale, global_scale=1 / q.global_scale)


def _activations(groups: _Groups, module: str, parts: Parts) -> Activations | None:
    if (arguments := setting(groups.of(module), "input_activations", dict, None)) is None:
        return None
    (kind, bits, symmetric), level = _kind(arguments), level_of(arguments)
    if kind == "float" and not symmetric:
        raise ValueError("its input_activations are floats that are not symmetric, which have no scheme here")
    if (kind, bits, level.columns) == ("float", 4, 16):
        if not arguments.get("dynamic", True):
            raise ValueError(
                "its input_activations have static scales for each group, which qgen does not apply"
            )
        divisor = parts.get(f"{module}.input_global_scale", (1,), FLOATS).float()
        return Activations(scheme("nvfp4"), {"global_scale": 1 / divisor})
    if (
        kind == "float"
        and level.columns == 32
        and (bits == 4 or arguments.get("scale_dtype") == "torch.uint8")
    ):
        return Activations(scheme(f"mxfp{bits}"), {})
    if (rounded := arguments.get("scale_dtype")) not in (None, *map(str, FLOATS)):
        raise ValueError(f"the scale_dtype of its input_activations, {rounded}, has no scheme here")
    if bits == 8 and symmetric:
        found = family("fp8" if kind == "float" else "int8", level)
    elif (kind, bits) == ("int", 8) and level in (TENSOR, ROW):
        found = scheme("int8_tensor_asym" if level == TENSOR else "int8_token_asym")
    elif kind == "int" and symmetric:
        found = family("ct", level, format=f"int{bits}", divisor=(2**bits - 1) / 2, precision="f32")
    else:
        raise ValueError(f"its input, {bits}-bit {kind} per {level}, has no scheme here")
    static = () if arguments.get("dynamic") else ("scale",) if symmetric else ("scale", "zero_point")
    return Activations(found, {each: parts.get(f"{module}.input_{each}", (1,)).float() for each in static})
