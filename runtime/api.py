"""All that generated Python may import. A built package depends on nothing else of qgen."""

import importlib
from typing import Any

from qgen.dsl.ir.decoding import Decoding
from qgen.dsl.ir.formats import Cast, FloatFormat, IntFormat, TableFormat
from qgen.dsl.ir.levels import COLUMN, ELEMENT, HEAD, MATRIX, ROW, TENSOR, Level
from qgen.dsl.ir.program import Field, Input
from qgen.dsl.ir.records import Piece, Record
from qgen.dsl.ir.rotation import Rotation
from qgen.runtime.core import arithmetic, casts
from qgen.runtime.core.grid import Grid
from qgen.runtime.core.producer import Producer
from qgen.runtime.core.scheme import Linear, Quantizer, Reduce, Scheme, Variant
from qgen.runtime.core.tensor import QuantizedTensor
from qgen.runtime.ops import convert as ops

TRITON = {
    "common.triton.arithmetic": "ceil divide divide_bounded divide_shared erf exponent floor maximum minimum "
    "negated number number_of_bits pow2 pow2_ceil pow2_floor product_or_zero quotient round_away round_even "
    "sigmoid trunc turn",
    "common.triton.codebook": "entry nearest",
    "common.triton.format_config": "cast_config format_config",
    "common.triton.formats": "decode encode narrow round_to",
    "common.triton.reader": "load_part",
    "common.triton.tile": "carried index_in row_width",
    "convert.triton.given": "given",
    "convert.triton.noise": "dither noise",
    "convert.triton.statistics": "reduce",
}
"""By their module. They are imported on demand, as they need Triton."""


def __getattr__(name: str) -> Any:
    for module, names in TRITON.items():
        if name in names.split():
            return getattr(importlib.import_module(f"qgen.runtime.kernels.{module}"), name)
    raise AttributeError(name)
