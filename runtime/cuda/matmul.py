"""Products of 8-bit codes on sm90, with TMA and wgmma."""

import functools
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qgen.dsl.formats import FloatFormat, Format
from qgen.dsl.levels import ALL
from qgen.runtime.cuda import backend, driver, shapes, source
from qgen.runtime.job import Job, Quantized
from qgen.runtime.kernel import Kernel
from qgen.runtime.matmul import method as methods
from qgen.runtime.matmul.method import INT8, Method
from qgen.runtime.matmul.product import Product
from qgen.runtime.passes import Part
from qgen.runtime.schedule import schedule
from qgen.runtime.tensor import QuantizedTensor
from qgen.runtime.tiling import Axis, Tiling

ARCH = "sm90"
THREADS, DEPTH, COLUMNS = 384, 128, 128
SHAPES = {1: (6, 0.6), 2: (4, 1.0)}
"""By the waves of 128 rows in a tile: the stages, and the tile's time as measured on an H100."""
LEAST_ROWS = 65
"""With fewer, Triton's kernels are faster."""


@dataclass(frozen=True)
class Matmul:
    """All that is fixed at compile time. Each operand is its dequantizer, with tiles of one element."""

    a: Kernel
    b: Kernel
    method: Method
    out_dtype: torch.dtype
    bias_dtype: torch.dtype | None
    waves: int


def refusal(product: Product) -> str | None:
    """Why these kernels cannot run the product, if they cannot."""
    if product.a.arch != ARCH:
        return f"it needs {ARCH}"
    method, out, bias = methods.choose(product, ARCH), product.out.values, product.bias
    for job, side in ((product.a, method.a), (product.b, method.b)):
        stored = job.source
        if (
            not isinstance(stored, Quantized)
            or not methods.holds_as_is(stored.variant, side)
            or side.corrects
        ):
            return "it needs FP8 or INT8 codes in both operands, and no zero point"
        planned = schedule(job, shapes)
        codes = planned.operands[0]
        if side.format.bits != 8 or side.group % DEPTH:
            return f"it needs codes of one family, and scales shared by multiples of {DEPTH} along K"
        if (
            planned.size[0] > 1
            or not codes
            or codes.strides[2] != 1
            or codes.strides[1] % 16
            or codes.address
        ):
            return "it needs each operand to be one matrix, whose rows are contiguous and aligned to 16 bytes"
        if codes.strides[1] < product.k:
            return "it needs rows that do not overlap"
    assert isinstance(product.b.source, Quantized)
    levels = [field.level for field in product.b.source.variant.fields]
    if product.b.size[0] > 1 or (method.b.group != ALL and any(level.rows % COLUMNS for level in levels)):
        return f"it needs one matrix as b, with scales along K only for blocks of {COLUMNS} rows"
    if (
        out.itemsize != 2
        or out.strides[2] != 1
        or out.address
        or product.n % 8
        or (product.out_row_stride or 1) % 8
    ):
        return "it needs a 16-bit result whose rows are whole, aligned vectors of 16 bytes"
    return "it needs a contiguous bias" if bias and bias.values.strides[2] != 1 else None


def _part(job: Job) -> Part:
    planned = schedule(job, shapes)
    return Part(job, planned, planned.passes[0])


def _matmul(product: Product, waves: int) -> Matmul:
    point = Tiling(Axis(0), Axis(0), 1)
    a, b = (replace(_part(job).each.kernel, tiling=point) for job in (product.a, product.b))
    bias = product.bias.dtype if product.bias else None
    return Matmul(a, b, methods.choose(product, ARCH), product.out.dtype, bias, waves)


def _spelled(format: Format) -> str:
    return f"e{format.exponent}m{format.mantissa}" if isinstance(format, FloatFormat) else "s8"


