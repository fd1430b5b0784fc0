"""Running attention with Triton kernels: one for short sequences, their merge, and one for the others."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from qgen.dsl.ir.formats import Cast
from qgen.dsl.ir.levels import ALL
from qgen.runtime.core.archs import dependent_launch, features
from qgen.runtime.core.dtypes import VALUE_FORMATS
from qgen.runtime.core.operand import Plain, parts_of
from qgen.runtime.core.shapes import ceil_div
from qgen.runtime.jit import driver, triton_program
from qgen.runtime.jit.dispatch import Launcher
from qgen.runtime.jit.triton_program import I32, Scalar, TritonProgram, pointer
from qgen.runtime.kernels.attention import splitting
from qgen.runtime.kernels.attention.problem import AttentionProblem, Call, Columns
from qgen.runtime.kernels.attention.splitting import Parts
from qgen.runtime.kernels.attention.triton import kernel
from qgen.runtime.kernels.attention.triton.kernel import Batch, Cache, Query, Result
from qgen.runtime.kernels.common.reader import Routing, TileReader, levels_of, read
from qgen.runtime.kernels.common.tiling import Axis, Tiling, ceil_log2
from qgen.runtime.kernels.common.triton.constexpr import Config
from qgen.runtime.kernels.common.triton.format_config import cast_config, format_config
from qgen.runtime.kernels.common.triton.reader_config import (
    array_strides,
    array_types,
    generated,
    reader_config,
)
from qgen.runtime.kernels.gemm.triton.kernel_config import DTYPES

F32, FLOATS = Scalar("fp32"), Scalar("*fp32", 16)
WIDEST = 1024
MERGES = ((4, 512), (32, 128), (splitting.MOST_SPLITS, 16))
"""The most splits and the columns of a program. Few rows have many splits, and need more programs."""


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def unsupported(problem: AttentionProblem) -> str | None:
    widest = max(problem.key.width, problem.value_width)
    return f"it takes heads of at most {WIDEST}" if widest > WIDEST else None


def _padded(width: int) -> int:
    return max(16, 1 << ceil_log2(width))


def tiles(problem: AttentionProblem, takes_short: bool) -> Tiles:
    """Wider heads and less shared memory get smaller ones."""
    size = _padded(max(problem.key.width, problem.value_width)) * problem.dtype.itemsize
    roomy = features(problem.target).shared_bytes > 160 << 10
    keys = max(16, min(64, (1 << 13 + roomy) // size))
    if takes_short or problem.batch_invariant:
        return Tiles(16, keys, 4, 2)
    if roomy and features(problem.target).ptx and size <= 256:  # more rows share the decoding of a tile
        return Tiles(256, keys, 8, 2)
    rows = max(16, min(128, (1 << 14 + roomy) // size))
    return Tiles(rows, keys, 8 if rows == 128 else 4, 2)


def _reader(problem: AttentionProblem, columns: Columns, keys: int) -> TileReader:
    reader, _ = read(columns.cache, (1, keys, columns.head_size), problem.arch, False)
    routed = tuple(i for i, level in enumerate(levels_of(columns.cache)) if level.matrices != ALL)
    tiling = Tiling(Axis(ceil_log2(keys)), Axis(ceil_log2(_padded(columns.width))), reader.tiling.chunk)
    aligned = reader.aligned and columns.first % reader.tiling.chunk == 0
    return replace(
        reader, tiling=tiling, aligned=aligned, routing=Routing("pages", (), routed, problem.block_size)
    )


def _format(dtype: torch.dtype) -> dict[str, Any]:
    return {"item": DTYPES[VALUE_FORMATS[dtype]], "own": format_config(VALUE_FORMATS[dtype])}


def _side(columns: Columns, reader: TileReader, target: str | None) -> Config:
    return Config(
        **(_format(columns.cache.dtype) if isinstance(columns.cache, Plain) else {"item": None}),
        first=columns.first,
        width=columns.width,
        padded=_padded(columns.width),
        head_size=columns.head_size,
        config=reader_config(reader, target),
    )


def _config(problem: AttentionProblem, target: str | None, **more: Any) -> Config:
    return Config(
        **_format(problem.dtype),
        **more,
        dtype=cast_config(Cast.to(VALUE_FORMATS[problem.dtype])),
        interpreted=target is None,
        ptx=features(target).ptx and features(problem.arch).ptx,
        fp8=False,
        dependent_launch=dependent_launch(target),
        heads=problem.heads,
        value_width=problem.value_width,
        padded_values=_padded((problem.value or problem.key).width),
        has_starts=problem.index_sizes[2] > 0,
        short=problem.short_tokens,
    )


def _shared_types(problem: AttentionProblem) -> dict[str, Any]:
    table, lengths, starts = (pointer(size or 4) for size in problem.index_sizes)
    out = pointer(problem.dtype.itemsize, math.gcd(16, problem.value_width * problem.dtype.itemsize))
    return {
        "batch": Batch(table, Scalar("i64"), lengths, starts, I32, I32, I32, I32),
        "result": Result(out, Scalar("*fp32"), Scalar("*fp32"), I32, I32, I32, FLOATS, FLOATS),
    }


@functools.cache
def attending(problem: AttentionProblem, takes_short: bool, target: str | None) -> TritonProgram:
    own, size = tiles(problem, takes_short), problem.dtype.itemsize
    columns = {"key": problem.key, "rotary": problem.rotary, "value": problem.value}
    readers = {name: _reader(problem, each, own.keys) for name, each in columns.items() if each}
    sides = {name: each and _side(each, readers[name], target) for name, each in columns.items()}
    config = _config(
        problem,
        target,
        key=sides["key"],
        rotary=sides["rotary"],
        values=sides["value"],
        rows=own.rows,
        keys=own.keys,
        kv_heads=problem.kv_heads,
        group=problem.group,
        row_blocks=problem.row_blocks(own.rows),
        takes_short=takes_short,
        caps=problem.caps,
    )
    alignment = math.gcd(16, problem.query_width * size)
    stride = Scalar("i64", alignment // size)
    caches = {
        n: Cache(*array_types(readers[n], [readers[n].input])[:2]) if n in readers else I32 for n in columns
    }
    arguments = {
        "query": Query(pointer(size, alignment), stride, stride, F32, F32, I32),
        **caches,
        **_shared_types(problem),
    }
    constants = {
        n.upper(): generated(readers[n].input, "dequantize") if n in readers else None for n in columns
    }
    threads = own.warps * features(target).warp_size
    launch = target, threads, dependent_launch(target), (("num_stages", own.stages),)
    return TritonProgram("attend", kernel.attend, arguments, constants | {"CONFIG": config}, *launch)


@functools.cache
def merging(problem: AttentionProblem, splits: int, columns: int, target: str | None) -> TritonProgram:
    pieces, columns = ceil_div(problem.value_width, columns), min(columns, _padded(problem.value_width))
    config = _config(problem, target, splits=splits, columns=columns, pieces=pieces)
    launch = target, 4 * features(target).warp_size, dependent_launch(target)
    return TritonProgram("merge", kernel.merge, _shared_types(problem), {"CONFIG": config}, *launch)


def programs(problem: AttentionProblem, with_short: bool = True) -> list[TritonProgram]:
    target = triton_program.target_of(problem)
    kinds = [True] * with_short + [False] * (problem.index_sizes[2] > 0)
    return [
        *(merging(problem, *each, target) for each in MERGES),
        *(attending(problem, kind, target) for kind in kinds),
    ]


def bind(problem: AttentionProblem, attend_short: Callable[[Call], Parts] | None = None) -> Launcher:
    """Another backend may bring its own kernel for the short sequences."""
    target, address, device = triton_program.target_of(problem), triton_program.addresses(), problem.device
    launches = [program.load(device) for program in programs(problem, attend_short is None)]
    strides = [each and array_strides(each.arrays)(()) for each in problem.columns]
    short_blocks = problem.kv_heads * problem.row_blocks(tiles(problem, True).rows)
    resident, long_rows = 4 * (driver.processors(device) if target else 2), tiles(problem, False).rows

    def shared(call: Call, parts: Parts) -> tuple[Batch, Result]:
        table, starts, sinks, log_sums, results, part_sums = (
            0 if each is None else address(each)
            for each in (call.table, call.starts, call.sinks, call.log_sums, *parts[1:])
        )
        sizes = len(call.lengths), len(call.query), call.table.shape[1] * problem.block_size, problem.blocks
        flags = int(call.log_sums is not None), int(call.sinks is not None)
        return (
            Batch(table, call.table.stride(0), address(call.lengths), starts, *sizes),
            Result(address(call.out), log_sums, sinks, *flags, parts.splits, results, part_sums),
        )

    def attend(launch: Any, blocks: int, call: Call, parts: Parts) -> None:
        query = Query(
            address(call.query), call.query.stride(0), call.query.stride(1), call.scale, call.cap, call.window
        )
        caches = [
            0 if cache is None else Cache(tuple(map(address, parts_of(cache))), own)
            for cache, own in zip(call.caches, strides, strict=True)
        ]
        launch(blocks, query, *caches, *shared(call, parts))

    def own_short(call: Call) -> Parts:
        parts = splitting.split(problem, call, blocks := len(call.lengths) * short_blocks, resident)
        attend(launches[len(MERGES)], blocks * parts.splits, call, parts)
        return parts

    def run(call: Call) -> None:
        if len(call.lengths) and (parts := (attend_short or own_short)(call)).splits > 1:
            size = next(i for i, (most, _) in enumerate(MERGES) if parts.splits <= most)
            rows = len(call.lengths) * problem.short_tokens * problem.heads
            launches[size](rows * ceil_div(problem.value_width, MERGES[size][1]), *shared(call, parts))
        if call.starts is not None:
            blocks = len(call.query) * problem.group // long_rows + len(call.lengths) + 1
            attend(launches[-1], blocks * problem.kv_heads, call, Parts(1))

    return lambda sizes: run
