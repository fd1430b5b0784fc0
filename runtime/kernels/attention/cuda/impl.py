"""Running attention with a CUDA kernel for short sequences. Triton merges their splits and takes the rest."""

import functools
from pathlib import Path

from torch import Tensor

from qgen.dsl.ir.cxx import instance
from qgen.dsl.ir.formats import FloatFormat
from qgen.runtime.core.archs import features
from qgen.runtime.core.dtypes import VALUE_FORMATS
from qgen.runtime.core.operand import Plain, Quantized, parts_of
from qgen.runtime.jit import backends, cuda_program, headers
from qgen.runtime.jit.cuda_program import CudaProgram
from qgen.runtime.jit.dispatch import Launcher, Program
from qgen.runtime.kernels.attention import splitting
from qgen.runtime.kernels.attention.cuda.tiles import CacheTile, Unsupported, tile
from qgen.runtime.kernels.attention.problem import AttentionProblem, Call
from qgen.runtime.kernels.attention.splitting import Parts
from qgen.runtime.kernels.common.cuda.traits import FORMATS, INTEGERS

HEADER = Path(__file__).with_name("decode.cuh")
WARPS, STAGES, WIDEST = 4, 2, 256


def unsupported(problem: AttentionProblem) -> str | None:
    plain = [each.cache for each in problem.columns if each and isinstance(each.cache, Plain)]
    if problem.dtype.itemsize != 2 or any(cache.dtype != problem.dtype for cache in plain):
        return "it needs a 16-bit query, and plain caches of its dtype"
    if not all(features(arch).ptx for arch in (problem.arch, problem.target or problem.arch)):
        return "it needs sm80 or later"
    if problem.device.type != "meta" and (reason := backends.BACKENDS["triton"].unavailable(problem.device)):
        return f"Triton merges its splits, and {reason}"
    try:
        _program(problem)
    except Unsupported as reason:
        return str(reason)
    return None


def _ways(problem: AttentionProblem) -> int:
    return WARPS if problem.value is None else 1


def _rows(problem: AttentionProblem) -> int:
    """Twice as many would spill their sums beside a wide head."""
    is_narrow = max(problem.key.width, problem.value_width) <= 128 * _ways(problem)
    return 16 if is_narrow and problem.short_tokens * problem.group > 8 else 8


