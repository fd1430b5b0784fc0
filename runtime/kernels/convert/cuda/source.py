"""A conversion as a CUDA program: the template, the generated structs, and the traits that join them."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from qgen.dsl.ir.cxx import instance, level_type
from qgen.dsl.ir.formats import f32_bits
from qgen.dsl.ir.program import Field, Input
from qgen.dsl.ir.rotation import Rotation
from qgen.runtime.core.archs import features
from qgen.runtime.core.scheme import Reduce
from qgen.runtime.jit import headers
from qgen.runtime.jit.cuda_program import CudaProgram
from qgen.runtime.kernels.common.cuda.traits import (
    FORMATS,
    cells_type,
    generated_headers,
    input_type,
    pointer_count,
    scheme_type,
    storage_type,
    traits,
    values_type,
)
from qgen.runtime.kernels.common.reader import Cells, Storage, Values
from qgen.runtime.kernels.convert.cuda import shapes
from qgen.runtime.kernels.convert.kernel import Computed, Emit, InTile, Kernel, Passed

TEMPLATE, CLEAR = Path(__file__).with_name("convert.cuh"), Path(__file__).with_name("clear.cuh")
BOTH_WAYS = Path(__file__).with_name("transposing.cuh")
CLEAR_THREADS = 256


class Shaped(NamedTuple):
    kernel: Kernel
    unroll: int
    """How many chunks each thread holds."""
    bulk: bool
    """It takes only one matrix, and is shaped for many rows."""

    @property
    def threads(self) -> int:
        return self.kernel.tiling.slots // self.kernel.tiling.chunk // self.unroll


@functools.cache
def program(launched: int, shaped: tuple[Shaped, ...], arch: str | None) -> CudaProgram:
    """One kernel, or two that share a launch, for blocks of so many threads."""
    kernels = [each.kernel for each in shaped]
    generated = [k.input.producer.folder / "kernels.cuh" for k in kernels if isinstance(k.input, Computed)]
    generated += generated_headers(*(end for kernel in kernels for end in (kernel.input, kernel.output)))
    names = [f"Traits{number}" for number in range(len(kernels))]
    declared = [_traits(name, *each) for name, each in zip(names, shaped, strict=True)]
    counts = [n for kernel in kernels for n in (len(kernel.arrays), pointer_count(kernel))]
    kind = "Convert" if len(kernels) == 1 else "ConvertPair"
    main = instance("ConvertBothWays" if kernels[0].side else kind, *names)
    return CudaProgram(
        name=kernels[0].name,
        includes=(BOTH_WAYS if kernels[0].side else TEMPLATE, *generated),
        declarations="\n".join([*declared, f"using Kernel = {main};"]),
        arguments=headers.struct(TEMPLATE, f"{kind}Arguments", *counts),
        threads=launched,
        resident_blocks=min(shapes.resident_blocks(k, shaped[0].threads, launched) for k in kernels),
        arch=arch,
        software_casts=not features(kernels[0].arch).fp8_casts,
    )


@functools.cache
def clearing(arch: str | None) -> CudaProgram:
    return CudaProgram(
        name="qgen_clear",
        includes=(CLEAR,),
        declarations="using Kernel = Clear;",
        arguments=headers.struct(CLEAR, "Keys"),
        threads=CLEAR_THREADS,
        arch=arch,
    )


def _traits(name: str, kernel: Kernel, unroll: int, bulk: bool) -> str:
    plain = isinstance(kernel.input, Values) and kernel.input.offsets is None and not kernel.routing
    return traits(
        name,
        kernel,
        unroll,
        {"Input": _input(kernel), "Output": _output(kernel)},
        backwards=kernel.backwards,
        one_matrix=bulk,
        prefetches=bulk and shapes.prefetches(kernel),
        reads_ahead=plain and kernel.side != "transposed" and (kernel.follows_own or kernel.gathers),
        follows_pass=kernel.follows_own,
    )


def _input(kernel: Kernel) -> str:
    rounding = kernel.dtype if isinstance(kernel.output, Storage) else torch.float32
    found = _loaded(kernel, torch.float32 if kernel.undone else rounding)
    if kernel.undone:
        found = instance("Unrotated", found, _rotation(kernel.undone), FORMATS[rounding])
    return instance("Rotated", found, _rotation(kernel.applied)) if kernel.applied else found


def _rotation(rotation: Rotation) -> str:
    words = (hex(rotation.flips >> first & 0xFFFFFFFF) for first in range(0, rotation.size, 32))
    return instance("Rotation", rotation.size, hex(f32_bits(rotation.factor)), *words)


def _loaded(kernel: Kernel, rounding: torch.dtype) -> str:
    if kernel.side == "transposed":
        return instance("Transposed", 0, FORMATS[kernel.dtype])
    if not isinstance(input := kernel.input, Computed):
        found = input_type(input, kernel.tiling.chunk, rounding)
        return instance("Staged", found) if kernel.side else found
    return _nested(
        "Produced",
        f"producer_{input.producer.digest}::Arithmetic",
        FORMATS[kernel.dtype],
        instance("List", *map(_given, input.inputs)),
        instance("List", *map(_statistic, kernel.statistics, input.producer.statistics)),
        _given(input.written) if input.written and not kernel.gathers else "Nowhere",
    )


def _output(kernel: Kernel) -> str:
    if isinstance(output := kernel.output, Values):
        return values_type(output)
    assert output.variant.quantizer is not None
    uses = kernel.statistics[kernel.produced :]
    return _nested(
        "Encoded",
        scheme_type(output.variant),
        "Nowhere" if kernel.gathers else storage_type(output, kernel.tiling.chunk),
        FORMATS[kernel.dtype],
        instance("List", *map(_argument, kernel.given, output.variant.arguments.values())),
        instance("List", *map(_statistic, uses, output.variant.quantizer.statistics)),
    )


def _nested(name: str, *parts: str) -> str:
    return instance(name, ",".join(f"\n      {part}" for part in parts))


def _argument(given: Passed, argument: Input | Field) -> str:
    if given and isinstance(argument, Input) and argument.is_seed:
        return instance("Seed", given.array, isinstance(given, Cells))
    return (
        instance("Entries", cells_type(given))
        if isinstance(given, Cells) and given.level.entries > 1
        else _given(given)
    )


def _given(given: Passed) -> str:
    if isinstance(given, Values):
        return values_type(given)
    if isinstance(given, Cells):
        return instance("InMemory", cells_type(given))
    return instance("ByValue", given.array) if given else "Absent"


def _statistic(use: InTile | Emit | Cells | None, reduce: Reduce) -> str:
    match use:
        case InTile():
            return instance("InTile", level_type(reduce.over), use.row_bits, use.column_bits, reduce.in_loop)
        case Emit():
            return instance("Emit", _statistic(use.within, reduce), level_type(use.patch), cells_type(use.to))
        case Cells():
            return instance("Fetch", cells_type(use))
    return "Skip"
