"""Reading GPTQ and AWQ checkpoints, which hold each weight as [K, N]."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from qgen.checkpoints.checkpoint import Entry, Parts
from qgen.checkpoints.formats import words
from qgen.checkpoints.formats.settings import FLOATS, compiled, family, group_level, setting
from qgen.checkpoints.stored import Weight
from qgen.dsl.ir.levels import Level
from qgen.runtime.core.dtypes import VALUE_FORMATS
from qgen.runtime.core.reordered import ReorderedTensor
from qgen.runtime.core.tensor import QuantizedTensor

AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where each of a word's columns lies."""

WORD_OFFSETS = {2: [0x55555555], 3: [0x24924924, 0x92492492, 0x49249249], 4: [0x11111111], 8: [0x01010101]}
"""What GPTQModel takes from each word of zero points, in turn. At 3 bits that is not 1 from each."""


def _entries(
    read: Callable[[dict[str, Any], str, Parts], QuantizedTensor],
    config: dict[str, Any],
    stored: Mapping[str, Weight],
) -> dict[str, Entry]:
    for key in filter(config.get, ("adapter", "is_marlin_format")):
        raise ValueError(f"its config has {key}, which qgen does not apply")
    modules = (name.removesuffix(".qweight") for name in stored if name.endswith(".qweight"))
    return {f"{module}.weight": Entry(functools.partial(read, config, module)) for module in modules}


def _gptq(config: dict[str, Any], module: str, parts: Parts) -> QuantizedTensor:
    for pattern, own in setting(config, "dynamic", dict, {}).items():
        if (
            not pattern.startswith("-:")
            and compiled(pattern.removeprefix("+:")).match(module)
            and isinstance(own, dict)
        ):
            config = config | own
            break
    bits, level = setting(config, "bits", int), group_level(setting(config, "group_size", int, -1))
    version = setting(config, "checkpoint_format", str, setting(config, "format", str, "gptq"))
    if bits not in (2, 3, 4, 8) or version not in ("gptq", "gptq_v2"):
        raise ValueError(
            f"its format, {bits}-bit {version}, is unknown; qgen reads gptq and gptq_v2 of 2, 3, 4 or 8 bits"
        )
    stream = _matrix(parts, f"{module}.qweight")
    rows, columns = stream.shape[1], stream.shape[0] * 32 // bits
    groups = level.cells(1, rows, columns)[2]
    stored = parts.get(f"{module}.qzeros", (groups, words.count(rows, bits)), torch.int32)
    if version == "gptq_v2":
        zeros = words.unpack(stored, rows, bits)
    elif _offsets_whole_words(config, bits) and not parts.dry:
        offsets = torch.tensor(WORD_OFFSETS[bits]).repeat(stored.shape[1])[: stored.shape[1]]
        zeros = words.unpack((stored + offsets).int(), rows, bits)
    else:  # each is stored less 1, so that 0 wraps round
        zeros = words.unpack(stored, rows, bits) + 1 & (1 << bits) - 1
    q = _wrapped(words.as_bytes(stream.T, columns, bits), zeros, columns, bits, level, module, parts)
    if f"{module}.g_idx" in parts or config.get("desc_act"):
        return in_group_order(q, f"{module}.g_idx", parts)
    return q


def _offsets_whole_words(config: dict[str, Any], bits: int) -> bool:
    """GPTQModel does, so that a zero point of 0 borrows from its neighbour; from version 7 not at 3 bits."""
    writers = str(setting(config, "meta", dict, {}).get("quantizer"))
    found = re.search(r"gptqmodel:(\d+)", writers, re.IGNORECASE)
    return found is not None and (bits != 3 or int(found[1]) < 7)


def _awq(config: dict[str, Any], module: str, parts: Parts) -> QuantizedTensor:
    bits = setting(config, "bits", int, config.get("w_bit", 4))
    version = setting(config, "version", str, setting(config, "format", str, "gemm"))
    if bits != 4 or version.lower() != "gemm" or not setting(config, "zero_point", bool, True):
        raise ValueError(
            f"its format, {bits}-bit {version}, is unknown; qgen reads 4-bit gemm with zero points"
        )
    level = group_level(setting(config, "group_size" if "group_size" in config else "q_group_size", int))
    stream = _matrix(parts, f"{module}.qweight")
    columns, rows = stream.shape[0], 8 * stream.shape[1]
    zeros = parts.get(f"{module}.qzeros", (level.cells(1, rows, columns)[2], rows // 8), torch.int32)
    codes, zeros = (
        words.unpack(each, rows, 4).unflatten(1, (-1, 8))[..., AWQ_NIBBLES].flatten(1)
        for each in (stream, zeros)
    )
    return _wrapped(
        words.as_bytes(words.pack(codes.T, 4), columns, 4), zeros, columns, 4, level, module, parts
    )


def _matrix(parts: Parts, name: str) -> torch.Tensor:
    if (stream := parts.get(name, None, torch.int32)).ndim != 2:
        raise ValueError(f"{name} has shape {list(stream.shape)}, which is not a matrix's")
    return stream


def _wrapped(
    codes: torch.Tensor, zeros: torch.Tensor, columns: int, bits: int, level: Level, module: str, parts: Parts
) -> QuantizedTensor:
    scale = parts.get(f"{module}.scales", tuple(zeros.shape), FLOATS)
    found = family("affine_int", level, format=f"uint{bits}", precision=VALUE_FORMATS[scale.dtype].name)
    return QuantizedTensor(
        found, (len(codes), columns), codes=codes, scale=scale.T.contiguous(), zero_point=zeros.T.contiguous()
    )


def in_group_order(q: QuantizedTensor, name: str, parts: Parts) -> QuantizedTensor:
    """`name` holds each column's group. Where those are scattered, the codes are sorted by them."""
    columns, bits = q.shape[-1], q.variant.bits
    groups = parts.get(name, (columns,), (torch.int32, torch.int64))
    if parts.dry:
        return q
    size = q.variant.levels[0].columns or columns
    usual = torch.arange(columns) // size
    if (groups == usual).all() or (groups == -1).all():  # compressed-tensors leaves an unused one at -1
        return q
    order = groups.argsort(stable=True)
    if (groups[order] != usual).any():
        raise ValueError(f"{name} does not put {size} columns in each group")
    codes = words.unpack(words.from_bytes(q.codes.view(torch.uint8)), columns, bits)[..., order]
    fields: dict[str, Any] = q.parts | {"codes": words.as_bytes(words.pack(codes, bits), columns, bits)}
    return ReorderedTensor(QuantizedTensor(q.scheme, q.shape, **fields), order)


gptq_entries, awq_entries = functools.partial(_entries, _gptq), functools.partial(_entries, _awq)