def _tiles(problem: AttentionProblem) -> tuple[CacheTile, CacheTile, CacheTile]:
    ways, format, key = _ways(problem), VALUE_FORMATS[problem.dtype], problem.key
    assert isinstance(format, FloatFormat)
    widths = [each.width if each else 0 for each in problem.columns]
    if (
        max(widths) > WIDEST * ways
        or any(width % ways for width in widths)
        or (ways > 1 and key.width != problem.value_width)
    ):
        raise Unsupported(f"it takes heads of at most {WIDEST}, and latents that {WARPS} warps can share")
    first, arrays = len(key.cache.arrays), len(problem.rotary.cache.arrays) if problem.rotary else 0
    rotary = problem.rotary and tile("Rotary", problem.rotary, widths[1] // ways, first, format, False)
    first_value = first + arrays if problem.value else 0
    value = tile("Value", problem.value or key, problem.value_width // ways, first_value, format, True)
    return (
        tile("Key", key, key.width // ways, 0, format, False),
        rotary or CacheTile("using Rotary = NoRotary;\n", 0),
        value,
    )


@functools.cache
def _program(problem: AttentionProblem) -> CudaProgram:
    (key, rotary, value), rows, ways = (tiles := _tiles(problem)), _rows(problem), _ways(problem)
    target, caches = problem.target or problem.arch, [each.cache for each in problem.columns if each]
    stage = key.code_bytes + rotary.code_bytes + value.code_bytes * (ways == 1)
    variants = [cache.variant for cache in caches if isinstance(cache, Quantized)]
    shares_table = (
        key.table_bytes == value.table_bytes
        and len(set(variants)) == 1
        and (problem.value or problem.key).width == problem.key.width
    )
    if rotary.table_bytes:
        raise Unsupported("it needs a rotary part that no table decodes")
    own = max(
        STAGES * stage + sum(each.term_bytes for each in tiles), 4 * rows * (problem.value_width // ways + 4)
    )
    shared = (
        WARPS * (own + (ways > 1) * STAGES * rows * 64)
        + key.table_bytes * (not shares_table)
        + value.table_bytes
    )
    limit = min(features(arch).shared_bytes for arch in (problem.arch, target))
    if shared > limit:
        raise Unsupported("its stages do not fit the shared memory")
    arrays = sum(len(cache.arrays) for cache in caches)
    members = {
        "warps": WARPS,
        "ways": ways,
        "rows": rows,
        "arrays": arrays,
        "shared_bytes": shared,
    }
    members |= {
        name: getattr(problem, name) for name in ("heads", "group", "block_size", "short_tokens", "caps")
    }
    members |= {"row_blocks": problem.row_blocks(rows), "has_starts": problem.index_sizes[2] > 0}
    members |= {"shares_keys": ways > 1, "shares_table": shares_table}
    indices = zip(("Table", "Lengths", "Starts"), problem.index_sizes, strict=True)
    usings = " ".join(f"using {name} = {INTEGERS[size or 4]};" for name, size in indices)
    registers = 96 + rows * (problem.key.width + 2 * problem.value_width) // (96 * ways)
    return CudaProgram(
        name="qgen_attention",
        includes=(HEADER, *(variant.scheme.folder / "kernels.cuh" for variant in variants)),
        declarations=f"""{"".join(each.declarations for each in tiles)}
struct Shape {{
  static constexpr u32 {", ".join(f"{name} = {int(each)}" for name, each in members.items())};
  {usings}
}};
using Kernel = {instance("Decoding", "Shape", FORMATS[problem.dtype], "Key, Rotary, Value")};""",
        arguments=headers.struct(HEADER, "AttentionArguments", arrays),
        threads=32 * WARPS,
        resident_blocks=max(1, min(512 // registers, (limit + 1024) // (shared + 1024))),
        shared_bytes=shared,
        arch=target,
        software_casts=not features(problem.arch).fp8_casts,
    )


def programs(problem: AttentionProblem) -> list[Program]:
    from qgen.runtime.kernels.attention.triton import impl

    return [_program(problem), *impl.programs(problem, with_short=False)]


def bind(problem: AttentionProblem) -> Launcher:
    from qgen.runtime.kernels.attention.triton import impl

    function = cuda_program.load(program := _program(problem), problem.device)
    launch, resident, described = function.launcher(), function.resident_clusters(0), program.arguments()
    # So many warps keep the memory busy, and further splits only add their fixed work.
    if _ways(problem) == 1:
        resident = max(1, 3 * resident // 4)
    listed = [array for each in problem.columns if each for array in each.arrays]
    for own, array in zip(described.arrays, listed, strict=True):
        own.block, own.slot, own.head = (step * array.itemsize for step in (array.outer, *array.strides[:2]))
    described.blocks, each_sequence = problem.blocks, problem.kv_heads * problem.row_blocks(_rows(problem))

    def attend_short(call: Call) -> Parts:
        parts = splitting.split(problem, call, blocks := len(call.lengths) * each_sequence, resident)
        arguments = program.arguments.from_buffer_copy(described)
        tensors = (part for cache in call.caches if cache is not None for part in parts_of(cache))
        for own, part in zip(arguments.arrays, tensors, strict=True):
            own.start = part.data_ptr()
        for name in ("query", "table", "lengths", "starts", "sinks", "out", "log_sums"):
            setattr(arguments, name, _address(getattr(call, name)))
        arguments.parts, arguments.part_sums = _address(parts.results), _address(parts.log_sums)
        arguments.token_stride, arguments.head_stride, _ = call.query.stride()
        arguments.splits, arguments.table_stride = parts.splits, call.table.stride(0)
        arguments.tokens, arguments.capacity = len(call.query), call.table.shape[1] * problem.block_size
        arguments.window, arguments.scale, arguments.cap = call.window, call.scale, call.cap
        launch(blocks * parts.splits, arguments)
        return parts

    return impl.bind(problem, attend_short)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
