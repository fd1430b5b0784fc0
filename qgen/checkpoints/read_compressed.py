"""Reading compressed-tensors checkpoints."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qgen.catalog import scheme
from qgen.checkpoints import words
from qgen.checkpoints.checkpoint import Activations, Entry, Parts
from qgen.checkpoints.files import Weight
from qgen.checkpoints.read_gptq import in_group_order
from qgen.checkpoints.settings import FLOATS, block_level, family, group_level, matches, setting
from qgen.dsl.levels import ROW, TENSOR, Level
from qgen.runtime.dtypes import VALUE_FORMATS
from qgen.runtime.shapes import cells_shape
from qgen.runtime.tensor import QuantizedTensor

FP8 = torch.float8_e4m3fn
FORMATS = (
    "float-quantized", "int-quantized", "naive-quantized", "pack-quantized",
    "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized",
)  # fmt: skip


def entries(config: dict[str, Any], stored: Mapping[str, Weight]) -> dict[str, Entry]:
    if setting(setting(config, "sparsity_config", dict, {}), "format", str, "dense") != "dense":
        raise ValueError("its weights are stored sparse, which qgen does not read")
    if setting(config, "transform_config", dict, {}):
        raise ValueError("its layers need transforms, which qgen does not apply")
    found = {}
    for name, weight in stored.items():
        module, _, kind = name.rpartition(".")
        if kind == "weight_packed" or (kind == "weight" and weight.dtype in ("F8_E4M3", "I8")):
            found[f"{module}.weight"] = Entry(
                functools.partial(_weight, config, module),
                functools.partial(_activations, config, module),
                _to_run,
            )
    return found


def _group_of(config: dict[str, Any], module: str) -> dict[str, Any]:
    """A name comes before a pattern, and that before a class. The model is not at hand to tell classes."""
    groups = setting(config, "config_groups", dict).values()
    targets = [(str(target), group) for group in groups for target in setting(group, "targets", list)]
    tests = (
        lambda target: target == module,
        lambda target: target.startswith("re:") and matches(target[3:], module),
        lambda target: target == ("Embedding" if "embed" in module.rpartition(".")[2] else "Linear"),
        lambda target: target.isidentifier() and target[0].isupper(),
    )
    for test in tests:
        for target, group in targets:
            if test(target):
                return dict(group)
    raise ValueError("it is stored quantized, but no group of the config targets it")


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


def _weight(config: dict[str, Any], module: str, parts: Parts) -> QuantizedTensor:
    group = _group_of(config, module)
    format = setting(group, "format", str, config.get("format"))
    if format not in (*FORMATS, "mixed-precision"):
        raise ValueError(f"its format, {format}, is unknown; qgen reads {', '.join(FORMATS)}")
    return read(setting(group, "weights", dict), f"{module}.weight", parts)


def read(arguments: dict[str, Any], name: str, parts: Parts) -> QuantizedTensor:
    (kind, bits, symmetric), level = _kind(arguments), level_of(arguments)
    if (kind, bits) == ("float", 4):
        return _four_bit_floats(name, level, parts)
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
    if symmetric and f"{name}_zero_point" in parts:
        parts.get(f"{name}_zero_point")  # older versions save zeros
    q = QuantizedTensor(found, shape, codes=codes, **fields)  # type: ignore[arg-type]
    return in_group_order(q, f"{name}_g_idx", parts) if packed and f"{name}_g_idx" in parts else q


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
    if q.scheme.name != "ct_nvfp4":
        return q
    return QuantizedTensor("nvfp4", q.shape, codes=q.codes, scale=q.scale, global_scale=1 / q.global_scale)


def _activations(config: dict[str, Any], module: str, parts: Parts) -> Activations | None:
    if (arguments := setting(_group_of(config, module), "input_activations", dict, None)) is None:
        return None
    (kind, bits, symmetric), level = _kind(arguments), level_of(arguments)
    if (kind, bits, level.columns) == ("float", 4, 16):
        divisor = parts.get(f"{module}.input_global_scale", (1,), FLOATS).float()
        return Activations(scheme("nvfp4"), {"global_scale": 1 / divisor})
    if (
        kind == "float"
        and level.columns == 32
        and (bits == 4 or arguments.get("scale_dtype") == "torch.uint8")
    ):
        return Activations(scheme(f"mxfp{bits}"), {})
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