def _body(matmul: Matmul) -> str:
    method, kernels = matmul.method, (matmul.a, matmul.b)
    scales = [
        f"Scales<Plan{n}, {str(side.group != ALL).lower()}>" for n, side in enumerate((method.a, method.b))
    ]
    family, types = (
        "INTEGER" if method.a.format == INT8 else "FLOAT",
        f"{_spelled(method.a.format)}.{_spelled(method.b.format)}",
    )
    formats = (
        source.FORMATS[matmul.out_dtype],
        source.FORMATS[matmul.bias_dtype] if matmul.bias_dtype else "NoBias",
    )
    shape = f"{matmul.waves}, {SHAPES[matmul.waves][0]}, {str(method.promotes).lower()}"
    a, b = (len(kernel.operands) for kernel in kernels)
    return f"""{source.definitions(*((kernel, 1) for kernel in kernels))}
{source.header("hopper")}
{source.header("matmul")}
namespace qg {{

QG_{family}_PRODUCT(Codes, "{types}")
using Chosen = Matmul<{", ".join(scales)}, Codes, {", ".join(formats)}, {shape}>;

struct Launch {{
  hopper::TensorMap a_map, b_map;
  Result result;
  Argument a[{a}], b[{b}];
  Sizes<{a}> a_sizes;
  Sizes<{b}> b_sizes;
  ProductSizes sizes;
}};

}}  // namespace qg

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__({THREADS}, 1)
qgen_matmul(const __grid_constant__ qg::Launch launch) {{
  const auto& [a_map, b_map, result, a, b, a_sizes, b_sizes, sizes] = launch;
  qg::Chosen{{a_map, b_map, {{a, a_sizes}}, {{b, b_sizes}}, result, sizes}}.run();
}}
"""


def sources(product: Product) -> list[str]:
    """Each of the product's kernels, as a file that stands alone."""
    return [source.header("hardware") + _body(_matmul(product, waves)) for waves in SHAPES]


def _shared_bytes(waves: int) -> int:
    """The stages, each warp's results, the barriers, and room to align them."""
    stages = SHAPES[waves][0]
    return stages * (128 * waves + COLUMNS) * DEPTH + 8 * 32 * COLUMNS + 16 * stages + 1024


@functools.cache
def _function(matmul: Matmul, device: torch.device) -> Any:
    return driver.load_hopper(
        source.header("hardware"), _body(matmul), "qgen_matmul", device, _shared_bytes(matmul.waves)
    )


def prepare(product: Product) -> Callable[..., None]:
    """Both tile shapes are compiled at once, so that a new number of rows causes no compile."""
    device, parts = product.a.device, [_part(job) for job in (product.a, product.b)]
    functions = {waves: _function(_matmul(product, waves), device) for waves in SHAPES}
    m, n, k = product.rows, product.n, product.k
    clusters, across = (
        torch.cuda.get_device_properties(device).multi_processor_count // 2,
        -(-n // (2 * COLUMNS)),
    )
    down = {waves: -(-m // (128 * waves)) for waves in SHAPES}
    waves = min(SHAPES, key=lambda waves: -(-down[waves] * across // clusters) * SHAPES[waves][1])
    changing = struct.Struct(f"=128s128s{2 + sum(len(part.planned.operands) for part in parts)}Q")
    fixed = b"".join(backend.sizes_of(part, part.each.blocks) for part in parts)
    fixed += struct.pack("=Q5I68x", 2 * (product.out_row_stride or 0), m, n, k, down[waves], across)
    blocks = 2 * min(clusters, down[waves] * across)
    launch = driver.launcher(functions[waves], blocks, THREADS, changing, fixed, device, _shared_bytes(waves))
    pitches = [operand.strides[1] for part in parts if (operand := part.planned.operands[0])]

    def run(a: QuantizedTensor, b: QuantizedTensor, bias: Tensor | None, sums: None, out: Tensor) -> None:
        left, right = ([part.data_ptr() for part in q._parts] for q in (a, b))
        launch(
            driver.tensor_map(left[0], m, k, pitches[0], 64 * waves, device.index),
            driver.tensor_map(right[0], n, k, pitches[1], COLUMNS, device.index),
            out.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            *left,
            0,
            *right,
            0,
        )

    return run
